"""The arguments that divide the rows, `calibration` and `folds`, in each form that users give."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.data.frames import as_frame
from conformal_stats.data.values import per_row, positions_in
from conformal_stats.errors import ConformalError


def own_calibration(calibration: Any, index: pd.Index) -> Any:
    """Check `calibration`, and copy what the caller could change later."""
    if _is_table(calibration):
        return as_frame(calibration, "calibration").copy()
    if pd.api.types.is_list_like(calibration):
        mask = per_row(calibration, index, "calibration")
        if pd.api.types.infer_dtype(mask, skipna=False) != "boolean":
            raise ConformalError(
                "A mask given as `calibration` must hold only True and False. "
                "To name rows, use data.index.isin(labels)."
            )
        return mask.astype(bool)
    is_share = isinstance(calibration, Real) and 0 < float(calibration) < 1
    if calibration is not None and not is_share:
        raise ConformalError(
            f"calibration={calibration!r} is not valid. Give a share between 0 and 1, a boolean "
            "mask over the rows of `data`, or a DataFrame."
        )
    return calibration


def _is_table(calibration: Any) -> bool:
    if isinstance(calibration, list):
        return len(calibration) > 0 and isinstance(calibration[0], dict)
    return isinstance(calibration, dict) or hasattr(calibration, "columns")


def own_folds(folds: Any, index: pd.Index) -> Any:
    """Check `folds`, and turn labels into codes, with −1 for a missing one."""
    if pd.api.types.is_list_like(folds):
        codes, _ = pd.factorize(per_row(folds, index, "folds"))
        return codes
    if folds is not None and not (isinstance(folds, Integral) and int(folds) >= 2):
        raise ConformalError(
            f"folds={folds!r} is not valid. Give a number from 2 up, or one fold label per row."
        )
    return folds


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
