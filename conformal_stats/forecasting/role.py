"""The column that `time` names, with the series that it orders."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.cells import place_of
from conformal_stats.core.sequential.lags import LagStructure
from conformal_stats.data.clock import Clock, steps_in_tracks, whole_steps
from conformal_stats.data.columns import normalise
from conformal_stats.data.frames import column_values, name_rows
from conformal_stats.data.levels import Levels
from conformal_stats.data.times import is_text, read_times, refuse_dates_as_digits, show_time
from conformal_stats.errors import ConformalError
from conformal_stats.forecasting.lags import (
    HandMadeLag,
    ResponseLags,
    find_hand_made_lag,
    find_steps,
    values_at,
    with_columns,
)
from conformal_stats.forecasting.panel import Panel, series_columns
from conformal_stats.formula import FormulaDesign
from conformal_stats.formula.design.scope import ACCEPTED_KEY
from conformal_stats.formula.functions.time import Lagged
from conformal_stats.formula.syntax.expressions import Expression, columns_of
from conformal_stats.formula.syntax.parsing import parse
from conformal_stats.formula.syntax.tokens import check_text
from conformal_stats.reading.call import Call
from conformal_stats.reading.roles import ROLES, Reading, Role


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
        values = np.column_stack([history.positions, history.steps, history.tracks])
        return Reading(values, history.tracks >= 0)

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
        return Reading(np.column_stack([positions, steps, np.where(known, tracks, -1)]), known)

    def attach(self, rows: Rows, values: Floats) -> Rows:
        steps, tracks = values[:, 1:].T.astype(np.int64)
        series = self.history.panel.series_of(tracks)
        return rows.with_roles(times=values[:, 0], steps=steps, tracks=tracks, series=series)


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
    if panel.columns and _has_seasons(expressions, name):
        _check_one_step(clock)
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


def _check_one_step(clock: Clock) -> None:
    """season() sees the times of all series together, and must find the step that each has."""
    together = Clock.learn(clock.times, clock.name)
    if together.by_calendar != clock.by_calendar or abs(together.step / clock.step - 1) > 0.01:
        raise ConformalError(
            f"Each series steps by {clock.show_step()}, but they fall at different places within "
            f"a step, so their seasons cannot be lined up. Round {clock.name!r} down to the "
            "start of each step, as with .dt.to_period()."
        )


def _check_one_row_a_time(tracks: Ints, steps: Ints, lag: Lagged) -> None:
    if len(np.unique(place_of(tracks, steps))) < len(tracks):
        raise ConformalError(
            f"{lag} has no one value, since some rows share a time. Name the columns that tell "
            "them apart in `series`, or keep one row for each time."
        )
