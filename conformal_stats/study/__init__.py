"""Simulation studies of coverage."""
