"""Times as whole steps: dates, periods, durations or numbers, counted by their commonest gap."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.data.columns import normalise, to_numbers
from conformal_stats.data.days import as_datetimes
from conformal_stats.data.frames import column_values, name_rows
from conformal_stats.errors import ConformalError

# Monthly dates wander by a few days when they fall on working days.
_DAYS_ADRIFT = 6
# Gaps between rounded fractions, as in 1949.08 and 1949.17, differ by up to this share.
_ROUNDED_GAP = 0.2
# Beyond this, neighbouring steps are the same float.
_MOST_STEPS = 2.0**52
_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_MONTHS = {"year": 12, "month": 1}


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
        return pd.PeriodIndex(values).to_timestamp()
    if held in ("date", "datetime", "datetime64"):
        return as_datetimes(values)
    return None


def read_times(frame: pd.DataFrame, name: Hashable) -> pd.Index:
    """Read a column as dates, durations or floats. Text must be dates such as 2020-01-31."""
    if name not in frame.columns and name in frame.index.names:
        raise ConformalError(
            f"time={name!r} names the index, and must name a column. Use data.reset_index()."
        )
    values = column_values(frame, name)
    dates = as_dates(values)
    if dates is not None:
        return dates
    if values.dtype.kind == "m":
        return pd.TimedeltaIndex(values)
    if values.dtype.kind not in "fiub" and pd.api.types.infer_dtype(np.asarray(values)) == "string":
        return _parse(values, name)
    numbers = to_numbers(normalise(values, name), name)
    if np.isinf(numbers).any():
        raise ConformalError(
            f"time={name!r} is infinite in {name_rows(frame.index, np.isinf(numbers))}. "
            "Correct the values, or leave out such rows."
        )
    return pd.Index(numbers)


def _parse(texts: Any, name: Hashable) -> pd.DatetimeIndex:
    try:
        return pd.DatetimeIndex(pd.to_datetime(np.asarray(texts, dtype=object), format="ISO8601"))
    except ValueError as error:
        raise ConformalError(
            f"time={name!r} holds text that is not dates such as 2020-01-31, in one time zone. "
            "Convert it, with pandas.to_datetime or pandas.to_numeric."
        ) from error


def kind_of(times: pd.Index) -> str:
    """Name what some times are. Only those of one kind can be compared."""
    if isinstance(times, pd.DatetimeIndex):
        return "dates without a time zone" if times.tz is None else "dates with a time zone"
    return "durations" if isinstance(times, pd.TimedeltaIndex) else "numbers"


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
    def learn(cls, times: pd.Index, name: Hashable) -> "Clock":
        distinct = times.dropna().unique().sort_values()
        if len(distinct) < 2:
            raise ConformalError(
                f"time={name!r} needs at least two distinct times among the complete rows, "
                f"and has {len(distinct)}. Add rows, or leave out `time`."
            )
        _refuse_dates_as_digits(distinct, name)
        by_calendar = _follows_calendar(distinct)
        positions = _positions(distinct, distinct[0], by_calendar)
        step = _commonest_gap(positions)
        if positions[-1] / step > _MOST_STEPS:
            raise ConformalError(
                f"time={name!r} spans too many of its commonest gap to count. Round the times."
            )
        return cls(name, distinct, by_calendar, step)

    @property
    def last(self) -> Any:
        return self.times[-1]

    @cached_property
    def _fitted_positions(self) -> Floats:
        return _positions(self.times, self.times[0], self.by_calendar)

    @cached_property
    def fitted_steps(self) -> Floats:
        """The step of each of `times`. Rounding gap by gap keeps small errors from adding up."""
        return np.append(0.0, np.cumsum(self._whole_steps(np.diff(self._fitted_positions))))

    def _whole_steps(self, gaps: Floats) -> Floats:
        return np.clip(np.floor(gaps / self.step + 0.5), 1, _MOST_STEPS)

    def steps(self, times: pd.Index) -> Floats:
        """Count the steps from the first fitted time, with NaN where a time is missing.

        A time between two fitted ones gets the step of the earlier.
        """
        steps = np.full(len(times), np.nan)
        known = ~times.isna()
        if not known.any():
            return steps
        times = self.comparable(times[known])
        fitted = self._fitted_positions
        positions = _positions(times, self.times[0], self.by_calendar)
        before = np.maximum(fitted.searchsorted(positions, side="right") - 1, 0)
        ahead = positions - fitted[-1]
        # A float that differs from the last time by rounding alone is that time.
        is_future = ahead > 1e-9 * self.step
        steps[known] = self.fitted_steps[before] + is_future * self._whole_steps(ahead)
        return steps

    def future(self, count: int) -> pd.Index:
        """The times of the next so many steps."""
        lengths = self.step * np.arange(1, count + 1)
        if self.by_calendar:
            day = 31 if self.last.is_month_end else self.last.day
            offsets = [pd.DateOffset(months=int(months), day=day) for months in lengths]
        elif isinstance(self.times, pd.DatetimeIndex) and self.step % _SECONDS["day"] == 0:
            # Whole days keep the hour when the clocks change.
            offsets = [pd.DateOffset(days=int(days)) for days in lengths / _SECONDS["day"]]
        elif kind_of(self.times) == "numbers":
            offsets = list(lengths)
        else:
            offsets = list(pd.to_timedelta(lengths, unit="s"))
        return pd.Index([self.last + offset for offset in offsets])

    def comparable(self, times: pd.Index) -> pd.Index:
        """Check that times are of the fitted kind, and put them in the fitted zone."""
        if kind_of(times) != kind_of(self.times):
            raise ConformalError(
                f"time={self.name!r} held {kind_of(self.times)} in the fit, and holds "
                f"{kind_of(times)} here. Give times like {self.show(self.last)}."
            )
        zone = getattr(self.times, "tz", None)
        return times if zone is None else times.tz_convert(zone)

    def show(self, time: Any) -> str:
        """A time as a reader would write it."""
        if isinstance(time, pd.Timestamp):
            return str(time).removesuffix(" 00:00:00")
        return str(time) if isinstance(time, pd.Timedelta) else f"{time:.12g}"

    def show_step(self) -> str:
        """The step in words, such as "3 months"."""
        if kind_of(self.times) == "numbers":
            return f"{self.step:.6g}"
        units = _MONTHS if self.by_calendar else _SECONDS
        unit = next((name for name, size in units.items() if self.step % size == 0), "second")
        count = self.step / units[unit]
        return f"1 {unit}" if count == 1 else f"{count:.6g} {unit}s"


def _refuse_dates_as_digits(times: pd.Index, name: Hashable) -> None:
    """Refuse sorted numbers such as 202012 and 202101, whose gap is not the time between them."""
    if kind_of(times) != "numbers" or times[0] // 100 == times[-1] // 100:
        return
    for pattern, scale in {"%Y%m": 100, "%Y%m%d": 10_000}.items():
        has_years = times[0] >= 1700 * scale and times[-1] < 2200 * scale
        if not has_years or (times % 1 != 0).any():
            continue
        if pd.to_datetime(times.astype(int).astype(str), format=pattern, errors="coerce").hasnans:
            continue
        raise ConformalError(
            f"time={name!r} holds dates written as numbers, such as {times[0]:.0f}. Convert them, "
            f'with pandas.to_datetime(data[{name!r}], format="{pattern}").'
        )


def _months(dates: Any) -> Floats:
    return np.asarray(12 * dates.year + dates.month, dtype=float)


def _follows_calendar(times: pd.Index) -> bool:
    """Tell whether sorted dates are at about the same place in different months."""
    if not isinstance(times, pd.DatetimeIndex) or (np.diff(_months(times)) == 0).any():
        return False
    days_left = times.days_in_month - times.day
    drift = min(np.ptp(times.day.to_numpy()), np.ptp(days_left.to_numpy()))
    return bool(drift <= _DAYS_ADRIFT)


def _positions(times: pd.Index, first: Any, by_calendar: bool) -> Floats:
    """How long after `first` each time is, in months, seconds or the numbers' own units."""
    if by_calendar:
        return _months(times) - _months(first)
    elapsed = times - first
    if isinstance(elapsed, pd.TimedeltaIndex):
        return elapsed.to_numpy() / np.timedelta64(1, "s")
    return elapsed.to_numpy()


def _commonest_gap(positions: Floats) -> float:
    """The commonest gap, or the middle one of several that are equally common."""
    gaps = np.diff(positions)
    sizes = np.round(np.log(np.maximum(gaps, 1e-300)), 6)
    _, first, counts = np.unique(sizes, return_index=True, return_counts=True)
    commonest = first[counts == counts.max()]
    gap = gaps[commonest[(len(commonest) - 1) // 2]]
    if gap == round(gap):
        return float(gap)
    return float(gaps[np.abs(gaps - gap) <= _ROUNDED_GAP * gap].mean())
