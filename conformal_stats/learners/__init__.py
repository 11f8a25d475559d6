"""Families, the learners behind a fit, and their leave-out updates. Arrays only."""
