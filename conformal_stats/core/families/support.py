"""Where a response can lie, and when two values count as tied."""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import Family

_ARITHMETIC = 32 * np.finfo(float).eps
# A link magnifies rounding, and an iterated fit adds its own.
_ITERATED = 1e-12
# Covers the nudge that keeps fits finite.
_BETWEEN_COUNTS = 1e-9


@dataclass(frozen=True)
class Support:
    """A family's support. Values tie within `floor` + `precision` · (their size)."""

    lowest: float
    highest: float
    discrete: bool
    precision: float
    floor: float

    @classmethod
    def of(cls, family: Family, magnitude: float) -> "Support":
        """`magnitude` is the size of the terms that were added to get a mean."""
        precision = _ARITHMETIC if family.is_least_squares else _ITERATED
        floor = precision * magnitude if family.link == "Identity" else 0.0
        floor += _BETWEEN_COUNTS if family.discrete else 1e-300
        return cls(family.lowest, family.highest, family.discrete, float(precision), floor)

    def tolerance(self, values: Floats, centre: Floats) -> Floats:
        sizes = np.abs(values)
        sizes += np.abs(centre)
        # A finite tolerance keeps ∞ − tolerance defined.
        np.minimum(sizes, 1e300, out=sizes)
        sizes *= self.precision
        sizes += self.floor
        return sizes

    def clip(self, values: Floats) -> Floats:
        return np.clip(values, self.lowest, self.highest) if self.lowest > -np.inf else values

    def nearest(self, values: Floats, centre: Floats) -> Floats:
        """The nearest point of the support. Halves round up."""
        if self.discrete:
            values = np.floor(values + 0.5 + self.tolerance(values, centre))
        return self.clip(values)

    def outward(self, bound: Floats, side: int, centre: Floats) -> Floats:
        """Move a bound outward to take in its ties, and then inward to a whole number."""
        bound = bound + side * self.tolerance(bound, centre)
        if not self.discrete:
            return bound
        return (np.ceil(bound) if side < 0 else np.floor(bound)) + 0.0
