"""Rows of data, as the numerical layers see them."""

from dataclasses import dataclass, fields

import numpy as np

from conformal_stats.arrays import Floats, Ints, Picks


@dataclass(frozen=True, eq=False)
class Rows:
    """The design of some complete rows, with all that is read beside it.

    `spread_x` is the design of `scale`. `groups` holds the codes of `by`, and −1 where unseen.
    """

    x: Floats
    offset: Floats | None = None
    weights: Floats | None = None
    spread_x: Floats | None = None
    spread_offset: Floats | None = None
    groups: Ints | None = None

    def __len__(self) -> int:
        return len(self.x)

    def take(self, picks: Picks) -> "Rows":
        if isinstance(picks, np.ndarray) and picks.dtype == bool:
            picks = np.flatnonzero(picks)
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return Rows(**{name: take(part, picks) for name, part in parts.items() if part is not None})

    def plus_offset(self, eta: Floats) -> Floats:
        return eta if self.offset is None else eta + self.offset

    def weighted(self, values: Floats) -> Floats:
        return values if self.weights is None else values * self.weights


def take(array: Floats, picks: Picks) -> Floats:
    """Pick rows by position, along the array's own memory order."""
    if isinstance(picks, slice):
        return array[picks]
    if array.ndim == 2 and array.flags.f_contiguous:
        return array.T.take(picks, axis=1).T
    return array.take(picks, axis=0)
