"""Rows of data, as the core sees them."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Mask, Picks
from conformal_stats.matrices import Matrix, SparseMatrix, as_array


@dataclass(frozen=True, eq=False)
class Rows:
    """The design `matrix` of some complete rows, with all that is read beside it."""

    matrix: Matrix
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
        return len(self.matrix)

    @cached_property
    def x(self) -> Floats:
        """The design as an array, which for a sparse one takes far more memory."""
        return as_array(self.matrix)

    @property
    def width(self) -> int:
        """The number of columns of the design."""
        return self.matrix.shape[1]

    @property
    def beside(self) -> dict[str, Floats | None]:
        """All but the design, by name."""
        return {name: getattr(self, name) for name in _BESIDE}

    def take(self, picks: Picks) -> "Rows":
        if picks is EVERY_ROW:
            return self
        if isinstance(picks, np.ndarray) and picks.dtype == bool:
            picks = np.flatnonzero(picks)
        matrix = self.matrix
        matrix = matrix.subset(picks) if isinstance(matrix, SparseMatrix) else take(matrix, picks)
        parts = self.beside.items()
        return Rows(matrix, **{name: take(part, picks) for name, part in parts if part is not None})

    def plus_offset(self, eta: Floats) -> Floats:
        return eta if self.offset is None else eta + self.offset

    def weighted(self, values: Floats) -> Floats:
        return values if self.weights is None else values * self.weights


_BESIDE = [field.name for field in fields(Rows)][1:]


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
