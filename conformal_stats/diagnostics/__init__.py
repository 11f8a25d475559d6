"""Bias and shift, the three checks, and measures of coverage. Arrays only."""
