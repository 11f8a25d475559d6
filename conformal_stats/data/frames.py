"""The user's tables and values: what counts as one, and how its columns and rows are named."""

import datetime as dt
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.data.levels import sort_categories
from conformal_stats.errors import ConformalError, did_you_mean, listing

# --------------------------------------------------------------------------------------------------
# The user's tables: what counts as one, and how its columns and rows are found and named.

_POSITIONS = (int, np.integer)


def as_frame(data: Any, argument: str = "data") -> pd.DataFrame:
    """Return `data` as a DataFrame. One that already is comes back as it is."""
    if not isinstance(data, pd.DataFrame):
        try:
            data = _convert(data)
        except (TypeError, ValueError, ImportError) as error:
            raise ConformalError(
                f"{argument} cannot be read as a table: {error}. Give a DataFrame, a dict of "
                "equally long columns, a list of records, or a polars or Arrow table."
            ) from error
    if isinstance(data.columns, pd.MultiIndex):
        raise ConformalError(f"{argument} has several levels of column names. Keep one level.")
    return data


def _convert(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.Series):
        label = 0 if data.name is None else data.name
        return pd.DataFrame([data.to_dict()], index=[label])
    if isinstance(data, Mapping):
        one_row = not any(map(pd.api.types.is_list_like, data.values()))
        return pd.DataFrame([dict(data)] if one_row else dict(data))
    if isinstance(data, list | tuple) and all(isinstance(r, Mapping | pd.Series) for r in data):
        return pd.DataFrame(list(data))
    if isinstance(data, np.ndarray) and data.dtype.names:
        return pd.DataFrame(data)
    frame = data.to_pandas() if hasattr(data, "to_pandas") else None
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"it is of type {type(data).__name__}, which has no named columns")
    chosen = _in_chosen_order(getattr(data, "schema", None))
    for name in frame.select_dtypes("category"):
        if name not in chosen:
            frame[name] = sort_categories(frame[name].array)
    return frame


def _in_chosen_order(schema: Any) -> set[str]:
    """Name the columns of a polars or Arrow table whose categories were put in order by hand."""
    if isinstance(schema, Mapping):
        return {name for name, dtype in schema.items() if type(dtype).__name__ == "Enum"}
    metadata = getattr(schema, "pandas_metadata", None) or {"columns": []}
    return {each["name"] for each in metadata["columns"] if each["pandas_type"] == "categorical"}


def stack_frames(data: pd.DataFrame, more: pd.DataFrame) -> pd.DataFrame:
    """Put more rows under the data, keeping its time zones and the order of its categories."""
    more = more[[name for name in more.columns if name in data.columns]].copy()
    for name in more.columns:
        zone = _zone_of(data[name])
        if zone is not None and _zone_of(more[name]) is not None:
            more[name] = pd.to_datetime(more[name], utc=True).dt.tz_convert(zone)
    stacked = pd.concat([data, more])
    for name, column in data.select_dtypes("category").items():
        known = column.cat.categories
        labels = list(dict.fromkeys([*known, *stacked[name].dropna().unique()]))
        # A label that only the further rows have has no place in the order.
        ordered = column.cat.ordered and len(labels) == len(known)
        stacked[name] = pd.Categorical(stacked[name], labels, ordered=ordered)
    return stacked


def _zone_of(column: Any) -> Any:
    """Return the time zone of a column's first value, if it has one."""
    if not isinstance(column, pd.Series) or column.dtype.kind not in "MO":
        return None
    present = np.flatnonzero(column.notna())
    first = column.iloc[present[0]] if len(present) else None
    return first.tzinfo if isinstance(first, dt.datetime) else None


def unknown_column(name: object, known: Iterable[Hashable]) -> ConformalError:
    """Make the error for a column that is not there."""
    names = list(known)
    hint = did_you_mean(name, names) or f" Its columns are {listing(names, most=10) or 'none'}."
    return ConformalError(f"The data has no column {name!r}.{hint}")


def column_values(frame: pd.DataFrame, name: Hashable) -> Any:
    """Return the array behind one column, without a copy."""
    try:
        position = frame.columns.get_loc(name)
    except (KeyError, TypeError, pd.errors.InvalidIndexError):
        raise unknown_column(name, frame.columns) from None
    if not isinstance(position, _POSITIONS):
        raise ConformalError(f"The data has several columns named {name!r}. Rename all but one.")
    return column_at(frame, position)


def column_at(frame: pd.DataFrame, position: Any) -> Any:
    # frame[name] builds a Series, which would add a tenth to predicting from three columns.
    return frame._get_column_array(position)


def name_rows(index: pd.Index, mask: Mask) -> str:
    """Name the marked rows by their labels: "rows 3, 7 and 12"."""
    positions = np.flatnonzero(mask)
    labels = index[positions[:5]].tolist()
    # Only the first five are shown, and the others are counted.
    labels += [None] * (len(positions) - len(labels))
    return f"{'row' if len(labels) == 1 else 'rows'} {listing(labels)}"


# --------------------------------------------------------------------------------------------------
# Values that users give row by row, outside a table.


def positions_in(known: pd.Index, labels: pd.Index) -> Ints:
    """Where each label is among the known ones, or −1 where that cannot be told."""
    comparable = known.is_unique and known.nlevels == labels.nlevels
    return known.get_indexer(labels) if comparable else np.full(len(labels), -1)


def per_row(values: Any, index: pd.Index, argument: str) -> np.ndarray:
    """One value for each row. A Series with the same labels in another order is aligned."""
    labelled = isinstance(values, pd.Series) and len(values) == len(index)
    if labelled and not values.index.equals(index) and index.is_unique:
        positions = positions_in(values.index, index)
        values = values.iloc[positions] if (positions >= 0).all() else values
    array = np.array(values)
    if array.shape != (len(index),):
        raise ConformalError(
            f"`{argument}` has shape {array.shape}, but needs one value for each of the "
            f"{len(index):,} rows."
        )
    return array


def as_numbers(values: Any, argument: str, labels: tuple[Any, Any] | None = None) -> Floats:
    """Read numbers, or the two labels of a binary response."""
    array = np.asarray(values)
    if array.dtype.kind in "OUS":
        codes = {} if labels is None else {labels[0]: 0, labels[1]: 1}
        items = [np.nan if pd.isna(item) else codes.get(item, item) for item in array.flat]
        array = np.array(items, dtype=object).reshape(array.shape)
    try:
        return array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ConformalError(f"`{argument}` must hold numbers: {error}.") from error


def function_values(values: Any, frame: pd.DataFrame, argument: str) -> Floats:
    """Check what a user's function returned: one number for each row, or NaN."""
    values = np.full(len(frame), values) if np.isscalar(values) else values
    values = values.squeeze(axis=1) if np.shape(values)[1:] == (1,) else values
    return as_numbers(per_row(values, frame.index, argument), argument)
