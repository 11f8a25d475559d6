"""How unusual a response is, given a fitted mean. Each module registers its scores."""

from conformal_stats.core.scores import auto, quantile, residual
