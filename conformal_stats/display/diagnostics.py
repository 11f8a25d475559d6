"""Plots that judge a fit, gathered from the modules that draw them."""

from conformal_stats.display.comparisons import draw_comparison, draw_study
from conformal_stats.display.homeostasis import draw_cancellation
from conformal_stats.display.shift import draw_sensitivity, draw_weights

__all__ = ["draw_cancellation", "draw_comparison", "draw_sensitivity", "draw_study", "draw_weights"]
