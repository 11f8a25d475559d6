"""Selection among several sorted lists of scores, which each row maps to responses its own way."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Sign

# Where masses are equal, a search ends once its atom is among the next few of each list.
_FEW = 5
_AIMS = 8
_DAMPING = 0.75
# A table for counting has this many cells for each entry of a list.
_CELLS_PER_ENTRY = 16
_MOST_CELLS = 1 << 14


class SortedLists:
    """The signed scores of some pools, each sorted.

    A search takes `maps` with a row for each new row and a column for each list. Its `low` counts,
    in the same shape, the entries known to precede the atom sought.
    """

    def __init__(self, pools: Sequence[Pool], sign: Sign) -> None:
        self.lists = [pool.ordered(sign) for pool in pools]
        self.sizes = np.array([len(pool) for pool in pools])
        # Infinite padding lets a window run past the end of its list.
        padding = np.full(_FEW, np.inf)
        self.padded = np.concatenate([np.append(scores, padding) for scores in self.lists])
        self.origins = np.cumsum(self.sizes + _FEW) - self.sizes - _FEW
        self.cumulative = None
        if pools[0].masses is not None:
            tables = [np.append(pool.cumulative(sign), padding[1:]) for pool in pools]
            self.cumulative = np.concatenate(tables)

    @cached_property
    def _pooled(self) -> Floats:
        return np.sort(np.concatenate(self.lists), kind="stable")

    def first_past(self, maps: ScoreMap, masses: Floats) -> Floats:
        """Each row's least atom at which the cumulative mass exceeds its entry of `masses`."""
        low = np.zeros((len(masses), len(self.lists)), dtype=np.intp, order="F")
        if self.cumulative is not None or maps.is_discrete:
            return self._quickselect(maps, masses, low, np.arange(len(masses)), near_enough=0)
        count = int(masses[0])
        missed = self._aim(maps, count, low) if count >= _FEW else np.arange(0)
        found = self._quickselect(maps, masses, low, missed, near_enough=_FEW)
        places = (low + self.origins).T
        # One of the next few entries of every list at a time, which keeps the vectors long.
        atoms = np.empty((_FEW, *places.shape))
        for ahead, entries in enumerate(atoms):
            entries[:] = maps.response(self.padded[ahead:].take(places).T).T
        atoms = atoms.reshape(-1, len(masses)).T.copy()
        atoms.sort(axis=1)
        is_open = np.isnan(found)
        ranks = np.where(is_open, count - low.sum(axis=1), 0)
        return np.where(is_open, atoms[np.arange(len(masses)), ranks], found)

    @cached_property
    def _table(self) -> Ints:
        """For each list and cell, the place in `padded` of its first entry from that cell on."""
        cells = np.arange(self._cell_count + 1)
        firsts = [self._cells(scores).searchsorted(cells) for scores in self.lists]
        return (np.array(firsts) + self.origins[:, None]).ravel()

    @property
    def _cell_count(self) -> int:
        return min(_CELLS_PER_ENTRY * int(self.sizes.max()), _MOST_CELLS)

    def _cells(self, scores: Floats) -> Ints:
        """Cut the range of all scores into equal cells, and say in which these fall."""
        least, most = self._pooled[[0, -1]]
        with np.errstate(over="ignore", invalid="ignore"):
            cells = (scores - least) * (self._cell_count / (most - least or 1.0))
        np.fmax(cells, 0, out=cells)
        return np.fmin(cells, self._cell_count, out=cells).astype(np.intp)

    def _count_by_table(self, thresholds: Floats) -> Ints:
        """As `_count`, by one look-up for all but the thresholds in crowded cells."""
        lines = thresholds.T
        cells = self._cells(lines)
        cells += np.arange(len(self.lists))[:, None] * (self._cell_count + 1)
        places = self._table.take(cells)
        places += self.padded.take(places) < lines
        counts = (places - self.origins[:, None]).T
        crowded = np.flatnonzero((self.padded.take(places) < lines).any(axis=0))
        counts[crowded] = self._count(thresholds[crowded])
        return counts

    def _count(self, thresholds: Floats, *, inclusive: bool = False) -> Ints:
        counts = np.empty(thresholds.shape, dtype=np.intp)
        for column, scores in enumerate(self.lists):
            line = thresholds[:, column]
            counts[:, column] = scores.searchsorted(line, "right" if inclusive else "left")
        return counts

    def _mass(self, counts: Ints) -> Floats:
        masses = counts if self.cumulative is None else self.cumulative[self.origins + counts]
        return masses.sum(axis=1)

    def _aim(self, maps: ScoreMap, count: int, low: Ints) -> Ints:
        """Where the lists overlap, Newton's method lands just short of `count`. Return misses."""
        near = self._pooled[max(count - 100, 0) : count + 100]
        guess = self._pooled[count]
        shares = self.sizes / self.sizes.sum()
        pivot = maps.response(guess) @ shares
        step = maps.response(guess + np.ptp(near) / len(near)) @ shares - pivot
        pivot -= step * _FEW / 2
        rows = np.arange(len(low))
        counter = self._count_by_table if low.size > 10 * self._cell_count else self._count
        for _ in range(_AIMS):
            counts = counter(maps.threshold(pivot[:, None]))
            short = count + 1 - counts.sum(axis=1)
            is_hit = (short >= 1) & (short <= _FEW)
            hits = np.flatnonzero(is_hit)
            low.T[:, rows[hits]] = counts.T.take(hits, axis=1)
            misses = np.flatnonzero(~is_hit)
            rows = rows[misses]
            if len(rows) == 0:
                break
            maps = maps.rows(misses)
            step = step[misses]
            pivot = pivot[misses] + step * (short[misses] - (_FEW + 1) / 2)
            # Full steps would go to and fro across a clump of entries.
            step *= _DAMPING
        return rows

    def _quickselect(
        self, maps: ScoreMap, masses: Floats, low: Ints, rows: Ints, *, near_enough: int
    ) -> Floats:
        """Pivot on entries of the lists, which ties and gaps cannot stall.

        A row is left as NaN once `low` is within `near_enough` of its mass.
        """
        found = np.full(len(masses), np.nan)
        high = np.empty_like(low)
        high[rows] = self.sizes
        attempt = 0
        while len(rows):
            attempt += 1
            start = low[rows]
            stop = high[rows]
            sought = masses[rows]
            each = np.arange(len(rows))
            widest = (stop - start).argmax(axis=1)
            width = (stop - start)[each, widest]
            passed = self._mass(start)
            share = (sought - passed - near_enough / 2) / (self._mass(stop) - passed)
            if attempt > 6 and attempt % 2:
                # Interpolation crawls when the lists lie far apart, so take turns with halving.
                share = 0.5
            place = start[each, widest] + np.clip(share * width, 0, width - 1).astype(np.intp)
            score = self.padded[self.origins[widest] + place]
            pivot = maps[rows, widest].response(score)
            under, through = self._around(maps[rows], pivot, widest, score)
            under = under.clip(start, stop)
            through = through.clip(start, stop)
            is_too_high = self._mass(under) > sought
            is_too_low = self._mass(through) <= sought
            high[rows[is_too_high]] = under[is_too_high]
            low[rows[is_too_low]] = through[is_too_low]
            is_hit = ~is_too_high & ~is_too_low
            found[rows[is_hit]] = pivot[is_hit]
            rows = rows[~is_hit & (sought - self._mass(low[rows]) >= near_enough)]
        return found

    def _around(
        self, maps: ScoreMap, pivot: Floats, source: Ints, score: Floats
    ) -> tuple[Ints, Ints]:
        """Count the entries under a pivot, and those up to it. It is `score` of list `source`."""
        own = np.arange(len(pivot)), source
        lower = maps.threshold(pivot[:, None])
        # Rounding must not part the pivot from its own score.
        if maps.is_discrete:
            upper = maps.threshold(pivot[:, None] + 0.5)
            lower[own] = np.minimum(lower[own], score)
            upper[own] = np.maximum(upper[own], score)
        else:
            lower[own] = score
            upper = lower
        return self._count(lower), self._count(upper, inclusive=True)
