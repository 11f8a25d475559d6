"""Rows of data, as the core sees them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Mask, Picks
from conformal_stats.matrices import Matrix, SparseMatrix, as_array


@dataclass(frozen=True, eq=False)
class Rows:
    """The design `matrix` of some complete rows, with all that is read beside it.

    `roles` holds an array for each further part that a column plays, such as "trials". Whoever
    reads a role puts it there, and whoever needs it asks by its name.
    """

    matrix: Matrix
    offset: Floats | None = None
    weights: Floats | None = None
    roles: Mapping[str, Floats] = field(default_factory=dict)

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
    def clusters(self) -> Ints | None:
        return self.roles.get("clusters")

    @property
    def groups(self) -> Ints | None:
        """The codes of a `by` column, with −1 for a group that was not fitted."""
        return self.roles.get("groups")

    @property
    def predictors(self) -> Floats:
        """The design with the levels and slopes of any random effects, which tells rows apart."""
        if "levels" not in self.roles:
            return self.x
        return np.hstack([self.x, self.roles["levels"], self.roles["slopes"]])

    def with_roles(self, **changes: Floats | None) -> "Rows":
        """The same rows with some roles added or replaced. None takes one away."""
        roles = {**self.roles, **changes}
        kept = {name: values for name, values in roles.items() if values is not None}
        return Rows(self.matrix, self.offset, self.weights, kept)

    def take(self, picks: Picks) -> "Rows":
        if picks is EVERY_ROW:
            return self
        if isinstance(picks, np.ndarray) and picks.dtype == bool:
            picks = np.flatnonzero(picks)
        matrix = self.matrix
        matrix = matrix.subset(picks) if isinstance(matrix, SparseMatrix) else take(matrix, picks)
        return Rows(
            matrix,
            offset=None if self.offset is None else take(self.offset, picks),
            weights=None if self.weights is None else take(self.weights, picks),
            roles={name: take(values, picks) for name, values in self.roles.items()},
        )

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
