"""The columns that `time` and `series` name, with the lags and the units that they order."""

import math
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.rows import Rows
from conformal_stats.data.clock import Clock, steps_in_tracks, whole_steps
from conformal_stats.data.columns import normalise, to_levels, to_numbers
from conformal_stats.data.frames import column_values, name_rows
from conformal_stats.data.levels import Levels, warn_of_lookalikes
from conformal_stats.data.times import is_text, read_times, refuse_dates_as_digits, show_time
from conformal_stats.errors import ConformalError
from conformal_stats.forecasting.forecaster import LagStructure
from conformal_stats.forecasting.stages import place_of
from conformal_stats.formula import FormulaDesign, quote
from conformal_stats.formula.expressions import Expression, columns_of
from conformal_stats.formula.parsing import parse
from conformal_stats.formula.scope import ACCEPTED_KEY, CLOCK_KEY
from conformal_stats.formula.seasons import Lagged
from conformal_stats.formula.tree import check_text
from conformal_stats.formula.variables import InputTable
from conformal_stats.reading.call import Call
from conformal_stats.reading.roles import ROLES, LabelRole, Reading, Role, check_column_name

# --------------------------------------------------------------------------------------------------
# Lagged columns: those that `lag()` asks for, and those that the user made from the response.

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


# --------------------------------------------------------------------------------------------------
# Which rows belong together: the series that the user names, and the units that a formula does.

MISSING = -1
UNSEEN = -2
# A panel has at least this share of rows at a time that another row of their series has too.
_LEAST_SHARED = 0.05
# Factors tell such rows apart if they leave no more than this share of them.
_MOST_LEFT = 0.1


def series_columns(series: Any, time: Hashable) -> tuple[Hashable, ...]:
    """The columns that `series` names."""
    if series is None:
        return ()
    names = tuple(dict.fromkeys(series)) if isinstance(series, list | tuple) else (series,)
    for name in names:
        check_column_name("series", name)
    if not names or time in names:
        raise ConformalError(
            f"series={series!r} is not valid. Name the columns that tell the series apart, "
            "without that of `time`."
        )
    return names


@dataclass(frozen=True, eq=False)
class Panel:
    """Numbers the tracks: each combination of the `series` columns and then the `units` ones."""

    series: tuple[Hashable, ...]
    units: tuple[Hashable, ...]
    labels: list[LabelRole]
    # The fitted combinations of the labels' codes, each as one number, in order.
    keys: Ints

    @classmethod
    def learn(
        cls,
        frame: pd.DataFrame,
        series: tuple[Hashable, ...],
        factors: Sequence[Hashable],
        times: pd.Index,
        usable: Mask,
    ) -> "Panel":
        """`factors` are those of the formula, which may tell apart rows that share a time."""
        labels = {name: LabelRole.learn(frame, name) for name in series}
        for name in series:
            warn_of_lookalikes(to_levels(column_values(frame, name), name), str(name))
        cells = pd.DataFrame({-1: pd.factorize(times)[0][usable]})
        for number, role in enumerate(labels.values()):
            cells[-2 - number] = role.read(frame).values[usable]
        units: tuple[Hashable, ...] = ()
        shared = cells.duplicated().sum() if factors else 0
        if shared >= max(2, _LEAST_SHARED * len(cells)):
            candidates = [LabelRole.learn(frame, name) for name in factors]
            codes = [role.read(frame).values[usable] for role in candidates]
            chosen = [candidates[i] for i in _telling_apart(cells, codes, _MOST_LEFT * shared)]
            units = tuple(role.column for role in chosen)
            labels |= dict(zip(units, chosen, strict=True))
        panel = cls(series, units, list(labels.values()), np.zeros(1, dtype=np.intp))
        keys = panel._keys(frame)
        return cls(series, units, panel.labels, np.unique(keys[usable & (keys >= 0)]))

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return self.series + self.units

    def _keys(self, frame: pd.DataFrame) -> Ints:
        keys = np.zeros(len(frame), dtype=np.intp)
        is_missing = np.zeros(len(frame), dtype=bool)
        is_unseen = np.zeros(len(frame), dtype=bool)
        for role in self.labels:
            codes, known = role.read(frame)
            keys = keys * len(role.levels) + codes
            is_missing |= ~known
            is_unseen |= codes < 0
        return np.select([is_missing, is_unseen], [MISSING, UNSEEN], keys)

    def tracks(self, frame: pd.DataFrame) -> Ints:
        """The track of each row, or else `MISSING` or `UNSEEN`."""
        keys = self._keys(frame)
        tracks = pd.Index(self.keys).get_indexer(keys)
        return np.where((tracks < 0) & (keys != MISSING), UNSEEN, tracks)

    def series_of(self, tracks: Ints) -> Ints:
        units = math.prod(len(role.levels) for role in self.labels[len(self.series) :])
        return np.unique(self.keys // units, return_inverse=True)[1][tracks]


def _telling_apart(cells: pd.DataFrame, factors: list[Ints], most_left: float) -> list[int]:
    """The fewest factors, by number, that tell apart the rows of a cell, or [] if none can."""

    def suffice(chosen: list[int]) -> bool:
        parts = pd.DataFrame({i: factors[i] for i in chosen}, cells.index)
        return bool(cells.join(parts).duplicated().sum() <= most_left)

    chosen = list(range(len(factors)))
    if not suffice(chosen):
        return []
    for number in sorted(chosen, key=lambda i: factors[i].max()):
        others = [i for i in chosen if i != number]
        if suffice(others):
            chosen = others
    return chosen


# --------------------------------------------------------------------------------------------------
# The column that `time` names, with the series that it orders.


@dataclass(frozen=True, eq=False)
class History:
    """The fitted `table` with its lags, and each row's place in time. A track of −1 has none."""

    table: pd.DataFrame
    clock: Clock
    panel: Panel
    times: pd.Index
    tracks: Ints
    positions: Floats
    steps: Ints
    lags: tuple[Lagged, ...]
    response_lags: tuple[Lagged, ...]
    hand_made: HandMadeLag | None
    # Whether the formulas read the times, which were text, as dates.
    parses_text: bool
    # Whether the main formula has season() or fourier() of the times.
    has_seasons: bool


@ROLES.register
@dataclass(frozen=True, eq=False)
class Time(Role):
    """Gives each row its time, its step and its track. `last_rows` ends each track, or is −1."""

    learned: History | None = None
    last_rows: Ints | None = None

    name = "time"

    @property
    def history(self) -> History:
        assert self.learned is not None
        return self.learned

    @property
    def columns(self) -> tuple[Hashable, ...]:
        lagged = tuple(
            lag.column for lag in self.history.lags if lag not in self.history.response_lags
        )
        return (self.column, *self.history.panel.series, *lagged)

    @property
    def reserved(self) -> tuple[Hashable, ...]:
        # A trend in time is an ordinary term.
        return (*self.history.panel.series, *self.history.lags)

    def for_call(self, call: Call, frame: pd.DataFrame, scope: Mapping[str, Any]) -> Self:
        history = _learn_history(call, frame)
        if ACCEPTED_KEY not in scope:
            refuse_dates_as_digits(history.clock.times, self.column)
        return replace(self, learned=history)

    def extended(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self.history.table

    def scoped(self, scope: Mapping[str, Any]) -> Mapping[str, Any]:
        return ChainMap({CLOCK_KEY: self.history.clock}, scope)  # type: ignore[arg-type]

    def arguments(self, design: FormulaDesign, complete: Mask) -> dict[str, Any]:
        history = self.history
        reach = history.hand_made.steps if history.hand_made else np.inf
        return {"time": LagStructure(self.lags_in(design, history.table, complete), reach)}

    def lags_in(
        self, design: FormulaDesign, frame: pd.DataFrame, complete: Mask
    ) -> ResponseLags | None:
        """The response's lags in the complete rows of a table, if the formula has any."""
        names = self.history.response_lags
        if not names:
            return None
        if not design.response_is_column and design.back_transform is None:
            raise ConformalError(
                f"A forecast of {design.response_name!r} cannot stand in for {names[0]}. Make the "
                "response a column of its own, and lag that."
            )
        return ResponseLags(design, names, frame.loc[complete, list(design.predictors)])

    def settled(self, frame: pd.DataFrame, complete: Mask) -> Self:
        history = self.history
        rows = np.flatnonzero(complete)
        rows = rows[np.lexsort((history.steps[rows], history.tracks[rows]))]
        rows = rows[np.diff(history.tracks[rows], append=-1) != 0]
        last_rows = np.full(len(history.panel.keys), -1)
        last_rows[history.tracks[rows]] = rows
        return replace(self, last_rows=last_rows)

    def read(self, frame: pd.DataFrame) -> Reading:
        history = self.history
        places = _as_places(history.positions, history.steps, history.tracks)
        return Reading(places, history.tracks >= 0)

    def last_rows_of(self, tracks: Ints) -> Ints:
        assert self.last_rows is not None
        return np.where(tracks >= 0, self.last_rows[np.maximum(tracks, 0)], -1)

    def read_new(self, frame: pd.DataFrame) -> Reading:
        history = self.history
        positions = history.clock.positions(read_times(frame, self.column))
        tracks = history.panel.tracks(frame)
        last = self.last_rows_of(tracks)
        known = (last >= 0) & ~np.isnan(positions)
        horizons = whole_steps(np.where(known, positions - history.positions[last], 1.0))
        is_past = horizons == 0
        if is_past.any():
            whose = " of its series" if history.panel.columns else ""
            raise ConformalError(
                f"A forecast needs a {self.column!r} at least a step after the last fitted one"
                f"{whose}, {show_time(history.times[last[is_past][0]])}, and that fails in "
                f"{name_rows(frame.index, is_past)}. Give later rows, or see fit.backtest() for "
                "forecasts of past ones."
            )
        steps = history.steps[last] + horizons
        return Reading(_as_places(positions, steps, np.where(known, tracks, -1)), known)

    def attach(self, rows: Rows, values: Floats) -> Rows:
        return rows.with_roles(
            times=values["positions"].copy(),
            steps=values["steps"].copy(),
            tracks=values["tracks"].copy(),
            series=self.history.panel.series_of(values["tracks"]),
        )


def _as_places(positions: Floats, steps: Ints, tracks: Ints) -> Any:
    """Each row's place in time, as an array with named fields."""
    places = np.empty(len(steps), [("positions", float), ("steps", np.int64), ("tracks", np.int64)])
    places["positions"], places["steps"], places["tracks"] = positions, steps, tracks
    return places


def _learn_history(call: Call, frame: pd.DataFrame) -> History:
    name = call.time
    series = series_columns(call.series, name)
    responses, main, sides = _expressions(call, frame, series)
    expressions = main + sides
    used = columns_of(*expressions)
    lags = tuple(each for each in used if isinstance(each, Lagged))
    response_lags = tuple(lag for lag in lags if lag.column in responses)
    if set(response_lags) & set(columns_of(*sides)) or any(
        isinstance(r, Lagged) for r in responses
    ):
        raise ConformalError(
            "A lag of the response belongs on the right of the main formula, where a forecast can "
            "stand in for it. Move it there, perhaps as offset(lag(y))."
        )

    times = read_times(frame, name)
    usable = ~times.isna()
    if not lags:
        # A row without a response then has no part to play, not even in the step.
        for response in responses:
            usable &= ~pd.isna(column_values(frame, response))
    factors = [each for each in _factors(main, frame) if each != name and each not in series]
    panel = Panel.learn(frame, series, factors, times, usable)
    tracks = np.where(usable, np.maximum(panel.tracks(frame), -1), -1)
    usable = tracks >= 0
    clock = Clock.learn(times[usable], name, tracks[usable])
    positions = clock.positions(times)
    steps = np.zeros(len(frame), dtype=np.int64)
    steps[usable] = steps_in_tracks(positions[usable], tracks[usable])

    # A term with Python's methods, such as date.str[:4], sees text as it is.
    parses_text = is_text(column_values(frame, name)) and all(
        each.uses.is_plain for each in expressions if name in each.column_names
    )
    table = with_columns(frame, {name: times}) if parses_text else frame
    if lags:
        _check_one_row_a_time(tracks[usable], steps[usable], lags[0])
        sources = {lag: find_steps(tracks, steps, tracks, steps - lag.steps) for lag in lags}
        table = with_columns(
            table, {lag: values_at(table[lag.column], sources[lag]) for lag in lags}
        )
    hand_made = None
    others = [each for each in used if each in frame.columns and each not in (name, *responses)]
    if others and len(responses) == 1:
        order = np.lexsort((steps, tracks))[np.count_nonzero(~usable) :]
        hand_made = find_hand_made_lag(frame, responses[0], others, order, tracks)
    return History(
        table,
        clock,
        panel,
        times,
        tracks,
        positions,
        steps,
        lags,
        response_lags,
        hand_made,
        parses_text,
        has_seasons=_has_seasons(main, name),
    )


def _expressions(
    call: Call, frame: pd.DataFrame, series: tuple[Hashable, ...]
) -> tuple[tuple[Hashable, ...], tuple[Expression, ...], tuple[Expression, ...]]:
    """The response's columns, the variables of the main formula, and those of any others."""
    names = tuple(frame.columns.tolist())
    formula = check_text(call.formula, "formula")
    main = parse(formula, names, reserved=series, argument="formula", is_two_sided=True)
    assert main.response is not None
    responses = main.response.columns
    sides: tuple[Expression, ...] = ()
    for argument, text in call.side_formulas.items():
        formula = check_text(text, argument)
        reserved = (*series, *responses)
        side = parse(formula, names, reserved=reserved, argument=argument, is_two_sided=False)
        sides += side.variables
    return responses, main.variables, sides


def _factors(expressions: tuple[Expression, ...], frame: pd.DataFrame) -> list[Hashable]:
    """The columns that a formula reads as labels."""
    found = []
    for expression in expressions:
        for identifier, name in expression.columns.items():
            if isinstance(name, Lagged):
                continue
            is_declared = identifier in expression.uses.as_labels or expression.is_random_effect
            if is_declared or isinstance(normalise(column_values(frame, name), name), Levels):
                found.append(name)
    return list(dict.fromkeys(found))


def _has_seasons(expressions: tuple[Expression, ...], time: Hashable) -> bool:
    called = {
        name.text for each in expressions if time in each.column_names for name in each.uses.names
    }
    return bool(called & {"season", "fourier"})


def _check_one_row_a_time(tracks: Ints, steps: Ints, lag: Lagged) -> None:
    if len(np.unique(place_of(tracks, steps))) < len(tracks):
        raise ConformalError(
            f"{lag} has no one value, since some rows share a time. Name the columns that tell "
            "them apart in `series`, or keep one row for each time."
        )
