"""Scores that are a residual over a unit, with their jackknife+ atoms."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from conformal_stats.arrays import Floats, Ints, row_lengths, thinned
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.moving import DriftingAtoms, products
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.laws.base import floor_of_means
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.glm import LinearFit
from conformal_stats.core.learners.leave_out import LeaveOneOut
from conformal_stats.core.learners.likelihood import Likelihood, best_coordinates
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.maps import LocationScale
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import SCORES, Model, MovedScores, Score

# --------------------------------------------------------------------------------------------------
# Models for the spread of errors.

# Bounds on a spread, as a share of the typical one: some shapes run to 0 or overflow.
_LEAST = 1e-3
_MOST = 1e12
# For a level of n rows, the common spread counts as `_PRIOR_ROWS` / n further rows.
_PRIOR_ROWS = 30.0


@dataclass(frozen=True, eq=False)
class Spread:
    """The mean absolute error at x, as a multiple of `typical`."""

    model: LinearFit
    typical: float
    loss: float

    def at(self, rows: Rows) -> Floats:
        return self.typical * np.clip(self.model.mean(rows), _LEAST, _MOST)


def fit_spread(rows: Rows, errors: Floats, power: float = 0.0, *, shrink: bool = False) -> Spread:
    """Fit absolute errors by gamma regression, with spread^power linear in x (0: its log).

    If `shrink`, a spread that few rows inform stays near the common one.
    """
    sizes = np.abs(errors)
    typical = float(sizes.mean()) or 1.0
    sizes = np.maximum(sizes / typical, _LEAST)
    family = FAMILIES["gamma"]
    if power:
        family = replace(family, link="Power", link_parameter=power)
    basis = find_basis(rows.x)
    z = basis.whiten(rows.x)
    ridge: Floats | float = 0.0
    if shrink:
        ridge, rotation = np.linalg.eigh(_shrinkage(z, basis.leverages(z)))
        basis = replace(basis, transform=basis.transform @ rotation)
        z = z @ rotation
    problem = Likelihood(Rows(z, rows.offset), sizes, family, ridge)
    level = np.full(len(sizes), 1.0 if power else 0.0)
    start = basis.project(rows.x, level if rows.offset is None else level - rows.offset)
    coordinates, converged = best_coordinates(problem, start, tolerance=1e-5)
    model = LinearFit(basis, coordinates, family, converged)
    return Spread(model, typical, problem.loss(coordinates))


def _shrinkage(z: Floats, leverage: Floats) -> Floats:
    """The matrix of a penalty on each row's squared distance from the mean log spread.

    A row counts by its squared leverage. That holds back rare levels, whose residuals are few and
    too small, and leaves a trend along many rows almost free.
    """
    centred = z - z.mean(axis=0)
    return _PRIOR_ROWS * (centred.T * leverage**2) @ centred


# --------------------------------------------------------------------------------------------------
# The mean at x, and the unit in which a residual counts there.


@dataclass(frozen=True, eq=False)
class ResidualModel(Model):
    """Scores a response as (y − mean)/unit."""

    uses_variance: bool
    uses_weights: bool
    spread: Spread | None = None
    # The least mean that a count's variance is taken at.
    floor: float | None = None
    # Whether the unit holds the variance of unknown random effects.
    has_effects: bool = False

    @property
    def has_fixed_unit(self) -> bool:
        return not (self.uses_variance or self.has_effects) and self.spread is None

    def with_spread(self, spread: Spread | None) -> "ResidualModel":
        return replace(self, spread=spread)

    def floored(self, mean: Floats) -> Floats:
        return mean if self.floor is None else np.maximum(mean, self.floor)

    def variance(self, mean: Floats, dispersion: Floats | None = None) -> Floats:
        return self.fit.family.variance(self.floored(mean), dispersion)

    def unit(self, rows: Rows, mean: Floats, dispersion: Floats | None = None) -> Floats:
        if self.uses_variance:
            unit = np.sqrt(self.variance(mean, dispersion))
        else:
            unit = np.broadcast_to(1.0, len(rows))
        if self.uses_weights and rows.weights is not None:
            unit = unit / np.sqrt(rows.weights)
        if self.has_effects and (effects := self.fit.effect_variance(rows)) is not None:
            unit = np.sqrt(unit**2 + effects / self.fit.scale)
        if self.spread is not None:
            unit = unit * self.spread.at(spread_rows(rows))
        return unit

    def locate(self, rows: Rows) -> LocationScale:
        mean = self.fit.mean(rows)
        return LocationScale(mean, self.unit(rows, mean))


def spread_rows(rows: Rows) -> Rows:
    """The rows as the formula of `scale` sees them."""
    return Rows(rows.roles["spread_x"], rows.roles.get("spread_offset"))


# --------------------------------------------------------------------------------------------------
# Jackknife+ atoms of a residual score, and bounds on how far they stray from the scores.

# A move that changes a typical linear predictor by more than this gets no bound: under a
# curved link, one such row would loosen the bound for all the others.
_LONGEST_BOUNDED_MOVE = 0.25


class MovedResiduals(MovedScores):
    """`distances` measure how far each row's absence moves the fit, in whitened coordinates."""

    held: LocationScale

    def __init__(self, model: ResidualModel, left_out: LeaveOneOut, rows: Rows) -> None:
        self.model = model
        self.fit = left_out.fit
        self.moves = left_out.moves
        self.dispersion = left_out.dispersion
        family = self.fit.family
        # μ̂₋ᵢ(xᵢ). Row i's score is Rᵢ = (yᵢ − mean)/unit.
        mean = family.mean(left_out.eta)
        self.held = LocationScale(mean, model.unit(rows, mean, self.dispersion))

        self.distances = row_lengths(self.moves)
        typical_length = np.sqrt(max(self.fit.basis.rank, 1))
        if self.dispersion is not None:
            # Measure a change in dispersion by what it does to a typical variance.
            effect = mean / (1 + family.dispersion * mean)
            self.dispersion_weight = float(np.median(effect)) / typical_length + 1e-12
            change = np.abs(self.dispersion - family.dispersion) * self.dispersion_weight
            self.distances = np.maximum(self.distances, change)
        if not family.is_least_squares:
            large_eta = np.median(np.abs(left_out.eta)) if family.has_power_link else 1.0
            is_long = self.distances * typical_length > _LONGEST_BOUNDED_MOVE * large_eta
            self.longest = self.distances[~is_long].max(initial=0)
            self.distances[is_long] = np.inf

    @cached_property
    def balance(self) -> float:
        """The score at which a move typically changes an atom as much by unit as by mean."""
        family = self.fit.family
        sample = self.held[thinned(len(self.moves), 1000)]
        growth = np.abs(family.variance_slope(sample.fit)) / self.model.variance(sample.fit)
        rate = sample.unit * growth
        return float(np.clip(2 / (np.median(rate) + 1e-300), 1e-3, 1e3))

    def search_pool(self, pool: Pool) -> Pool:
        if not self.model.uses_variance:
            return pool.with_slack(self.distances)
        return pool.with_slack(self.distances * (self.balance + np.abs(pool.scores)))

    def atoms(self, new: Rows, scored: Pool, pool: Pool, own: float | Floats) -> Atoms:
        return ResidualAtoms(self, new, pool, own)


class ResidualAtoms(DriftingAtoms):
    """Atom i is the mean plus the unit times score i, both under the fit without row i."""

    def __init__(self, moved: MovedResiduals, new: Rows, pool: Pool, own: float | Floats) -> None:
        self.moved = moved
        self.family = moved.fit.family
        self.unit_moves = moved.model.uses_variance
        self.z = moved.fit.basis.whiten(new.matrix)
        self.eta = new.plus_offset(self.z @ moved.fit.coordinates)
        mean = self.family.mean(self.eta)
        self.unit = moved.model.unit(new, mean)
        super().__init__(LocationScale(mean, self.unit), pool, own)
        self.is_linear = self.family.is_least_squares
        self.determinants = (self.eta, self.unit, self.z)
        if self.unit_moves:
            self.weighting = self.unit / np.sqrt(moved.model.variance(mean))
        with np.errstate(over="ignore", invalid="ignore"):
            self.reach = self._reach(row_lengths(self.z))

    def _reach(self, length: Floats) -> Floats:
        """Bound, per unit of move, the change in the mean and in the unit of the score."""
        if self.is_linear:
            return length / self.unit
        moved = self.moved
        family = self.family
        low = self.eta - length * moved.longest
        high = self.eta + length * moved.longest
        # The slope of every link is monotone, or peaks at 0.
        points = [high] if family.link == "Log" else [low, high, np.clip(0, low, high)]
        rate = length * np.max([np.abs(family.slope(eta)) for eta in points], axis=0)
        if not self.unit_moves:
            return rate / self.unit
        means = family.mean(low), family.mean(high)
        growth = rate * np.maximum(*(np.abs(family.variance_slope(mean)) for mean in means))
        if moved.dispersion is not None:
            growth += moved.model.floored(np.maximum(*means)) ** 2 / moved.dispersion_weight
        growth /= moved.model.variance(self.centre)
        # |√(1 + x) − 1| is at most |x|/(1 + √(1 − |x|)).
        growth /= 1 + np.sqrt(np.fmax(1 - growth * moved.longest, 0))
        return np.maximum(rate / self.unit / moved.balance, growth)

    def values(self, rows: Ints, picks: Ints, side: Side, sign: Sign) -> Floats:
        """aᵢ = μ̂₋ᵢ(x) + Rᵢ, where Rᵢ is in the unit of the new row."""
        positions = self.pool.positions[picks]
        # The linear predictor of μ̂₋ᵢ(x): that of the full fit, and row i's move.
        eta = products(self.z, rows, self.moved.moves, positions)
        eta += self.eta[rows]
        atoms = self.family.mean(eta)
        atoms += self._units(rows, positions, atoms) * self.pool.signed(sign, picks)
        return atoms

    def _units(self, rows: Ints, positions: Ints, means: Floats) -> Floats:
        if self.unit_moves:
            dispersion = None if self.moved.dispersion is None else self.moved.dispersion[positions]
            units = self.moved.model.variance(means, dispersion)
            np.sqrt(units, out=units)
            units *= self.weighting[rows]
            return units
        return self.unit[rows]

    def drift(self) -> tuple[Floats, Floats]:
        moves = self.moved.moves.take(self.pool.positions, axis=0)
        slope = self.family.slope(self.eta)
        of_mean = self.z * (slope / self.unit)[:, None]
        if not self.unit_moves:
            return moves, of_mean
        growth = self.family.variance_slope(self.centre) / self.family.variance(self.centre)
        growth *= self.moved.model.floored(self.centre) == self.centre
        of_unit = self.z * (slope * growth / 2)[:, None]
        return np.hstack([moves, moves * self.pool.scores[:, None]]), np.hstack([of_mean, of_unit])


# --------------------------------------------------------------------------------------------------
# Scores that are a residual over a unit: the plain one, and Pearson's.
#
# References
# ----------
# Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-free predictive inference for
# regression", Journal of the American Statistical Association 113.


@SCORES.register
@dataclass(frozen=True, eq=False)
class Residual(Score):
    """The response less its fitted mean, over the spread that `scale` gives.

    `spreads` holds, by key, those that need no learning again.
    """

    spreads: Mapping[int, Spread | None] = field(default_factory=dict)

    name = "residual"
    arguments = ("scale",)
    uses_variance = False
    uses_weights: ClassVar[bool] = False

    @property
    def follows_moves(self) -> bool:
        return not self.request.has("scale")

    def learn(self, learner: Learner, fit: Fit, sample: Sample, key: int = MAIN) -> ResidualModel:
        plain = ResidualModel(fit, self.uses_variance and fit.family.power > 0, self.uses_weights)
        if self.uses_variance and self.request.groupings:
            plain = replace(plain, has_effects=True)
        if plain.uses_variance and fit.family.is_count:
            floor = floor_of_means(sample.rows.width, len(sample.y))
            plain = replace(plain, floor=float(floor))
        if key in self.spreads:
            return plain.with_spread(self.spreads[key])
        if not self.request.has("scale") or "spread_x" not in sample.rows.roles:
            return plain
        errors = plain.locate(sample.rows).score(sample.y)
        spread = fit_spread(spread_rows(sample.rows), errors, shrink=True)
        return plain.with_spread(spread)

    def follow(
        self, model: ResidualModel, moves: LeaveOneOut, rows: Rows, y: Floats
    ) -> MovedScores:
        if model.floor is not None:
            model = replace(model, floor=float(floor_of_means(rows.width, len(y) - 1)))
        return MovedResiduals(model, moves, rows)


@SCORES.register
class Pearson(Residual):
    """The residual over the standard deviation that the family and the weights imply."""

    name = "pearson"
    uses_variance = True
    uses_weights = True
