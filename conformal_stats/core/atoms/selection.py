"""The k-th smallest of several sorted lists, each stretched and moved differently in each row."""

import numpy as np

from conformal_stats.arrays import Floats, Ints

# A search ends once the k-th is among the next few of each list.
_FEW = 8


class SortedLists:
    """In a row, list f is at means[f] + units[f] · its scores.

    For each row and list, `low` counts entries known to precede the k-th.
    """

    def __init__(self, lists: list[Floats], k: int) -> None:
        self.lists, self.k = lists, k
        self.sizes = np.array([len(scores) for scores in lists])
        # Infinite padding lets a window run past the end of its list.
        self.padded = np.concatenate([np.append(scores, np.full(_FEW, np.inf)) for scores in lists])
        self.origins = np.cumsum(self.sizes + _FEW) - self.sizes - _FEW
        pooled = np.sort(np.concatenate(lists), kind="stable")
        near = pooled[max(k - 100, 0) : k + 100]
        self.guess, self.spacing = pooled[k - 1], np.ptp(near) / len(near)

    def kth(self, means: Floats, units: Floats) -> Floats:
        low, found = np.zeros(means.shape, dtype=np.intp), np.full(len(means), np.nan)
        if self.k > _FEW:
            self._narrow(means, units, low, found, self._aim(means, units, low))
        rows = np.flatnonzero(np.isnan(found))
        atoms = np.lib.stride_tricks.sliding_window_view(self.padded, _FEW)[
            self.origins + low[rows]
        ]
        atoms *= units[rows, :, None]
        atoms += means[rows, :, None]
        atoms = atoms.reshape(len(rows), len(self.lists) * _FEW)
        atoms.sort(axis=1)
        found[rows] = atoms[np.arange(len(rows)), self.k - low[rows].sum(axis=1) - 1]
        return found

    def _count(self, t: Floats, inclusive: bool = False) -> Ints:
        counts = np.empty(t.shape, dtype=np.intp)
        for column, scores in enumerate(self.lists):
            counts[:, column] = scores.searchsorted(t[:, column], "right" if inclusive else "left")
        return counts

    def _aim(self, means: Floats, units: Floats, low: Ints) -> Ints:
        """Where the lists overlap, Newton's method lands just short of k. Return the misses."""
        shares, rows = self.sizes / self.sizes.sum(), np.arange(len(means))
        step = units @ shares * self.spacing
        pivot = (means + units * self.guess) @ shares - step * _FEW / 2
        for _ in range(4):
            counts = self._count((pivot[rows, None] - means[rows]) / units[rows])
            short = self.k - counts.sum(axis=1)
            low[rows[short > 0]] = counts[short > 0]
            pivot[rows] += step[rows] * (short - (_FEW + 1) / 2)
            rows = rows[(short < 1) | (short > _FEW)]
        return rows

    def _narrow(self, means: Floats, units: Floats, low: Ints, found: Floats, rows: Ints) -> None:
        """Quickselect on entries of the lists, which ties and gaps cannot stall."""
        high, k, attempt = np.tile(self.sizes, (len(means), 1)), self.k, 0
        while len(rows):
            start, stop, each = low[rows], high[rows], np.arange(len(rows))
            widths, attempt = stop - start, attempt + 1
            widest = widths.argmax(axis=1)
            share = (k - start.sum(axis=1) - _FEW / 2) / widths.sum(axis=1)
            # Interpolation crawls when the lists lie far apart, so in time take turns with halving.
            share = 0.5 if attempt > 6 and attempt % 2 else share
            place = start[each, widest] + (share * widths[each, widest]).astype(np.intp)
            score = self.padded[self.origins[widest] + place]
            pivot = means[rows, widest] + units[rows, widest] * score
            t = (pivot[:, None] - means[rows]) / units[rows]
            t[each, widest] = score
            under, through = (self._count(t, tied).clip(start, stop) for tied in (False, True))
            too_high, too_low = under.sum(axis=1) >= k, through.sum(axis=1) < k
            high[rows[too_high]], low[rows[too_low]] = under[too_high], through[too_low]
            hit = ~too_high & ~too_low
            found[rows[hit]] = pivot[hit]
            rows = rows[~hit & (k - low[rows].sum(axis=1) > _FEW)]
