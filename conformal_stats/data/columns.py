"""The one place where a column, of whatever type, becomes numbers or a factor."""

import datetime as dt
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.data.frames import column_values, name_rows
from conformal_stats.data.levels import Levels, as_levels, bare_array, odd_label
from conformal_stats.errors import ConformalError, listing

# --------------------------------------------------------------------------------------------------
# Dates, periods, durations and times of day, all of which enter a design as days.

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


# --------------------------------------------------------------------------------------------------
# The one place where a column, of whatever type, becomes numbers or a factor.

Values = Floats | Levels
Labels = tuple[Any, Any]

# Up to this length a dot product is quicker than a sum, and starts no threads.
_SHORT = 2_000


class ColumnValues(NamedTuple):
    """A column's values, and their kind if they are times."""

    values: Any
    time_kind: TimeKind | None = None


def read_array(array: Any, name: Hashable) -> ColumnValues:
    """Read an array as float64 (numbers, and times in days) or as a factor (all else)."""
    array = bare_array(array)
    kind = array.dtype.kind
    if kind in "fiub":
        if not isinstance(array, np.ndarray):
            array = array.to_numpy(float, na_value=np.nan)
        if kind == "b":
            codes = np.where(np.isnan(array), -1, array).astype(np.intp)
            return ColumnValues(Levels(codes, [False, True]))
        return ColumnValues(np.asarray(array, float))
    if kind in "Mm":
        times = read_days(array)
        return ColumnValues(times.days, times.time_kind)
    levels = to_levels(array, name)
    if levels.declared or levels.is_boolean:
        return ColumnValues(levels)
    if any(isinstance(label, complex) for label in levels.labels[:100]):
        raise ConformalError(f"{name!r} holds complex numbers. Use their real part or size.")
    return _read_labels_as_numbers(levels, name) or ColumnValues(levels)


def normalise(array: Any, name: Hashable) -> Values:
    """Return the values that `read_array` finds."""
    return read_array(array, name).values


def to_levels(values: Any, name: Hashable) -> Levels:
    """Read an array as a factor, whatever it holds."""
    try:
        return as_levels(values)
    except (TypeError, NotImplementedError) as error:
        raise ConformalError(
            f"{name!r} must hold one number or label per row ({error}). Split it into columns."
        ) from error


def _read_labels_as_numbers(levels: Levels, name: Hashable) -> ColumnValues | None:
    """Return the rows as numbers, if every label is a number or a time."""
    if all(isinstance(label, Real) for label in levels.labels):
        return ColumnValues(levels.spread(levels.labels, missing=np.nan, dtype=float))
    times = read_time_labels(levels.labels, name)
    if times is None:
        return None
    return ColumnValues(levels.spread(times.days, missing=np.nan, dtype=float), times.time_kind)


def read_numbers(levels: Levels, name: Hashable) -> ColumnValues:
    """Read a factor whose labels must be numbers or times. Booleans count as 0 and 1."""
    used = levels.used()
    reading = _read_labels_as_numbers(used, name)
    if reading is not None:
        return reading
    odd = odd_label(levels)
    if odd is None:
        others = [label for label in used.labels if not isinstance(label, Real)]
        raise ConformalError(
            f"{name!r} must hold numbers, but has {others[0]!r}, of the type "
            f"{type(others[0]).__name__}. Convert it, as with pandas.to_numeric."
        )
    raise ConformalError(
        f"{name!r} must hold numbers, but has {odd!r}. Convert it, as with pandas.to_numeric, once "
        "such cells are corrected or dropped. For dates, use pandas.to_datetime."
    )


def to_numbers(values: Values, name: Hashable) -> Floats:
    """Return values that must be numbers."""
    return read_numbers(values, name).values if isinstance(values, Levels) else values


def missing_in(values: Values) -> Mask:
    """Mark the values that are missing."""
    return values.codes < 0 if isinstance(values, Levels) else np.isnan(values)


def is_clean(values: Values) -> bool:
    """Tell in one cheap pass that no value is missing or infinite. False may be an overflow."""
    if isinstance(values, Levels):
        return not len(values) or bool(values.codes.min() >= 0)
    if values.ndim == 1 and len(values) <= _SHORT:
        return math.isfinite(values.dot(values))
    return math.isfinite(np.add.reduce(values, axis=None))


def binary_labels(values: Values, name: Hashable, role: str) -> Labels:
    """Find the two outcomes of a binary variable. The later is the event."""
    levels = as_levels(values).used()
    if isinstance(values, Levels) and len(levels.labels) == 2:
        return levels.labels[0], levels.labels[1]
    if set(levels.labels) <= {0, 1}:
        return (False, True) if levels.is_boolean else (0, 1)
    raise ConformalError(
        f"{role} {name!r} must be binary (0 and 1, booleans, or two labels), but has "
        f"{listing(levels.labels)}. Recode it so that 1 or True is the event, as the "
        f"comparison ({name} == {levels.labels[-1]!r}) does."
    )


def code_binary(values: Values, labels: Labels, name: Hashable) -> Floats:
    """Code the event as 1, the other outcome as 0, and a missing value as NaN."""
    outcomes = as_levels(values).matched(labels, str(name))
    return outcomes.spread((0, 1), missing=np.nan, dtype=float)


def read_column(frame: pd.DataFrame, name: Hashable) -> Floats | pd.Categorical:
    """Read a column as float64 with NaN, or as a Categorical of the levels in use."""
    values = normalise(column_values(frame, name), name)
    return values.used().categorical() if isinstance(values, Levels) else values


def read_labels(frame: pd.DataFrame, name: Hashable) -> pd.Categorical:
    """Read any column as a factor whose labels match by value across dtypes."""
    return to_levels(column_values(frame, name), name).used().categorical()


def read_positive(frame: pd.DataFrame, name: Hashable, argument: str) -> Floats:
    """Read a column of positive numbers, with NaN where one is missing."""
    values = to_numbers(normalise(column_values(frame, name), name), name)
    wrong = (values <= 0) | (values == np.inf)
    if wrong.any():
        raise ConformalError(
            f"{argument}={name!r} must be positive and finite, but is not in "
            f"{name_rows(frame.index, wrong)}. Correct the values, or leave out such rows."
        )
    return values.copy()


def read_counts(frame: pd.DataFrame, name: Hashable, argument: str) -> Floats:
    """Read a column of whole numbers from 0 up, with NaN where one is missing."""
    counts = to_numbers(normalise(column_values(frame, name), name), name)
    wrong = (counts < 0) | (counts > np.floor(counts)) | np.isinf(counts)
    if wrong.any():
        raise ConformalError(
            f"`{argument}` needs whole numbers that are not negative, but {name!r} has "
            f"others in {name_rows(frame.index, wrong)}. Correct them, or leave those rows out."
        )
    return counts


def read_binary(
    frame: pd.DataFrame, name: Hashable, argument: str, labels: Labels | None = None
) -> tuple[Floats, Labels]:
    """Read a column as 0, 1 and NaN, and return the labels that 0 and 1 stand for."""
    values = normalise(column_values(frame, name), name)
    labels = labels or binary_labels(values, name, f"The {argument}")
    return code_binary(values, labels, name), labels


# --------------------------------------------------------------------------------------------------
# How a fit reads each of its columns, so that new data is read the same way.

_CONVERSIONS = {
    "dates": "pandas.to_datetime",
    "periods": "pandas.PeriodIndex",
    "durations": "pandas.to_timedelta",
    "times of day": "datetime.time",
}


@dataclass(frozen=True)
class Input:
    """One column, and what it held at fit time."""

    name: Hashable
    # "numbers", "booleans", "labels", or its kind of time, such as "dates".
    kind: str
    # The levels of ordered categories, which comparisons need.
    order: tuple[Any, ...] | None = None
    time_kind: TimeKind | None = None

    @classmethod
    def learn(cls, raw: Any, name: Hashable) -> tuple["Input", Values]:
        """Return how a column of the fitted table is read, and its values."""
        values, time_kind = read_array(raw, name)
        if time_kind is not None:
            return cls(name, time_kind.name, time_kind=time_kind), values
        if not isinstance(values, Levels):
            return cls(name, "numbers"), values
        kind = "booleans" if values.is_boolean else "labels"
        order = tuple(values.labels) if values.ordered else None
        return cls(name, kind, order), values

    @property
    def is_numeric(self) -> bool:
        return self.kind not in ("labels", "booleans")

    def read(self, raw: Any) -> Values:
        """Read the column of another table, which must hold the same kind of thing."""
        # The commonest case by far, and much of the time of predicting a few rows.
        if self.kind == "numbers" and isinstance(raw, np.ndarray) and raw.dtype == np.float64:
            return raw
        if self.kind == "labels":
            return to_levels(raw, self.name)
        if self.kind == "booleans":
            return to_levels(raw, self.name).matched([False, True], str(self.name))
        values, time_kind = read_array(raw, self.name)
        if isinstance(values, Levels):
            self._refuse_text_for_times(values)
            values, time_kind = read_numbers(values, self.name)
        if time_kind != self.time_kind:
            self._check_time(values, time_kind)
        return values

    def _refuse_text_for_times(self, values: Levels) -> None:
        texts = [label for label in values.used().labels if isinstance(label, str)]
        if texts and self.time_kind is not None:
            raise ConformalError(
                f"{self.name!r} held {self.kind} when fitted, but now has {texts[0]!r}. "
                f"Convert it with {_CONVERSIONS[self.kind]}."
            )

    def _check_time(self, values: Floats, time_kind: TimeKind | None) -> None:
        present = values[~np.isnan(values)]
        if not len(present):
            return
        if time_kind is None:
            raise ConformalError(
                f"{self.name!r} held {self.kind} when fitted, but now has the number "
                f"{present[0]:g}, which has no unit. Convert it with {_CONVERSIONS[self.kind]}."
            )
        if self.time_kind is None:
            raise ConformalError(
                f"{self.name!r} holds {time_kind.name}, but held numbers when fitted. "
                "Convert it to match."
            )
        self.time_kind.check_matches(time_kind, self.name)

    def series(self, values: Values) -> pd.Series:
        """Return the values as an expression sees them, which is a copy."""
        shown: Any
        if not isinstance(values, Levels):
            shown = values if self.time_kind is None else self.time_kind.show(values)
        elif self.order is not None:
            codes = values.matched(self.order, str(self.name)).codes
            shown = Levels(codes, list(self.order), ordered=True).categorical()
        elif self.kind == "booleans" and values.codes.min() >= 0:
            shown = values.spread(values.labels, missing=False, dtype=bool)
        else:
            shown = values.spread(values.labels, missing=None, dtype=object)
        return pd.Series(shown, name=self.name, dtype=shown.dtype, copy=True)
