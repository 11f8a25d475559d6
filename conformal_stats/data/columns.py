"""The one place where a column, of whatever type, becomes numbers or a factor."""

import datetime as dt
from collections.abc import Hashable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.data.frames import column_values, name_rows
from conformal_stats.data.levels import Levels, as_levels, bare_array, odd_label
from conformal_stats.errors import ConformalError, listing

Values = Floats | Levels
Labels = tuple[Any, Any]


def normalise(values: Any, name: Hashable) -> Values:
    """Read an array as float64 (numbers, and times in days) or as a factor (all else)."""
    values = bare_array(values)
    kind = values.dtype.kind
    if kind in "fiub":
        if not isinstance(values, np.ndarray):
            values = values.to_numpy(float, na_value=np.nan)
        if kind == "b":
            return Levels(np.where(values == values, values, -1).astype(np.intp), [False, True])
        return np.asarray(values, float)
    if kind in "Mm":
        return _days(pd.DatetimeIndex(values) if kind == "M" else pd.TimedeltaIndex(values))
    levels = to_levels(values, name)
    if levels.declared or levels.is_boolean:
        return levels
    if (numbers := _label_numbers(levels)) is not None:
        return numbers
    for label in levels.labels[:100]:
        if isinstance(label, complex):
            raise ConformalError(f"{name!r} holds complex numbers. Use their real part or size.")
    return levels


def to_levels(values: Any, name: Hashable) -> Levels:
    """Read an array as a factor, whatever it holds."""
    try:
        return as_levels(values)
    except (TypeError, NotImplementedError) as error:
        raise ConformalError(
            f"{name!r} must hold one number or label per row ({error}). Split it into columns."
        ) from error


def _days(times: pd.DatetimeIndex | pd.TimedeltaIndex) -> Floats:
    """Count days, from 1970 for dates, as R does."""
    ticks_per_day = np.timedelta64(1, "D") / np.timedelta64(1, times.unit)
    days, ticks = np.divmod(times.asi8, int(ticks_per_day))
    return np.where(times.isna(), np.nan, days + ticks / ticks_per_day)


def _label_numbers(levels: Levels) -> Floats | None:
    """Return the rows as numbers, if every label is a number or a time."""
    labels = levels.labels
    if all(isinstance(label, Real) for label in labels):
        numbers: Any = labels
    elif all(isinstance(label, dt.date) for label in labels):
        numbers = _days(pd.to_datetime(labels, utc=True))
    elif all(isinstance(label, pd.Period) for label in labels):
        numbers = _days(pd.DatetimeIndex([label.start_time for label in labels]))
    elif all(isinstance(label, dt.timedelta) for label in labels):
        numbers = _days(pd.to_timedelta(labels))
    elif all(isinstance(label, dt.time) for label in labels):
        numbers = _days(pd.to_timedelta([str(label.replace(tzinfo=None)) for label in labels]))
    else:
        return None
    return levels.spread(numbers, np.nan, float)


def to_numbers(values: Values, name: Hashable) -> Floats:
    """Return values that must be numbers. Booleans count as 0 and 1."""
    if not isinstance(values, Levels):
        return values
    values = values.used()
    if (numbers := _label_numbers(values)) is None:
        raise ConformalError(
            f"{name!r} must hold numbers, but has {odd_label(values)!r}. Convert it, as with "
            "pandas.to_numeric, or pandas.to_datetime for dates."
        )
    return numbers


def holds_dates(values: Any) -> bool:
    """Tell whether an array that reads as numbers is one of dates."""
    if values.dtype == object:
        return pd.api.types.infer_dtype(values) in ("date", "datetime", "datetime64")
    return bool(values.dtype.kind == "M")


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
    return as_levels(values).matched(labels, str(name)).spread((0, 1), np.nan, float)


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
    if (wrong := (values <= 0) | (values == np.inf)).any():
        raise ConformalError(
            f"{argument}={name!r} must be positive and finite, but is not in "
            f"{name_rows(frame.index, wrong)}. Correct the values, or leave out such rows."
        )
    return values.copy()


def read_binary(
    frame: pd.DataFrame, name: Hashable, argument: str, labels: Labels | None = None
) -> tuple[Floats, Labels]:
    """Read a column as 0, 1 and NaN, and return the labels that 0 and 1 stand for."""
    values = normalise(column_values(frame, name), name)
    labels = labels or binary_labels(values, name, f"The {argument}")
    return code_binary(values, labels, name), labels
