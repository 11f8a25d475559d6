"""Divergences, density ratios, and weighted and debiased cutoffs. Arrays only."""
