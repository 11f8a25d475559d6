"""The continuous ranked probability score, ∫ (F(t) − 1{y ≤ t})² dt, by several routes."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.pool import Pool, rank_among

# Atoms that move with x are sorted row by row up to this many in all. Past it, a row takes a
# shortcut if its error bound is under this share of the scores' mean absolute deviation.
EXACT_CELLS = 5 * 10**7
SHORTCUT_TOLERANCE = 1e-5


def of_matrix(atoms: Floats, masses: Floats | None, y: Floats) -> Floats:
    """From every atom of each row, as twice the mean pinball loss."""
    gaps = atoms - y[:, None]
    if masses is None:
        gaps.sort(axis=1)
        count = atoms.shape[1]
        ranked = gaps @ ((np.arange(count) + 0.5) / count)
        return 2 * (np.maximum(gaps, 0, out=gaps).sum(axis=1) - ranked) / count
    order = np.argsort(gaps, axis=1)
    gaps = np.take_along_axis(gaps, order, axis=1)
    shares = np.take_along_axis(np.broadcast_to(masses, atoms.shape), order, axis=1)
    shares /= shares.sum(axis=1, keepdims=True)
    mid_ranks = shares.cumsum(axis=1) - shares / 2
    return 2 * (shares * gaps * ((gaps > 0) - mid_ranks)).sum(axis=1)


def on_integers(
    cdf: Callable[[Ints, Floats], Floats], rows: Ints, top: Floats, y: Floats
) -> Floats:
    """For laws on 0 to `top`: halve ranges of integers until `cdf` is flat on each."""
    values = np.maximum(y - top, 0)
    owner = np.arange(len(rows))
    start = np.zeros(len(rows))
    stop = top
    at_start = cdf(rows, start)
    at_stop = np.ones(len(rows))
    while len(owner):
        is_flat = (at_start == at_stop) | (stop - start <= 1)
        cut = np.clip(y[owner], start, stop)
        area = at_start**2 * (cut - start) + (1 - at_start) ** 2 * (stop - cut)
        np.add.at(values, owner[is_flat], area[is_flat])

        steep = ~is_flat
        middle = np.floor((start[steep] + stop[steep]) / 2)
        at_middle = cdf(rows[owner[steep]], middle)
        owner = np.tile(owner[steep], 2)
        start = np.append(start[steep], middle)
        stop = np.append(middle, stop[steep])
        at_start = np.append(at_start[steep], at_middle)
        at_stop = np.append(at_middle, at_stop[steep])
    return values


class _StepFunction(NamedTuple):
    """A function's height between sorted scores, and its integral up to each of them."""

    heights: Floats
    integrals: Floats


class Integrals:
    """Running integrals of the distribution function of a pool's scores, from prefix sums.

    A `floor` or a `ceiling` is a score to which those beyond it are moved.
    """

    def __init__(self, pool: Pool) -> None:
        self.ordered = pool.ordered()
        self.cumulative = pool.cumulative()
        self.total = self.cumulative[-1]

    def _step_function(self, heights: Floats) -> _StepFunction:
        # Integrals start at the middle score, so that a far outlier swamps no digits.
        middle = len(self.ordered) // 2
        areas = heights[1:-1] * np.diff(self.ordered)
        before = -areas[:middle][::-1].cumsum()[::-1]
        return _StepFunction(heights, np.concatenate([before, [0.0], areas[middle:].cumsum()]))

    @cached_property
    def _under(self) -> _StepFunction:
        return self._step_function(self.cumulative)

    @cached_property
    def _over(self) -> _StepFunction:
        return self._step_function(self.total - self.cumulative)

    @cached_property
    def _product(self) -> _StepFunction:
        return self._step_function(self._under.heights * self._over.heights)

    def _integrate(self, t: Floats, *functions: _StepFunction) -> list[Floats]:
        rank = rank_among(self.ordered, t)
        knot = rank - (rank > len(self.ordered) // 2)
        past = t - self.ordered[knot]
        return [each.integrals[knot] + each.heights[rank] * past for each in functions]

    def _from(self, function: _StepFunction, floor: Floats | None) -> Floats:
        return function.integrals[0] if floor is None else self._integrate(floor, function)[0]

    def _to(self, function: _StepFunction, ceiling: Floats | None) -> Floats:
        return function.integrals[-1] if ceiling is None else self._integrate(ceiling, function)[0]

    def distance(
        self, t: Floats, floor: Floats | None = None, ceiling: Floats | None = None
    ) -> Floats:
        """Σ mass · |score − t|, for t between the floor and the ceiling."""
        under, over = self._integrate(t, self._under, self._over)
        return (under - self._from(self._under, floor)) + (self._to(self._over, ceiling) - over)

    def spread(self, floor: Floats | None = None, ceiling: Floats | None = None) -> Floats:
        """Σ over pairs of scores of their masses times their distance."""
        return self._to(self._product, ceiling) - self._from(self._product, floor)


def shortcut_allowance(scores: Floats) -> float:
    return SHORTCUT_TOLERANCE * float(np.abs(scores - np.median(scores)).mean())
