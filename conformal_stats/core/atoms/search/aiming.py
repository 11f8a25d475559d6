"""A quick search among sorted lists, for scores of equal mass that seldom tie.

Newton's method aims at a response that has about the right number of atoms below it. The atom
sought is then one of the four around that cut. The aim may be rough, as the atoms themselves show
whether it was good enough.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.search.selection import SortedLists
from conformal_stats.core.maps import ScoreMap

# Counts, or estimates, how many entries of each list lie under its column of thresholds.
ListCounter = Callable[[Floats], Ints]

_MOST_AIMS = 10
# Steps shrink by this factor, as full ones would go to and fro across a clump of entries.
_DAMPING = 0.75
# A cut shows this many atoms on each side of it.
_EACH_SIDE = 2
# The spacing of the scores is judged from this many on each side.
_NEIGHBOURS = 100
# A table for counting has this many cells for each score, where they are so spaced.
_CELLS_PER_SCORE = 4
_MOST_CELLS = 1 << 16
# The table pays if it has fewer cells than this for each new row.
_CELLS_PER_ROW = 4


def aimed_searches(lists: SortedLists, rank: int, rows: int) -> list["AimedSearch"]:
    """The searches worth trying for the atom that follows the `rank` least, the quickest first."""
    pooled = np.sort(np.concatenate(lists.lists))
    near = pooled[max(rank - _NEIGHBOURS, 0) : rank + _NEIGHBOURS]
    near = near[np.isfinite(near)]
    guess = pooled[rank]
    if np.isinf(guess) or near[0] == near[-1]:
        return []
    spacing = (near[-1] - near[0]) / len(near)
    counters: list[ListCounter] = [lists.count]
    cells = min(_CELLS_PER_SCORE * len(pooled), _MOST_CELLS)
    if cells < _CELLS_PER_ROW * rows:
        table = CountTable(lists, middle=guess, width=spacing / _CELLS_PER_SCORE, cells=cells)
        counters.insert(0, table.count)
    return [AimedSearch(lists, counter, rank, guess, spacing) for counter in counters]


class CountTable:
    """The counts of some lists at an even grid of scores, which spares searching them."""

    def __init__(self, lists: SortedLists, middle: float, width: float, cells: int) -> None:
        grid = middle + width * (np.arange(cells) - cells // 2)
        counts = [scores.searchsorted(grid) for scores in lists.lists]
        self._counts = np.concatenate(counts, dtype=np.int32)
        self._origins = cells * np.arange(len(counts))
        self._start = grid[0] - width / 2
        self._width = width
        self._last_cell = cells - 1

    def count(self, thresholds: Floats) -> Ints:
        """The counts at the points of the grid that are nearest to the thresholds."""
        cells = thresholds - self._start
        cells *= 1 / self._width
        # Clipping whole numbers also puts in range whatever NaN has turned into.
        places = cells.astype(np.intp)
        places.clip(0, self._last_cell, out=places)
        places += self._origins
        return self._counts.take(places.T, mode="clip").T


@dataclass(frozen=True, eq=False)
class AimedSearch:
    """Finds the atom that follows the `rank` least.

    If all lists had one map, its score would be `guess`, where the scores lie `spacing` apart.
    """

    lists: SortedLists
    count: ListCounter
    rank: int
    guess: float
    spacing: float

    def atoms(self, maps: ScoreMap) -> Floats:
        """Each row's atom, or NaN where the aim missed."""
        with np.errstate(over="ignore", invalid="ignore"):
            counts = self.count(maps.threshold(self._aim(maps)[:, None]))
            around = self._around_cut(maps, counts)
        place = _EACH_SIDE + self.rank - counts.sum(axis=1, dtype=counts.dtype)
        nearest = place.clip(0, len(around) - 1)
        return np.where(place == nearest, around[nearest, np.arange(len(place))], np.nan)

    def _aim(self, maps: ScoreMap) -> Floats:
        """For each row, a response at which to cut its lists."""
        shares = self.lists.sizes / self.lists.sizes.sum()
        cuts = maps.response(self.guess) @ shares
        steps = maps.response(self.guess + self.spacing) @ shares - cuts
        rows = np.arange(len(cuts))
        for _ in range(_MOST_AIMS):
            counts = self.count(maps.threshold(cuts[rows, None]))
            shortfalls = self.rank + 0.5 - counts.sum(axis=1, dtype=counts.dtype)
            misses = np.flatnonzero(np.abs(shortfalls) > _EACH_SIDE)
            if len(misses) == 0:
                break
            rows = rows[misses]
            maps = maps.rows(misses)
            steps = steps[misses]
            cuts[rows] += steps * shortfalls[misses]
            steps *= _DAMPING
        return cuts

    def _around_cut(self, maps: ScoreMap, counts: Ints) -> Floats:
        """Four lines: each row's atoms whose ranks run from Σ counts − 1 to Σ counts + 2.

        They are NaN unless the cuts of the lists agree, but for one swap of neighbours.
        """
        two_before, one_before, one_after, two_after = map(maps.response, self.lists.around(counts))
        last, second_last = _first_two(one_before, two_before, np.maximum, np.minimum)
        first, second = _first_two(one_after, two_after, np.minimum, np.maximum)
        around = np.array([second_last, np.minimum(last, first), np.maximum(last, first), second])
        is_ordered = (second_last <= first) & (last <= second)
        around[:, np.flatnonzero(~is_ordered)] = np.nan
        return around


def _first_two(
    firsts: Floats, seconds: Floats, earlier: np.ufunc, later: np.ufunc
) -> tuple[Floats, Floats]:
    """Each row's first two entries in the merger of some lists, from the first two of each."""
    first = firsts[:, 0]
    second = earlier.reduce(seconds, axis=1)
    for rival in firsts.T[1:]:
        second = earlier(second, later(first, rival))
        first = earlier(first, rival)
    return first, second
