"""Formula in, exact conformal predictive distributions out."""

from conformal_stats.errors import ConformalError, ConformalWarning

__all__ = ["ConformalError", "ConformalWarning"]
