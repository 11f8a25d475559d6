"""How unusual a response is, given a fitted mean. Each module registers its scores."""

from conformal_stats.core.scores import auto, cqr, quantile, residual

__all__ = ["auto", "cqr", "quantile", "residual"]
