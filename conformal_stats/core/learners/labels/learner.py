"""The learners of a response with several labels: a regression, or a classifier."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.estimators.fit import check_not_frozen, train
from conformal_stats.core.learners.estimators.learner import EstimatorLearner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.labels.fit import LabelFit, MultinomialFit, OrdinalFit
from conformal_stats.core.penalties import Grouping, with_dummies
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError


@LEARNERS.register
class LabelLearner(Learner):
    name = "multinomial and ordinal"
    is_likelihood = True
    precedence = 2

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.family.fit_is_label and not request.has("learner")

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> LabelFit:
        family = self.family
        if family.is_ordered:
            return OrdinalFit.learn(rows, y, family)
        if rows.offset is not None:
            raise ConformalError(
                f"The {family.name} family has one linear predictor for each label, and no place "
                "for an offset. Make it a predictor."
            )
        return MultinomialFit.learn(rows, y, family)

    def refit(self, fit: LabelFit, rows: Rows, y: Floats, key: int) -> LabelFit:
        return fit.learn(rows, y, self.family, near=fit)

    def cautions(self, fit: LabelFit, response: str) -> list[str]:
        if fit.is_separated or not fit.converged:
            return [
                f"The predictors rule out a label of {response!r} in some rows, which is called "
                "separation. The sets hold, but some coefficients are infinite in theory: merge "
                "rare levels or labels, or drop a term."
            ]
        return []


@dataclass(frozen=True, eq=False)
class ClassifierFit(Fit):
    """A trained classifier, which gives the probability of each label."""

    estimator: Any
    family: Family
    groupings: list[Grouping]

    def mean(self, rows: Rows) -> Floats:
        probabilities = np.zeros((len(rows), int(self.family.highest) + 1))
        if len(rows):
            seen = np.asarray(self.estimator.classes_, dtype=np.intp)
            probabilities[:, seen] = self.estimator.predict_proba(_features(rows, self.groupings))
        return probabilities


def _features(rows: Rows, groupings: list[Grouping]) -> Floats:
    """A copy of the design, with any offset as one more column."""
    rows = with_dummies(rows, groupings)
    return np.array(rows.x) if rows.offset is None else np.column_stack([rows.x, rows.offset])


@LEARNERS.register
class ClassifierLearner(EstimatorLearner):
    name = "classifier"
    precedence = 2

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.family.fit_is_label and request.has("learner")

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> ClassifierFit:  # type: ignore[override]
        groupings = self.request.groupings
        if key in self.trained:
            return ClassifierFit(self.trained[key], self.family, groupings)
        estimator = self.request.get("learner")
        check_not_frozen(estimator)
        if not hasattr(estimator, "predict_proba"):
            raise ConformalError(
                f"The {self.family.name} family needs the probability of each label, and "
                f"{type(estimator).__name__} has no predict_proba. Use a classifier that has."
            )
        features = _features(rows, groupings)
        trained = train(estimator, features, y.astype(np.intp), rows.weights, self.request.seed)
        return ClassifierFit(trained, self.family, groupings)
