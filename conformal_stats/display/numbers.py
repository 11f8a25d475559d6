"""Numbers as text: alone, as a percentage, and in a column."""

import math
from numbers import Integral, Real
from typing import Any

import pandas as pd

# Columns whose names start like this hold shares, which get three decimals.
_SHARES = ("coverage", "above_0", "below_0", "unbounded")
# In these, the smallest value gets four digits. In the others, the largest does.
_COEFFICIENTS = ("estimate", "std_error")
# These get two decimals at least, which is all that matters of a small one.
_STATISTICS = ("t", "z")
_MOST_DIGITS = 8


def number(value: Any, digits: int = 4) -> str:
    """A value to some significant digits, and a whole number in full."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    real = float(value)
    if math.isnan(real):
        return ""
    if isinstance(value, Integral) or 10**digits <= abs(real) < 1e9:
        return f"{real:,.0f}"
    return f"{real:z.{digits}g}"


def percent(share: float, digits: int = 4) -> str:
    """A share as a percentage, to some significant digits and never with an exponent."""
    rounded = float(f"{100 * float(share):.{digits}g}")
    return f"{rounded:.15g}%"


def column(values: pd.Series) -> list[str]:
    """A column with one number of decimals, as in R, where its sizes allow."""
    if values.name == "pvalue":
        return [_pvalue(value) for value in values]
    decimals = _common_decimals(values)
    if decimals is None:
        return [number(value) for value in values]
    least = _least_rounded(values, decimals)
    rounding_error = 1e-9 * 10.0**-decimals
    texts = []
    for value in values:
        if math.isnan(value) or rounding_error < abs(value) < least:
            texts.append(number(value, digits=3))
        else:
            texts.append(f"{value:z,.{decimals}f}")
    return texts


def _least_rounded(values: pd.Series, decimals: int) -> float:
    """The size under which an entry would lose its digits, and so is shown with its own."""
    if values.name in _STATISTICS or str(values.name).startswith(_SHARES):
        return 0.0
    digits = 3 if decimals < 2 else 2
    return 10.0 ** (digits - 1 - decimals)


def _pvalue(value: float) -> str:
    if math.isnan(value):
        return ""
    return "<0.0001" if value < 1e-4 else f"{value:.4f}"


def _common_decimals(values: pd.Series) -> int | None:
    """The decimals that suit a whole column, or None if no number does."""
    if values.dtype.kind != "f":
        return None
    sizes = [abs(value) for value in values if math.isfinite(value) and value != 0]
    if not sizes or not 1e-4 <= max(sizes) < 1e9:
        return None
    largest_exponent = math.floor(math.log10(max(sizes)))
    if str(values.name).startswith(_SHARES):
        decimals = 3
    elif values.name in _COEFFICIENTS:
        decimals = max(3 - math.floor(math.log10(min(sizes))), 0)
    else:
        decimals = max(3 - largest_exponent, 2 if values.name in _STATISTICS else 0)
    return decimals if decimals + max(largest_exponent, 0) <= _MOST_DIGITS else None
