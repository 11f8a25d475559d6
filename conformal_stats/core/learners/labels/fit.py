"""Regression for labels: multinomial, and proportional odds for ordered ones.

Labels are coded 0, 1, and so on. One that the fitting rows lack gets probability 0.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.estimators.fit import check_not_frozen, train
from conformal_stats.core.learners.estimators.learner import EstimatorLearner
from conformal_stats.core.learners.labels import likelihoods as label_likelihoods
from conformal_stats.core.learners.labels.likelihoods import LabelLikelihood, softmax
from conformal_stats.core.learners.labels.newton import maximise
from conformal_stats.core.linalg.basis import Basis, find_basis
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError

# With less information than this per row in some direction, only the ridge keeps a fit finite.
_SEPARATED = 1e-8


@dataclass(frozen=True, eq=False)
class LabelFit(ABC):
    """A fitted model of the probabilities of the labels `seen` in its rows."""

    basis: Basis
    parameters: Floats
    seen: Ints
    family: Family
    converged: bool
    is_separated: bool

    likelihood: ClassVar[type[LabelLikelihood]]
    magnitude: ClassVar[float] = 0.0

    @classmethod
    def learn(cls, rows: Rows, y: Floats, family: Family, near: Self | None = None) -> Self:
        """Fit by maximum likelihood. `near` is a fit to more rows, to be updated instead."""
        basis = find_basis(cls.design(rows))
        seen = np.flatnonzero(np.bincount(y.astype(np.intp)))
        problem = cls.likelihood(
            cls.whiten(basis, rows), seen.searchsorted(y), len(seen), rows.offset
        )
        if near is None:
            start = problem.start()
        else:
            start = near.restated(rows, problem.z, near.seen.searchsorted(seen))
        optimum = maximise(problem, start)
        # Only the fit to all rows is warned of.
        is_separated = near is None and _is_separated(problem, optimum.parameters)
        return cls(basis, optimum.parameters, seen, family, optimum.converged, is_separated)

    @staticmethod
    def design(rows: Rows) -> Floats:
        return rows.x

    @classmethod
    def whiten(cls, basis: Basis, rows: Rows) -> Floats:
        return basis.whiten(cls.design(rows))

    @abstractmethod
    def probabilities(self, rows: Rows) -> Floats:
        """By row, and by label seen."""

    @abstractmethod
    def restated(self, rows: Rows, z: Floats, kept: Ints) -> Floats:
        """Its parameters for another whitened design of some rows, and for some of its labels."""

    @property
    def kept(self) -> Ints:
        """The columns of the design that have coefficients."""
        return self.basis.kept

    def mean(self, rows: Rows) -> Floats:
        """The probability of each label in each row."""
        probabilities = np.zeros((len(rows), int(self.family.highest) + 1))
        probabilities[:, self.seen] = self.probabilities(rows)
        return probabilities


def _is_separated(problem: LabelLikelihood, parameters: Floats) -> bool:
    information = np.linalg.eigvalsh(problem.information(parameters))
    return bool((information < _SEPARATED * len(problem.codes)).any())


class MultinomialFit(LabelFit):
    likelihood = label_likelihoods.MultinomialLikelihood

    @property
    def _coordinates(self) -> Floats:
        return self.parameters.reshape(len(self.seen) - 1, self.basis.rank)

    @property
    def coefficients(self) -> Floats:
        """By kept column, and by each label seen after the first: its log odds against that."""
        return self.basis.to_coefficients() @ self._coordinates.T

    def _log_odds(self, rows: Rows) -> Floats:
        return self._coordinates @ self.whiten(self.basis, rows).T

    def probabilities(self, rows: Rows) -> Floats:
        return softmax(self._log_odds(rows))[0].T

    def restated(self, rows: Rows, z: Floats, kept: Ints) -> Floats:
        coordinates = np.vstack([np.zeros(z.shape[1]), self._log_odds(rows) @ z / len(z)])
        return (coordinates[kept[1:]] - coordinates[kept[0]]).ravel()


class OrdinalFit(LabelFit):
    """The cuts take the place of an intercept, so the design is centred and has none."""

    likelihood = label_likelihoods.ProportionalOddsLikelihood

    @staticmethod
    def design(rows: Rows) -> Floats:
        return np.column_stack([np.ones(len(rows)), rows.x])

    @classmethod
    def whiten(cls, basis: Basis, rows: Rows) -> Floats:
        return super().whiten(basis, rows)[:, 1:]

    @property
    def cuts(self) -> Floats:
        return self.parameters[: len(self.seen) - 1]

    @property
    def kept(self) -> Ints:
        return self.basis.kept[1:] - 1

    @property
    def _with_intercept(self) -> Floats:
        return self.basis.to_coefficients()[:, 1:] @ self.parameters[len(self.cuts) :]

    @property
    def coefficients(self) -> Floats:
        """The slopes of the kept columns."""
        return self._with_intercept[1:]

    @property
    def thresholds(self) -> Floats:
        """The cuts between the labels seen, where all predictors are 0."""
        return self.cuts - self._with_intercept[0]

    def _effects(self, rows: Rows) -> Floats:
        return self.whiten(self.basis, rows) @ self.parameters[len(self.cuts) :]

    def probabilities(self, rows: Rows) -> Floats:
        from scipy.special import expit

        cuts = np.concatenate([[-np.inf], self.cuts, [np.inf]])
        gaps = cuts - rows.plus_offset(self._effects(rows))[:, None]
        # A difference of two cumulative probabilities would lose the digits of a small one.
        return expit(gaps[:, 1:]) * expit(-gaps[:, :-1]) * -np.expm1(-np.diff(cuts))

    def restated(self, rows: Rows, z: Floats, kept: Ints) -> Floats:
        effects = self._effects(rows)
        return np.append(self.cuts[kept[:-1]] - effects.mean(), effects @ z / len(z))


@LEARNERS.register
class LabelLearner(Learner):
    name = "multinomial and ordinal"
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
class ClassifierFit:
    """A trained classifier, which gives the probability of each label."""

    estimator: Any
    family: Family
    magnitude: ClassVar[float] = 0.0

    def mean(self, rows: Rows) -> Floats:
        probabilities = np.zeros((len(rows), int(self.family.highest) + 1))
        if len(rows):
            seen = np.asarray(self.estimator.classes_, dtype=np.intp)
            probabilities[:, seen] = self.estimator.predict_proba(_features(rows))
        return probabilities


def _features(rows: Rows) -> Floats:
    """A copy of the design, with any offset as one more column."""
    return np.array(rows.x) if rows.offset is None else np.column_stack([rows.x, rows.offset])


@LEARNERS.register
class ClassifierLearner(EstimatorLearner):
    name = "classifier"
    precedence = 2

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.family.fit_is_label and request.has("learner")

    def fit(self, rows: Rows, y: Floats, key: int = MAIN) -> ClassifierFit:  # type: ignore[override]
        if key in self.trained:
            return ClassifierFit(self.trained[key], self.family)
        estimator = self.request.get("learner")
        check_not_frozen(estimator)
        if not hasattr(estimator, "predict_proba"):
            raise ConformalError(
                f"The {self.family.name} family needs the probability of each label, and "
                f"{type(estimator).__name__} has no predict_proba. Use a classifier that has."
            )
        trained = train(estimator, _features(rows), y.astype(np.intp), None, self.request.seed)
        return ClassifierFit(trained, self.family)
