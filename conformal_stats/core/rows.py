"""Rows of data, as the core sees them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Mask, Picks


@dataclass(frozen=True, eq=False)
class Rows:
    """The design `x` of some complete rows, with all that is read beside it."""

    x: Floats
    offset: Floats | None = None
    weights: Floats | None = None
    # The design of `scale`, and its offset.
    spread_x: Floats | None = None
    spread_offset: Floats | None = None
    # The codes of a `by` column, with −1 for a group that was not fitted.
    groups: Ints | None = None
    # The design of a `by` formula.
    by_x: Floats | None = None
    trials: Floats | None = None
    clusters: Ints | None = None
    times: Floats | None = None

    def __len__(self) -> int:
        return len(self.x)

    def take(self, picks: Picks) -> "Rows":
        if picks is EVERY_ROW:
            return self
        if isinstance(picks, np.ndarray) and picks.dtype == bool:
            picks = np.flatnonzero(picks)
        parts = vars(self).items()
        return Rows(**{name: take(part, picks) for name, part in parts if part is not None})

    def plus_offset(self, eta: Floats) -> Floats:
        return eta if self.offset is None else eta + self.offset

    def weighted(self, values: Floats) -> Floats:
        return values if self.weights is None else values * self.weights


class Sample:
    """Rows with their responses, or those that are `chosen`. They are copied only when read."""

    def __init__(self, rows: Rows, y: Floats, chosen: Mask | None = None) -> None:
        self._rows = rows
        self._y = y
        self.chosen = chosen

    @cached_property
    def rows(self) -> Rows:
        return self._rows if self.chosen is None else self._rows.take(self.chosen)

    @cached_property
    def y(self) -> Floats:
        return self._y if self.chosen is None else self._y.compress(self.chosen)


def take(array: Floats, picks: Picks) -> Floats:
    """Pick rows by position, along the array's own memory order."""
    if isinstance(picks, slice):
        return array[picks]
    if array.ndim == 2 and array.flags.f_contiguous:
        return array.T.take(picks, axis=1).T
    return array.take(picks, axis=0)
