"""The score of conformalised quantile regression: how far y lies outside two fitted quantiles.

References
----------
Romano, Patterson and Candès (2019), "Conformalized quantile regression", Advances in Neural
Information Processing Systems 32.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.quantiles import fit_quantile, quantile_fitter, quantile_learner
from conformal_stats.core.maps import LocationScale
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import SCORES
from conformal_stats.core.scores.residual.model import ResidualModel
from conformal_stats.core.scores.residual.score import Residual


@dataclass(frozen=True, eq=False)
class FittedQuantile:
    """A conditional quantile of the response, learned on top of a model of its mean.

    Unless `is_direct`, the mean and the unit carry the link, offset, learner and weights into it.
    """

    model: ResidualModel
    is_direct: bool
    predict: Callable[[Floats], Floats]

    def locate(self, rows: Rows) -> LocationScale:
        x, base = _features(self.model, rows, is_direct=self.is_direct)
        if len(rows) == 0:
            return base
        return LocationScale(base.fit + self.predict(x), base.unit)


def _features(model: ResidualModel, rows: Rows, *, is_direct: bool) -> tuple[Floats, LocationScale]:
    """What a quantile is regressed on, and what is first taken from the response."""
    located = model.locate(rows)
    if is_direct:
        return rows.x, LocationScale(np.zeros(len(rows)), located.unit)
    return np.column_stack([rows.x, located.fit, located.unit]), located


@SCORES.register
class QuantileRegression(Residual):
    """The score of cqr. Its quantiles depend on the level, so they wait until one is asked for."""

    name = "cqr"
    uses_weights = True
    depends_on_level = True

    @property
    def needs_folds(self) -> str:
        return super().needs_folds or 'score="cqr"'

    def details(self) -> list[str]:
        return [f"quantiles by {quantile_fitter(self.request.get('learner'))}"]

    def quantile(self, model: ResidualModel, sample: Sample, probability: float) -> FittedQuantile:
        estimator = self.request.get("learner")
        has_quantiles = quantile_learner(estimator, probability) is not None
        is_direct = has_quantiles and sample.rows.offset is None and not self.request.groupings
        x, base = _features(model, sample.rows, is_direct=is_direct)
        predict = fit_quantile(x, sample.y - base.fit, probability, estimator, self.request.seed)
        return FittedQuantile(model, is_direct, predict)
