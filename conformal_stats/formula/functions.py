"""R's operators, factors and transforms, as a term uses them."""

import datetime as dt
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import patsy

from conformal_stats.arrays import Floats
from conformal_stats.data.columns import normalise, to_numbers
from conformal_stats.data.levels import Levels, as_levels
from conformal_stats.errors import warn
from conformal_stats.formula.limits import MOST_COLUMNS, MOST_IN_SEQUENCE, check_size

# --------------------------------------------------------------------------------------------------
# What the operators inside a term do, once they are rewritten as calls.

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


# --------------------------------------------------------------------------------------------------
# R's and patsy's functions that make a factor.

# Gives what its argument computed for the fitted rows, whichever rows are at hand.
Remember = Callable[[Callable[[], Any]], Any]


def factor(
    x: Any,
    levels: Any = None,
    labels: Any = None,
    ordered: bool = False,
    *,
    remember: Remember = lambda compute: compute(),
) -> Levels:
    """Read values as a factor, with its `levels` in a given order and under new `labels`."""
    found = as_levels(x)
    if levels is None and labels is not None:
        # Labels go with the levels of the fitted rows, whichever of them new rows hold.
        levels = remember(lambda: found.used().labels)
    if levels is not None:
        found = found.matched(as_levels(pd.Categorical([], list(levels))).labels)
    if labels is not None:
        found = replace(found, labels=_checked_labels(labels, len(found.labels)))
    return replace(found, declared=True, ordered=bool(ordered) or found.ordered)


def _checked_labels(labels: Any, count: int) -> list[Any]:
    if not len(set(labels)) == len(labels) == count:
        raise ValueError(f"it needs {count} distinct labels, one for each level")
    return list(np.asarray(labels).tolist())


def with_contrast(data: Any, contrast: Any = None, levels: Any = None) -> Levels:
    """patsy's C()."""
    found = factor(data, levels)
    return found if contrast is None else replace(found, contrast=contrast)


def relevel(x: Any, ref: str) -> Levels:
    """Put one level first. New rows need not hold it, so only the contrast insists on it."""
    if not isinstance(ref, str):
        raise TypeError(f"give the level in quotes, as ref='{ref}'")
    found = as_levels(x)
    labels = sorted(found.labels, key=lambda label: str(label) != ref)
    baseline = labels[0] if str(labels[0]) == ref else ref
    return with_contrast(found.matched(labels), patsy.Treatment(baseline))


def interaction(*factors: Any, sep: str = ".", drop: bool = True) -> Levels:
    """Cross factors into one. Combinations that no row has are left out, whatever `drop` says."""
    if not factors:
        raise TypeError("interaction() needs the factors to cross")
    parts = [as_levels(each) for each in factors]
    present = np.all([part.codes >= 0 for part in parts], axis=0)
    cells = np.zeros(np.count_nonzero(present), np.intp)
    # The first factor changes fastest. Numbering the cells anew each time keeps the codes small.
    for part in reversed(parts):
        crossed = cells * len(part.labels) + part.codes[present]
        cells = pd.factorize(crossed, sort=True)[0]
    row_of_cell = np.empty(cells.max(initial=-1) + 1, np.intp)
    row_of_cell[cells] = np.flatnonzero(present)
    labels = [
        sep.join(_r_text(part.labels[part.codes[row]]) for part in parts) for row in row_of_cell
    ]
    if len(set(labels)) < len(labels):
        raise ValueError("two combinations get the same label. Join them another way, as sep='_'")
    codes = np.full(len(present), -1)
    codes[present] = cells
    return Levels(codes, labels, declared=True)


def _r_text(label: Any) -> str:
    return str(label).upper() if isinstance(label, bool) else str(label)


def cut(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = False,
    *,
    remember: Remember,
) -> Levels | Floats:
    """Say which interval each number is in. One that is in none becomes missing, as in R."""
    values = np.asarray(number(x), float)
    if np.size(breaks) == 1:
        ends = remember(lambda: _even_breaks(values, float(np.ravel(breaks)[0])))
    else:
        ends = np.sort(np.asarray(number(pd.Series(breaks)), float))
    if not (np.diff(ends) > 0).all():
        raise ValueError("the breaks must be distinct numbers")
    count = len(ends) - 1
    codes = np.searchsorted(ends, values, side="left" if right else "right") - 1
    if include_lowest and right:
        codes[values == ends[0]] = 0
    elif include_lowest:
        codes[values == ends[-1]] = count - 1
    codes[codes == count] = -1
    any_outside = ((codes < 0) & ~np.isnan(values)).any()
    if any_outside:
        warn(
            "values that are in no interval count as missing. To keep them, "
            "give include.lowest=TRUE, or breaks from -Inf to Inf."
        )
    if labels is False:
        if any_outside:
            raise ValueError("with labels=FALSE, every value must lie within the breaks")
        return np.where(codes < 0, np.nan, codes + 1)
    if labels is None:
        labels = _interval_labels(ends, dig_lab, right=right, include_lowest=include_lowest)
    names = _checked_labels(labels, count)
    return Levels(codes, names, declared=True, ordered=bool(ordered_result))


def _even_breaks(values: Floats, intervals: float) -> Floats:
    """Cut the range evenly, and move its ends out by a thousandth so that they lie within."""
    if not 2 <= intervals <= MOST_COLUMNS:
        raise ValueError(f"give the breaks, or a number of intervals from 2 to {MOST_COLUMNS:,}")
    finite = values[np.isfinite(values)]
    low = finite.min()
    high = finite.max()
    if low == high:
        raise ValueError("a constant cannot be cut")
    ends = np.linspace(low, high, int(intervals) + 1)
    ends[0] -= (high - low) / 1000
    ends[-1] += (high - low) / 1000
    return ends


def _interval_labels(ends: Floats, digits: int, *, right: bool, include_lowest: bool) -> list[str]:
    """Write the intervals with as many digits as it takes to tell their ends apart."""
    for precision in range(min(int(digits), 17), 18):
        texts = [f"{end + 0.0:.{precision}g}".replace("inf", "Inf") for end in ends]
        if len(set(texts)) == len(texts):
            break
    pattern = "({},{}]" if right else "[{},{})"
    labels = [pattern.format(texts[i], texts[i + 1]) for i in range(len(ends) - 1)]
    if include_lowest and right:
        labels[0] = "[" + labels[0][1:]
    elif include_lowest:
        labels[-1] = labels[-1][:-1] + "]"
    return labels


# --------------------------------------------------------------------------------------------------
# Transforms that learn from the fitted rows: each takes those rows and returns a function.

Transform = Callable[..., Floats]


def column_count(value: Any, argument: str, *, least: int, rows: int) -> int:
    """Check an argument that sets the number of columns."""
    if not (isinstance(value, Real) and float(value).is_integer() and float(value) >= least):
        raise ValueError(f"{argument} must be a whole number, at least {least}")
    count = int(float(value))
    check_size(rows, count, f"Lower {argument}.")
    return count


def center(x: Floats) -> Transform:
    """Subtract the mean."""
    mean = x.mean(axis=0)
    return lambda new: new - mean


def scale(x: Floats, center: Any = True, scale: Any = True) -> Transform:
    """Standardise as R does. Each of `center` and `scale` is a switch or the number to use."""
    middle = x.mean(axis=0) if center is True else float(center)
    if scale is True:
        spread = np.sqrt(((x - middle) ** 2).sum(axis=0) / max(len(x) - 1, 1))
    elif scale is False:
        spread = 1.0
    else:
        spread = float(scale)
    # Rounding can give a constant a spread that is not quite zero.
    if not np.all(spread) or (center is True and scale is True and np.all(x == x[0])):
        raise ValueError("a constant cannot be scaled")
    return lambda new: (new - middle) / spread


def poly(*arguments: Any, degree: Any = 1, raw: bool = False) -> Transform:
    """Polynomials of one or more variables, up to a total degree. A last number is the degree."""
    variables = list(arguments)
    if np.ndim(variables[-1]) == 0:
        degree = variables.pop()
    if any(np.ndim(x) != 1 for x in variables):
        raise ValueError("poly() takes variables and then one degree, as in poly(x, z, degree=2)")
    rows = len(variables[0])
    degree = column_count(degree, "degree", least=1, rows=rows)
    check_size(rows, math.comb(degree + len(variables), degree) - 1, "Lower degree.")
    bases = [_powers(degree) if raw else _orthonormal(x, degree) for x in variables]
    if len(bases) == 1:
        return bases[0]
    exponents = list(_exponents(len(bases), degree))[1:]

    def basis(*new: Floats) -> Floats:
        alone = [each(x) for each, x in zip(bases, new, strict=True)]
        columns = np.ones((len(exponents), len(new[0])))
        for column, powers in zip(columns, exponents, strict=True):
            for polynomials, power in zip(alone, powers, strict=True):
                if power:
                    column *= polynomials[:, power - 1]
        return columns.T

    return basis


def _exponents(variables: int, degree: int) -> Iterator[tuple[int, ...]]:
    """List the powers whose sum is at most `degree`, with the first changing fastest, as in R."""
    if variables == 0:
        yield ()
        return
    for last in range(degree + 1):
        for others in _exponents(variables - 1, degree - last):
            yield (*others, last)


def _powers(degree: int) -> Transform:
    return lambda new: new[:, None] ** np.arange(1, degree + 1)


def _orthonormal(x: Floats, degree: int) -> Transform:
    """Polynomials that are orthonormal over the fitted rows, by their three-term recurrence."""
    if degree >= len(np.unique(x)):
        raise ValueError("degree must be less than the number of distinct values")
    mean = x.mean()
    constant = len(x) ** -0.5
    # The first call, on the fitted rows, finds the recurrence's coefficients.
    shifts: list[float] = []
    norms: list[float] = []

    def basis(new: Floats) -> Floats:
        centred = new - mean
        columns = np.empty((degree, len(new)))
        previous = np.zeros(len(new))
        current = np.full(len(new), constant)
        for k in range(degree):
            following = centred * current
            if k > 0:
                following -= norms[k - 1] * previous
            if k == len(shifts):
                shifts.append(following @ current)
                norms.append(float(np.linalg.norm(following - shifts[k] * current)))
            columns[k] = (following - shifts[k] * current) / norms[k]
            previous = current
            current = columns[k]
        return columns.T

    basis(x)
    return basis


def from_patsy(kind: Any, arrays: list[Any], rest: list[Any], options: dict[str, Any]) -> Transform:
    """Learn one of patsy's stateful transforms, or one that the caller made with patsy."""
    for df in [*rest[:1], options.get("df")]:
        if isinstance(df, int):
            check_size(len(arrays[0]), df, "Lower df.")
    state = kind()
    state.memorize_chunk(*arrays, *rest, **options)
    state.memorize_finish()
    return lambda *new: state.transform(*new, *rest, **options)
