"""The learner behind `learner=`: a scikit-learn style estimator in place of the GLM."""

from typing import Any

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.estimators.fit import EstimatorFit, fit_estimator
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows


@LEARNERS.register
class EstimatorLearner(Learner):
    name = "estimator"
    arguments = ("learner",)
    is_random = True
    # It gets their columns, and its own regularisation takes the place of their penalties.
    takes_penalised_terms = True

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.has("learner")

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> EstimatorFit:
        return fit_estimator(
            self.request.get("learner"),
            rows,
            y,
            self.family,
            seed=self.request.seed,
            trained=self.trained.get(key),
            groupings=self.request.groupings,
        )

    def saved(self, fit: EstimatorFit) -> Any:
        return fit.estimator

    def describe(self) -> str:
        return " ".join(repr(self.request.get("learner")).split())
