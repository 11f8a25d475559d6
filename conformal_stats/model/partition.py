"""Which rows calibrate, and which fold each row is in."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints, Mask
from conformal_stats.data.frames import as_frame
from conformal_stats.data.values import per_row, positions_in
from conformal_stats.errors import ConformalError


def is_table(calibration: Any) -> bool:
    records = isinstance(calibration, list) and any(isinstance(r, dict) for r in calibration[:1])
    return records or isinstance(calibration, dict) or hasattr(calibration, "columns")


def own_copy(calibration: Any, folds: Any, index: pd.Index) -> dict[str, Any]:
    """Check the two arguments, and copy what the caller could change later."""
    if is_table(calibration):
        calibration = as_frame(calibration, "calibration").copy()
    elif pd.api.types.is_list_like(calibration):
        calibration = per_row(calibration, index, "calibration")
        if pd.api.types.infer_dtype(calibration, skipna=False) != "boolean":
            raise ConformalError(
                "A mask given as `calibration` must hold only True and False. "
                "To name rows, use data.index.isin(labels)."
            )
        calibration = calibration.astype(bool)
    elif calibration is not None and not (isinstance(calibration, Real) and 0 < calibration < 1):  # type: ignore[operator]
        raise ConformalError(
            f"calibration={calibration!r} is not valid. Give a share between 0 and 1, a boolean "
            "mask over the rows of `data`, or a DataFrame."
        )
    if pd.api.types.is_list_like(folds):
        folds = pd.factorize(per_row(folds, index, "folds"))[0]
    elif folds is not None and not (isinstance(folds, Integral) and int(folds) >= 2):
        raise ConformalError(
            f"folds={folds!r} is not valid. Give a number from 2 up, or one fold label per row."
        )
    return {"calibration": calibration, "folds": folds}


def carried_over(value: Any, old: pd.Index, new: pd.Index, argument: str) -> Any:
    """Move values that were given row by row to the same rows of other data."""
    if not isinstance(value, np.ndarray) or old.equals(new):
        return value
    positions = positions_in(old, new)
    if (positions < 0).any():
        raise ConformalError(
            f"`{argument}` was given row by row, and the new data has other rows. "
            f"Give it again, or {argument}=None."
        )
    return value[positions]


def stack(data: pd.DataFrame, calibration: pd.DataFrame) -> pd.DataFrame:
    """Put separate calibration rows under the data, keeping the order of its categories."""
    stacked = pd.concat([data, calibration[[c for c in calibration if c in data.columns]]])
    for name, column in data.select_dtypes("category").items():
        levels = dict.fromkeys([*column.cat.categories, *stacked[name].dropna().unique()])
        stacked[name] = pd.Categorical(stacked[name], list(levels))
    return stacked


def draw_split(calibration: Any, complete: Mask, seed: int) -> Ints:
    """Mark the calibration rows, among the complete ones, with 1."""
    n = int(np.count_nonzero(complete))
    if isinstance(calibration, pd.DataFrame):
        calibration = np.arange(len(complete)) >= len(complete) - len(calibration)
    if isinstance(calibration, np.ndarray):
        marks = calibration[complete].astype(np.int8)
        if marks.all() or not marks.any():
            raise ConformalError(
                f"`calibration` leaves no complete rows to {'fit' if marks.all() else 'calibrate'} "
                "on. Split needs some of each."
            )
        return marks
    count = min(max(round(n * (0.5 if calibration is None else calibration)), 1), n - 1)
    marks = np.zeros(n, dtype=np.int8)
    marks[np.random.default_rng(seed).choice(n, count, replace=False, shuffle=False)] = 1
    return marks


def draw_folds(folds: Any, complete: Mask, seed: int) -> Ints:
    """Number the folds of the complete rows from 0."""
    n = int(np.count_nonzero(complete))
    if isinstance(folds, np.ndarray):
        if (folds[complete] < 0).any():
            raise ConformalError("`folds` has missing labels. Give every row a fold.")
        labels = pd.factorize(folds[complete])[0]
        if not labels.any():
            raise ConformalError("`folds` puts all rows in one fold. Give at least two labels.")
        return labels
    if folds is not None and folds > n:
        raise ConformalError(f"folds={folds} is more than the {n} complete rows. Use fewer folds.")
    return np.random.default_rng(seed).permutation(n) % (folds or 10)
