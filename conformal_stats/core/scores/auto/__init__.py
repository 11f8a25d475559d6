"""The score behind `scale="auto"`."""
