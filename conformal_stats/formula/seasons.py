"""The functions of a formula that concern time: season(), fourier() and lag()."""

from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.data.clock import (
    DAY,
    Clock,
    as_times,
    months_of,
    refuse_dates_as_digits,
    seconds_of,
)
from conformal_stats.data.levels import Levels
from conformal_stats.formula.functions import Remember
from conformal_stats.formula.limits import MOST_COLUMNS

_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]


@dataclass(frozen=True)
class Lagged:
    """The name of a column that holds another's value some steps before."""

    column: Hashable
    steps: int

    def __repr__(self) -> str:
        return f"lag({self.column}, {self.steps})"


def lag(x: Any, k: int = 1) -> Any:
    """The columns inside lag() are read as `Lagged` ones, so there is nothing left to do."""
    return x


def season(t: Any, period: Any = None, *, remember: Remember) -> Levels:
    """The place of each time in the calendar's cycle, or in one of `period` steps."""
    times, clock = _with_clock(t, remember)
    if period is None and isinstance(times, pd.DatetimeIndex):
        return _in_calendar(times, clock)
    if period is None:
        # R writes the times of a monthly series as 1949.000, 1949.083, and so on.
        period = round(1 / clock.step)
        if period < 2 or abs(period * clock.step - 1) > 0.01:
            raise ValueError("numbers have no calendar, so give a period, as in season(t, 12)")
    if not (_is_within(period, 2, MOST_COLUMNS) and period == round(period)):
        raise ValueError(
            f"the period must be a whole number of steps, from 2 to {MOST_COLUMNS:,}. "
            "For any other, use fourier(t, period, k)"
        )
    places = np.round(_steps(times, clock)) % period
    return Levels(places.astype(np.intp), list(range(round(period))), declared=True)


def fourier(t: Any, period: Any, k: Any = 1, *, remember: Remember) -> Floats:
    """The first k sines and cosines that repeat every `period` steps."""
    if not _is_within(period, 2, np.inf):
        raise ValueError("the period must be a number of steps, from 2 up")
    most = min(period / 2, MOST_COLUMNS / 2)
    if not (_is_within(k, 1, most) and k == round(k)):
        raise ValueError(f"k must be a whole number from 1 to {int(most):,}, half the period")
    steps = _steps(*_with_clock(t, remember))
    angles = 2 * np.pi * np.outer(steps % period / period, np.arange(1, k + 1))
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(steps), -1)
    # At half the period, the sine is 0 at every step.
    return waves[:, :-1] if 2 * k == period else waves


def _is_within(value: Any, least: float, most: float) -> bool:
    return isinstance(value, Real) and least <= float(value) <= most and np.isfinite(float(value))


def _with_clock(t: Any, remember: Remember) -> tuple[pd.Index, Clock]:
    """Times on the local clock, by which seasons go, and the step of the fitted ones."""
    column = pd.Series(t)
    times = as_times(column.array, column.name)
    if isinstance(times, pd.DatetimeIndex):
        times = times.tz_localize(None)

    def learn() -> Clock:
        refuse_dates_as_digits(times, column.name)
        return Clock.learn(times, column.name)

    return times, remember(learn)


def _steps(times: pd.Index, clock: Clock) -> Floats:
    """Count steps from 0, or for dates from 1970, so that fitted times are whole numbers."""
    first = clock.times[:1]
    if clock.by_calendar:
        start = months_of(first) // clock.step
    elif isinstance(first, pd.DatetimeIndex | pd.TimedeltaIndex):
        start = seconds_of(first)[0] // clock.step
    elif clock.step < 1:
        start = np.round(first[0] % 1 / clock.step)
    else:
        start = first[0] // clock.step
    return start + clock.positions(times)


def _in_calendar(dates: pd.DatetimeIndex, clock: Clock) -> Levels:
    """The month, quarter or week of the year, the day of the week, or the time of day."""
    labels: list[Any]
    if clock.by_calendar and clock.step == 3:
        codes, labels = dates.quarter - 1, ["Q1", "Q2", "Q3", "Q4"]
    elif clock.by_calendar and clock.step in (1, 2, 4, 6):
        codes, labels = dates.month - 1, _MONTHS
    elif clock.step == 7 * DAY:
        # The odd day or two at the end of a year join its last week.
        codes, labels = np.minimum((dates.day_of_year - 1) // 7, 51), list(range(1, 53))
    elif clock.step == DAY:
        codes, labels = dates.day_of_week, _WEEKDAYS
    elif not clock.by_calendar and clock.step % 60 == 0 and DAY % clock.step == 0:
        minutes = int(clock.step) // 60
        codes = (60 * dates.hour + dates.minute) // minutes
        labels = [f"{start // 60:02}:{start % 60:02}" for start in range(0, 24 * 60, minutes)]
    else:
        raise ValueError(
            f"the calendar has no usual cycle for a step of {clock.show_step()}, so give a "
            "period, as in season(t, 12)"
        )
    return Levels(np.asarray(codes, dtype=np.intp), labels, declared=True)
