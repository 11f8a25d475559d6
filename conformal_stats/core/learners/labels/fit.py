"""Regression for labels: multinomial, and proportional odds for ordered ones.

Labels are coded 0, 1, and so on. One that the fitting rows lack gets probability 0.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.fit import Coefficients, Fit, Information, RowInformation
from conformal_stats.core.learners.labels import likelihoods as label_likelihoods
from conformal_stats.core.learners.labels.likelihoods import RIDGE, LabelLikelihood, softmax
from conformal_stats.core.linalg.basis import Basis, find_basis
from conformal_stats.core.linalg.newton import PenalisedPoint, newton
from conformal_stats.core.rows import Rows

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
    likelihood = label_likelihoods.MultinomialLikelihood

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
