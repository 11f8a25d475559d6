"""The one place where a column, of whatever type, becomes numbers or a factor."""

import math
from collections.abc import Hashable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.data.days import TimeKind, read_days, read_time_labels
from conformal_stats.data.frames import column_values, name_rows
from conformal_stats.data.levels import Levels, as_levels, bare_array
from conformal_stats.data.spelling import odd_label
from conformal_stats.errors import ConformalError, listing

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
    levels = levels.used()
    reading = _read_labels_as_numbers(levels, name)
    if reading is None:
        raise ConformalError(
            f"{name!r} must hold numbers, but has {odd_label(levels)!r}. Convert it, as with "
            "pandas.to_numeric, or pandas.to_datetime for dates."
        )
    return reading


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
