"""The functions of a formula that concern time: season(), fourier() and lag()."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.data.clock import Clock, Even, Months, OpeningTimes, PartsOfMonths, nearest
from conformal_stats.data.levels import Levels
from conformal_stats.data.times import (
    DAY,
    HOUR,
    WEEK,
    Dial,
    Wall,
    as_times,
    kind_of,
    refuse_dates_as_digits,
    seconds_since,
)
from conformal_stats.formula.limits import MOST_COLUMNS

# Gives the clock of a term's fitted times, whichever times and name it is called with.
ClockOf = Callable[[pd.Index, Hashable], Clock]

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


def season(t: Any, period: Any = None, *, clock_of: ClockOf) -> Levels:
    """The place of each time in the calendar's cycle, or in one of `period` steps."""
    column = pd.Series(t)
    times = as_times(column.array, column.name)
    clock = clock_of(times, column.name)
    if period is None and (
        isinstance(times, pd.DatetimeIndex) or isinstance(clock.calendar, Months)
    ):
        return _in_calendar(column, times, clock)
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
    places = nearest(_steps(times, clock, period)) % round(period)
    return Levels(places, list(range(round(period))), declared=True)


def fourier(t: Any, period: Any, k: Any = 1, *, clock_of: ClockOf) -> Floats:
    """The first k sines and cosines that repeat every `period` steps."""
    if not _is_within(period, 2, np.inf):
        raise ValueError("the period must be a number of steps, from 2 up")
    most = min(period / 2, MOST_COLUMNS / 2)
    if not (_is_within(k, 1, most) and k == round(k)):
        raise ValueError(f"k must be a whole number from 1 to {int(most):,}, half the period")
    column = pd.Series(t)
    times = as_times(column.array, column.name)
    steps = _steps(times, clock_of(times, column.name), period)
    angles = 2 * np.pi * np.outer(steps % period / period, np.arange(1, k + 1))
    waves = np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(steps), -1)
    # At half the period, the sine is 0 at every step.
    return waves[:, :-1] if 2 * k == period else waves


def _is_within(value: Any, least: float, most: float) -> bool:
    return isinstance(value, Real) and least <= float(value) <= most and np.isfinite(float(value))


def clock_for(times: pd.Index, name: Hashable, of_fit: Clock | None, is_stored: bool) -> Clock:
    """The clock of a fit with `time`, if these are its times, and otherwise their own."""
    # A term such as season(t // 24, 7) has the column's name too.
    if of_fit and name == of_fit.name and of_fit.times.isin(times).all():
        return of_fit
    if not is_stored:
        refuse_dates_as_digits(times, name)
    return Clock.learn(times, name)


def _local(times: pd.Index, clock: Clock) -> Wall:
    """The times at which rows were due. Hours go by the local clock, as people do."""
    if isinstance(times, pd.DatetimeIndex) and isinstance(clock.calendar, Even):
        dial = Dial(times.tz) if clock.step <= HOUR else clock.dial
        return dial.read(clock.as_due(times))
    return clock.dial.read(clock.as_due(times))


def _steps(times: pd.Index, clock: Clock, period: float) -> Floats:
    """Count steps from 0, or for dates from 1970, so that fitted times are whole numbers."""
    calendar = clock.calendar
    if isinstance(calendar, OpeningTimes) and _spans_closed_times(calendar, clock.step, period):
        return _steps_of_wall(times, clock, np.diff(calendar.slots).min())
    if isinstance(calendar, Months) and len(calendar.slots) < 12 and period == 12:
        return calendar.months(_local(times, clock))
    if not isinstance(calendar, Even):
        return clock.origin // clock.step + clock.positions(times)
    if kind_of(times) != "numbers":
        return _steps_of_wall(times, clock, clock.step)
    first = clock.times[0]
    start = np.round(first % 1 / clock.step) if clock.step < 1 else first // clock.step
    return start + clock.positions(times)


def _steps_of_wall(times: pd.Index, clock: Clock, step: float) -> Floats:
    first = _local(clock.times[:1], clock)
    start = seconds_since(np.zeros_like(first), first) // step
    return start + seconds_since(first, _local(times, clock)) / step


def _spans_closed_times(calendar: OpeningTimes, step: float, period: float) -> bool:
    """Whether a period is a day, a week or a year with closed times counted, as 7 days are."""
    if step != 1 or period in (len(calendar.times_of_day), len(calendar.slots)):
        return False
    days = period * np.diff(calendar.slots).min() / DAY
    return bool(days in (1, 7) or 364 <= days <= 366)


def _in_calendar(column: pd.Series, times: pd.Index, clock: Clock) -> Levels:
    """The month, quarter or week of the year, the day of the week, or the time of day."""
    calendar = clock.calendar
    step = clock.step
    wall = _local(times, clock)
    is_even = isinstance(calendar, Even)
    has_periods = isinstance(column.dtype, pd.PeriodDtype)
    labels: list[Any]
    if isinstance(calendar, Months) and step == 3:
        # pandas knows where a fiscal year begins.
        quarters = column.dt.quarter - 1 if has_periods else calendar.months(wall) % 12 // 3
        codes, labels = quarters, ["Q1", "Q2", "Q3", "Q4"]
    elif isinstance(calendar, Months) and step in (1, 2, 4, 6):
        codes, labels = calendar.months(wall) % 12, _MONTHS
    elif isinstance(calendar, PartsOfMonths):
        days = ["end" if day == 31 else day for day in calendar.days]
        labels = [f"{month} {day}" for month in _MONTHS for day in days]
        codes = nearest(calendar.count(wall)) % len(labels)
    elif isinstance(calendar, OpeningTimes) and len(calendar.times_of_day) > 1:
        slots = calendar.slots[nearest(calendar.count(wall)) % len(calendar.slots)]
        codes = calendar.times_of_day.searchsorted(slots % DAY)
        labels = _times_of_day(calendar.times_of_day)
    elif isinstance(calendar, OpeningTimes) or (is_even and step == DAY):
        codes, labels = pd.DatetimeIndex(wall).day_of_week, _WEEKDAYS
    elif is_even and step == WEEK:
        weeks = column.dt.week if has_periods else pd.DatetimeIndex(wall).isocalendar()["week"]
        # Few years have a week 53, so it joins the one before.
        codes, labels = np.minimum(weeks, 52) - 1, list(range(1, 53))
    elif is_even and step % 60 == 0 and DAY % step == 0:
        first = seconds_since(np.datetime64("1970", "s"), _local(clock.times[:1], clock))
        labels = _times_of_day(np.arange(first[0] % step, DAY, step))
        codes = nearest(_steps_of_wall(times, clock, step)) % len(labels)
    else:
        raise ValueError(
            f"the calendar has no usual cycle for a step of {clock.show_step()}, so give the "
            "number of steps in one, as in season(t, 12) for twelve"
        )
    return Levels(np.asarray(codes, dtype=np.intp), labels, declared=True)


def _times_of_day(seconds: Floats) -> list[str]:
    texts = pd.to_datetime(seconds, unit="s").strftime("%H:%M:%S")
    return [text.removesuffix(":00") for text in texts]
