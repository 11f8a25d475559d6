"""A fit with `time` as its series see it, and its backtest."""

from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints
from conformal_stats.display.tables import PlottedTable
from conformal_stats.errors import ConformalError, listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.forecasting.calibration import RollingCalibration
from conformal_stats.forecasting.rules import PastIntervals, RollingRule
from conformal_stats.forecasting.scales import SETTLED
from conformal_stats.forecasting.series import History, Time
from conformal_stats.formula.seasons import Lagged
from conformal_stats.prediction.intervals import set_columns
from conformal_stats.prediction.units import Units

# --------------------------------------------------------------------------------------------------
# A fit with `time`, as its forecasts, backtests, fans and summary see it.

_MOST_ROWS = 10**7
_DAYS_IN_WEEK = 7


@dataclass(frozen=True, eq=False)
class Timeline:
    """A fit with `time`, with the role of that column and its rule."""

    fitted: FittedCall
    role: Time
    rule: RollingRule

    @classmethod
    def find(cls, fitted: FittedCall) -> "Timeline | None":
        """The fit's timeline, if it has `time`."""
        role = fitted.reader.roles.get(Time.name)
        if not isinstance(role, Time) or not isinstance(fitted.rule, RollingRule):
            return None
        return cls(fitted, role, fitted.rule)

    @classmethod
    def of(cls, fitted: FittedCall, asked: str) -> "Timeline":
        """The fit's timeline, without which what was `asked` is an error."""
        timeline = cls.find(fitted)
        if timeline is None:
            raise ConformalError(
                f"{asked} needs a fit with `time`. Name the column that puts the rows in order, "
                'as in fit.update(time="date").'
            )
        return timeline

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
        """The next so many times of each track, on the days of the week that the fit has seen."""
        history = self.history
        clock = history.clock
        tracks = self.tracks
        if count * len(tracks) > _MOST_ROWS:
            raise ConformalError(
                f"A forecast has at most {_MOST_ROWS:,} rows. Ask for fewer steps."
            )
        horizons = np.tile(np.arange(1, count + 1), len(tracks))
        tracks = np.repeat(tracks, count)
        if clock.weekdays is not None:
            last_days = history.times[self.role.last_rows_of(tracks)].day_of_week.to_numpy()
            weeks, place = np.divmod(
                clock.weekdays.searchsorted(last_days) + horizons, len(clock.weekdays)
            )
            horizons = _DAYS_IN_WEEK * weeks + clock.weekdays[place] - last_days
        if unknown := self.unknown_columns(horizons.max()):
            raise ConformalError(
                f"`forecast` knows the future of time and series alone, and this fit also reads "
                f"{listing(unknown)}. Give future rows with their values to fit.predict()."
            )
        return self.future_rows(tracks, horizons)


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
