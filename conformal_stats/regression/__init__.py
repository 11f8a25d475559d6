"""The fit that users make and hold."""
