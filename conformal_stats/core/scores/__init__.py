"""How unusual a response is, given a fitted mean. Each module registers its scores."""

import conformal_stats.core.scores.auto.score
import conformal_stats.core.scores.cqr
import conformal_stats.core.scores.quantile.score
import conformal_stats.core.scores.residual.score
