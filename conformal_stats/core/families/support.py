"""Where a response can lie, and when two values count as tied."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.maps import PerRow
from conformal_stats.core.ranks import Side
from conformal_stats.errors import ConformalError

# Counting takes in slightly more than a bound does, so that a bound lies in its own set.
COUNTING_MARGIN = 1.25


def read_bounds(bounds: Any) -> tuple[float, float]:
    """The two numbers of `bounds`, where None stands for no limit."""
    if isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2:
        lowest = -np.inf if bounds[0] is None else bounds[0]
        highest = np.inf if bounds[1] is None else bounds[1]
        if isinstance(lowest, Real) and isinstance(highest, Real) and lowest < highest:
            return float(lowest), float(highest)
    raise ConformalError(
        f"bounds={bounds!r} is not valid. Give the least and then the greatest possible response, "
        "with None for no limit, as in bounds=(0, None)."
    )


@dataclass(frozen=True, eq=False)
class Support(PerRow):
    """The support of some rows' responses. Its upper end may differ by row.

    Values tie within `floor` + `precision` · (their size).
    """

    lowest: float
    highest: float | Floats
    discrete: bool
    precision: float
    floor: float

    def tolerance(self, values: Floats, centre: Floats) -> Floats:
        sizes = np.abs(values)
        sizes += np.abs(centre)
        # A finite tolerance keeps ∞ − tolerance defined.
        np.minimum(sizes, 1e300, out=sizes)
        sizes *= self.precision
        sizes += self.floor
        return sizes

    def clip(self, values: Floats) -> Floats:
        if self.lowest == -np.inf and np.all(self.highest == np.inf):
            return values
        return np.clip(values, self.lowest, self.highest)

    def nearest(self, values: Floats, centre: Floats) -> Floats:
        """The nearest point of the support. Halves round up."""
        if self.discrete:
            values = np.floor(values + 0.5 + self.tolerance(values, centre))
        return self.clip(values)

    def just_past(self, values: Floats, centre: Floats) -> Floats:
        """A limit under which lie the atoms whose nearest possible response is at most a value."""
        if not self.discrete:
            return values + COUNTING_MARGIN * self.tolerance(values, centre)
        edges = np.floor(values) + 0.5
        return edges - COUNTING_MARGIN * self.tolerance(edges, centre)

    def outward(self, bound: Floats, side: Side, centre: Floats) -> Floats:
        """Move a bound outward to take in its ties, and then inward to a whole number."""
        bound = bound + side * self.tolerance(bound, centre)
        if not self.discrete:
            return bound
        whole = np.ceil(bound) if side is Side.LOWER else np.floor(bound)
        # Adding 0 turns −0 into 0.
        return whole + 0.0
