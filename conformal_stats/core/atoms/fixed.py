"""Atoms that keep the order of the scores: centre + unit · score."""

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.base import EqualAtoms
from conformal_stats.core.atoms.crps import Integrals
from conformal_stats.core.atoms.pool import Pool, rank_among


class FixedAtoms(EqualAtoms):
    """The atoms of split conformal prediction: sort once, then search."""

    def __init__(self, centre: Floats, unit: Floats, pool: Pool) -> None:
        self.centre, self.unit, self.pool, self.count = centre, unit, pool, len(pool)

    def kth(self, k: int, side: int, fold: int) -> Floats:
        return self.centre + self.unit * self.pool.ordered(fold)[k - 1]

    def score_of(self, rows: Ints | slice, y: Floats | float) -> Floats:
        with np.errstate(over="ignore"):
            return (y - self.centre[rows]) / self.unit[rows]

    def below(self, rows: Ints, y: Floats, side: int) -> Floats:
        return rank_among(self.pool.ordered(), self.score_of(rows, y))

    def matrix(self, rows: Ints) -> Floats:
        return self.centre[rows, None] + self.unit[rows, None] * self.pool.scores

    def average(self) -> Floats:
        return self.centre + self.unit * self.pool.scores.mean()

    def integrals(self) -> Integrals:
        return Integrals(self.pool.ordered())

    def floor(self, lowest: float) -> Floats | None:
        return self.score_of(slice(None), lowest) if lowest > -np.inf else None

    def quick_crps(self, y: Floats, lowest: float) -> Floats:
        sums, floor = self.integrals(), self.floor(lowest)
        distance = sums.distance(self.score_of(slice(None), y), floor)
        return self.unit * (distance / sums.total - sums.spread(floor) / sums.total**2)


class HeldOutAtoms(FixedAtoms):
    """The atoms of the calibration rows themselves: each sees all scores but its own."""

    def __init__(self, centre: Floats, unit: Floats, pool: Pool) -> None:
        super().__init__(centre, unit, pool)
        self.count = len(pool) - 1

    def kth(self, k: int, side: int, fold: int) -> Floats:
        first, second = self.pool.ordered(fold)[k - 1 : k + 1]
        return self.centre + self.unit * np.where(self.pool.folded(fold) <= first, second, first)

    def below(self, rows: Ints, y: Floats, side: int) -> Floats:
        return super().below(rows, y, side) - (self.pool.scores[rows] < self.score_of(rows, y))

    def matrix(self, rows: Ints) -> Floats:
        others = np.arange(len(self.pool)) != rows[:, None]
        return super().matrix(rows)[others].reshape(len(rows), self.count)

    def quick_crps(self, y: Floats, lowest: float) -> Floats:
        sums, floor, t = self.integrals(), self.floor(lowest), self.score_of(slice(None), y)
        own = self.pool.scores if floor is None else np.maximum(self.pool.scores, floor)
        distance = sums.distance(t, floor) - np.abs(own - t)
        spread = sums.spread(floor) - sums.distance(own, floor)
        return self.unit * (distance / self.count - spread / self.count**2)
