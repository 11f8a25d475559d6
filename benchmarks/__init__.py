"""Timings beside the peers, and the papers' simulations at full size."""
