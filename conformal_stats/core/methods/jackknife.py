"""Jackknife+ for linear learners: each leave-one-out fit is a small move from the full one."""

from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.moving import MovingAtoms, products
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.leave_one_out import leave_one_out
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.model import MAIN, fit_model

# A move that changes a typical linear predictor by more than this gets no bound: under a
# curved link, one such row would loosen the bound for all the others.
_TAME_MOVE = 0.25


def lengths(matrix: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix))


class Jackknife(Calibration):
    def learn(self) -> None:
        self.models = {MAIN: fit_model(self.plan, self.rows, self.y)}
        assert isinstance(self.model.learner, LinearFit)
        self.fit, family = self.model.learner, self.model.learner.family
        left_out = leave_one_out(self.fit, self.rows, self.y, self.plan.family)
        self.moves, self.excess = left_out.moves, left_out.excess
        self.held_mean = family.mean(left_out.eta)
        self.held_unit = self.model.unit(self.rows, self.held_mean, self.excess)
        self.unit_moves = self.plan.score == "pearson" and family.power > 0

        self.distances = lengths(self.moves)
        typical_length = np.sqrt(max(self.fit.basis.rank, 1))
        if self.excess is not None:
            # Measure a change in dispersion by what it does to a typical variance.
            effect = self.held_mean / (1 + family.excess * self.held_mean)
            self.excess_weight = float(np.median(effect)) / typical_length + 1e-12
            change = np.abs(self.excess - family.excess) * self.excess_weight
            self.distances = np.maximum(self.distances, change)
        if not family.is_least_squares:
            grain = np.median(np.abs(left_out.eta)) if family.has_power_link else 1.0
            self.distances[self.distances * typical_length > _TAME_MOVE * grain] = np.inf
            self.longest = self.distances[np.isfinite(self.distances)].max(initial=0)

    def slack(self) -> Floats:
        return self.distances * (self.balance + np.abs(self.scores) if self.unit_moves else 1)

    @cached_property
    def balance(self) -> float:
        """The score at which a move typically changes an atom as much by unit as by mean."""
        family, sample = self.fit.family, slice(None, None, len(self.y) // 1000 + 1)
        mean = self.held_mean[sample]
        pace = self.held_unit[sample] * np.abs(family.variance_slope(mean)) / family.variance(mean)
        return float(np.clip(2 / (np.median(pace) + 1e-300), 1e-3, 1e3))

    def atoms_among(self, new: Rows, pool: Pool) -> Atoms:
        return JackknifeAtoms(self, new, pool)


class JackknifeAtoms(MovingAtoms):
    def __init__(self, method: Jackknife, new: Rows, pool: Pool) -> None:
        self.method, self.family = method, method.fit.family
        self.z = method.fit.basis.whiten(new.x)
        self.eta = new.plus_offset(self.z @ method.fit.coordinates)
        centre = self.family.mean(self.eta)
        super().__init__(centre, method.model.unit(new, centre), pool)
        self.is_linear = self.family.is_least_squares
        self.traits = (self.z, self.eta)
        if method.unit_moves:
            self.weighting = self.unit / np.sqrt(self.family.variance(centre))
        with np.errstate(over="ignore", invalid="ignore"):
            self.reach = self._reach(lengths(self.z))

    def _reach(self, length: Floats) -> Floats:
        """Bound, per unit of move, the change in the mean and in the unit of the score."""
        if self.is_linear:
            return length / self.unit
        method, family = self.method, self.family
        low, high = self.eta - length * method.longest, self.eta + length * method.longest
        # The slope of every link is monotone, or peaks at 0.
        points = [high] if family.link == "Log" else [low, high, np.clip(0, low, high)]
        pace = length * np.max([np.abs(family.slope(eta)) for eta in points], axis=0)
        if not method.unit_moves:
            return pace / self.unit
        ends = family.mean(low), family.mean(high)
        growth = pace * np.maximum(*(np.abs(family.variance_slope(mean)) for mean in ends))
        if method.excess is not None:
            growth += np.maximum(*ends) ** 2 / method.excess_weight
        growth /= family.variance(self.centre)
        # |√(1 + x) − 1| is at most |x|/(1 + √(1 − |x|)).
        growth /= 1 + np.sqrt(np.fmax(1 - growth * method.longest, 0))
        return np.maximum(pace / self.unit / method.balance, growth)

    def values(self, rows: Ints, picks: Ints, side: int, fold: int) -> Floats:
        method, positions = self.method, self.pool.positions[picks]
        atoms = products(self.z, rows, method.moves, positions)
        atoms += self.eta[rows]
        atoms = self.family.mean(atoms)
        unit: Floats | float
        if method.unit_moves:
            excess = None if method.excess is None else method.excess[positions]
            unit = np.sqrt(self.family.variance(atoms, excess)) * self.weighting[rows]
        else:
            # A stride of 0 marks a unit that is 1 in every row.
            unit = self.unit[rows] if self.unit.strides[0] else 1.0
        atoms += unit * self.pool.folded(fold, picks)
        return atoms

    def drift(self) -> tuple[Floats, Floats]:
        moves, slope = self.method.moves[self.pool.positions], self.family.slope(self.eta)
        of_mean = self.z * (slope / self.unit)[:, None]
        if not self.method.unit_moves:
            return moves, of_mean
        growth = self.family.variance_slope(self.centre) / self.family.variance(self.centre)
        of_unit = self.z * (slope * growth / 2)[:, None]
        return np.hstack([moves, moves * self.pool.scores[:, None]]), np.hstack([of_mean, of_unit])
