"""Scores that are a residual over a unit: the plain one, and Pearson's.

References
----------
Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-free predictive inference for
regression", Journal of the American Statistical Association 113.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from conformal_stats.arrays import Floats
from conformal_stats.core.laws.floor import floor_of_means
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.leave_out.moves import LeaveOneOut
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import SCORES, MovedScores, Score
from conformal_stats.core.scores.residual.model import ResidualModel, spread_rows
from conformal_stats.core.scores.residual.moves import MovedResiduals
from conformal_stats.core.scores.residual.spread import Spread, fit_spread


@SCORES.register
@dataclass(frozen=True, eq=False)
class Residual(Score):
    """The response less its fitted mean, over the spread that `scale` gives.

    `spreads` holds, by key, those that need no learning again.
    """

    spreads: Mapping[int, Spread | None] = field(default_factory=dict)

    name = "residual"
    arguments = ("scale",)
    uses_variance = False
    uses_weights: ClassVar[bool] = False

    @property
    def follows_moves(self) -> bool:
        return self.needs_folds is None

    def learn(self, learner: Learner, fit: Fit, sample: Sample, key: int = MAIN) -> ResidualModel:
        plain = ResidualModel(fit, self.uses_variance and fit.family.power > 0, self.uses_weights)
        if self.uses_variance and self.request.groupings:
            plain = replace(plain, has_effects=True)
        if plain.uses_variance and fit.family.is_count:
            floor = floor_of_means(sample.rows.width, len(sample.y))
            plain = replace(plain, floor=float(floor))
        if key in self.spreads:
            return plain.with_spread(self.spreads[key])
        if not self.request.has("scale") or "spread_x" not in sample.rows.roles:
            return plain
        errors = plain.locate(sample.rows).score(sample.y)
        spread = fit_spread(spread_rows(sample.rows), errors, shrink=True)
        return plain.with_spread(spread)

    def follow(
        self, model: ResidualModel, moves: LeaveOneOut, rows: Rows, y: Floats
    ) -> MovedScores:
        if model.floor is not None:
            model = replace(model, floor=float(floor_of_means(rows.width, len(y) - 1)))
        return MovedResiduals(model, moves, rows)


@SCORES.register
class Pearson(Residual):
    """The residual over the standard deviation that the family and the weights imply."""

    name = "pearson"
    uses_variance = True
    uses_weights = True
