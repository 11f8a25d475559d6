"""Selection among several sorted lists of scores, which each row maps to responses its own way."""

from collections.abc import Sequence

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Sign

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

            is_open = start < stop
            lower = _thresholds(maps, pivot, is_open)
            # Rounding must not part the pivot from its own score.
            lower[own] = np.minimum(lower[own], score) if maps.is_discrete else score
            under = self.count(lower).clip(start, stop)
            is_too_high = self._mass(under) > sought
            upper = lower
            if maps.is_discrete:
                upper = _thresholds(maps, pivot + 0.5, is_open & ~is_too_high[:, None])
                upper[own] = np.maximum(upper[own], score)
            through = self.count(upper, inclusive=True).clip(start, stop)
            is_too_low = ~is_too_high & (self._mass(through) <= sought)

            found[rows] = pivot
            misses = np.flatnonzero(is_too_high | is_too_low)
            start = np.where(is_too_low[:, None], through, start)[misses]
            stop = np.where(is_too_high[:, None], under, stop)[misses]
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
