"""The user's tables: what counts as one, and how its columns and rows are found and named."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Mask
from conformal_stats.errors import ConformalError, did_you_mean, listing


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
        return pd.DataFrame([data.to_dict()], index=[0 if data.name is None else data.name])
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
    if type(data).__module__.startswith("polars"):
        # The categories of polars come in order of appearance, which must not pick the event.
        for name in frame.select_dtypes("category"):
            if not frame[name].cat.ordered:
                frame[name] = frame[name].cat.set_categories(sorted(frame[name].cat.categories))
    return frame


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
    if not isinstance(position, int | np.integer):
        raise ConformalError(f"The data has several columns named {name!r}. Rename all but one.")
    # frame[name] builds a Series, which takes longer than all else in predicting one row.
    return frame._get_column_array(position)


def name_rows(index: pd.Index, mask: Mask) -> str:
    """Name the marked rows by their labels: "rows 3, 7 and 12"."""
    positions = np.flatnonzero(mask)
    labels = index[positions[:5]].tolist()
    labels += [None] * (len(positions) - len(labels))
    return f"{'row' if len(labels) == 1 else 'rows'} {listing(labels)}"
