"""What fits the mean, with all rows or without some. Each module registers its learner."""

from conformal_stats.core.learners import estimator_learner, glm

__all__ = ["estimator_learner", "glm"]
