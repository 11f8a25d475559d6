"""What fits the mean, with all rows or without some. Each module registers its learner."""

import conformal_stats.core.learners.penalised.fit
from conformal_stats.core.learners import base, estimators, labels, survival
