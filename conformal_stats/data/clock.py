"""A column of times, as users hold it, and as whole steps."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.data.columns import as_datetimes, normalise, period_starts, to_numbers
from conformal_stats.data.frames import column_values, name_rows
from conformal_stats.errors import ConformalError

# --------------------------------------------------------------------------------------------------
# The column of times, as users hold it: dates, periods, durations, numbers or text.

# Ways to write a period as text: a pattern, what to make of it, and the format of that.
_WRITTEN = [
    (r"^(\d{4})[ -]?[Qq]([1-4])$", lambda found: f"{found[1]} {3 * int(found[2]) - 2}", "%Y %m"),
    (r"^[Qq]([1-4])[ -]?(\d{4})$", lambda found: f"{found[2]} {3 * int(found[1]) - 2}", "%Y %m"),
    (r"^(\d{4})[ -]?M(\d\d?)$", r"\1 \2", "%Y %m"),
    (r"^(\d{4})[ -]([A-Za-z]{3})[a-z]*$", r"\1 \2", "%Y %b"),
    (r"^([A-Za-z]{3})[a-z]*[ -](\d{4})$", r"\2 \1", "%Y %b"),
    (r"^(\d{4})[ -]?W(\d\d?)$", r"\1 \2 1", "%G %V %u"),
]


def as_dates(values: Any) -> pd.DatetimeIndex | None:
    """Return an array of dates or periods as dates, and None for any other array."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Index(np.asarray(values))
    if values.dtype.kind == "M":
        return as_datetimes(values)
    if values.dtype.kind != "O":
        return None
    held = pd.api.types.infer_dtype(values, skipna=True)
    if held == "period":
        return period_starts(pd.PeriodIndex(values))
    if held in ("date", "datetime", "datetime64"):
        return as_datetimes(values)
    return None


def is_text(values: Any) -> bool:
    if values.dtype.kind in "fiubmM" or isinstance(values.dtype, pd.PeriodDtype):
        return False
    return pd.api.types.infer_dtype(np.asarray(values)) == "string"


def as_times(values: Any, name: Hashable) -> pd.Index:
    """Read an array as dates, durations or floats."""
    dates = as_dates(values)
    if dates is not None:
        return dates
    if values.dtype.kind == "m":
        return pd.TimedeltaIndex(values)
    if is_text(values):
        return _parse(values, name)
    return pd.Index(to_numbers(normalise(values, name), name))


def read_times(frame: pd.DataFrame, name: Hashable) -> pd.Index:
    """Read the column that `time` names."""
    if name not in frame.columns and name in frame.index.names:
        raise ConformalError(
            f"time={name!r} names the index, and must name a column. Use data.reset_index()."
        )
    times = as_times(column_values(frame, name), name)
    if times.dtype.kind == "f" and np.isinf(times).any():
        raise ConformalError(
            f"time={name!r} is infinite in {name_rows(frame.index, np.isinf(times))}. "
            "Correct the values, or leave out such rows."
        )
    return times


def _parse(texts: Any, name: Hashable) -> pd.DatetimeIndex:
    """Read text as dates. A period stands for its first day."""
    codes, distinct = pd.factorize(np.asarray(texts, dtype=object))
    distinct = pd.Index(distinct, dtype=object).str.strip()
    layout = "ISO8601"
    for pattern, replacement, its_layout in _WRITTEN:
        if distinct.str.match(pattern).all():
            distinct = distinct.str.replace(pattern, replacement, regex=True)
            layout = its_layout
            break
    try:
        dates = pd.DatetimeIndex(pd.to_datetime(distinct, format=layout))
    except ValueError as error:
        raise ConformalError(
            f"time={name!r} holds text that is not dates such as 2020-01-31, 1987 Jan or 1981 Q1, "
            "in one time zone and within pandas' range of years. Convert it, with "
            "pandas.to_datetime or pandas.to_numeric."
        ) from error
    return dates.take(codes, allow_fill=True, fill_value=pd.NaT)


def kind_of(times: pd.Index) -> str:
    """Name what some times are. Only those of one kind can be compared."""
    if isinstance(times, pd.DatetimeIndex):
        return "dates without a time zone" if times.tz is None else "dates with a time zone"
    return "durations" if isinstance(times, pd.TimedeltaIndex) else "numbers"


def show_time(time: Any) -> str:
    """A time as a reader would write it."""
    if isinstance(time, pd.Timestamp):
        return str(time).removesuffix(" 00:00:00")
    return str(time) if isinstance(time, pd.Timedelta) else f"{time:.12g}"


def refuse_dates_as_digits(times: pd.Index, name: Hashable) -> None:
    """Refuse numbers such as 202012 and 202101, whose gap is not the time between them."""
    if kind_of(times) != "numbers":
        return
    distinct = np.unique(times)
    for decimals in (0, 1, 2):
        digits = np.round(distinct * 10**decimals)
        is_whole = np.abs(digits - distinct * 10**decimals).max() < 1e-6
        if is_whole and _spells_dates(digits, decimals):
            raise ConformalError(
                f"time={name!r} holds dates written as numbers, such as {distinct[0]:.14g}, whose "
                "gaps are not the times between them. Convert them, as with "
                f'pandas.to_datetime(data[{name!r}], format="%Y%m"), or write them as text such '
                "as 2019-12, 2019 Q4 or 2019 W52."
            )


def _spells_dates(digits: Any, decimals: int) -> bool:
    """Whether sorted whole numbers are years, each followed by a place in the calendar."""
    places = len(f"{digits[0]:.0f}") - 4
    if places < 1 or decimals not in (0, places):
        return False
    years, rest = np.divmod(digits, 10.0**places)
    if years[0] < 1700 or years[-1] >= 2200:
        return False
    if places <= 3:
        # Quarters, months or weeks, and days of the year.
        is_place = rest.min() >= 1 and rest.max() <= (4, 53, 366)[places - 1]
        return bool(is_place and years[0] < years[-1] and np.ptp(rest) > 0)
    if places > 10 or places % 2 or digits[0] // 100 == digits[-1] // 100:
        return False
    texts = pd.Index(digits.astype(np.int64)).astype(str)
    layout = "%Y%m%d%H%M%S"[: 2 + places]
    return not pd.to_datetime(texts, format=layout, errors="coerce").hasnans


# --------------------------------------------------------------------------------------------------
# Times as whole steps, counted by their commonest gap.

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
