"""mgcv's smooths: bases of cubic regression splines, with the penalties on their coefficients.

References
----------
Wood (2017), Generalized Additive Models: An Introduction with R, sections 5.3.1 and 5.6.1.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import patsy

from conformal_stats.arrays import Floats
from conformal_stats.formula.functions.splines import linear_beyond, null_space
from conformal_stats.formula.functions.transforms import Transform, column_count, from_patsy
from conformal_stats.formula.limits import check_size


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


def smooth(x: Floats, *others: Any, k: Any = 10, bs: str = "cr", **options: Any) -> SmoothBasis:
    """mgcv's s(). With `levels`, the last variable is `by`: numbers, or else their codes."""
    if (
        len(others) != ("levels" in options)
        or options.keys() - {"levels"}
        or bs != "cr"
        or x.ndim > 1
    ):
        raise ValueError(
            "s() takes one variable, k and by, as in s(x, k=10, by=g). For two, use te(x, z)"
        )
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
    if options.keys() - {"levels"} or bs != "cr" or np.size(k) not in (1, len(margins)):
        raise ValueError("te() takes variables, k and by, as in te(x, z, k=c(5, 8), by=g)")
    levels = options.get("levels")
    counts = np.broadcast_to(k, len(margins)).tolist()
    product = _Tensor(margins, counts, is_centred=not has_by or levels is not None)
    return _Varying(product, levels, len(variables[0])) if has_by else product
