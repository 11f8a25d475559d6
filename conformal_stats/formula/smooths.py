"""Spline bases, and mgcv's smooths with their penalties."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import patsy

from conformal_stats.arrays import Floats
from conformal_stats.errors import warn
from conformal_stats.formula.functions import Transform, column_count, from_patsy
from conformal_stats.formula.limits import check_size

# --------------------------------------------------------------------------------------------------
# Spline bases, whose knots are learned from the fitted rows.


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


# --------------------------------------------------------------------------------------------------
# mgcv's smooths: bases of cubic regression splines, with the penalties on their coefficients.
#
# References
# ----------
# Wood (2017), Generalized Additive Models: An Introduction with R, sections 5.3.1 and 5.6.1.


class SmoothPenalty(NamedTuple):
    """With coefficients `directions @ c`, it is λ @ roughness @ c², for some strengths λ."""

    directions: Floats
    roughness: Floats
    # It follows the term's name.
    suffix: str = ""


class SmoothBasis(ABC):
    """A basis of `width` columns. Its `penalties` act on equal runs of them, in order."""

    width: int

    @abstractmethod
    def __call__(self, *variables: Floats) -> Floats: ...

    @abstractmethod
    def penalties(self) -> list[SmoothPenalty]: ...


class _Curve(SmoothBasis):
    """A natural cubic spline. Its heights at the knots are `heights` times its coefficients."""

    def __init__(self, x: Floats, k: Any, *, is_centred: bool) -> None:
        distinct = np.unique(x)
        if len(distinct) < 3:
            raise ValueError("a smooth needs three distinct values. Enter the variable without one")
        count = min(column_count(k, "k", least=3, rows=len(x)), len(distinct))
        self.knots = np.quantile(distinct, np.linspace(0, 1, count))
        self.heights = np.eye(count)
        if is_centred:
            # The combinations that sum to zero over the rows leave the level to the intercept.
            columns = linear_beyond(self._spline(), self.knots)(x)
            self.heights = null_space(columns.mean(axis=0, keepdims=True))
        self.width = self.heights.shape[1]
        self._basis = linear_beyond(self._spline(), self.knots)

    def _spline(self) -> Any:
        from scipy.interpolate import CubicSpline

        return CubicSpline(self.knots, self.heights, bc_type="natural")

    def __call__(self, *variables: Floats) -> Floats:
        return self._basis(*variables)

    def penalties(self) -> list[SmoothPenalty]:
        """The integral of the squared second derivative, which is linear between the knots."""
        at_knots = self._spline()(self.knots, nu=2)
        gaps = np.diff(self.knots)[:, None]
        # On each gap it is the square of the mean, and a twelfth of the square of the rise.
        means = (at_knots[1:] + at_knots[:-1]) / 2 * np.sqrt(gaps)
        rises = np.diff(at_knots, axis=0) * np.sqrt(gaps / 12)
        _, sizes, directions = np.linalg.svd(np.vstack([means, rises]), full_matrices=False)
        roughness = (sizes / sizes[0]) ** 2
        # Straight lines are free.
        roughness[len(self.knots) - 2 :] = 0.0
        return [SmoothPenalty(directions.T, roughness[None])]


class _Varying(SmoothBasis):
    """A curve times a number, or a curve of its own at each of some `levels`."""

    def __init__(self, smooth: SmoothBasis, levels: dict[int, Any] | None, rows: int) -> None:
        self.smooth = smooth
        self.levels = levels
        self.width = smooth.width * (1 if levels is None else len(levels))
        check_size(rows, self.width, "Lower k, or merge levels of `by`.")

    def __call__(self, *variables: Floats) -> Floats:
        *others, by = variables
        factors = by[:, None] if self.levels is None else by[:, None] == list(self.levels)
        return _row_products(factors, self.smooth(*others))

    def penalties(self) -> list[SmoothPenalty]:
        (penalty,) = self.smooth.penalties()
        if self.levels is None:
            return [penalty]
        return [penalty._replace(suffix=f"[{label}]") for label in self.levels.values()]


class _Tensor(SmoothBasis):
    """All products of some curves, with a strength along each. It sums to zero over the rows.

    Each curve is in the coordinates of its own penalty, which makes all penalties diagonal.
    """

    def __init__(
        self, variables: Sequence[Floats], counts: Sequence[Any], *, is_centred: bool
    ) -> None:
        self.curves = [
            _Curve(x, k, is_centred=False) for x, k in zip(variables, counts, strict=True)
        ]
        self.width = math.prod(curve.width for curve in self.curves) - is_centred
        check_size(len(variables[0]), self.width, "Lower k.")
        self.margins = [_with_constant_last(curve) for curve in self.curves]
        self.centre: Floats | float = 0.0
        if is_centred:
            self.centre = self(*variables).mean(axis=0)

    def __call__(self, *variables: Floats) -> Floats:
        parts = zip(self.curves, self.margins, variables, strict=True)
        columns = [curve(x) @ margin.directions for curve, margin, x in parts]
        # The last product is the constant.
        return functools.reduce(_row_products, columns)[:, : self.width] - self.centre

    def penalties(self) -> list[SmoothPenalty]:
        grids = np.meshgrid(*(margin.roughness[0] for margin in self.margins), indexing="ij")
        roughness = np.reshape(grids, (len(grids), -1))[:, : self.width]
        return [SmoothPenalty(np.eye(self.width), roughness)]


def _with_constant_last(curve: _Curve) -> SmoothPenalty:
    """A curve's penalty, with a line and then the constant as its free directions."""
    (penalty,) = curve.penalties()
    line = curve.knots - curve.knots.mean()
    penalty.directions[:, -2] = line / np.linalg.norm(line)
    penalty.directions[:, -1] = len(line) ** -0.5
    return penalty


def _row_products(slow: Floats, fast: Floats) -> Floats:
    return (slow[:, :, None] * fast[:, None, :]).reshape(len(slow), -1)


_DEFAULT_K = 10
# mgcv's bases that are other models, with what serves in their place.
_INSTEAD_OF_BASIS = {
    "re": "Write a random term, as (1 | g), or (0 + x | g) for a slope",
    "fs": "For a curve in each group, write g + s(x, by=g)",
    "sz": "For a curve in each group, write g + s(x, by=g)",
    "cc": "For a cycle, write cc(x, df=6, constraints='center')",
    "cp": "For a cycle, write cc(x, df=6, constraints='center')",
}


def check_basis(bs: Any) -> None:
    """Refuse any basis of a smooth but cubic regression splines."""
    for name in map(str, np.ravel(bs)):
        if name != "cr":
            advice = _INSTEAD_OF_BASIS.get(name, "Leave out `bs`")
            raise ValueError(f'the only basis is "cr", and not "{name}". {advice}')


def smooth(x: Floats, *others: Any, k: Any = -1, bs: str = "cr", **options: Any) -> SmoothBasis:
    """mgcv's s(). With `levels`, the last variable is `by`: numbers, or else their codes."""
    if unknown := options.keys() - {"levels"}:
        raise ValueError(
            f"s() takes k and by, as in s(x, k=10, by=g), and no {min(unknown)}. For a curve "
            "without a penalty, use ns(x, df=4)"
        )
    if len(others) != ("levels" in options) or x.ndim > 1:
        raise ValueError(
            "s() takes one variable, k and by, as in s(x, k=10, by=g). For two, use te(x, z)"
        )
    k = _DEFAULT_K if np.array_equal(k, -1) else k
    if not others:
        return _Curve(x, k, is_centred=True)
    levels = options["levels"]
    return _Varying(_Curve(x, k, is_centred=levels is not None), levels, len(x))


def tensor(*variables: Floats, k: Any = 5, bs: str = "cr", **options: Any) -> Transform:
    """mgcv's te() of variables, or patsy's of spline bases. `levels` is as for `smooth`."""
    if any(x.ndim > 1 for x in variables):
        return from_patsy(patsy.te.__patsy_stateful_transform__, list(variables), [], options)
    has_by = "levels" in options
    margins = variables[: len(variables) - has_by]
    if options.keys() - {"levels"} or np.size(k) not in (1, len(margins)):
        raise ValueError("te() takes variables, k and by, as in te(x, z, k=c(5, 8), by=g)")
    levels = options.get("levels")
    counts = np.broadcast_to(k, len(margins)).tolist()
    product = _Tensor(margins, counts, is_centred=not has_by or levels is not None)
    return _Varying(product, levels, len(variables[0])) if has_by else product
