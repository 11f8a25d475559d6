"""What fits the mean, with all rows or without some. Each module registers its learner."""

from conformal_stats.core.learners import (
    cross_fitted,
    estimator_learner,
    glm,
    labels,
    penalised,
    trials,
)

__all__ = ["cross_fitted", "estimator_learner", "glm", "labels", "penalised", "trials"]
