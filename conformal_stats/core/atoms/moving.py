"""Atoms whose order changes with x, searched without the matrix of new rows by calibration rows.

In score units, atom i of a new row lies within reach(row) · slack(i) of score i. Only the few
atoms whose range meets the point of interest are computed, so the answers are exact.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, row_products
from conformal_stats.blocks import CELLS, blocks, members
from conformal_stats.core.atoms.base import PooledAtoms
from conformal_stats.core.atoms.pool import Window, by_magnitude
from conformal_stats.core.ranks import Side, Sign

# With more candidates than this the scores are probably tied, and so may the new rows be.
CROWDED = 128
# Rows share a window if the masses that they seek are within this many atoms of each other.
_ATOMS_PER_WINDOW = 16
_FEW_ROWS = 5000
# A class that spans this many powers of 2 holds every reach.
_ALL_POWERS = 2000


class MovingAtoms(PooledAtoms):
    """Atoms near where `map` would put the scores. A subclass says exactly where, in `values`."""

    reach: Floats
    # Arrays with one entry per new row, such that rows which agree in all have the same atoms.
    determinants: tuple[Floats, ...]

    @abstractmethod
    def values(self, rows: Ints, picks: Ints, side: Side, sign: Sign) -> Floats:
        """The atoms `picks` of the pool: a matrix for a column of `rows`, else pair by pair."""

    def matrix(self, rows: Ints, side: Side = Side.MIDDLE) -> Floats:
        return self.values(rows[:, None], np.arange(self.count), side, Sign.KEPT)

    def at(self, rows: Ints, picks: Ints) -> Floats:
        pairs = rows.repeat(picks.shape[1]), picks.ravel()
        return self.values(*pairs, Side.MIDDLE, Sign.KEPT).reshape(picks.shape)

    def first_past(self, mass: int | Floats, side: Side, sign: Sign) -> Floats:
        found = np.empty(len(self.centre))
        masses = np.full(len(found), mass)
        for rows, window in self.windows(mass, sign):
            if len(window.picks) > CROWDED and self._has_ties(rows):
                distinct, repeat = self._distinct(rows, masses)
                found[rows] = self.select(distinct, window, masses[distinct], side, sign)[repeat]
            else:
                found[rows] = self.select(rows, window, masses[rows], side, sign)
        return found

    @cached_property
    def _by_reach(self) -> list[tuple[float, Ints]]:
        """Among few rows, one wide window is cheaper than several narrow ones."""
        count = len(self.reach)
        if count * self.count <= CELLS // 8:
            return list(by_magnitude(self.reach, powers=_ALL_POWERS))
        return list(by_magnitude(self.reach, powers=2 if count <= _FEW_ROWS else 1))

    def windows(self, mass: int | Floats, sign: Sign) -> Iterator[tuple[Ints, Window]]:
        """Yield sets of rows, each with the atoms that can be its first past `mass`."""
        pool = self.pool
        if pool.masses is None:
            for reach, rows in self._by_reach:
                yield rows, pool.window(int(mass), sign, reach)
            return
        masses = np.broadcast_to(mass, len(self.centre))
        batches = (masses / (_ATOMS_PER_WINDOW * pool.total / len(pool))).astype(np.intp)
        shared = pool.whole_window()
        for reach, rows in self._by_reach:
            shared = pool.narrowed(shared, np.min(mass), np.max(mass), sign, reach)
            for _, batch in members(batches[rows]):
                sought = masses[rows[batch]]
                yield rows[batch], pool.narrowed(shared, sought.min(), sought.max(), sign, reach)

    def select(self, rows: Ints, window: Window, masses: Floats, side: Side, sign: Sign) -> Floats:
        """Compute a window's atoms, and find each row's first past its mass."""
        found = np.empty(len(rows))
        for block in blocks(len(rows), len(window.picks) + 8, "Ranking"):
            atoms = self.values(rows[block, None], window.picks, side, sign)
            if self.pool.masses is None:
                rank = int(masses[0] - window.mass_below)
                atoms.partition(rank, axis=1)
                found[block] = atoms[:, rank]
            else:
                remaining = masses[block] - window.mass_below
                found[block] = weighted_select(atoms, self.pool.masses[window.picks], remaining)
        return found

    def below(self, rows: Ints, y: Floats, side: Side = Side.MIDDLE) -> Floats:
        return self.masses_below(rows, y[None], side)[0]

    def straddle(self, rows: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        under, through = self.masses_below(rows, np.array([low, high]), Side.MIDDLE)
        return under, through

    def masses_below(self, rows: Ints, y: Floats, side: Side) -> Floats:
        """The mass below each line of `y`. Its lines are close, and in increasing order."""
        if len(rows) * self.count <= CELLS // 8:
            return self.count_all(rows, y, side)
        limits = self.map.rows(rows).threshold(y)
        thresholds = limits[0]
        order = np.argsort(thresholds)
        # Equal questions are neighbours now, and need one answer.
        is_tied = thresholds[order[1:]] == thresholds[order[:-1]]
        if is_tied.any():
            is_tied &= (y[:, order[1:]] == y[:, order[:-1]]).all(axis=0)
            is_tied = self._alike(rows[order[1:]], rows[order[:-1]], is_tied)
        is_fresh = np.append(True, ~is_tied)
        fresh = order[is_fresh]
        answers = np.empty((len(y), len(fresh)))
        for block in blocks(len(fresh), 32, "Counting"):
            asked = fresh[block]
            answers[:, block] = self._count_near(rows[asked], y[:, asked], limits[:, asked], side)
        masses = np.empty(y.shape)
        masses[:, order] = answers[:, np.cumsum(is_fresh) - 1]
        return masses

    def count_all(self, rows: Ints, y: Floats, side: Side) -> Floats:
        masses = np.empty(y.shape)
        for block in blocks(len(rows), self.count, "Counting"):
            is_below = self.matrix(rows[block], side) < y[:, block, None]
            if self.pool.masses is None:
                masses[:, block] = is_below.sum(axis=2)
            else:
                masses[:, block] = is_below @ self.pool.masses
        return masses

    def _count_near(self, rows: Ints, y: Floats, limits: Floats, side: Side) -> Floats:
        """In each class of atoms, only a run of scores around `limits`, those of y, is in doubt."""
        runs = self.pool.runs_in_doubt(limits[0], limits[-1], self.reach[rows])
        masses = np.tile(runs.mass_below, (len(y), 1))
        in_doubt = runs.lengths.sum(axis=1)

        crowded = in_doubt > (self.count / 10 if len(y) == 1 else 8 * CROWDED)
        if len(y) == 1 and crowded.any():
            masses[:, crowded] = self.count_all(rows[crowded], y[:, crowded], side)
        elif crowded.any():
            # Scores that tie between two values are in no doubt for either alone.
            each_line = zip(y[:, crowded], limits[:, crowded], strict=True)
            masses[:, crowded] = [
                self._count_near(rows[crowded], values[None], scores[None], side)[0]
                for values, scores in each_line
            ]
        in_doubt[crowded] = 0

        for asked in self._batches_in_doubt(in_doubt):
            picks = self.pool.picks_in(runs.starts[asked], runs.lengths[asked])
            counts = in_doubt[asked]
            lines = y[:, asked].repeat(counts, axis=1), limits[:, asked].repeat(counts, axis=1)
            weighed = self.lie_below(rows[asked].repeat(counts), picks, *lines, side)
            if self.pool.masses is not None:
                weighed = weighed * self.pool.masses[picks]
            firsts = counts.cumsum() - counts
            masses[:, asked] += np.add.reduceat(weighed, firsts, axis=1, dtype=float)
        return masses

    def _batches_in_doubt(self, lengths: Ints) -> list[Ints]:
        """Cut the rows that have atoms in doubt into batches that fit the cache."""
        doubtful = np.flatnonzero(lengths)
        if len(doubtful) == 0:
            return []
        pairs = 2 * CELLS // sum(values[0].size for values in self.determinants)
        cuts = np.flatnonzero(np.diff(lengths[doubtful].cumsum() // pairs)) + 1
        return np.split(doubtful, cuts)

    def lie_below(self, rows: Ints, picks: Ints, y: Floats, limits: Floats, side: Side) -> Mask:
        """Whether each row's atom is below each line of `y`, whose thresholds are `limits`."""
        return self.values(rows, picks, side, Sign.KEPT) < y

    def _has_ties(self, rows: Ints) -> bool:
        sample = self.centre[rows[:2000]]
        return len(np.unique(sample)) < len(sample)

    def _alike(self, rows: Ints, others: Ints, among: Mask) -> Mask:
        """Mark the pairs of new rows, `among` those marked, that have the same atoms."""
        alike = among.copy()
        pairs = np.flatnonzero(among)
        for values in self.determinants:
            differs = values.take(rows[pairs], axis=0) != values.take(others[pairs], axis=0)
            alike[pairs[np.nonzero(differs)[0]]] = False
        return alike

    def _distinct(self, rows: Ints, masses: Floats) -> tuple[Ints, Ints]:
        """Pick one of each set of rows with the same question, and say which stands for each."""
        order = np.lexsort((self.reach[rows], self.centre[rows]))
        ordered = rows[order]
        is_tied = (np.diff(self.centre[ordered]) == 0) & (np.diff(masses[ordered]) == 0)
        is_fresh = np.append(True, ~self._alike(ordered[1:], ordered[:-1], is_tied))
        repeat = np.empty(len(rows), dtype=np.intp)
        repeat[order] = np.cumsum(is_fresh) - 1
        return ordered[is_fresh], repeat


def weighted_select(atoms: Floats, masses: Floats, sought: Floats) -> Floats:
    """In each row of a matrix, the least atom at which the cumulative mass exceeds `sought`."""
    order = np.argsort(atoms, axis=1)
    cumulative = masses[order].cumsum(axis=1)
    ranks = np.count_nonzero(cumulative[:, :-1] <= sought[:, None], axis=1)
    each = np.arange(len(atoms))
    return atoms[each, order[each, ranks]]


def products(of_rows: Floats, rows: Ints, of_atoms: Floats, picks: Ints) -> Floats:
    """Dot products of rows with atoms, shaped as `MovingAtoms.values` asks."""
    left = of_rows.take(rows.ravel(), axis=0)
    right = of_atoms.take(picks, axis=0)
    return left @ right.T if rows.ndim == 2 else row_products(left, right)
