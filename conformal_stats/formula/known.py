"""The names that every formula knows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import patsy

from conformal_stats.formula import smooths
from conformal_stats.formula.functions import (
    Transform,
    center,
    cut,
    factor,
    interaction,
    number,
    poly,
    relevel,
    scale,
    sequence,
    with_contrast,
)
from conformal_stats.formula.seasons import fourier, lag, season
from conformal_stats.formula.smooths import bs, ns


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(number(x))


def _special(name: str) -> Callable[..., Any]:
    """Return a function of scipy.special, which is imported when it is first called."""

    def function(x: Any) -> Any:
        from scipy import special

        return getattr(special, name)(number(x))

    return function


def _log(x: Any, base: float = np.e) -> Any:
    return np.log(number(x)) / np.log(base)


def _statistic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a statistic of the values that are present, as if R's `na.rm` were always set."""

    def statistic(x: Any, *arguments: Any, na_rm: bool = True, **options: Any) -> Any:
        present = x.dropna() if isinstance(x, pd.Series) else x
        return function(present, *arguments, **options)

    return statistic


def _quantile(x: Any, probs: Any = (0, 0.25, 0.5, 0.75, 1), **options: Any) -> Any:
    return np.quantile(x, options.pop("q", probs), **options)


# numpy's functions that are known to treat each row alone.
NUMPY_ROW_WISE = ("log", "log1p", "log2", "log10", "exp", "expm1", "sqrt", "abs", "sin", "cos")

FACTOR_MAKERS: dict[str, Any] = {
    "factor": factor,
    "as.factor": factor,
    "C": with_contrast,
    "relevel": relevel,
    "interaction": interaction,
}
# Each takes the fitted rows, and returns the function that is then applied to any rows.
LEARNERS: dict[str, Callable[..., Transform]] = {
    "center": center,
    "scale": scale,
    "poly": poly,
    "bs": bs,
    "ns": ns,
    "s": smooths.smooth,
    "te": smooths.tensor,
}
_ELEMENTWISE: dict[str, Any] = {
    **{name: _on_numbers(getattr(np, name)) for name in [*NUMPY_ROW_WISE, "tan", "floor", "sign"]},
    "log": _log,
    "asin": _on_numbers(np.arcsin),
    "asinh": _on_numbers(np.arcsinh),
    "atanh": _on_numbers(np.arctanh),
    "qlogis": _special("logit"),
    "plogis": _special("expit"),
    "qnorm": _special("ndtri"),
    "pnorm": _special("ndtr"),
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
_PATSY_SPLINES = ("cr", "cc", "standardize")
CONTRASTS = ("Treatment", "Sum", "Poly", "Helmert", "Diff", "ContrastMatrix")
# Each row of the result comes from the same row of the arguments, and from nothing else.
ROW_WISE: dict[str, Any] = {
    **_ELEMENTWISE,
    **FACTOR_MAKERS,
    **LEARNERS,
    **{name: getattr(patsy, name) for name in _PATSY_SPLINES + CONTRASTS},
    "cut": cut,
    "season": season,
    "fourier": fourier,
    "lag": lag,
}
KNOWN: dict[str, Any] = {
    **ROW_WISE,
    "c": lambda *values: np.hstack(values),
    "seq": sequence,
    # What R's from:to is translated to.
    "_range_": sequence,
    "mean": _statistic(np.mean),
    "median": _statistic(np.median),
    "sd": _statistic(functools.partial(np.std, ddof=1)),
    "quantile": _statistic(_quantile),
    # Known so that its use gets the error that explains the trouble with it.
    "rank": pd.Series.rank,
    "np": np,
    "pd": pd,
}
VALUES = {
    "TRUE": True,
    "T": True,
    "FALSE": False,
    "F": False,
    "NULL": None,
    "Inf": np.inf,
    "pi": np.pi,
}
