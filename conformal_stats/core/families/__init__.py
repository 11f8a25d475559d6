"""What a response can be: its support, variance and law."""
