"""Atoms whose order changes with x, searched without the rows-by-n matrix.

In score units, atom i of a new row lies within reach(row) · slack(i) of score i. Only the few
atoms whose range meets the point of interest are computed, so the answers are exact.
"""

from abc import abstractmethod

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import CELLS, blocks
from conformal_stats.core.atoms.crps import EXACT_CELLS, shortcut_allowance
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.pool import rank_among, rungs

# With more candidates than this the scores are probably tied, and so may the new rows be.
_CROWDED = 128


class MovingAtoms(FixedAtoms):
    """Atoms near centre + unit · score. A method says exactly where, in `values`."""

    reach: Floats
    # Arrays with one row per new row that, with `centre` and `unit`, decide its atoms.
    traits: tuple[Floats, ...]
    is_linear = False

    @abstractmethod
    def values(self, rows: Ints, picks: Ints, side: int, fold: int) -> Floats:
        """The atoms `picks` of the pool: a matrix for a column of `rows`, else pair by pair."""

    def drift(self) -> tuple[Floats, Floats]:
        """U and V such that, to first order, atom i of row j is at score i + U[i] · V[j]."""
        raise NotImplementedError

    def matrix(self, rows: Ints, side: int = 0) -> Floats:
        return self.values(rows[:, None], np.arange(self.count), side, 0)

    def kth(self, k: int, side: int, fold: int) -> Floats:
        found = np.empty(len(self.centre))
        for reach, rows in rungs(self.reach):
            picks, rank = self.pool.window(k, fold, reach)
            sample = self.centre[rows[:2000]]
            tied = len(picks) > _CROWDED and len(np.unique(sample)) < len(sample)
            first, repeat = self._distinct(rows) if tied else (slice(None),) * 2
            found[rows] = self.select(rows[first], picks, rank, k, side, fold)[repeat]
        return found

    def select(self, rows: Ints, picks: Ints, rank: int, k: int, side: int, fold: int) -> Floats:
        """The k-th atom of all, which has `rank` among `picks`."""
        found = np.empty(len(rows))
        for block in blocks(len(rows), len(picks) + 8, "Ranking"):
            atoms = self.values(rows[block, None], picks, side, fold)
            atoms.partition(rank - 1, axis=1)
            found[block] = atoms[:, rank - 1]
        return found

    def below(self, rows: Ints, y: Floats, side: int) -> Floats:
        return self._count(rows, y[None], side)[0]

    def straddle(self, rows: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        under, through = self._count(rows, np.array([low, high]), 0)
        return under, through

    def _count(self, rows: Ints, y: Floats, side: int) -> Ints:
        """Count below each line of `y`. Its lines are close, and in increasing order."""
        if len(rows) * self.count <= CELLS // 8:
            return self.count_all(rows, y, side)
        t = self.score_of(rows, y[0])
        order = np.argsort(t)
        # Tied questions are neighbours now, and need one answer.
        fresh = np.append(True, t[order[1:]] != t[order[:-1]])
        if not fresh.all():
            fresh[1:] |= ~self._alike(rows[order[1:]], rows[order[:-1]], ~fresh[1:])
        first = order[fresh]
        answers, counts = np.empty((len(y), len(first)), dtype=np.intp), np.empty(y.shape, np.intp)
        for block in blocks(len(first), 32, "Counting"):
            answers[:, block] = self._count_near(rows[first[block]], y[:, first[block]], side)
        counts[:, order] = answers[:, np.cumsum(fresh) - 1]
        return counts

    def count_all(self, rows: Ints, y: Floats, side: int) -> Ints:
        counts = np.empty(y.shape, dtype=np.intp)
        for block in blocks(len(rows), self.count, "Counting"):
            counts[:, block] = (self.matrix(rows[block], side) < y[:, block, None]).sum(axis=2)
        return counts

    def _count_near(self, rows: Ints, y: Floats, side: int) -> Ints:
        """In each class of atoms, only a run of scores around y is in doubt."""
        reach, classes = np.fmin(self.reach[rows], 1e300) + 1e-300, self.pool.classes
        starts, runs = np.empty((2, len(classes), len(rows)), dtype=np.intp)
        low, high = self.score_of(rows, y[0]), self.score_of(rows, y[-1])
        with np.errstate(over="ignore", invalid="ignore"):
            for number, (slack, scores, _) in enumerate(classes):
                starts[number] = scores.searchsorted(np.fmax(low - reach * slack, -np.inf))
                runs[number] = scores.searchsorted(high + reach * slack, "right") - starts[number]
        counts = np.tile(starts.sum(axis=0), (len(y), 1))
        crowded = runs.sum(axis=0) > (self.count / 10 if len(y) == 1 else 8 * _CROWDED)
        if crowded.any():
            # Scores that tie between two values are in no doubt for either alone.
            count = self.count_all if len(y) == 1 else self._count_near
            counts[:, crowded] = [count(rows[crowded], line[None, crowded], side)[0] for line in y]
            runs[:, crowded] = 0
        pairs = 2 * CELLS // (sum(trait[0].size for trait in self.traits) + 1)
        for start, run, (_, _, places) in zip(starts, runs, classes, strict=True):
            doubtful = np.flatnonzero(run)
            cuts = np.flatnonzero(np.diff(run[doubtful].cumsum() // pairs)) + 1
            for asked in np.split(doubtful, cuts) if len(doubtful) else ():
                lengths = run[asked]
                firsts = lengths.cumsum() - lengths
                picks = places[np.arange(lengths.sum()) + np.repeat(start[asked] - firsts, lengths)]
                atoms = self.values(np.repeat(rows[asked], lengths), picks, side, 0)
                for line, found in zip(y, counts, strict=True):
                    under = atoms < np.repeat(line[asked], lengths)
                    found[asked] += np.add.reduceat(under, firsts, dtype=np.intp)
        return counts

    def _alike(self, rows: Ints, others: Ints, among: Floats) -> Floats:
        """Mark the pairs of new rows, `among` those marked, that have the same atoms."""
        alike, pairs = among.copy(), np.flatnonzero(among)
        rows, others = rows[pairs], others[pairs]
        for trait in (self.centre, self.unit, *self.traits):
            differences = np.nonzero(trait.take(rows, axis=0) != trait.take(others, axis=0))
            alike[pairs[differences[0]]] = False
        return alike

    def _distinct(self, rows: Ints) -> tuple[Ints, Ints]:
        """Pick one of each set of equal rows, and say which pick stands for each row."""
        order = np.lexsort((self.reach[rows], self.centre[rows]))
        tied = np.diff(self.centre[rows[order]]) == 0
        fresh = np.append(True, ~self._alike(rows[order[1:]], rows[order[:-1]], tied))
        repeat = np.empty(len(rows), dtype=np.intp)
        repeat[order] = np.cumsum(fresh) - 1
        return order[fresh], repeat

    def average(self) -> Floats:
        if not self.is_linear and len(self.centre) * self.count <= EXACT_CELLS // 10:
            return super(FixedAtoms, self).average()
        of_atoms, of_rows = self.drift()
        return super().average() + self.unit * (of_rows @ of_atoms.mean(axis=0))

    def quick_crps(self, y: Floats, lowest: float) -> Floats:
        """With the atoms left in their scores' order, the CRPS is linear in their drift."""
        if len(y) * self.count <= EXACT_CELLS:
            return np.full(len(y), np.nan)
        of_atoms, of_rows = self.drift()
        m, t, floor = self.count, self.score_of(slice(None), y), self.floor(lowest)
        descending = of_atoms[self.pool.order[::-1]]
        sums = np.zeros((m + 1, descending.shape[1]))

        def from_rank_of(scores: Floats) -> Floats:
            np.cumsum(descending, axis=0, out=sums[1:])
            return np.einsum("ij,ij->i", sums[m - rank_among(self.pool.ordered(), scores)], of_rows)

        change = from_rank_of(t)
        descending *= (np.arange(m, 0, -1)[:, None] - 0.5) / m
        change -= of_rows @ descending.sum(axis=0) if floor is None else from_rank_of(floor)
        values = super().quick_crps(y, lowest) + self.unit * change * 2 / m
        error = self._reordering_error([t] if floor is None else [t, floor])
        return np.where(error <= shortcut_allowance(self.pool.scores), values, np.nan)

    def _reordering_error(self, points: list[Floats]) -> Floats:
        """Bound what atoms add to the CRPS by passing each other, or one of `points`."""
        error, m = np.full(len(self.centre), np.inf), self.count
        for reach, rows in rungs(self.reach):
            if len(rows) < 20 or not np.isfinite(self.pool.slack).all():
                continue
            lower, upper = self.pool.limits(reach, self.pool.order)
            radius = (upper - lower) / 2
            by_lower, by_upper = np.argsort(lower), np.argsort(upper)
            starts, stops = lower[by_lower], upper[by_upper]
            neighbours = starts.searchsorted(upper, "right") - stops.searchsorted(lower) - 1
            error[rows] = radius @ neighbours / m**2
            begun, ended = (np.append(0, radius[by].cumsum()) for by in (by_lower, by_upper))
            for t in (point[rows] for point in points):
                error[rows] += (begun[rank_among(starts, t)] - ended[rank_among(stops, t)]) * 2 / m
        return error


def products(of_rows: Floats, rows: Ints, of_atoms: Floats, picks: Ints) -> Floats:
    """Dot products of rows with atoms, shaped as `MovingAtoms.values` asks."""
    left, right = of_rows.take(rows.ravel(), axis=0), of_atoms.take(picks, axis=0)
    return left @ right.T if rows.ndim == 2 else np.einsum("ij,ij->i", left, right)
