"""Selection among several sorted lists of scores, which each row maps to responses its own way."""

from collections.abc import Sequence

import numpy as np

from conformal_stats.arrays import Floats, Ints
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
            each = np.arange(len(rows))
            widths = stop - start
            widest = widths.argmax(axis=1)
            width = widths[each, widest]
            passed = self._mass(start)
            share = (sought - passed) / (self._mass(stop) - passed)
            if attempt > 6 and attempt % 2:
                # Interpolation crawls when the lists lie far apart, so take turns with halving.
                share = 0.5
            place = start[each, widest] + np.clip(share * width, 0, width - 1).astype(np.intp)
            score = self._padded[self._origins[widest] + place]
            pivot = maps[each, widest].response(score)
            under, through = self._counts_at(maps, pivot, widest, score)
            under = under.clip(start, stop)
            through = through.clip(start, stop)
            is_too_high = self._mass(under) > sought
            is_too_low = self._mass(through) <= sought
            found[rows] = pivot
            misses = np.flatnonzero(is_too_high | is_too_low)
            start = np.where(is_too_low[:, None], through, start)[misses]
            stop = np.where(is_too_high[:, None], under, stop)[misses]
            maps = maps.rows(misses)
            rows = rows[misses]
        return found

    def _counts_at(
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
        return self.count(lower), self.count(upper, inclusive=True)
