"""Dates, periods, durations and times of day, all of which enter a design as days."""

import datetime as dt
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.errors import ConformalError

_MICROSECONDS_PER_DAY = 86_400e6


@dataclass(frozen=True)
class TimeKind:
    """What a column of times means: "dates", "periods", "durations" or "times of day"."""

    name: str
    # The time zone of dates that have one. It is UTC if the rows have several.
    zone: Any = None
    has_several_zones: bool = False
    # The length of periods.
    frequency: Any = None

    def show(self, days: Floats) -> Any:
        """Turn days back into dates or periods. Other times stay numbers."""
        if self.name != "dates" and self.frequency is None:
            return days
        times = pd.DatetimeIndex(np.round(days * _MICROSECONDS_PER_DAY).astype("datetime64[us]"))
        if self.frequency is not None:
            return times.to_period(self.frequency)
        if self.zone is not None:
            return times.tz_localize("UTC").tz_convert(self.zone)
        return times

    def check_matches(self, new: "TimeKind", column: Hashable) -> None:
        """Refuse new times whose days would not mean what the fitted ones did."""
        # A period stands for its first day.
        if new.name != self.name and (self.name, new.name) != ("dates", "periods"):
            raise ConformalError(
                f"{column!r} holds {new.name}, but held {self.name} when fitted. "
                "Convert it to match."
            )
        if self.zone is not None and new.zone is None:
            raise ConformalError(
                f"{column!r} has no time zone, but was in {self.zone} when fitted. Say which zone "
                f"it is in, as with .dt.tz_localize('{self.zone}')."
            )
        if self.zone is None and new.zone is not None:
            raise ConformalError(
                f"{column!r} is in the time zone {new.zone}, but had none when fitted. Convert it "
                "to the fitted rows' clock, and drop the zone with .dt.tz_localize(None)."
            )
        if self.frequency is not None and new.frequency != self.frequency:
            raise ConformalError(
                f"{column!r} holds periods of another length than when fitted. "
                "Convert it to match, with .dt.asfreq()."
            )


class Times(NamedTuple):
    """Times as days, counted from 1970 in UTC for dates, as in R."""

    days: Floats
    time_kind: TimeKind


def read_days(values: Any) -> Times:
    """Read an array whose dtype is one of dates or durations."""
    if values.dtype.kind == "m":
        return Times(_days(pd.TimedeltaIndex(values)), TimeKind("durations"))
    dates = as_datetimes(values)
    return Times(_days(dates), TimeKind("dates", dates.tz))


def as_datetimes(values: Any) -> pd.DatetimeIndex:
    """Return any array of dates as pandas' own, in the same time zone."""
    try:
        dates = pd.DatetimeIndex(values)
    except (TypeError, ValueError):
        return _in_utc(values).tz_convert("UTC" if _has_zone(values) else None)
    if isinstance(values.dtype, pd.ArrowDtype) and dates.tz is None:
        # pandas can lose the zone of Arrow's times on the way.
        zone = getattr(values.dtype.pyarrow_dtype, "tz", None)
        if zone is not None:
            return dates.tz_localize("UTC").tz_convert(zone)
    return dates


def _in_utc(dates: Sequence[Any]) -> pd.DatetimeIndex:
    """Read dates in any years and zones. Several zones in one column have only UTC in common."""
    try:
        return pd.DatetimeIndex(pd.to_datetime(dates, utc=True))
    except pd.errors.OutOfBoundsDatetime:
        # pandas 2 reads Python's dates as nanoseconds, which end in the year 2262.
        moments = [pd.Timestamp(date).to_datetime64() for date in dates]
        return pd.DatetimeIndex(np.array(moments, dtype="datetime64[us]"), tz="UTC")


def _has_zone(dates: Sequence[Any]) -> bool:
    return any(getattr(date, "tzinfo", None) for date in dates)


def period_starts(periods: pd.PeriodIndex) -> pd.DatetimeIndex:
    """The first moment of each period, in any year."""
    microseconds = periods.asfreq("us", how="start").asi8
    return pd.DatetimeIndex(microseconds.view("datetime64[us]"))


def read_time_labels(labels: Sequence[Any], name: Hashable) -> Times | None:
    """Read Python objects, if all are times of one kind."""
    if all(isinstance(label, dt.date) for label in labels):
        return Times(_days(_in_utc(labels)), _kind_of_dates(labels, name))
    if all(isinstance(label, pd.Period) for label in labels):
        starts = period_starts(pd.PeriodIndex([label.asfreq("us", "start") for label in labels]))
        frequencies = {label.freq for label in labels}
        frequency = frequencies.pop() if len(frequencies) == 1 else None
        return Times(_days(starts), TimeKind("periods", frequency=frequency))
    if all(isinstance(label, dt.timedelta) for label in labels):
        return Times(_days(pd.to_timedelta(labels)), TimeKind("durations"))
    if all(isinstance(label, dt.time) for label in labels):
        since_midnight = pd.to_timedelta([str(label.replace(tzinfo=None)) for label in labels])
        return Times(_days(since_midnight), TimeKind("times of day"))
    return None


def _kind_of_dates(labels: Sequence[Any], name: Hashable) -> TimeKind:
    # By name, since one zone can be several objects, and not all of them can be hashed.
    zones = {str(label.tzinfo): label.tzinfo for label in labels}
    if len(zones) == 1:
        return TimeKind("dates", zones.popitem()[1])
    if None in zones.values():
        raise ConformalError(
            f"{name!r} has a time zone in some rows and none in others. Give every row its zone, "
            "as with .dt.tz_localize()."
        )
    return TimeKind("dates", dt.UTC, has_several_zones=True)


def _days(times: pd.DatetimeIndex | pd.TimedeltaIndex) -> Floats:
    ticks_per_day = np.timedelta64(1, "D") / np.timedelta64(1, times.unit)
    # Whole days apart, since a float cannot hold every count of nanoseconds.
    days, ticks = np.divmod(times.view(np.int64), int(ticks_per_day))
    return np.where(times.isna(), np.nan, days + ticks / ticks_per_day)
