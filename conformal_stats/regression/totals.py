"""The sum of the responses of many new rows."""

from conformal_stats.prediction.totals import CanTotal

__all__ = ["CanTotal"]
