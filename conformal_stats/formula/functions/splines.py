"""Spline bases, whose knots are learned from the fitted rows."""

import math
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.errors import warn
from conformal_stats.formula.functions.transforms import Transform, column_count


def _knots(x: Floats, df: Any, knots: Any, free: int, bounds: Any, degree: int) -> Floats:
    """Return the whole knot sequence. `free` is the number of columns without inner knots."""
    low, high = np.sort(np.asarray(bounds, float))
    if not low < high:
        raise ValueError("a spline needs at least two distinct values")
    if knots is not None:
        inner = np.sort(np.asarray(knots, float).ravel())
        column_count(len(inner) + free, "the number of knots", least=0, rows=len(x))
        if not np.all((low < inner) & (inner < high)):
            raise ValueError(
                f"the knots must lie strictly between the boundary knots, {low:g} and {high:g}"
            )
    else:
        count = 0 if df is None else column_count(df, "df", least=free, rows=len(x)) - free
        # Sorting first is quicker than numpy's search for several quantiles.
        inside = np.sort(x[(low <= x) & (x <= high)])
        inner = np.quantile(inside, np.linspace(0, 1, count + 2)[1:-1], overwrite_input=True)
        # Ties can put a knot on the boundary. Recent versions of R also move it inwards.
        inner[inner == low] += (inner[inner > low].min(initial=high) - low) / 8
        inner[inner == high] -= (high - inner[inner < high].max(initial=low)) / 8
    return np.concatenate([np.full(degree + 1, low), inner, np.full(degree + 1, high)])


def _spline(knots: Floats, degree: int, *, has_intercept: bool) -> Any:
    """Return the B-splines as one function with a column for each."""
    from scipy.interpolate import BSpline

    coefficients = np.eye(len(knots) - degree - 1)
    return BSpline(knots, coefficients if has_intercept else coefficients[:, 1:], degree)


def bs(
    x: Floats,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: bool = False,
    Boundary_knots: Any = None,
    *,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Transform:
    """B-splines, with R's arguments or patsy's. Beyond the boundary the end pieces go on."""
    degree = column_count(degree, "degree", least=0, rows=len(x))
    intercept = bool(intercept or include_intercept)
    if Boundary_knots is None:
        Boundary_knots = (
            x.min() if lower_bound is None else lower_bound,
            x.max() if upper_bound is None else upper_bound,
        )
    sequence = _knots(x, df, knots, free=degree + intercept, bounds=Boundary_knots, degree=degree)
    spline = _spline(sequence, degree, has_intercept=intercept)
    low = sequence[0]
    high = sequence[-1]

    def basis(new: Floats) -> Floats:
        if new.min() < low or new.max() > high:
            warn(
                f"some values lie beyond the boundary knots, {low:g} and {high:g}, where the "
                "spline is extrapolated and may be far off. ns() is linear there."
            )
        return spline(new)

    return basis


def ns(
    x: Floats,
    df: Any = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
) -> Transform:
    """Natural cubic splines, in R's basis. Beyond the boundary they are straight lines."""
    bounds = (x.min(), x.max()) if Boundary_knots is None else Boundary_knots
    sequence = _knots(x, df, knots, free=2 if intercept else 1, bounds=bounds, degree=3)
    spline = _spline(sequence, degree=3, has_intercept=intercept)
    # Keep the combinations that have no curvature at either end.
    curvatures = spline(sequence[[0, -1]], nu=2)
    spline.c = spline.c @ null_space(curvatures)
    return linear_beyond(spline, np.unique(sequence))


def null_space(constraints: Floats) -> Floats:
    """Return orthonormal columns that each row of `constraints` sends to zero, as R picks them."""
    orthogonal, _ = np.linalg.qr(constraints.T, mode="complete")
    return orthogonal[:, len(constraints) :]


def linear_beyond(spline: Any, breaks: Floats) -> Transform:
    """Return cubic splines that go on as straight lines beyond their first and last break."""
    # Taylor coefficients of each piece are quicker to evaluate, and the outer two are lines.
    origins = np.append(breaks[0], breaks)
    taylor = np.array([spline(origins, order).T / math.factorial(order) for order in range(4)])
    taylor[2:, :, [0, -1]] = 0.0

    def basis(new: Floats) -> Floats:
        piece = (new >= breaks[:, None]).sum(axis=0, dtype=np.uint16).astype(np.intp)
        step = new - origins[piece]
        # Horner's rule.
        columns = taylor[3].take(piece, axis=1)
        for coefficients in taylor[2::-1]:
            columns *= step
            columns += coefficients.take(piece, axis=1)
        return columns.T

    return basis
