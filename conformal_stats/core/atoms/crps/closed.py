"""The closed form of the CRPS, for atoms that are a line of their scores."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.atoms.pool import Pool, rank_among

# Atoms that move with x are sorted row by row up to this many in all.
EXACT_CELLS = 5 * 10**7
# Past that, a CRPS or a mean is off by at most this share of the mean distance from the atoms.
TOLERANCE = 0.025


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
