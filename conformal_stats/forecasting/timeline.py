"""The rows of a fit with `time`: future ones as it reads them, and past ones in a backtest."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints, thinned
from conformal_stats.data.frames import name_rows, stack_frames
from conformal_stats.data.times import read_times
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.errors import ConformalError, listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.source import Source
from conformal_stats.forecasting.calibration import NEED_OF_FUTURE_ROWS, RollingCalibration
from conformal_stats.forecasting.rules import PastIntervals, RollingRule
from conformal_stats.forecasting.scales import SETTLED
from conformal_stats.forecasting.series import (
    MISSING,
    History,
    Time,
    find_steps,
    values_at,
    with_columns,
)
from conformal_stats.forecasting.stages import ranges
from conformal_stats.formula.design import UNSEEN_ADVICE
from conformal_stats.formula.seasons import Lagged
from conformal_stats.prediction.intervals import set_columns
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import Cases
from conformal_stats.storage import ANSWERED_ROWS, Answers

# --------------------------------------------------------------------------------------------------
# A fit with `time`, as its forecasts, backtests, fans and summary see it.

_MOST_ROWS = 10**7


@dataclass(frozen=True, eq=False)
class Timeline:
    """A fit with `time`, with the role of that column and its rule."""

    fitted: FittedCall
    role: Time
    rule: RollingRule

    @classmethod
    def of(cls, fitted: FittedCall) -> "Timeline":
        role = fitted.reader.roles[Time.name]
        assert isinstance(role, Time)
        assert isinstance(fitted.rule, RollingRule)
        return cls(fitted, role, fitted.rule)

    @property
    def history(self) -> History:
        return self.role.history

    @property
    def calibration(self) -> RollingCalibration:
        return self.rule.calibration

    @cached_property
    def table_rows(self) -> Ints:
        """Where the complete rows are in the fitted table."""
        return np.flatnonzero(self.fitted.cases.complete)

    @property
    def tracks(self) -> Ints:
        """The tracks that have complete rows."""
        cells = self.calibration.cells
        return cells.tracks[cells.track_edges[:-1]]

    def times_at(self, positions: Ints) -> pd.Index:
        """The times of some complete rows."""
        return self.history.times[self.table_rows[positions]].rename(self.history.clock.name)

    def labels(self, tracks: Ints) -> pd.DataFrame:
        """The columns that tell some tracks apart."""
        columns = list(self.history.panel.columns)
        return self.history.table[columns].take(self.role.last_rows_of(tracks))

    def check_reach(self, horizon: int) -> None:
        """Refuse a horizon at which a lag that the user made would not be known."""
        hand_made = self.history.hand_made
        if hand_made is not None and horizon > hand_made.steps:
            raise hand_made.refusal(horizon)

    @cached_property
    def _carried(self) -> list[Hashable]:
        """The columns that every future row takes from the last one of its track."""
        columns = list(self.history.panel.columns)
        rows = self.calibration.cells.rows
        if rows.groups is not None and self.fitted.call.by not in columns:
            changes = (np.diff(rows.groups) != 0) & (np.diff(rows.roles["tracks"]) == 0)
            columns += [] if changes.any() else [self.fitted.call.by]
        return columns

    def unknown_columns(self, horizon: int) -> list[Hashable]:
        """The columns that a forecast so far ahead reads, and whose future only the user knows."""
        history = self.history
        reader = self.fitted.reader
        read = [name for design in reader.designs for name in design.predictors]
        read += [
            name
            for role in reader.roles_of_new_rows
            if role is not self.role
            for name in role.columns
        ]
        known = {history.clock.name, *self._carried, *history.response_lags}
        known |= {lag for lag in history.lags if lag.steps >= horizon}
        unknown = [
            name.column if isinstance(name, Lagged) else name for name in read if name not in known
        ]
        return [name for name in dict.fromkeys(unknown) if name not in known]

    @property
    def has_periods(self) -> bool:
        return isinstance(self.history.table[self.history.clock.name].dtype, pd.PeriodDtype)

    def future_rows(self, tracks: Ints, horizons: Ints) -> pd.DataFrame:
        """A row for each track, so many steps after its last, with what is known of it."""
        history = self.history
        last = self.role.last_rows_of(tracks)
        rows = history.table[self._carried].take(last).reset_index(drop=True)
        rows[history.clock.name] = self._as_given(
            history.clock.after(history.times[last], horizons)
        )
        return rows

    def _as_given(self, times: pd.Index) -> Any:
        """Times as the kind of thing that the user's column holds."""
        dtype = self.history.table[self.history.clock.name].dtype
        if self.has_periods:
            return times.to_period(dtype.freq)
        return times.astype(np.int64) if dtype.kind in "iu" else times

    def next_rows(self, count: int) -> pd.DataFrame:
        """The next so many times of each track."""
        tracks = self.tracks
        if count * len(tracks) > _MOST_ROWS:
            raise ConformalError(
                f"A forecast has at most {_MOST_ROWS:,} rows. Ask for fewer steps."
            )
        horizons = np.tile(np.arange(1, count + 1), len(tracks))
        tracks = np.repeat(tracks, count)
        if unknown := self.unknown_columns(count):
            raise ConformalError(
                f"`forecast` knows the future of time and series alone, and this fit also reads "
                f"{listing(unknown)}. Give future rows with their values to fit.predict()."
            )
        return self.future_rows(tracks, horizons)


# --------------------------------------------------------------------------------------------------
# Reading future rows: their lags, the rows that lead up to them, and their forecasts.

# With a lag of the response, each step takes a pass through the formula.
_MOST_STEPS_WITH_LAGS = 2000
_ANSWERED_HORIZONS = (1, 6, 48)


class ForecastSource(Source):
    """A fit with `time`. A row is forecast as it is read, while the rows before it are at hand."""

    has_held_out = False
    need_of_rows = NEED_OF_FUTURE_ROWS

    def __init__(self, fitted: FittedCall) -> None:
        super().__init__(fitted)
        self.timeline = Timeline.of(fitted)
        self.links_rows = bool(self.timeline.history.lags)

    def answers(self) -> Answers:
        """The intervals are those of some tracks' last rows, if they came again later."""
        cells = self.timeline.calibration.cells
        last = cells.edges[cells.track_edges[1:]] - 1
        last = last[thinned(len(last), ANSWERED_ROWS)]
        rows = cells.rows.take(np.repeat(last, len(_ANSWERED_HORIZONS)))
        steps = rows.roles["steps"] + np.tile(_ANSWERED_HORIZONS, len(last))
        return self.fitted.answers(rows.with_roles(steps=steps))

    def read(self, frame: pd.DataFrame, unseen: str = "error") -> Cases:
        timeline = self.timeline
        history = timeline.history
        name = history.clock.name
        if unseen == "error":
            self._check_series(frame)
        if history.parses_text or history.lags:
            times = history.clock.comparable(read_times(frame, name))
            frame = with_columns(frame, {name: times}) if history.parses_text else frame
        table = self._with_lags(self._with_rows_between(frame)) if history.lags else frame
        cases = self._without_broken_chains(self.fitted.read(table, unseen))
        timeline.check_reach(timeline.calibration.horizons(cases.rows).max(initial=0))
        lags = timeline.role.lags_in(self.fitted.design, table, cases.complete)
        cases = replace(cases, rows=timeline.calibration.with_forecasts(cases.rows, lags))
        if len(table) == len(frame):
            return cases
        return replace(cases.take(np.arange(len(frame))), index=frame.index)

    def _check_series(self, frame: pd.DataFrame) -> None:
        panel = self.timeline.history.panel
        tracks = panel.tracks(frame)
        is_unseen = (self.timeline.role.last_rows_of(tracks) < 0) & (tracks != MISSING)
        if is_unseen.any():
            raise ConformalError(
                f"No complete fitted row has the {listing(panel.columns)} of "
                f"{name_rows(frame.index, is_unseen)}, and a forecast needs a past. "
                f"{UNSEEN_ADVICE}"
            )

    def _without_broken_chains(self, cases: Cases) -> Cases:
        """Count a row as incomplete if one whose forecast would stand in for its lag is."""
        while len(cases.rows):
            tracks = cases.rows.roles["tracks"]
            horizons = self.timeline.calibration.horizons(cases.rows)
            is_whole = np.ones(len(tracks), dtype=bool)
            for lag in self.timeline.history.response_lags:
                sources = find_steps(tracks, horizons, tracks, horizons - lag.steps)
                is_whole &= (horizons <= lag.steps) | (sources >= 0)
            if is_whole.all():
                break
            cases = cases.keeping(is_whole)
        return cases

    def _places(self, frame: pd.DataFrame) -> tuple[Ints, Ints, Ints]:
        """The track, the step and the horizon of each row. A row without a track has horizon 0."""
        role = self.timeline.role
        places = role.read_new(frame).values
        steps, tracks = places["steps"], places["tracks"]
        horizons = steps - role.history.steps[role.last_rows_of(tracks)]
        return tracks, steps, np.where(tracks >= 0, horizons, 0)

    def _with_rows_between(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Add the steps whose forecasts stand in for lags, if they need no predictors."""
        timeline = self.timeline
        if not timeline.history.response_lags:
            return frame
        tracks, _, horizons = self._places(frame)
        if horizons.max(initial=0) > _MOST_STEPS_WITH_LAGS:
            raise ConformalError(
                f"With a lag of the response, a forecast reaches at most "
                f"{_MOST_STEPS_WITH_LAGS:,} steps. Shorten the horizon, or drop the lag."
            )
        farthest = np.zeros(len(timeline.history.panel.keys), dtype=np.int64)
        np.maximum.at(farthest, tracks[tracks >= 0], horizons[tracks >= 0])
        between = ranges(np.ones_like(farthest), np.maximum(farthest, 1))
        is_absent = find_steps(tracks, horizons, *between) < 0 if len(frame) else np.zeros(0, bool)
        if timeline.unknown_columns(farthest.max()) or not is_absent.any():
            return frame
        added = timeline.future_rows(between[0][is_absent], between[1][is_absent])
        name = timeline.history.clock.name
        # As dates, since periods and dates do not stack.
        if frame[name].dtype != added[name].dtype and not timeline.has_periods:
            frame = with_columns(frame, {name: read_times(frame, name)})
        return stack_frames(frame, added)

    def _with_lags(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Look up each lag among the new rows, and else among the fitted ones."""
        history = self.timeline.history
        tracks, steps, horizons = self._places(frame)
        all_tracks = np.append(tracks, history.tracks)
        all_steps = np.append(steps, history.steps)
        columns: dict[Hashable, object] = {}
        for lag in history.lags:
            fitted = history.table[lag.column]
            is_future = horizons > lag.steps
            sources = find_steps(all_tracks, all_steps, tracks, steps - lag.steps)
            if lag in history.response_lags:
                is_lacking = is_future & ((sources < 0) | (sources >= len(frame)))
                # Any fitted value holds the place of a forecast. A new row's response is not read.
                holder = np.flatnonzero(self.fitted.cases.complete)[-1]
                known = values_at(fitted, np.maximum(sources - len(frame), -1))
                columns[lag] = (
                    pd.Series(known).mask(is_future, history.table[lag].iloc[holder]).array
                )
            else:
                is_lacking = is_future & (sources < 0)
                given = frame.get(lag.column, pd.Series(values_at(fitted, np.full(len(frame), -1))))
                both = stack_frames(fitted.to_frame(), given.to_frame(lag.column))[lag.column]
                turned = np.where(sources < len(frame), sources + len(fitted), sources - len(frame))
                columns[lag] = values_at(both, np.where(sources < 0, -1, turned))
            if is_lacking.any():
                raise ConformalError(
                    f"For {name_rows(frame.index, is_lacking)}, {lag} lies in the future too. "
                    "Give a row, with its predictors, for every step up to the last one."
                )
        return with_columns(frame, columns)


# --------------------------------------------------------------------------------------------------
# Forecasts of past rows, each from what was known some steps before.


def check_steps(steps: Any, argument: str) -> int:
    is_number = isinstance(steps, Real) and not isinstance(steps, bool)
    if not (is_number and 1 <= steps < 2**53 and steps == int(steps)):
        raise ConformalError(
            f"{argument}={steps!r} is not valid. Give one whole number of steps, from 1 up."
        )
    return int(steps)


def past_intervals(timeline: Timeline, horizon: int, alpha: Fraction) -> PastIntervals:
    """Forecast each row from the last origin at least `horizon` steps before it.

    The first few are left out, unless there are no others.
    """
    calibration = timeline.calibration
    past = calibration.past(*calibration.cells.reached(horizon))
    is_settled = past.forecasts.freedom >= SETTLED
    return timeline.rule.intervals(past[is_settled] if is_settled.any() else past, alpha)


def backtest(timeline: Timeline, horizon: int, alpha: Fraction, units: Units) -> PlottedTable:
    """Tabulate the forecasts of past rows at one horizon, with whether each covered."""
    fitted = timeline.fitted
    timeline.check_reach(horizon)
    past = past_intervals(timeline, horizon, alpha)
    if len(past.positions) == 0:
        raise ConformalError(
            f"No row lies {horizon:,} or more steps after a time from which it could be forecast: "
            "a series needs two more times than it has coefficients. Add rows, drop terms, "
            "or shorten the horizon."
        )
    y = fitted.y[past.positions]
    columns = {
        "time": timeline.times_at(past.positions).array,
        "observed": units.shown(y),
        "fit": units.shown(past.fit),
        **set_columns(past.bounds, units),
        "covered": past.bounds.covers(y),
        "horizon": past.horizons,
    }
    labels = timeline.labels(fitted.cases.rows.roles["tracks"][past.positions])
    table = beside_keys(labels, pd.DataFrame(columns)).set_axis(fitted.cases.labels[past.positions])
    return PlottedTable.of("backtest", table, float(1 - alpha))


def beside_keys(keys: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Put the user's columns in front of ours. One that has a name of ours gets an underscore."""
    keys = keys.rename(columns={name: f"{name}_" for name in table.columns})
    return pd.concat([keys.set_axis(table.index), table], axis=1)
