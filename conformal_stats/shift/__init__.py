"""Recalibrating a fit for another population."""
