"""Transforms that learn from the fitted rows: each takes those rows and returns a function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.errors import warn
from conformal_stats.formula.limits import check_size

Transform = Callable[..., Floats]


def _count(value: Any, argument: str, least: int, rows: int) -> int:
    """Check an argument that sets the number of columns."""
    if not (isinstance(value, Real) and float(value).is_integer() and float(value) >= least):
        raise ValueError(f"{argument} must be a whole number, at least {least}")
    count = int(float(value))
    check_size(rows, count, f"Lower {argument}.")
    return count


def center(x: Floats) -> Transform:
    mean = x.mean(axis=0)
    return lambda new: new - mean


def scale(x: Floats, center: Any = True, scale: Any = True) -> Transform:
    """Standardise as R does. Each of `center` and `scale` is a switch or the number to use."""
    middle = x.mean(axis=0) * center if isinstance(center, bool) else float(center)
    if isinstance(scale, bool):
        spread = np.sqrt(((x - middle) ** 2).sum(axis=0) / max(len(x) - 1, 1)) if scale else 1.0
    else:
        spread = float(scale)
    if not np.all(spread) or (center is True and scale is True and np.all(x == x[0])):
        raise ValueError("a constant cannot be scaled")
    return lambda new: (new - middle) / spread


def poly(x: Floats, degree: Any = 1, *, raw: bool = False) -> Transform:
    """Polynomials that are orthonormal over the fitted rows, by their three-term recurrence."""
    degree = _count(degree, "degree", 1, len(x))
    if raw:
        return lambda new: new[:, None] ** np.arange(1, degree + 1)
    if degree >= len(np.unique(x)):
        raise ValueError("degree must be less than the number of distinct values")
    mean, first = x.mean(), len(x) ** -0.5
    steps: list[tuple[float, float]] = []

    def basis(new: Floats) -> Floats:
        new = new - mean
        columns = np.empty((degree, len(new)))
        before, current, norm = np.zeros(len(new)), np.full(len(new), first), 0.0
        for k in range(degree):
            following = new * current - norm * before
            if k == len(steps):
                shift = following @ current
                steps.append((shift, float(np.linalg.norm(following - shift * current))))
            shift, norm = steps[k]
            columns[k] = (following - shift * current) / norm
            before, current = current, columns[k]
        return columns.T

    basis(x)
    return basis


def _knots(x: Floats, df: Any, knots: Any, free: int, bounds: Any, degree: int) -> Floats:
    """Return the whole knot sequence. `free` is the number of columns without inner knots."""
    low, high = np.sort(np.asarray(bounds, float))
    if not low < high:
        raise ValueError("a spline needs at least two distinct values")
    if knots is not None:
        inner = np.sort(np.asarray(knots, float).ravel())
        _count(len(inner) + free, "the number of knots", 0, len(x))
        if not np.all((low < inner) & (inner < high)):
            raise ValueError(
                f"the knots must lie strictly between the boundary knots, {low:g} and {high:g}"
            )
    else:
        count = 0 if df is None else _count(df, "df", free, len(x)) - free
        # Sorting first is quicker than numpy's search for several quantiles.
        inside = np.sort(x[(low <= x) & (x <= high)])
        inner = np.quantile(inside, np.linspace(0, 1, count + 2)[1:-1], overwrite_input=True)
        # Ties can put a knot on the boundary. Recent versions of R also move it inwards.
        inner[inner == low] += (inner[inner > low].min(initial=high) - low) / 8
        inner[inner == high] -= (high - inner[inner < high].max(initial=low)) / 8
    return np.concatenate([[low] * (degree + 1), inner, [high] * (degree + 1)])


def _spline(knots: Floats, degree: int, first: int) -> Any:
    """Return the B-splines from the `first` on, as one function with a column for each."""
    from scipy.interpolate import BSpline

    return BSpline(knots, np.eye(len(knots) - degree - 1)[:, first:], degree)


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
    degree = _count(degree, "degree", 0, len(x))
    intercept = bool(intercept or include_intercept)
    if Boundary_knots is None:
        low = x.min() if lower_bound is None else lower_bound
        Boundary_knots = low, x.max() if upper_bound is None else upper_bound
    sequence = _knots(x, df, knots, degree + intercept, Boundary_knots, degree)
    spline, (low, high) = _spline(sequence, degree, 1 - intercept), sequence[[0, -1]]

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
    sequence = _knots(x, df, knots, 1 + bool(intercept), bounds, 3)
    spline, ends = _spline(sequence, 3, 1 - bool(intercept)), sequence[[0, -1]]
    # Keep the combinations that have no curvature at either end.
    spline.c = spline.c @ np.linalg.qr(spline(ends, 2).T, mode="complete")[0][:, 2:]
    return _linear_beyond(spline, np.unique(sequence))


def _linear_beyond(spline: Any, breaks: Floats) -> Transform:
    """Return cubic splines that go on as straight lines beyond their first and last break."""
    # Taylor coefficients of each piece are quicker to evaluate, and the outer two are lines.
    origins = np.append(breaks[0], breaks)
    taylor = np.array([spline(origins, order).T / math.factorial(order) for order in range(4)])
    taylor[2:, :, [0, -1]] = 0.0

    def basis(new: Floats) -> Floats:
        piece = (new >= breaks[:, None]).sum(axis=0, dtype=np.uint16).astype(np.intp)
        step, columns = new - origins[piece], taylor[3].take(piece, axis=1)
        for coefficients in taylor[2::-1]:
            columns *= step
            columns += coefficients.take(piece, axis=1)
        return columns.T

    return basis


@dataclass(frozen=True, eq=False)
class Smooth:
    """A spline basis, with the penalty on its coefficients."""

    basis: Transform
    penalty: Floats

    def __call__(self, new: Floats) -> Floats:
        return self.basis(new)


def smooth(x: Floats, *others: Any, k: Any = 10, bs: str = "cr", **options: Any) -> Smooth:
    """The cubic regression spline of mgcv: its coefficients are its heights at the knots."""
    from scipy.interpolate import CubicSpline

    if others or options or bs != "cr" or x.ndim > 1:
        raise ValueError("s() takes one variable and the number of knots, as in s(x, k=10)")
    distinct = np.unique(x)
    if len(distinct) < 3:
        raise ValueError("a smooth needs three distinct values. Enter the variable without s()")
    count = min(_count(k, "k", 3, len(x)), len(distinct))
    knots = np.quantile(distinct, np.linspace(0, 1, count))
    spline = CubicSpline(knots, np.eye(count), bc_type="natural")
    columns = _linear_beyond(spline, knots)(x)
    penalty = _curvature_penalty(spline(knots, 2), np.diff(knots))
    # As in mgcv, so that the strength of the penalty does not depend on the units of x.
    penalty *= np.linalg.norm(columns, np.inf) ** 2 / np.linalg.norm(penalty, 1)
    # Keep the combinations that sum to zero over the rows, which leaves the level to the intercept.
    means = columns.mean(axis=0)
    centred = np.linalg.qr(means[:, None], mode="complete")[0][:, 1:]
    basis = _linear_beyond(CubicSpline(knots, centred, bc_type="natural"), knots)
    penalty = centred.T @ penalty @ centred
    return Smooth(basis, (penalty + penalty.T) / 2)


def _curvature_penalty(curvatures: Floats, gaps: Floats) -> Floats:
    """Integrate the products of second derivatives, which are linear between the knots."""
    left = curvatures[:-1]
    right = curvatures[1:]
    middle = (left + right) / 2
    # Simpson's rule is exact for these quadratics.
    return (left.T * gaps @ left + 4 * middle.T * gaps @ middle + right.T * gaps @ right) / 6


def from_patsy(kind: Any, arrays: list[Any], rest: list[Any], options: dict[str, Any]) -> Transform:
    """Learn one of patsy's stateful transforms, or one that the caller made with patsy."""
    for df in [*rest[:1], options.get("df")]:
        if isinstance(df, int):
            check_size(len(arrays[0]), df, "Lower df.")
    state = kind()
    state.memorize_chunk(*arrays, *rest, **options)
    state.memorize_finish()
    return lambda *new: state.transform(*new, *rest, **options)


LEARNERS: dict[str, Callable[..., Transform]] = {
    "center": center,
    "scale": scale,
    "poly": poly,
    "bs": bs,
    "ns": ns,
    "s": smooth,
}
