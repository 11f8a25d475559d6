"""Transforms that learn from the fitted rows: each takes those rows and returns a function."""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.formula.limits import check_size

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
