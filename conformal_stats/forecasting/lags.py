"""Lagged columns: those that `lag()` asks for, and those that the user made from the response."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.cells import place_of
from conformal_stats.data.columns import to_numbers
from conformal_stats.errors import ConformalError
from conformal_stats.formula import FormulaDesign, quote
from conformal_stats.formula.design.table import InputTable
from conformal_stats.formula.functions.time import Lagged

# A column is compared with the response at up to this lag, in this many rows.
_LONGEST_LAG = 60
_ROWS_COMPARED = 200
# It is that lag if this share of the rows agree, of at least so many.
_AGREEMENT = 0.97
_FEWEST_ROWS = 10
# Rows at which the response changed must agree too, and be at least so many.
_FEWEST_CHANGES = 4


def find_steps(tracks: Ints, steps: Ints, sought_tracks: Ints, sought_steps: Ints) -> Ints:
    """The first row that is at each sought step of a track, or −1."""
    places = place_of(tracks, steps)
    order = np.argsort(places, kind="stable")
    sought = place_of(sought_tracks, sought_steps)
    found = order[np.minimum(places[order].searchsorted(sought), len(order) - 1)]
    return np.where((places[found] == sought) & (sought_tracks >= 0), found, -1)


def values_at(column: pd.Series, rows: Ints) -> Any:
    """A column's values at some rows, with a missing value for −1."""
    values = column.array if pd.api.types.is_extension_array_dtype(column) else column.to_numpy()
    return pd.api.extensions.take(values, rows, allow_fill=True)


def with_columns(frame: pd.DataFrame, columns: dict[Hashable, Any]) -> pd.DataFrame:
    """A table with some columns added or replaced. The user's own is left alone."""
    frame = frame.copy(deep=False)
    for name, values in columns.items():
        frame[name] = values
    return frame


@dataclass(frozen=True, eq=False)
class ResponseLags:
    """The `names` of the response's lags, in the complete rows of a `frame`."""

    design: FormulaDesign
    names: tuple[Lagged, ...]
    frame: pd.DataFrame

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(name.steps for name in self.names)

    @property
    def columns(self) -> Ints:
        places = np.arange(len(self.design.names))
        terms = [term for term in self.design.terms if set(term.predictors) & set(self.names)]
        return np.array([place for term in terms for place in places[term.columns]], dtype=np.intp)

    @cached_property
    def _offset(self) -> Floats | None:
        return self.design.code(self.frame).offset

    def recoded(self, rows: Rows, positions: Ints, responses: Floats) -> tuple[Rows, Mask]:
        design = self.design
        if np.isnan(responses).all():
            return rows, np.ones(len(rows), dtype=bool)
        if not design.response_is_column:
            assert design.back_transform is not None
            responses = design.back_transform.inverse(responses)
        frame = self.frame.take(positions)
        table = InputTable(frame, design.inputs)
        for name, values in zip(self.names, responses.T, strict=True):
            known = to_numbers(table.values(name), name)
            table.assume(name, np.where(np.isnan(values), known, values))
        is_defined = np.ones(len(rows), dtype=bool)
        for variable in design.coder.variables:
            if set(variable.columns) & set(self.names):
                values = variable.evaluate(table).values
                if isinstance(values, np.ndarray):
                    is_defined &= (np.abs(values) < 1e100).reshape(len(rows), -1).all(axis=1)
        coded = design.coder.code(table, "nan", is_defined)
        x = rows.x.copy()
        x[coded.complete] = coded.x
        offset = rows.offset
        if offset is not None and self._offset is not None:
            offset = offset.copy()
            offset[coded.complete] -= self._offset[positions[coded.complete]]
            offset[coded.complete] += coded.offset
        roles = {name: rows.roles[name].copy() for name in coded.roles}
        for role, values in roles.items():
            values[coded.complete] = coded.roles[role]
        return replace(rows.with_roles(**roles), matrix=x, offset=offset), coded.complete


class HandMadeLag(NamedTuple):
    """A `column` that is the `response` of some `steps` before, or a rising function of that."""

    column: Hashable
    response: Hashable
    steps: int

    def refusal(self, horizon: int) -> ConformalError:
        return ConformalError(
            f"{self.column!r} follows {self.response!r} by {self.steps:,} "
            f"{'step' if self.steps == 1 else 'steps'}, so it is not yet known for a forecast "
            f"{horizon:,} steps ahead. Write lag({quote(self.response)}, {self.steps}) in its "
            "place, for which a forecast then stands in."
        )


def find_hand_made_lag(
    frame: pd.DataFrame,
    response: Hashable,
    predictors: Iterable[Hashable],
    order: Ints,
    tracks: Ints,
) -> HandMadeLag | None:
    """Find the shortest lag among the predictors, in rows that `order` sorts by track and time."""
    numeric = [name for name in predictors if frame[name].dtype.kind in "fiu"]
    if not numeric or frame[response].dtype.kind not in "fiu":
        return None
    order = order[-_ROWS_COMPARED - _LONGEST_LAG :]
    x = frame[numeric].take(order).to_numpy(float, na_value=np.nan)
    y = frame[response].take(order).to_numpy(float, na_value=np.nan)
    tracks = tracks[order]
    for steps in range(1, min(_LONGEST_LAG, len(y) - _FEWEST_ROWS) + 1):
        rows = np.flatnonzero((tracks[steps:] == tracks[:-steps]) & ~np.isnan(y[:-steps]))
        if len(rows) < _FEWEST_ROWS:
            continue
        found = np.flatnonzero(_follows(x[rows + steps], y[rows], tracks[rows]))
        if len(found):
            return HandMadeLag(numeric[found[0]], response, steps)
    return None


def _follows(x: Floats, y: Floats, tracks: Ints) -> Mask:
    """Mark the columns of x that are y, or a rising function of it."""

    def mostly(agrees: Mask) -> Mask:
        return agrees.sum(axis=0) >= max(_AGREEMENT * len(agrees), _FEWEST_CHANGES)

    changes = np.where(np.diff(tracks) == 0, np.diff(y), 0.0)
    is_equal = x == y[:, None]
    # Any two columns that are nearly always 0 are nearly always equal.
    is_copy = mostly(is_equal) & mostly(is_equal[1:][changes != 0])

    order = np.argsort(y)
    in_order = mostly(np.sign(np.diff(x[order], axis=0)) == np.sign(np.diff(y[order]))[:, None])
    if not in_order.any():
        return is_copy
    # Any two trends are in the same order, so a function must follow both rises and falls.
    x_changes = np.diff(x, axis=0)
    turns_alike = mostly(x_changes[changes > 0] > 0) & mostly(x_changes[changes < 0] < 0)
    return is_copy | (in_order & turns_alike & (len(np.unique(y)) > _FEWEST_ROWS))
