"""The continuous ranked probability score, ∫ (F(t) − 1{y ≤ t})² dt, by several routes."""

from fractions import Fraction
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import progress
from conformal_stats.core.atoms.pool import rank_among
from conformal_stats.core.families.support import Support

if TYPE_CHECKING:
    from conformal_stats.core.atoms.base import Atoms

# Atoms that move with x are sorted row by row up to this many in all. Past it, a row takes a
# shortcut if its error bound is under this share of the scores' mean absolute deviation.
EXACT_CELLS = 5 * 10**7
SHORTCUT_TOLERANCE = 1e-5


def of_matrix(atoms: Floats, masses: Floats | None, y: Floats) -> Floats:
    """From every atom of each row, as twice the mean pinball loss."""
    if masses is None:
        gaps, shares = np.sort(atoms, axis=1), np.full(atoms.shape[1], 1 / atoms.shape[1])
    else:
        # Weighted atoms keep one order in all rows.
        order = np.argsort(atoms.sum(axis=0))
        gaps, shares = np.sort(atoms, axis=1), masses[order] / masses.sum()
    gaps -= y[:, None]
    ranked = gaps @ (shares * (np.cumsum(shares) - shares / 2))
    return 2 * (np.maximum(gaps, 0, out=gaps) @ shares - ranked)


def on_integers(atoms: "Atoms", y: Floats, support: Support) -> Floats:
    """Halve ranges of integers until F is flat on each. NaN where listing atoms is cheaper."""
    values = np.full(len(y), np.nan)
    if atoms.count < 100:
        return values
    top = support.nearest(atoms.quantile(Fraction(1)), atoms.centre)
    span = np.minimum(atoms.quantile(Fraction(99, 100)), top) - atoms.quantile(Fraction(1, 100))
    chosen = np.flatnonzero((span * 40 < atoms.count) & (top < 1e15))
    values[chosen] = np.maximum(y - top, 0)[chosen]

    def cdf(rows: Ints, at: Floats) -> Floats:
        edge = at + 0.5
        return (
            atoms.below(rows, edge - support.tolerance(edge, atoms.centre[rows]), 0) / atoms.total
        )

    batches = np.array_split(chosen, 1 + len(chosen) // 20_000)
    for rows in progress(batches, len(batches), "CRPS"):
        start, stop = np.zeros(len(rows)), top[rows]
        left, right = cdf(rows, start), np.ones(len(rows))
        while len(rows):
            flat = (left == right) | (stop - start <= 1)
            cut = np.clip(y[rows], start, stop)
            area = left**2 * (cut - start) + (1 - left) ** 2 * (stop - cut)
            np.add.at(values, rows[flat], area[flat])
            rows, start, stop, left, right = (a[~flat] for a in (rows, start, stop, left, right))
            middle = np.floor((start + stop) / 2)
            height = cdf(rows, middle)
            rows, start, stop = np.tile(rows, 2), np.append(start, middle), np.append(middle, stop)
            left, right = np.append(left, height), np.append(height, right)
    return values


class Integrals:
    """Running integrals of the distribution function of sorted scores, from prefix sums."""

    def __init__(self, ordered: Floats, cumulative: Floats | None = None) -> None:
        self.ordered = ordered
        # Entry j is the mass of the first j scores.
        self.cumulative = np.arange(len(ordered) + 1.0) if cumulative is None else cumulative
        self.total = self.cumulative[-1]

    @cached_property
    def _tables(self) -> list[tuple[Floats, Floats]]:
        """The masses under t and over it, and their product, each with its integral.

        Integrals start at the middle score, so that a far outlier swamps no digits.
        """
        under, over = self.cumulative, self.total - self.cumulative
        middle, gaps, tables = len(self.ordered) // 2, np.diff(self.ordered), []
        for heights in (under, over, under * over):
            areas = heights[1:-1] * gaps
            before = -areas[:middle][::-1].cumsum()[::-1]
            tables.append((heights, np.concatenate([before, [0.0], areas[middle:].cumsum()])))
        return tables

    def _integrals(self, t: Floats, *tables: int) -> list[Floats]:
        rank = rank_among(self.ordered, t)
        knot = rank - (rank > len(self.ordered) // 2)
        past = t - self.ordered[knot]
        chosen = (self._tables[table] for table in tables)
        return [running[knot] + heights[rank] * past for heights, running in chosen]

    def distance(self, t: Floats, floor: Floats | None = None) -> Floats:
        """Σ mass · |max(score, floor) − t|, for t at or above the floor."""
        under, over = self._integrals(t, 0, 1)
        start = self._tables[0][1][0] if floor is None else self._integrals(floor, 0)[0]
        return (under - start) + (self._tables[1][1][-1] - over)

    def spread(self, floor: Floats | None = None) -> Floats:
        """Σ over pairs of their masses times their distance, with scores raised to the floor."""
        running = self._tables[2][1]
        return running[-1] - (running[0] if floor is None else self._integrals(floor, 2)[0])


def shortcut_allowance(scores: Floats) -> float:
    return SHORTCUT_TOLERANCE * float(np.abs(scores - np.median(scores)).mean())


def cross_distance(first: Integrals, second: Integrals, points: Floats, allowed: float) -> Floats:
    """The mean of |shift + stretch · A − B| over two sets of scores, within `allowed`.

    `points` holds the shifts and the stretches. The mean is convex in them, so interpolating
    between the corners of a box strays by at most four times its gap at the centre.
    """

    @cache
    def exact(shift: float, stretch: float) -> float:
        return float(second.distance(shift + stretch * first.ordered).mean() / second.total)

    size = np.abs(first.ordered).mean() + 1e-300
    values, boxes = np.empty(points.shape[1]), [(np.arange(points.shape[1]), points)]
    while boxes:
        places, inside = boxes.pop()
        if len(places) <= 5:
            values[places] = [exact(*point) for point in inside.T]
            continue
        low, high = inside.min(axis=1), inside.max(axis=1)
        corners = np.array([[exact(s, r) for r in (low[1], high[1])] for s in (low[0], high[0])])
        middle, sides = (low + high) / 2, high - low
        if corners.mean() - exact(*middle) <= allowed / 4:
            s, r = (inside - low[:, None]) / np.where(sides > 0, sides, 1.0)[:, None]
            at_low, at_high = (left + (right - left) * r for left, right in corners)
            values[places] = at_low + (at_high - at_low) * s
            continue
        axis = int(sides[1] * size > sides[0])
        near = inside[axis] < max(middle[axis], np.nextafter(low[axis], np.inf))
        boxes += [(places[half], inside[:, half]) for half in (near, ~near)]
    return values
