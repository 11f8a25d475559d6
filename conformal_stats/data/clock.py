"""Times as whole steps, counted by their commonest gap."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.data.times import kind_of, show_time
from conformal_stats.errors import ConformalError

# Monthly dates wander by a few days when they fall on working days.
_DAYS_ADRIFT = 6
# Gaps between rounded fractions, as in 1949.08 and 1949.17, differ by up to this share.
_ROUNDED_GAP = 0.2
# Beyond this, neighbouring steps are the same float.
_MOST_STEPS = 2.0**52
# A day of the week that is missing from this many daily times is taken to be always skipped.
_DAYS_TO_TELL = 15
DAY = 86_400
_SECONDS = {"week": 7 * DAY, "day": DAY, "hour": 3600, "minute": 60, "second": 1}
_MONTHS = {"year": 12, "month": 1}


@dataclass(frozen=True, eq=False)
class Clock:
    """The distinct fitted times, in order, and the step in which time is counted.

    `step` is in months if `by_calendar`, in seconds for other dates and for durations, and
    otherwise in the column's own units.
    """

    name: Hashable
    times: pd.Index
    by_calendar: bool
    step: float

    @classmethod
    def learn(cls, times: pd.Index, name: Hashable, tracks: Ints | None = None) -> "Clock":
        """Learn from some times, of which only those in one track are compared."""
        codes, distinct = pd.factorize(times, sort=True)
        tracks = np.zeros(len(codes), dtype=np.intp) if tracks is None else tracks
        cells = np.unique(tracks[codes >= 0] * len(distinct) + codes[codes >= 0])
        tracks, codes = np.divmod(cells, max(len(distinct), 1))
        follows = np.diff(tracks) == 0
        if not follows.any():
            raise ConformalError(
                f"time={name!r} needs at least two distinct times in a series, among the complete "
                "rows. Add rows, or leave out `time`."
            )
        by_calendar = _follows_calendar(distinct, codes, follows)
        elapsed = _elapsed(distinct, distinct[:1], by_calendar)
        step = _commonest_gap(np.diff(elapsed[codes])[follows])
        if elapsed[-1] / step > _MOST_STEPS:
            raise ConformalError(
                f"time={name!r} spans too many of its commonest gap to count. Round the times."
            )
        return cls(name, distinct, by_calendar, step)

    def positions(self, times: pd.Index) -> Floats:
        """How many steps after the first fitted time each is, not rounded. NaN if it is missing."""
        positions = np.full(len(times), np.nan)
        known = ~times.isna()
        if known.any():
            elapsed = _elapsed(self.comparable(times[known]), self.times[:1], self.by_calendar)
            positions[known] = elapsed / self.step
        return positions

    def comparable(self, times: pd.Index) -> pd.Index:
        """Check that times are of the fitted kind, and put them in the fitted zone."""
        if kind_of(times) != kind_of(self.times):
            raise ConformalError(
                f"time={self.name!r} held {kind_of(self.times)} in the fit, and holds "
                f"{kind_of(times)} here. Give times like {show_time(self.times[-1])}."
            )
        zone = getattr(self.times, "tz", None)
        return times if zone is None else times.tz_convert(zone)

    def after(self, times: pd.Index, steps: Ints) -> pd.Index:
        """The time that is so many steps after each."""
        if kind_of(times) == "numbers":
            return times + self.step * steps
        if self.step >= 1e-6:
            # Nanoseconds end in the year 2262.
            times = times.as_unit("us")
        ticks = np.timedelta64(1, "s") / np.timedelta64(1, times.unit)
        lengths = np.round(self.step * ticks * steps).astype(f"timedelta64[{times.unit}]")
        if kind_of(times) == "durations" or not (self.by_calendar or self.step % DAY == 0):
            return times + lengths
        # Months and days keep the hour when the clocks change.
        local = times.tz_localize(None)
        if self.by_calendar:
            lengths = self._days_to_month(local, (self.step * steps).astype(int))
        is_summer = np.ones(len(times), dtype=bool)
        return (local + lengths).tz_localize(times.tz, is_summer, nonexistent="shift_forward")

    def _days_to_month(self, dates: pd.DatetimeIndex, months: Ints) -> Floats:
        """The days from each date to its usual place in the month that is so many later."""
        days = dates.to_numpy().astype("datetime64[D]")
        month = days.astype("datetime64[M]") + months
        fitted_days = self.times.day.to_numpy()
        days_left = self.times.days_in_month.to_numpy() - fitted_days
        usual = int(np.bincount(fitted_days).argmax())
        is_on_day = (fitted_days == usual) | ((fitted_days < usual) & (days_left == 0))
        # Last working days wander less when they are counted from the end.
        if not days_left.any() or (not is_on_day.all() and np.ptp(days_left) < np.ptp(fitted_days)):
            usual = 31
        day = np.where(np.abs(dates.day - usual) <= _DAYS_ADRIFT, usual, dates.day)
        first, following = (each.astype("datetime64[D]") for each in (month, month + 1))
        return np.minimum(first + day, following) - 1 - days

    @cached_property
    def weekdays(self) -> Ints | None:
        """The days of the week that daily times fall on, if they have always skipped some."""
        is_daily = isinstance(self.times, pd.DatetimeIndex) and self.step == DAY
        if not is_daily or len(self.times) < _DAYS_TO_TELL:
            return None
        days = np.unique(self.times.day_of_week)
        return days if len(days) < 7 else None

    def show_step(self) -> str:
        """The step in words, such as "3 months"."""
        if kind_of(self.times) == "numbers":
            return f"{self.step:.6g}"
        units = _MONTHS if self.by_calendar else _SECONDS
        unit = next((name for name, size in units.items() if self.step % size == 0), "second")
        count = self.step / units[unit]
        return f"1 {unit}" if count == 1 else f"{count:.6g} {unit}s"


def whole_steps(gaps: Floats) -> Ints:
    """Round gaps to whole steps. One of any length is at least a step, unless it is rounding."""
    steps = np.clip(np.floor(gaps + 0.5), 1, _MOST_STEPS)
    return np.where(gaps > 1e-9, steps, 0).astype(np.int64)


def steps_in_tracks(positions: Floats, tracks: Ints) -> Ints:
    """Count the steps from each track's first position. Gap by gap, so that no errors add up."""
    order = np.lexsort((positions, tracks))
    is_first = np.diff(tracks[order], prepend=-1) != 0
    counted = np.cumsum(whole_steps(np.diff(positions[order], prepend=0.0)) * ~is_first)
    steps = np.empty(len(order), dtype=np.int64)
    steps[order] = counted - np.maximum.accumulate(counted * is_first)
    return steps


def months_of(dates: Any) -> Floats:
    return np.asarray(12 * dates.year + dates.month - 1, dtype=float)


def _follows_calendar(distinct: pd.Index, codes: Ints, follows: Mask) -> bool:
    """Tell whether each track's dates are at about the same place in different months."""
    if not isinstance(distinct, pd.DatetimeIndex):
        return False
    if (np.diff(months_of(distinct)[codes])[follows] == 0).any():
        return False
    starts = np.flatnonzero(np.append(True, ~follows))

    def drift(days: pd.Index) -> Ints:
        of_cells = days.to_numpy()[codes]
        return np.maximum.reduceat(of_cells, starts) - np.minimum.reduceat(of_cells, starts)

    least = np.minimum(drift(distinct.day), drift(distinct.days_in_month - distinct.day))
    return bool((least <= _DAYS_ADRIFT).all())


def seconds_of(times: pd.Index) -> tuple[Ints, Floats]:
    """Whole seconds and their fractions, since neither a float nor pandas holds every span."""
    ticks_per_second = int(np.timedelta64(1, "s") / np.timedelta64(1, times.unit))
    seconds, ticks = np.divmod(times.asi8, ticks_per_second)
    return seconds, ticks / ticks_per_second


def _elapsed(times: pd.Index, first: pd.Index, by_calendar: bool) -> Floats:
    """How long after `first` each time is, in months, seconds or the numbers' own units."""
    if by_calendar:
        return months_of(times) - months_of(first)
    if kind_of(times) == "numbers":
        return times.to_numpy() - first[0]
    whole, fraction = (
        now - then for now, then in zip(seconds_of(times), seconds_of(first), strict=True)
    )
    return whole + fraction


def _commonest_gap(gaps: Floats) -> float:
    """The commonest gap, or the middle one of several that are equally common."""
    sizes = np.round(np.log(np.maximum(gaps, 1e-300)), 6)
    _, first, counts = np.unique(sizes, return_index=True, return_counts=True)
    commonest = first[counts == counts.max()]
    gap = gaps[commonest[(len(commonest) - 1) // 2]]
    if gap == round(gap):
        return float(gap)
    return float(gaps[np.abs(gaps - gap) <= _ROUNDED_GAP * gap].mean())
