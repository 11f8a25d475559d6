"""The names that every formula knows, and how a name is looked up."""

import builtins
import copy
import datetime as dt
import functools
import inspect
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import patsy

from conformal_stats.data.columns import normalise, to_numbers
from conformal_stats.data.levels import Levels, as_levels
from conformal_stats.errors import ConformalError, user_frame
from conformal_stats.formula.transforms import LEARNERS


def number(value: Any) -> Any:
    """Prepare an operand of arithmetic: booleans count as 0 and 1, and dates as days."""
    if isinstance(value, dt.date | dt.timedelta | np.datetime64 | np.timedelta64):
        return number(pd.Series([value]))[0]
    if isinstance(value, pd.Series) and value.dtype != float:
        name = value.name or "its argument"
        return pd.Series(to_numbers(normalise(value, name), name), value.index)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        return value.astype(float)
    if isinstance(value, str | Levels):
        raise TypeError("arithmetic needs numbers, not text or a factor")
    return value


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(number(x))


def _log(x: Any, base: float = np.e) -> Any:
    return np.log(number(x)) / np.log(base)


def _factor(x: Any, levels: Any = None, labels: Any = None, ordered: bool = False) -> Levels:
    found = as_levels(x)
    if levels is not None:
        found = found.matched(as_levels(pd.Categorical([], list(levels))).labels)
    if labels is not None:
        if not len(set(labels)) == len(labels) == len(found.labels):
            raise ValueError(f"it needs {len(found.labels)} distinct labels, one for each level")
        found = replace(found, labels=np.asarray(labels).tolist())
    return replace(found, declared=True, ordered=bool(ordered) or found.ordered)


def _contrasted(data: Any, contrast: Any = None, levels: Any = None) -> Levels:
    found = _factor(data, levels)
    return found if contrast is None else replace(found, contrast=contrast)


def _relevel(x: Any, ref: str) -> Levels:
    """Put one level first. New rows need not hold it, so only the contrast insists on it."""
    if not isinstance(ref, str):
        raise TypeError(f"give the level in quotes, as ref='{ref}'")
    found = as_levels(x)
    labels = sorted(found.labels, key=lambda label: str(label) != ref)
    baseline = labels[0] if str(labels[0]) == ref else ref
    return _contrasted(found.matched(labels), patsy.Treatment(baseline))


def _compare(test: str, left: Any, right: Any) -> Any:
    """Compare, but not text with numbers: pandas finds them unequal where R would convert."""
    kinds = {
        pd.api.types.infer_dtype(np.asarray(side[:1] if np.ndim(side) else [side], object))
        for side in (left, right)
    }
    if "string" in kinds and kinds & {"integer", "floating", "boolean"}:
        raise TypeError("it compares text with a number. Add or remove the quotes")
    if test == "In":
        return pd.Series(left).isin(right if pd.api.types.is_list_like(right) else [right])
    return _COMPARISONS[test](left, right)


def _combine(*values: Any) -> Any:
    return np.hstack(values)


def _defined(value: Any) -> Any:
    """Let no NaN into a comparison, which would turn it into False."""
    if isinstance(value, pd.Series | np.ndarray) and pd.isna(value).any():
        raise ValueError("it compares a value that is undefined in some rows")
    return value


_ELEMENTWISE = ["log1p", "log2", "log10", "exp", "expm1", "sqrt", "abs", "sin", "cos", "tan"]
FACTOR_MAKERS = {
    "factor": _factor,
    "as.factor": _factor,
    "C": _contrasted,
    "relevel": _relevel,
}
# Each row of the result comes from the same row of the arguments, and from nothing else.
ROW_WISE: dict[str, Any] = {
    **{name: _on_numbers(getattr(np, name)) for name in [*_ELEMENTWISE, "floor", "sign"]},
    **FACTOR_MAKERS,
    **LEARNERS,
    **{name: getattr(patsy, name) for name in ["cr", "cc", "te", "standardize"]},
    **{name: getattr(patsy, name) for name in ["Treatment", "Sum", "Poly", "Helmert", "Diff"]},
    "ContrastMatrix": patsy.ContrastMatrix,
    "log": _log,
    "ceiling": _on_numbers(np.ceil),
    "round": lambda x, digits=0: np.round(number(x), digits),
    "I": lambda x: x,
    "offset": number,
    "as.numeric": number,
    "is.na": pd.isna,
    "ifelse": lambda test, yes, no: pd.Series(np.where(test, yes, no)),
    "pmin": lambda *values: functools.reduce(np.minimum, map(number, values)),
    "pmax": lambda *values: functools.reduce(np.maximum, map(number, values)),
}
# Summaries are known so that their use gets the error that explains the trouble with them.
KNOWN: dict[str, Any] = {
    **ROW_WISE,
    "c": _combine,
    "mean": np.mean,
    "median": np.median,
    "sd": functools.partial(np.std, ddof=1),
    "quantile": np.quantile,
    "rank": pd.Series.rank,
    "np": np,
    "pd": pd,
}
VALUES = {
    **{"TRUE": True, "T": True, "FALSE": False, "F": False},
    **{"NULL": None, "Inf": np.inf, "pi": np.pi},
}
# What operators are rewritten to call.
OPERATORS = {
    "_number_": number,
    "_power_": lambda base, exponent: np.float_power(number(base), number(exponent)),
    "_and_": lambda *values: functools.reduce(np.logical_and, values),
    "_or_": lambda *values: functools.reduce(np.logical_or, values),
    "_not_": np.logical_not,
    "_compare_": _compare,
    "_defined_": _defined,
}
_COMPARISONS = {
    **{"Eq": operator.eq, "Lt": operator.lt, "Gt": operator.gt},
    **{"NotEq": operator.ne, "LtE": operator.le, "GtE": operator.ge},
}
_LIBRARIES = {"numpy", "scipy", "pandas", "patsy", "sklearn", "statsmodels", "statistics"}


def caller_scope() -> Mapping[str, Any]:
    """Return the names that the user's code can see."""
    frame = user_frame()[0]
    return ChainMap(frame.f_locals, frame.f_globals)


def is_callers(name: str, called: bool, scope: Mapping[str, Any]) -> bool:
    """Tell whether a name means the caller's object.

    Only a function of their own hides one of ours: a stray `C = 1` or an imported `log` does not.
    """
    if name not in scope:
        return False
    value = scope[name]
    if not _is_ours(name, called):
        return callable(value) or not called
    return inspect.isfunction(value) and str(value.__module__).partition(".")[0] not in _LIBRARIES


def _is_ours(name: str, called: bool) -> bool:
    return name in KNOWN and (called or inspect.isclass(KNOWN[name]) or name in ("np", "pd"))


def built_in(name: str, called: bool) -> Any:
    """Return what a name means when it is not the caller's, or raise KeyError."""
    if _is_ours(name, called):
        return KNOWN[name]
    if called or name in ("int", "float", "str", "bool"):
        return vars(builtins)[name]
    return VALUES[name]


def freeze(name: str, value: Any) -> Any:
    """Copy a constant, so that changing it later does not change the fit."""
    if inspect.ismodule(value) or callable(value):
        return value
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise ConformalError(
            f"The formula uses {name!r}, which cannot be copied ({error}). "
            "Put the value it needs in a plain variable."
        ) from error
