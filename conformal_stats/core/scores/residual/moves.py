"""Jackknife+ atoms of a residual score, and bounds on how far they stray from the scores."""

from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints, row_lengths, thinned
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.drifting import DriftingAtoms
from conformal_stats.core.atoms.moving import products
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.leave_out.moves import LeaveOneOut
from conformal_stats.core.maps import LocationScale
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import MovedScores
from conformal_stats.core.scores.residual.model import ResidualModel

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
        positions = self.pool.positions[picks]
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
