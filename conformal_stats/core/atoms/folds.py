"""Atoms from several models: each fold's sorted scores, placed by the model fitted without it."""

from collections.abc import Callable
from functools import cached_property
from itertools import combinations

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks, progress
from conformal_stats.core.atoms import crps
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.atoms.moving import MovingAtoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.atoms.selection import SortedLists
from conformal_stats.core.rows import Rows

Locate = Callable[[int, Rows], tuple[Floats, Floats]]

# The most predictions, over rows and folds, that are held at once.
_HELD_CELLS = 12 * 10**6
_MOST_PAIRED_FOLDS = 30


def fold_atoms(
    centre: Floats, unit: Floats, pool: Pool, folds: Ints, locate: Locate, new: Rows
) -> Atoms:
    """`locate` gives a fold's means and units. `centre` and `unit` should lie among them."""

    def make(_: int, rows: Ints | slice) -> Atoms:
        return FoldAtoms(centre[rows], unit[rows], pool, folds, locate, new.take(rows))

    batch = _HELD_CELLS // max(len(pool.parts(folds)), 1)
    if len(new) <= batch:
        return make(0, slice(None))
    return GroupedAtoms(np.arange(len(new)) // batch, make, keep=False)


class FoldAtoms(MovingAtoms):
    def __init__(
        self, centre: Floats, unit: Floats, pool: Pool, folds: Ints, locate: Locate, new: Rows
    ) -> None:
        super().__init__(centre, unit, pool)
        self.parts, self._locate, self._new = pool.parts(folds), locate, new
        self._folds, self._keys = folds, np.array(list(self.parts), dtype=np.intp)

    @cached_property
    def traits(self) -> tuple[Floats, Floats]:  # type: ignore[override]
        """Each fold's mean and unit, a column each."""
        means, units = np.empty((2, len(self.parts), len(self.centre)))
        for column, fold in enumerate(self.parts):
            means[column], units[column] = self._locate(fold, self._new)
        return np.ascontiguousarray(means.T), np.ascontiguousarray(units.T)

    @cached_property
    def reach(self) -> Floats:  # type: ignore[override]
        means, units = self.traits
        reach = np.empty(len(means))
        for block in blocks(*means.shape):
            moved = np.abs(means[block] - self.centre[block, None])
            stretched = np.abs(units[block] - self.unit[block, None])
            reach[block] = np.maximum(moved, stretched).max(axis=1) / self.unit[block]
        return reach

    @cached_property
    def _shared_unit(self) -> bool:
        return bool((self.traits[1] == self.unit[:, None]).all())

    def _by_fold(self, rows: Ints | slice = slice(None)) -> list[FixedAtoms]:
        means, units = self.traits
        return [
            FixedAtoms(means[rows, column], units[rows, column], pool)
            for column, pool in enumerate(self.parts.values())
        ]

    def values(self, rows: Ints, picks: Ints, side: int, fold: int) -> Floats:
        columns = self._keys.searchsorted(self._folds[self.pool.positions[picks]])
        means, units = self.traits
        atoms = means[rows[:, 0]].take(columns, axis=1)
        unit = self.unit[rows] if self._shared_unit else units[rows[:, 0]].take(columns, axis=1)
        atoms += unit * self.pool.folded(fold, picks)
        return atoms

    def _count(self, rows: Ints, y: Floats, side: int) -> Ints:
        if self.count < 5 * len(self.parts):
            return self.count_all(rows, y, side)
        counts = np.zeros(y.shape, dtype=np.intp)
        for part in self._by_fold():
            counts += [part.below(rows, line, side) for line in y]
        return counts

    def average(self) -> Floats:
        return np.sum([part.average() * part.count for part in self._by_fold()], 0) / self.count

    def select(self, rows: Ints, picks: Ints, rank: int, k: int, side: int, fold: int) -> Floats:
        if len(picks) < 30 * len(self.parts):
            return super().select(rows, picks, rank, k, side, fold)
        lists = SortedLists([pool.ordered(fold) for pool in self.parts.values()], k)
        found, (means, units) = np.empty(len(rows)), self.traits
        for block in blocks(len(rows), 4 * len(self.parts), "Ranking"):
            found[block] = lists.kth(means[rows[block]], units[rows[block]])
        return found

    def quick_crps(self, y: Floats, lowest: float) -> Floats:
        """A pair of folds enters only by the gap of its means and the ratio of its units."""
        values = np.full(len(y), np.nan)
        if len(y) * self.count <= crps.EXACT_CELLS or len(self.parts) > _MOST_PAIRED_FOLDS:
            return values
        # Atoms under the support would have to be moved first.
        rows = np.flatnonzero(np.min([part.kth(1, 0, 0) for part in self._by_fold()], 0) >= lowest)
        parts = [(part, part.integrals()) for part in self._by_fold(rows)]
        allowed, total = crps.shortcut_allowance(self.pool.scores), np.zeros(len(rows))
        for part, sums in parts:
            distance = sums.distance(part.score_of(slice(None), y[rows]))
            total += part.unit * (distance * self.count - sums.spread())
        pairs = list(combinations(parts, 2))
        for (first, first_sums), (second, second_sums) in progress(pairs, len(pairs), "CRPS"):
            points = np.array([first.centre - second.centre, first.unit]) / second.unit
            distance = crps.cross_distance(first_sums, second_sums, points, allowed)
            total -= second.unit * distance * first.count * second.count
        values[rows] = total / self.count**2
        return values
