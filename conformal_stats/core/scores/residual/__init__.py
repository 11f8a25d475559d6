"""Scores that are a residual over a unit."""
