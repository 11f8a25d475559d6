"""What the operators inside a term do, once they are rewritten as calls."""

import datetime as dt
import functools
import operator
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.data.columns import normalise, to_numbers
from conformal_stats.data.levels import Levels
from conformal_stats.formula.limits import MOST_IN_SEQUENCE

_COMPARISONS = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
}
_TIMES = (dt.date, dt.timedelta, np.datetime64, np.timedelta64, pd.Period)


def number(value: Any) -> Any:
    """Prepare an operand of arithmetic: booleans count as 0 and 1, and dates as days."""
    if isinstance(value, _TIMES):
        return number(pd.Series([value]))[0]
    if isinstance(value, pd.Series) and value.dtype != float:
        name = value.name or "its argument"
        return pd.Series(to_numbers(normalise(value, name), name), value.index)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        return value.astype(float)
    if isinstance(value, str | Levels):
        raise TypeError("arithmetic needs numbers, not text or a factor")
    return value


def sequence(from_: Any, to: Any, by: Any = None, length_out: Any = None) -> Any:
    """R's `seq`, and its `from:to`."""
    if np.ndim(from_) or np.ndim(to):
        raise TypeError(
            "a:b inside a term counts from one number to another. To multiply columns write a * b, "
            "and to cross factors interaction(a, b)"
        )
    if by is not None and length_out is not None:
        raise TypeError("seq() takes `by` or `length.out`, not both")
    if by is None:
        by = 1 if to >= from_ else -1
    # R allows for the rounding of steps such as 0.1.
    count = np.floor((to - from_) / by + 1e-10) + 1 if length_out is None else length_out
    if not 1 <= count <= MOST_IN_SEQUENCE:
        raise ValueError(f"a sequence must have from 1 to {MOST_IN_SEQUENCE:,} values")
    if length_out is not None:
        return np.linspace(from_, to, int(count))
    values = from_ + by * np.arange(int(count))
    return np.minimum(values, to) if by > 0 else np.maximum(values, to)


def _compare(test: str, left: Any, right: Any) -> Any:
    """Compare, but not text with numbers: pandas finds them unequal where R would convert."""
    kinds = {_kind_of(left), _kind_of(right)}
    if "string" in kinds and kinds & {"integer", "floating", "boolean"}:
        raise TypeError("it compares text with a number. Add or remove the quotes")
    if test == "In":
        found = pd.Series(left).isin(right if pd.api.types.is_list_like(right) else [right])
        return found if np.ndim(left) else found[0]
    return _COMPARISONS[test](left, right)


def _kind_of(operand: Any) -> str:
    first = operand[:1] if np.ndim(operand) else [operand]
    return str(pd.api.types.infer_dtype(np.asarray(first, object)))


def _defined(value: Any) -> Any:
    """Let no NaN into a comparison, which would turn it into False."""
    if isinstance(value, pd.Series | np.ndarray) and pd.isna(value).any():
        raise ValueError("it compares a value that is undefined in some rows")
    return value


OPERATORS = {
    "_number_": number,
    "_power_": lambda base, exponent: np.float_power(number(base), number(exponent)),
    "_and_": lambda *values: functools.reduce(np.logical_and, values),
    "_or_": lambda *values: functools.reduce(np.logical_or, values),
    "_not_": np.logical_not,
    "_compare_": _compare,
    "_defined_": _defined,
}
