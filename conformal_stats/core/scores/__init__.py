"""How unusual a response is, given a fitted mean. Each module registers its scores."""

# These learners are chosen by the kind of response, so they register after all others.
from conformal_stats.core.learners import labels as label_learners
from conformal_stats.core.learners import trials
from conformal_stats.core.scores import auto, cqr, quantile, residual

__all__ = ["auto", "cqr", "label_learners", "quantile", "residual", "trials"]
