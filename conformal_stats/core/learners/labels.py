"""Multinomial and proportional-odds regression, and classifiers, for a response of labels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks
from conformal_stats.choices import Choice
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.estimators import EstimatorLearner, check_not_frozen, train
from conformal_stats.core.learners.fit import Coefficients, Fit, Information, RowInformation
from conformal_stats.core.linalg.basis import Basis, find_basis
from conformal_stats.core.linalg.newton import PenalisedPoint, Slope, newton
from conformal_stats.core.request import Grouping, with_dummies
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError
from conformal_stats.matrices import weighted_gram

# --------------------------------------------------------------------------------------------------
# The likelihoods of multinomial and proportional-odds regression.

# This ridge on whitened coordinates keeps a separated fit finite, and no other fit notices.
RIDGE = 1e-9


@dataclass(frozen=True, eq=False)
class LabelLikelihood(ABC):
    """The likelihood of `codes`, which take every value under `count`, on a whitened design."""

    z: Floats
    codes: Ints
    count: int
    weights: Floats
    offset: Floats | None = None

    @property
    def size(self) -> int:
        return len(self.codes)

    @abstractmethod
    def slope(self, parameters: Floats) -> Slope: ...

    @abstractmethod
    def information(self, parameters: Floats) -> Floats:
        """Minus the Hessian of the log likelihood."""

    @abstractmethod
    def slopes_by_label(self, parameters: Floats) -> tuple[Floats, Floats]:
        """By row and label: the probability, and the gradient of its log."""

    @abstractmethod
    def constant_fit(self) -> Floats:
        """Parameters that give every row about the same probabilities."""


class MultinomialLikelihood(LabelLikelihood):
    """The parameters are the coordinates of each label's log odds against the first."""

    @cached_property
    def _weighted_z(self) -> Floats:
        return self.z * self.weights[:, None]

    @cached_property
    def _sums(self) -> Floats:
        return (self.codes == np.arange(1, self.count)[:, None]) @ self._weighted_z

    def _coordinates(self, parameters: Floats) -> Floats:
        return parameters.reshape(self.count - 1, self.z.shape[1])

    def slope(self, parameters: Floats) -> Slope:
        coordinates = self._coordinates(parameters)
        probabilities, log_totals = softmax(coordinates @ self.z.T)
        loss = log_totals @ self.weights - np.sum(coordinates * self._sums)
        return Slope(-float(loss), (self._sums - probabilities[1:] @ self._weighted_z).ravel())

    def information(self, parameters: Floats) -> Floats:
        probabilities = softmax(self._coordinates(parameters) @ self.z.T)[0][1:]
        width = self.z.shape[1]
        matrix = np.zeros((len(parameters), len(parameters)))
        for block in blocks(len(self.z), len(parameters)):
            z = self.z[block] * np.sqrt(self.weights[block, None])
            products = (probabilities.T[block, :, None] * z[:, None, :]).reshape(len(z), -1)
            matrix -= products.T @ products
        for label, chances in enumerate(probabilities):
            own = slice(label * width, (label + 1) * width)
            matrix[own, own] += weighted_gram(self.z, chances * self.weights)
        return matrix

    def slopes_by_label(self, parameters: Floats) -> tuple[Floats, Floats]:
        probabilities = softmax(self._coordinates(parameters) @ self.z.T)[0].T
        errors = np.eye(self.count)[:, 1:] - probabilities[:, None, 1:]
        slopes = errors[..., None] * self.z[:, None, None, :]
        return probabilities, slopes.reshape(len(self.z), self.count, -1)

    def constant_fit(self) -> Floats:
        log_counts = np.log(np.bincount(self.codes))
        return np.outer(log_counts[1:] - log_counts[0], self.z.mean(axis=0)).ravel()


class ProportionalOddsLikelihood(LabelLikelihood):
    """Pr(label ≤ k) is logistic in cut k − η. The parameters are the cuts, then η's coordinates."""

    def _cuts_and_eta(self, parameters: Floats) -> tuple[Floats, Floats]:
        cuts = np.concatenate([[-np.inf], parameters[: self.count - 1], [np.inf]])
        eta = self.z @ parameters[self.count - 1 :]
        if self.offset is not None:
            eta += self.offset
        return cuts, eta

    def _ends(self, parameters: Floats) -> tuple[Floats, Floats, Floats]:
        """The latent range of each row's label, and the width of each label's."""
        cuts, eta = self._cuts_and_eta(parameters)
        return cuts[self.codes] - eta, cuts[self.codes + 1] - eta, np.diff(cuts)

    def _by_label(self, values: Floats) -> Floats:
        return np.bincount(self.codes, values * self.weights, minlength=self.count)

    def slope(self, parameters: Floats) -> Slope:
        from scipy.special import expit, log_expit

        # A row's probability is expit(upper) · expit(−lower) · (1 − exp(−width)).
        lower, upper, widths = self._ends(parameters)
        sizes = np.bincount(self.codes, self.weights)
        loss = -(log_expit(upper) + log_expit(-lower)) @ self.weights
        loss -= sizes @ np.log(-np.expm1(-widths))
        by_upper = expit(-upper)
        by_lower = -expit(lower)
        by_width = sizes / np.expm1(widths)
        by_cut = self._by_label(by_upper)[:-1] + self._by_label(by_lower)[1:] - np.diff(by_width)
        by_eta = -(by_upper + by_lower) * self.weights
        return Slope(-float(loss), np.append(by_cut, by_eta @ self.z))

    def information(self, parameters: Floats) -> Floats:
        from scipy.special import expit

        lower, upper, widths = self._ends(parameters)
        at_lower = expit(lower) * expit(-lower)
        at_upper = expit(upper) * expit(-upper)
        with np.errstate(over="ignore"):
            by_width = np.bincount(self.codes, self.weights) / (2 * np.sinh(widths / 2)) ** 2
        steps = np.diff(np.eye(self.count + 1), axis=0)[:, 1:-1]
        among_cuts = np.diag(self._by_label(at_upper)[:-1] + self._by_label(at_lower)[1:])
        among_cuts += steps.T @ (by_width[:, None] * steps)
        across = np.zeros((self.count - 1, self.z.shape[1]))
        for index, column in enumerate(self.z.T):
            across[:, index] -= self._by_label(at_upper * column)[:-1]
            across[:, index] -= self._by_label(at_lower * column)[1:]
        among_slopes = weighted_gram(self.z, (at_lower + at_upper) * self.weights)
        return np.block([[among_cuts, across], [across.T, among_slopes]])

    def slopes_by_label(self, parameters: Floats) -> tuple[Floats, Floats]:
        from scipy.special import expit

        cuts, eta = self._cuts_and_eta(parameters)
        below = expit(cuts - eta[:, None])
        probabilities = np.maximum(np.diff(below), 1e-300)
        densities = below * (1 - below)
        signs = np.diff(np.eye(self.count + 1), axis=0)[:, 1:-1]
        by_cut = signs * densities[:, None, 1:-1]
        by_slope = -np.diff(densities)[..., None] * self.z[:, None, :]
        return probabilities, np.concatenate([by_cut, by_slope], axis=2) / probabilities[..., None]

    def constant_fit(self) -> Floats:
        below = np.bincount(self.codes).cumsum()[:-1]
        cuts = np.log(below / (len(self.codes) - below))
        if self.offset is not None:
            cuts += self.offset.mean()
        return np.append(cuts, np.zeros(self.z.shape[1]))


def softmax(log_odds: Floats) -> tuple[Floats, Floats]:
    """Probabilities by label and row, from log odds against a first label, and their log totals."""
    values = np.vstack([np.zeros(log_odds.shape[1]), log_odds])
    largest = values.max(axis=0)
    values -= largest
    np.exp(values, out=values)
    totals = values.sum(axis=0)
    values /= totals
    return values, largest + np.log(totals)


# --------------------------------------------------------------------------------------------------
# Regression for labels: multinomial, and proportional odds for ordered ones.
#
# Labels are coded 0, 1, and so on. One that the fitting rows lack gets probability 0.

# With less information than this per row in some direction, only the ridge keeps a fit finite.
_SEPARATED = 1e-8
_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class LabelFit(Fit):
    """A fitted model of the probabilities of the labels `seen` in its rows."""

    whitening: Basis
    parameters: Floats
    seen: Ints
    family: Family
    converged: bool
    is_separated: bool

    likelihood: ClassVar[type[LabelLikelihood]]

    @classmethod
    def learn(cls, rows: Rows, y: Floats, family: Family, near: Self | None = None) -> Self:
        """Fit by maximum likelihood. `near` is a fit to more rows, to be updated instead."""
        basis = find_basis(cls.design(rows))
        seen = np.flatnonzero(np.bincount(y.astype(np.intp)))
        problem = cls._problem(basis, seen, rows, y)
        if near is None:
            start = problem.constant_fit()
        else:
            start = near.restated(rows, problem.z, near.seen.searchsorted(seen))
        optimum, converged = newton(PenalisedPoint(problem, RIDGE, start), _TOLERANCE)
        # Only the fit to all rows is warned of.
        is_separated = near is None and _is_separated(problem, optimum.parameters)
        return cls(basis, optimum.parameters, seen, family, converged, is_separated)

    @classmethod
    def _problem(cls, basis: Basis, seen: Ints, rows: Rows, y: Floats) -> LabelLikelihood:
        z = cls.whiten(basis, rows)
        weights = rows.weighted(np.ones(len(y)))
        return cls.likelihood(z, seen.searchsorted(y), len(seen), weights, rows.offset)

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
        return self.whitening.kept

    def mean(self, rows: Rows) -> Floats:
        """The probability of each label in each row."""
        probabilities = np.zeros((len(rows), int(self.family.highest) + 1))
        probabilities[:, self.seen] = self.probabilities(rows)
        return probabilities

    @property
    @abstractmethod
    def to_coefficients(self) -> Floats:
        """The matrix that turns its parameters into coefficients in the user's units."""

    def information(self, rows: Rows, y: Floats) -> Information:
        """The observed one, as in R's `polr` and `multinom`."""
        problem = self._problem(self.whitening, self.seen, *self.family.as_glm(rows, y))
        weights = problem.weights[:, None]

        def by_row() -> RowInformation:
            probabilities, slopes = problem.slopes_by_label(self.parameters)
            roots = slopes * np.sqrt(probabilities * weights)[..., None]
            return RowInformation(slopes[np.arange(len(y)), problem.codes] * weights, roots)

        return Information.of(problem.information(self.parameters), self.to_coefficients, by_row)

    def deviance(self, rows: Rows, y: Floats) -> float:
        return -2 * self.log_likelihood(rows, y)

    def log_likelihood(self, rows: Rows, y: Floats) -> float:
        rows, y = self.family.as_glm(rows, y)
        chances = self.mean(rows)[np.arange(len(y)), y.astype(np.intp)]
        return float(rows.weighted(np.log(chances)).sum())


def _is_separated(problem: LabelLikelihood, parameters: Floats) -> bool:
    information = np.linalg.eigvalsh(problem.information(parameters))
    return bool((information < _SEPARATED * len(problem.codes)).any())


class MultinomialFit(LabelFit):
    likelihood = MultinomialLikelihood

    @property
    def _coordinates(self) -> Floats:
        return self.parameters.reshape(len(self.seen) - 1, self.whitening.rank)

    @property
    def to_coefficients(self) -> Floats:
        return np.kron(np.eye(len(self.seen) - 1), self.whitening.to_coefficients())

    @property
    def coefficients(self) -> Coefficients:
        """By each label seen after the first, and by kept column: the log odds against that."""
        columns = np.tile(self.kept, len(self.seen) - 1)
        return Coefficients(self.to_coefficients @ self.parameters, columns)

    def coefficient_names(self, columns: Sequence[str], labels: Any) -> list[Any]:
        return [(labels[code], columns[column]) for code in self.seen[1:] for column in self.kept]

    def explain_coefficients(self, labels: Any) -> str:
        return f"The coefficients give each label's log odds against {labels[self.seen[0]]!r}."

    def _log_odds(self, rows: Rows) -> Floats:
        return self._coordinates @ self.whiten(self.whitening, rows).T

    def probabilities(self, rows: Rows) -> Floats:
        return softmax(self._log_odds(rows))[0].T

    def restated(self, rows: Rows, z: Floats, kept: Ints) -> Floats:
        coordinates = np.vstack([np.zeros(z.shape[1]), self._log_odds(rows) @ z / len(z)])
        return (coordinates[kept[1:]] - coordinates[kept[0]]).ravel()


class OrdinalFit(LabelFit):
    """The cuts take the place of an intercept, so the design is centred and has none."""

    likelihood = ProportionalOddsLikelihood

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
        return self.whitening.kept[1:] - 1

    @property
    def to_coefficients(self) -> Floats:
        cuts = len(self.cuts)
        intercept, *slopes = self.whitening.to_coefficients()[:, 1:]
        matrix = np.zeros((len(self.parameters), len(self.parameters)))
        matrix[: len(slopes), cuts:] = np.reshape(slopes, (len(slopes), len(slopes)))
        matrix[len(slopes) :] = np.hstack([np.eye(cuts), np.tile(-intercept, (cuts, 1))])
        return matrix

    @property
    def coefficients(self) -> Coefficients:
        """The slopes of the kept columns, and then the cuts where all predictors are 0."""
        columns = np.append(self.kept, np.full(len(self.cuts), -1))
        return Coefficients(self.to_coefficients @ self.parameters, columns)

    def coefficient_names(self, columns: Sequence[str], labels: Any) -> list[Any]:
        cuts = [f"{labels[below]}|{labels[above]}" for below, above in pairwise(self.seen)]
        return [columns[column] for column in self.kept] + cuts

    def explain_coefficients(self, labels: Any) -> str:
        return (
            "A positive coefficient favours the later labels. The lines a|b are the thresholds "
            "between labels, as in R's polr."
        )

    def _effects(self, rows: Rows) -> Floats:
        return self.whiten(self.whitening, rows) @ self.parameters[len(self.cuts) :]

    def probabilities(self, rows: Rows) -> Floats:
        from scipy.special import expit

        cuts = np.concatenate([[-np.inf], self.cuts, [np.inf]])
        gaps = cuts - rows.plus_offset(self._effects(rows))[:, None]
        # A difference of two cumulative probabilities would lose the digits of a small one.
        return expit(gaps[:, 1:]) * expit(-gaps[:, :-1]) * -np.expm1(-np.diff(cuts))

    def restated(self, rows: Rows, z: Floats, kept: Ints) -> Floats:
        effects = self._effects(rows)
        return np.append(self.cuts[kept[:-1]] - effects.mean(), effects @ z / len(z))


# --------------------------------------------------------------------------------------------------
# The learners of a response with several labels: a regression, or a classifier.


@LEARNERS.register
class LabelLearner(Learner):
    name = "multinomial and ordinal"
    is_likelihood = True
    chosen_by = (Choice.SEVERAL_LABELS,)
    precedence = 2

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
    chosen_by = (Choice.SEVERAL_LABELS, Choice.LEARNER)
    precedence = 3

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
