"""What fits the mean, with all rows or without some."""
