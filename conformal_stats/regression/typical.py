"""Rows in which some predictors move, while the others are held at typical values."""

from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.display.numbers import number
from conformal_stats.errors import ConformalError, did_you_mean, listing
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.reading.cases import Cases
from conformal_stats.regression.axis import commonest_value, middle_value


def chosen_predictor(fitted: Fitted, x: Hashable | None) -> Hashable | None:
    """The predictor that the user named, or else the formula's first numeric one."""
    if x is not None:
        if not any(x == each.name for each in fitted.design.groupings if len(each.columns) > 1):
            _check_predictor(fitted, x, f"x={x!r}")
        return x
    numeric = fitted.reader.numeric_predictors
    in_terms = [name for term in fitted.design.terms for name in term.predictors]
    preferred = [name for name in in_terms if name in numeric]
    return next(iter(preferred + in_terms + fitted.reader.predictors), None)


def _check_predictor(fitted: Fitted, name: Hashable, subject: str) -> None:
    predictors = fitted.reader.predictors
    if name not in predictors:
        hint = did_you_mean(name, predictors) or f" It has {listing(predictors) or 'none'}."
        raise ConformalError(f"{subject} is not a predictor of this fit.{hint}")


def held_values(
    fitted: Fitted, frame: pd.DataFrame, moving: list[Any], at: Mapping[Hashable, Any] | None
) -> dict[Hashable, Any]:
    """A value for each other predictor: the user's, the median, or the commonest level."""
    at = {} if at is None else at
    if not isinstance(at, Mapping):
        raise ConformalError('`at` must map predictors to values, as in at={"age": 40}.')
    for name, value in at.items():
        _check_predictor(fitted, name, f"{name!r} in `at`")
        if name in moving:
            raise ConformalError(
                f"The plot runs along {name!r}, so `at` cannot hold it. Change `x`."
            )
        if pd.api.types.is_list_like(value) or pd.isna(value):
            raise ConformalError(f"`at` needs one value for {name!r}, and has {value!r}.")
    held = {}
    # Groups are those of one row, since the commonest of each may never occur together.
    groups = {name for each in fitted.design.groupings for name in each.columns}
    typical_row = 0
    if groups:
        finest = max(fitted.cases.rows.roles["levels"].T, key=np.max)
        typical_row = int(np.argmax(finest == np.bincount(finest).argmax()))
    for name in fitted.reader.predictors:
        if name in at:
            held[name] = at[name]
        elif name in groups.difference(moving, fitted.reader.numeric_predictors):
            held[name] = frame[name].iloc[typical_row]
        elif name not in moving:
            is_numeric = name in fitted.reader.numeric_predictors
            typical = middle_value if is_numeric else commonest_value
            held[name] = typical(frame, name)
    return held


def read_with(fitted: Fitted, held: dict[Hashable, Any], values: pd.DataFrame) -> Cases:
    """Rows with these further values. One that the fit cannot estimate is incomplete."""
    columns = held | {name: column.array for name, column in values.items()}
    frame = pd.DataFrame(columns, index=range(len(values)))
    cases = fitted.read(frame, unseen="nan")
    # Where another predictor is tied to `x`, no curve along `x` alone can be estimated.
    return cases if len(cases.rows) > 1 else fitted.reader.read(frame)


def _as_text(value: Any) -> str:
    # Commas part the values of a caption, so numbers have none.
    return number(value).replace(",", "") if isinstance(value, Real) else str(value)


def describe_values(values: Mapping[Hashable, Any]) -> str:
    return ", ".join(f"{name}={_as_text(value)}" for name, value in values.items())
