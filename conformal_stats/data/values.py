"""Values that users give row by row, outside a table."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.errors import ConformalError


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
