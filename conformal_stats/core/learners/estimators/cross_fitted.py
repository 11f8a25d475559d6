"""An estimator that also predicts each of its rows from the others, for `scale="auto"`.

A flexible estimator's errors on its own rows are too small to learn a spread from.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.blocks import members
from conformal_stats.core.learners.base import LEARNERS, MAIN
from conformal_stats.core.learners.estimators.fit import EstimatorFit
from conformal_stats.core.learners.estimators.learner import EstimatorLearner
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows
from conformal_stats.errors import held_warnings

_INNER_FOLDS = 3


@dataclass(frozen=True, eq=False)
class CrossFit(EstimatorFit):
    """A fitted estimator, with each fitting row's mean under a fit that did not see it."""

    held_out_means: Floats


@LEARNERS.register
class CrossFitted(EstimatorLearner):
    name = "cross-fitted estimator"
    precedence = 1

    @classmethod
    def claims(cls, request: Request) -> bool:
        return super().claims(request) and request.get("scale") == "auto"

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> CrossFit:
        stored = self.trained.get(key)
        if stored is not None:
            fit = EstimatorLearner(self.request, {key: stored["estimator"]}).fit(rows, y, key)
            return CrossFit(**vars(fit), held_out_means=stored["held_out_means"])
        fit = EstimatorLearner(self.request).fit(rows, y)
        return CrossFit(**vars(fit), held_out_means=self._held_out_means(fit, rows, y))

    def _held_out_means(self, fit: EstimatorFit, rows: Rows, y: Floats) -> Floats:
        labels = np.arange(len(y)) if rows.clusters is None else rows.clusters
        distinct, units = np.unique(labels, return_inverse=True)
        if len(distinct) == 1:
            return fit.mean(rows)
        order = np.random.default_rng(self.request.seed).permutation(len(distinct))
        folds = order[units] % _INNER_FOLDS
        means = np.empty(len(y))
        with held_warnings():
            for fold, inside in members(folds):
                others = np.flatnonzero(folds != fold)
                inner = EstimatorLearner(self.request).fit(rows.take(others), y[others])
                means[inside] = inner.mean(rows.take(inside))
        return means

    def saved(self, fit: Any) -> dict[str, Any]:
        return {"estimator": fit.estimator, "held_out_means": fit.held_out_means}
