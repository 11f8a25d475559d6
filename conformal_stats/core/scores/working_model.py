"""The working law around a fitted mean: its dispersion, or its two parts for amounts with zeros."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Ints, quadratic_forms, row_lengths
from conformal_stats.blocks import blocks
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.laws.base import Law, Moments, floor_of_means
from conformal_stats.core.laws.counts import TwoPartLaw
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.glm import LinearFit
from conformal_stats.core.learners.likelihood import Likelihood, best_coordinates
from conformal_stats.core.linalg.basis import Basis, find_basis
from conformal_stats.core.linalg.newton import Curvature, Point, newton
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import Model
from conformal_stats.core.scores.residual import spread_rows
from conformal_stats.errors import warn
from conformal_stats.matrices import (
    Matrix,
    SparseMatrix,
    lengths_of_rows,
    paired_products,
    products_with_rows,
    weighted_gram,
)

# --------------------------------------------------------------------------------------------------
# The dispersion of a working law: in all rows, without some of them, and along a formula.

# The error allowed in a leave-out dispersion, as a share of the rows' typical evidence for it.
TOLERANCE = 2e-7
# Up to this many pairs of a fit and a row, all sums are exact.
_FEW_PAIRS = 100_000
# A dispersion that follows a formula is drawn to the common one as if by this many rows.
_PRIOR_ROWS = 10.0
_MOST_LOG_RATIO = 7.0

# The moments of the fitted rows, which run along the last axis, at linear predictors.
MomentsAt = Callable[[Floats], Moments]


def _ratio(observed: Floats, per_unit: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(per_unit > 0, np.maximum(observed / per_unit, 0.0), 0.0)


def common_dispersion(moments: Moments) -> float:
    """The moment estimate, or 0 where the responses vary less than the simplest law's."""
    return float(_ratio(moments.observed.sum(), moments.per_unit.sum()))


def left_out_dispersions(
    moments_at: MomentsAt,
    z: Matrix,
    eta: Floats,
    moves: Floats,
    groups: Ints,
    eta_scale: Floats | float,
) -> Floats:
    """The common dispersion of each fit that leaves out a group of rows.

    Without group g, the linear predictors `eta` move by `z @ moves[g]`. `eta_scale` is the size of
    a change in them that is large. The sums over rows are expanded to second order in the move,
    and taken anew for the groups where the remainder may matter.
    """
    dispersions = np.zeros(len(moves))
    rough = np.arange(len(moves))
    with np.errstate(all="ignore"):
        if len(moves) * len(eta) > _FEW_PAIRS:
            dispersions, errors = _expand(moments_at, z, eta, moves, groups, eta_scale)
            rough = np.flatnonzero(~(errors <= TOLERANCE))
        for block in blocks(len(rough), 4 * len(eta), "Leaving out each row"):
            left_out = rough[block]
            moments = moments_at(eta + products_with_rows(z, moves[left_out]))
            kept = groups != left_out[:, None]
            observed = moments.observed.sum(axis=1, where=kept)
            dispersions[left_out] = _ratio(observed, moments.per_unit.sum(axis=1, where=kept))
    return dispersions


def _expand(
    moments_at: MomentsAt,
    z: Matrix,
    eta: Floats,
    moves: Floats,
    groups: Ints,
    eta_scale: Floats | float,
) -> tuple[Floats, Floats]:
    """The dispersions to second order, and a bound on their relative errors."""
    step = 2e-3 * eta_scale
    # Indexed by the offset from eta, the part of the ratio, and the row.
    values = np.array([moments_at(eta + offset * step) for offset in range(-2, 3)])
    first = (8 * (values[3] - values[1]) - (values[4] - values[0])) / (12 * step)
    second = (values[3] - 2 * values[2] + values[1]) / step**2
    third = (values[4] - 2 * values[3] + 2 * values[1] - values[0]) / (2 * step**3)

    # By Cauchy–Schwarz, no linear predictor changes by more than the product of two lengths.
    lengths = lengths_of_rows(z)
    move_lengths = row_lengths(moves)
    bend = np.abs(third[0] - common_dispersion(Moments(*values[2])) * third[1])
    *squares, cubes = _sums_of_squares(z, moves, [*second, bend * lengths])

    own_change = paired_products(z, moves, groups)
    own = values[2] + own_change * (first + own_change * second / 2)
    observed, per_unit = (
        values[2, part].sum()
        + moves @ (first[part] @ z)
        + squares[part] / 2
        - np.bincount(groups, own[part], minlength=len(moves))
        for part in range(2)
    )

    remainder = move_lengths * np.abs(cubes) / 6
    # The third derivative may grow along the move.
    remainder *= np.exp(move_lengths * np.sqrt(np.mean((lengths / eta_scale) ** 2)) * 3)
    evidence = np.abs(values[2, 0]).sum() * per_unit / values[2, 1].sum()
    return _ratio(observed, per_unit), np.where(remainder == 0, 0.0, remainder / np.abs(evidence))


def _sums_of_squares(z: Matrix, moves: Floats, weightings: list[Floats]) -> Floats:
    """Σ weight · (z @ move)², with a line for each weighting and an entry for each move."""
    sparse = z if isinstance(z, SparseMatrix) else None
    gram_of = partial(weighted_gram, z) if sparse is None else sparse.column_gram
    grams = [gram_of(weights) for weights in weightings]
    sums = np.empty((len(grams), len(moves)))
    for block in blocks(*moves.shape):
        slopes = moves[block] if sparse is None else sparse.to_columns(moves[block])
        sums[:, block] = [quadratic_forms(slopes, gram) for gram in grams]
    return sums


@dataclass(frozen=True, eq=False)
class DispersionTrend:
    """The dispersion at x as a multiple of the common one. Its log is linear in x."""

    basis: Basis
    coordinates: Floats

    def at(self, rows: Rows) -> Floats:
        log_ratio = rows.plus_offset(self.basis.combine(rows.x, self.coordinates))
        return np.exp(np.clip(log_ratio, -_MOST_LOG_RATIO, _MOST_LOG_RATIO))


@dataclass(frozen=True, eq=False)
class _TrendPoint(Point):
    """The moment equations are those of a Poisson regression, but `observed` may be negative."""

    z: Floats
    observed: Floats
    expected: Floats
    parameters: Floats

    def moved(self, step: Floats) -> Self:
        return replace(self, parameters=self.parameters + step)

    @cached_property
    def _fitted(self) -> Floats:
        return self.expected * np.exp(self.z @ self.parameters)

    @cached_property
    def loss(self) -> float:
        prior = _PRIOR_ROWS * self.parameters @ self.parameters / 2
        return float(self._fitted.sum() - self.observed @ self.z @ self.parameters + prior)

    @cached_property
    def gradient(self) -> Floats:
        return (self.observed - self._fitted) @ self.z - _PRIOR_ROWS * self.parameters

    def curvature(self) -> Curvature:
        matrix = weighted_gram(self.z, self._fitted) + _PRIOR_ROWS * np.eye(len(self.parameters))
        return Curvature(np.linalg.cholesky(matrix), total=len(self.z))


def fit_trend(rows: Rows, moments: Moments, common: float) -> DispersionTrend:
    """Solve the moment equation along each column of a design, with a ridge toward `common`."""
    basis = find_basis(rows.x)
    flat = np.zeros(basis.rank)
    unit = common * moments.per_unit.mean()
    if unit <= 0:
        return DispersionTrend(basis, flat)
    expected = common * moments.per_unit / unit * np.exp(rows.plus_offset(np.zeros(len(rows))))
    start = _TrendPoint(basis.whiten(rows.x), moments.observed / unit, expected, flat)
    point, converged = newton(start)
    if not converged:
        warn("The dispersion along `scale` did not converge. The intervals hold, but may be wide.")
    return DispersionTrend(basis, point.parameters)


# --------------------------------------------------------------------------------------------------
# A fitted mean, with the working law that was learned around it.


@dataclass(frozen=True, eq=False)
class QuantileModel(Model):
    """`dispersion` is that of the working law, and `trend` its course along `scale`."""

    floor: Floats | float
    dispersion: float = 0.0
    trend: DispersionTrend | None = None

    def law_at(self, mean: Floats, rows: Rows) -> Law:
        """The law around any means, as yet with no dispersion."""
        return replace(self.fit.family.working_law(mean, rows), floor=self.floor)

    def locate(self, rows: Rows) -> Law:
        return self.dispersed(self.law_at(self.fit.mean(rows), rows), rows)

    def dispersed(self, law: Law, rows: Rows) -> Law:
        trend = 1.0 if self.trend is None else self.trend.at(spread_rows(rows))
        law = replace(law, dispersion=self.dispersion * trend)
        effects = self.fit.effect_variance(rows)
        return law if effects is None else law.widened(effects)


# --------------------------------------------------------------------------------------------------
# The quantile score of amounts with zeros, whose working law is learned in two parts.
#
# Tweedie's own chance of 0 follows from its dispersion, which heavy tails inflate. Here a binary
# regression on the log mean gives that chance, and the amounts above 0 get a gamma law.
#
# References
# ----------
# Duan, Manning, Morris and Newhouse (1983), "A comparison of alternative models for the demand for
# medical care", Journal of Business and Economic Statistics 1.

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
