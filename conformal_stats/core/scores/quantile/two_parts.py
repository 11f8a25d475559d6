"""The quantile score of amounts with zeros, whose working law is learned in two parts.

Tweedie's own chance of 0 follows from its dispersion, which heavy tails inflate. Here a binary
regression on the log mean gives that chance, and the amounts above 0 get a gamma law.

References
----------
Duan, Manning, Morris and Newhouse (1983), "A comparison of alternative models for the demand for
medical care", Journal of Business and Economic Statistics 1.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.laws.amounts import TwoPartLaw
from conformal_stats.core.laws.floor import floor_of_means
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.glm.fit import LinearFit
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.core.learners.glm.maximum import best_coordinates
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.linalg.newton import Curvature, Point, newton
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.quantile.model import QuantileModel

# Each term of the shape is kept above 0 as if by this many rows.
_BARRIER = 0.01
# Neither part of the law is ever less likely than this.
_LEAST_CHANCE = 1e-9


@dataclass(frozen=True, eq=False, kw_only=True)
class TwoPartModel(QuantileModel):
    """The gamma's shape is a + b · size. `limits` are those of the fitted rows' features."""

    chance_of_amount: LinearFit
    limits: tuple[Floats, Floats]
    shape_terms: tuple[float, float]

    def law_at(self, mean: Floats, rows: Rows) -> TwoPartLaw:
        features = _features(np.maximum(mean, self.floor), rows).clip(*self.limits)
        zero = np.clip(
            1 - self.chance_of_amount.mean(Rows(features)), _LEAST_CHANCE, 1 - _LEAST_CHANCE
        )
        sizes = _sizes(features, self.fit.family.power)
        constant, slope = self.shape_terms
        return TwoPartLaw(mean, floor=self.floor, zero=zero, shape=constant + slope * sizes)


def learn_two_parts(fit: Fit, mean: Floats, rows: Rows, y: Floats) -> TwoPartModel:
    is_amount = y > 0
    typical = y[is_amount].mean() if is_amount.any() else 1.0
    floor = typical * min(
        float(floor_of_means(rows.width, len(y))), max(is_amount.mean(), 0.01) / 10
    )
    features = _features(np.maximum(mean, floor), rows)
    sizes = _sizes(features, fit.family.power)
    # Half a row of each kind keeps the odds finite where one kind is missing.
    shares = (is_amount * len(y) + 0.5) / (len(y) + 1)
    model = TwoPartModel(
        fit=fit,
        floor=floor,
        dispersion=1.0,
        chance_of_amount=_fit_chance(features, shares),
        limits=(features.min(axis=0), features.max(axis=0)),
        shape_terms=(1.0, 0.0),
    )
    law = model.law_at(mean, rows)
    ratios = (y * (1 - law.zero) / law.mean)[is_amount]
    return replace(model, shape_terms=_fit_shape(ratios, sizes[is_amount], sizes.mean()))


def _sizes(features: Floats, power: float) -> Floats:
    """A multiple of the number of claims that Tweedie's law expects in each row."""
    return np.exp(features @ [0, 2 - power, 1])


def _features(mean: Floats, rows: Rows) -> Floats:
    weights = rows.weighted(np.ones(len(rows)))
    return np.column_stack([np.ones(len(rows)), np.log(mean), np.log(weights)])


def _fit_chance(features: Floats, shares: Floats) -> LinearFit:
    """Under Tweedie's law, the complementary log-log link makes it linear in the features."""
    family = replace(FAMILIES["binomial"], link="CLogLog")
    basis = find_basis(features)
    problem = Likelihood(Rows(basis.whiten(features)), shares, family)
    coordinates, converged = best_coordinates(problem, np.zeros(basis.rank))
    return LinearFit(basis, coordinates, family, converged)


@dataclass(frozen=True, eq=False)
class _ShapePoint(Point):
    """The likelihood of a gamma's shape, `x @ parameters`, given `counts` of rows at each x.

    `halves` are the sums of their half deviances, r − 1 − log r, for ratios r to the mean.
    """

    x: Floats
    counts: Floats
    halves: Floats
    parameters: Floats

    def moved(self, step: Floats) -> Self:
        return replace(self, parameters=self.parameters + step)

    @cached_property
    def _shapes(self) -> Floats:
        return self.x @ self.parameters

    @cached_property
    def loss(self) -> float:
        from scipy.special import gammaln

        shapes = self._shapes
        fit = self.counts @ (shapes * np.log(shapes) - shapes - gammaln(shapes))
        return float(self.halves @ shapes - fit - _BARRIER * np.log(self.parameters).sum())

    @cached_property
    def gradient(self) -> Floats:
        from scipy.special import digamma

        slopes = self.counts * (np.log(self._shapes) - digamma(self._shapes)) - self.halves
        return slopes @ self.x + _BARRIER * np.exp(-np.log(self.parameters))

    def curvature(self) -> Curvature:
        from scipy.special import polygamma

        weights = self.counts * (polygamma(1, self._shapes) - 1 / self._shapes)
        matrix = (self.x.T * weights) @ self.x + np.diag(_BARRIER / self.parameters**2)
        return Curvature(np.linalg.cholesky(matrix), total=self.counts.sum())

    def largest_change(self, other: Self) -> float:
        return float(np.abs(other.parameters / self.parameters - 1).max())


def _fit_shape(ratios: Floats, sizes: Floats, typical_size: float) -> tuple[float, float]:
    """By maximum likelihood. One more row, like an exponential's, keeps the shape finite."""
    halves = np.append(ratios - 1 - np.log(ratios), np.euler_gamma)
    distinct, codes = np.unique(np.append(sizes / typical_size, 1.0), return_inverse=True)
    x = np.column_stack([np.ones(len(distinct)), distinct])
    start = np.full(2, 0.25 / halves.mean())
    point, _ = newton(_ShapePoint(x, np.bincount(codes), np.bincount(codes, halves), start))
    constant, slope = point.parameters
    return constant, slope / typical_size
