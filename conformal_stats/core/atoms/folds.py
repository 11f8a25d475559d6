"""Atoms from the models of several folds, and selection among their sorted scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Mask, Picks
from conformal_stats.blocks import CELLS, blocks
from conformal_stats.core.atoms import crps
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms, GroupedAtoms
from conformal_stats.core.atoms.moving import MovingAtoms
from conformal_stats.core.atoms.pool import Pool, Window
from conformal_stats.core.families.family import Support
from conformal_stats.core.maps import LocationScale, ScoreMap, side_by_side
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.rows import Rows

# --------------------------------------------------------------------------------------------------
# Selection among several sorted lists of scores, which each row maps to responses its own way.

# Infinite entries at both ends of each list, so that every cut has two entries on either side.
_PADDING = 2


class SortedLists:
    """The signed scores of some pools, each sorted.

    Maps, thresholds and counts have a row for each new row and a column for each list.
    """

    def __init__(self, pools: Sequence[Pool], sign: Sign) -> None:
        self.lists = [pool.ordered(sign) for pool in pools]
        self.sizes = np.array([len(pool) for pool in pools])
        padding = np.full(_PADDING, np.inf)
        self._padded = np.concatenate(
            [part for scores in self.lists for part in (-padding, scores, padding)]
        )
        self._origins = np.cumsum(self.sizes + 2 * _PADDING) - self.sizes - _PADDING
        self._cumulative = None
        if pools[0].masses is not None:
            self._cumulative = np.zeros(len(self._padded))
            for origin, pool in zip(self._origins, pools, strict=True):
                self._cumulative[origin : origin + len(pool) + 1] = pool.cumulative(sign)

    def count(self, thresholds: Floats, *, inclusive: bool = False) -> Ints:
        """How many entries of each list lie under its thresholds, or also at them."""
        counts = np.empty(thresholds.shape, dtype=np.intp, order="F")
        for column, scores in enumerate(self.lists):
            line = thresholds[:, column]
            counts[:, column] = scores.searchsorted(line, "right" if inclusive else "left")
        return counts

    def around(self, counts: Ints) -> list[Floats]:
        """The two entries before and the two after a cut, which leaves `counts` entries below."""
        places = (counts + (self._origins - _PADDING)).T
        # The places are all in range, and clipping is quicker than checking that.
        return [self._padded[ahead:].take(places, mode="clip").T for ahead in range(2 * _PADDING)]

    def _mass(self, counts: Ints) -> Floats:
        masses = counts if self._cumulative is None else self._cumulative[self._origins + counts]
        return masses.sum(axis=1)

    def first_past(self, maps: ScoreMap, masses: Floats) -> Floats:
        """Each row's least atom at which the cumulative mass exceeds its entry of `masses`.

        This is quickselect. Its pivots are entries of the lists, so ties and gaps cannot stall it.
        """
        found = np.empty(len(masses))
        rows = np.arange(len(masses))
        # The entries from `start` up to `stop` may still be the one sought.
        start = np.zeros((len(rows), len(self.lists)), dtype=np.intp)
        stop = start + self.sizes
        attempt = 0
        while len(rows):
            attempt += 1
            sought = masses[rows]
            # Interpolation crawls when the lists lie far apart, so later take turns with halving.
            is_halving = attempt > 6 and attempt % 2 == 1
            source, score = self._pivot_entries(start, stop, sought, is_halving)
            own = np.arange(len(rows)), source
            pivot = maps[own].response(score)

            past = maps.just_past(pivot)
            is_open = start < stop
            lower = _thresholds(maps, pivot, is_open)
            # Rounding must not part the pivot from its own score.
            lower[own] = score if past is None else np.minimum(lower[own], score)
            count_below = self.count(lower).clip(start, stop)
            is_too_high = self._mass(count_below) > sought
            upper = lower
            if past is not None:
                upper = _thresholds(maps, past, is_open & ~is_too_high[:, None])
                upper[own] = np.maximum(upper[own], score)
            count_at_or_below = self.count(upper, inclusive=True).clip(start, stop)
            is_too_low = ~is_too_high & (self._mass(count_at_or_below) <= sought)

            found[rows] = pivot
            misses = np.flatnonzero(is_too_high | is_too_low)
            start = np.where(is_too_low[:, None], count_at_or_below, start)[misses]
            stop = np.where(is_too_high[:, None], count_below, stop)[misses]
            maps = maps.rows(misses)
            rows = rows[misses]
        return found

    def _pivot_entries(
        self, start: Ints, stop: Ints, sought: Floats, is_halving: bool
    ) -> tuple[Ints, Floats]:
        """Each row's list with the most entries left, and the likeliest of them or the middle."""
        each = np.arange(len(sought))
        widths = stop - start
        widest = widths.argmax(axis=1)
        width = widths[each, widest]
        passed = self._mass(start)
        share = 0.5 if is_halving else (sought - passed) / (self._mass(stop) - passed)
        place = start[each, widest] + np.clip(share * width, 0, width - 1).astype(np.intp)
        return widest, self._padded[self._origins[widest] + place]


def _thresholds(maps: ScoreMap, y: Floats, is_needed: Mask) -> Floats:
    """The thresholds of each row's y. Those of a curved map are costly, and 0 unless needed."""
    if maps.pieces:
        return maps.threshold(y[:, None])
    rows, columns = np.nonzero(is_needed)
    thresholds = np.zeros(is_needed.shape)
    thresholds[rows, columns] = maps[rows, columns].threshold(y[rows])
    return thresholds


# --------------------------------------------------------------------------------------------------
# A quick search among sorted lists, for scores of equal mass that seldom tie.
#
# Newton's method aims at a response that has about the right number of atoms below it. The atom
# sought is then one of the four around that cut. The aim may be rough, as the atoms themselves show
# whether it was good enough.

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


# --------------------------------------------------------------------------------------------------
# Atoms from several models: each fold's sorted scores, placed by the model fitted without it.

# Gives the score map of a fold's model at some rows.
Locate = Callable[[int, Rows], ScoreMap]

# The most predictions, over rows and folds, that are held at once.
_HELD_CELLS = 12 * 10**6
_SWAMPING = 1e3
# With fewer atoms than this in each fold, listing a window is quicker than searching it.
_SHORT_LIST = 15


def fold_atoms(
    main: ScoreMap, pool: Pool, folds: Ints, locate: Locate, new: Rows, own: float | Floats = 1.0
) -> Atoms:
    """The atoms at `new` rows. `main` is the map of a model that lies among the folds' own."""

    def make(_: int, rows: Picks) -> Atoms:
        own_part = own[rows] if isinstance(own, np.ndarray) else own
        return FoldAtoms(main[rows], pool, folds, locate, new.take(rows), own_part)

    batch = _HELD_CELLS // max(len(pool.parts(folds)), 1)
    if len(new) <= batch:
        return make(0, EVERY_ROW)
    return GroupedAtoms(np.arange(len(new)) // batch, make, keep=False)


class FoldAtoms(MovingAtoms):
    """The atoms of cv+. `folds` holds the fold of every calibration row."""

    def __init__(
        self,
        main: ScoreMap,
        pool: Pool,
        folds: Ints,
        locate: Locate,
        new: Rows,
        own: float | Floats,
    ) -> None:
        super().__init__(main, pool, own)
        self.parts = pool.parts(folds)
        self._folds = folds
        self._keys = np.array(list(self.parts), dtype=np.intp)
        self._locate = locate
        self._new = new

    @cached_property
    def maps(self) -> ScoreMap:
        """The map of each fold's model, a column each."""
        return side_by_side([self._locate(fold, self._new) for fold in self.parts] or [self.map])

    @property
    def determinants(self) -> tuple[Floats, ...]:  # type: ignore[override]
        return tuple(self.maps.arrays())

    @cached_property
    def reach(self) -> Floats:  # type: ignore[override]
        reach = np.full(len(self.centre), np.inf)
        if not self.map.pieces:
            return reach
        for block in blocks(*self.maps.fit.shape):
            main = self.map[block, None]
            others = self.maps[block]
            change = np.abs(others.response(0.0) - main.response(0.0))
            for piece, other in zip(main.pieces, others.pieces, strict=True):
                np.maximum(change, np.abs(other.unit - piece.unit), out=change)
            least_unit = np.min([piece.unit[:, 0] for piece in main.pieces], axis=0)
            reach[block] = change.max(axis=1) / least_unit
        return reach

    def _by_fold(self) -> list[FixedAtoms]:
        pools = enumerate(self.parts.values())
        return [FixedAtoms(self.maps[:, column], pool) for column, pool in pools]

    def values(self, rows: Ints, picks: Ints, side: Side, sign: Sign) -> Floats:
        columns = self._keys.searchsorted(self._folds[self.pool.positions[picks]])
        is_pairs = rows.ndim == 1
        maps = self.maps[rows, columns] if is_pairs else self.maps.rows(rows[:, 0]).columns(columns)
        return maps.response(self.pool.signed(sign, picks))

    def masses_below(self, rows: Ints, y: Floats, side: Side) -> Floats:
        if self.count < 5 * len(self.parts) and self.map.is_ordered and not self.map.is_discrete:
            return self.count_all(rows, y, side)
        masses = np.zeros(y.shape)
        for part in self._by_fold():
            masses += [part.below(rows, line) for line in y]
        if isinstance(self.maps, LocationScale):
            # A fold's mean can be so far out that rounding hides y in the score that it gets.
            size = np.abs(y[0]) + np.abs(self.centre[rows])
            is_swamped = self._farthest_mean[rows] > _SWAMPING * size
            masses[:, is_swamped] = self.count_all(rows[is_swamped], y[:, is_swamped], side)
        return masses

    @cached_property
    def _farthest_mean(self) -> Floats:
        return np.abs(self.maps.fit).max(axis=1)

    @property
    def has_closed_average(self) -> bool:
        return bool(self.map.pieces)

    def average(self) -> Floats:
        parts = [part for part in self._by_fold() if part.total > 0]
        return np.sum([part.average() * part.total for part in parts], axis=0) / self.total

    def select(self, rows: Ints, window: Window, masses: Floats, side: Side, sign: Sign) -> Floats:
        """Try the quickest search first, and pass on the rows that it leaves open."""
        if self._is_quicker_to_list(len(rows), window):
            return super().select(rows, window, masses, side, sign)
        found = self._agreed_atoms(rows, masses, sign)
        rest = np.flatnonzero(np.isnan(found))
        if len(rest) == 0:
            return found
        pools = self.pool.take(window.picks).parts(self._folds)
        lists = SortedLists(list(pools.values()), sign)
        remaining = masses - window.mass_below
        if self.pool.masses is None and self.map.pieces:
            for search in aimed_searches(lists, int(remaining[0]), len(rest)):
                for block, maps in self._maps_in_blocks(rows[rest], list(pools)):
                    found[rest[block]] = search.atoms(maps)
                rest = np.flatnonzero(np.isnan(found))
                if self._is_quicker_to_list(len(rest), window):
                    found[rest] = super().select(rows[rest], window, masses[rest], side, sign)
                    return found
        for block, maps in self._maps_in_blocks(rows[rest], list(pools)):
            found[rest[block]] = lists.first_past(maps, remaining[rest[block]])
        return found

    def _is_quicker_to_list(self, rows: int, window: Window) -> bool:
        if self.map.is_discrete:
            # Such a map finds a response far more slowly than it counts the scores under one.
            return False
        if self.map.pieces and self.pool.masses is None and rows * len(window.picks) <= CELLS:
            return True
        return len(window.picks) < _SHORT_LIST * len(self.parts)

    def _agreed_atoms(self, rows: Ints, masses: Floats, sign: Sign) -> Floats:
        """An atom lies between the least and the greatest response that the folds give its score.

        Those can agree only where a map is flat, as for counts. Elsewhere it is NaN.
        """
        found = np.full(len(rows), np.nan)
        if not self.map.is_discrete:
            return found
        scores = self.pool.score_past(masses, sign)
        for block, maps in self._maps_in_blocks(rows, list(self.parts)):
            found[block] = self.map[rows[block]].agreed_response(maps, scores[block])
        return found

    def _maps_in_blocks(self, rows: Ints, folds: list[int]) -> Iterator[tuple[slice, ScoreMap]]:
        """Yield slices of `rows`, each with its maps under the models of some folds."""
        for block in blocks(len(rows), len(folds), "Ranking"):
            maps = self.maps.rows(rows[block])
            if len(folds) < len(self.parts):
                maps = maps.columns(self._keys.searchsorted(folds))
            yield block, maps

    def quick_crps(self, y: Floats, support: Support) -> Floats:
        """Among many rows the folds' models hardly differ, and the main one can stand for them."""
        if len(y) * self.count <= crps.EXACT_CELLS or not self.map.pieces:
            return super().quick_crps(y, support)
        to_y, among = FixedAtoms(self.map, self.pool).mean_distances(y, support)
        least_unit = np.min([piece.unit for piece in self.map.pieces], axis=0)
        # The CRPS changes by at most twice the mean distance that the atoms move.
        moved = self.reach * least_unit * self.pool.mean(self.pool.slack)
        return np.where(2 * moved <= crps.TOLERANCE * (to_y - moved), to_y - among / 2, np.nan)
