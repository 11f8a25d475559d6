"""A learner together with its score: the mean at x, and the unit in which errors count there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.estimators import EstimatorFit, fit_estimator
from conformal_stats.core.learners.linear import LinearFit, fit_linear
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.spread import Spread, fit_spread

SCORES = ("pearson", "residual", "cqr")
# Models are keyed by the fold that they leave out. This one saw all the fitting rows.
MAIN = -1


@dataclass(frozen=True, eq=False)
class Plan:
    """How to learn. `trained` and `spreads` hold, by key, parts that need no learning again."""

    family: Family
    score: str
    estimator: Any = None
    seed: int = 0
    n_jobs: int = 1
    trained: Mapping[int, Any] = field(default_factory=dict)
    spreads: Mapping[int, Spread | None] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Model:
    """Scores a response as (y − mean)/unit."""

    learner: LinearFit | EstimatorFit
    score: str
    spread: Spread | None = None

    def unit(self, rows: Rows, mean: Floats, excess: Floats | None = None) -> Floats:
        family = self.learner.family
        if self.score == "pearson" and family.power:
            unit = np.sqrt(family.variance(mean, excess))
        else:
            unit = np.broadcast_to(1.0, len(rows))
        if self.score != "residual" and rows.weights is not None:
            unit = unit / np.sqrt(rows.weights)
        return unit if self.spread is None else unit * self.spread.at(_spread_rows(rows))

    def locate(self, rows: Rows) -> tuple[Floats, Floats]:
        mean = self.learner.mean(rows)
        return mean, self.unit(rows, mean)


def _spread_rows(rows: Rows) -> Rows:
    assert rows.spread_x is not None
    return Rows(rows.spread_x, rows.spread_offset)


def fit_model(
    plan: Plan, rows: Rows, y: Floats, key: int = MAIN, near: Floats | None = None
) -> Model:
    learner: LinearFit | EstimatorFit
    if plan.estimator is None:
        learner = fit_linear(rows, y, plan.family, near)
    else:
        trained = plan.trained.get(key)
        learner = fit_estimator(plan.estimator, rows, y, plan.family, plan.seed, trained)
    model = Model(learner, plan.score, plan.spreads.get(key))
    if rows.spread_x is None or model.spread is not None:
        return model
    mean, unit = model.locate(rows)
    return Model(learner, plan.score, fit_spread(_spread_rows(rows), (y - mean) / unit))
