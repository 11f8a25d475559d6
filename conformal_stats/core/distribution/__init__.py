"""Intervals, envelopes, p-values and quantiles, read off the atoms."""
