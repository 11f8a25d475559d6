"""Intervals, distributions and their evaluation, labelled as users' rows are."""
