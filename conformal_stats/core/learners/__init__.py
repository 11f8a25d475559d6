"""What fits the mean, with all rows or without some. Each module registers its learner."""

import conformal_stats.core.learners.estimators.cross_fitted
import conformal_stats.core.learners.estimators.learner
import conformal_stats.core.learners.labels.learner
import conformal_stats.core.learners.penalised.learner
import conformal_stats.core.learners.plain
import conformal_stats.core.learners.survival.learner
import conformal_stats.core.learners.weighted
