"""Newton's method with a line search, for every likelihood that the package maximises."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from conformal_stats.arrays import Floats

# The longest line search, in whole steps.
_LONGEST_STEP = 64.0
_BISECTIONS = 12
# This share of the gradient's length keeps steps short where separation leaves no information.
_DAMPING = 0.003
# A step needs no line search if its typical and its largest change are under these.
_SAFE_TYPICAL_CHANGE = 1e-4
_SAFE_LARGEST_CHANGE = 0.1
# Steps this small that have stopped shrinking are at the limit of the arithmetic.
_STALLED_CHANGE = 1e-7


class Curvature(NamedTuple):
    """The lower Cholesky `factor` of an information matrix, and the rows' `total` information."""

    factor: Floats
    total: float


class Point(ABC):
    """A log likelihood at some `parameters`. A subclass should cache `loss` and `gradient`."""

    parameters: Floats
    # Where a matrix costs far more than a gradient, it is kept for this many further steps.
    steps_per_matrix: ClassVar[int] = 0
    most_matrices: ClassVar[int] = 200
    # Without separation, a line search only halves the step, down to the shortest.
    can_separate: ClassVar[bool] = True
    shortest_step: ClassVar[float] = 1e-15

    @abstractmethod
    def moved(self, step: Floats) -> Self: ...

    @property
    @abstractmethod
    def loss(self) -> float:
        """A multiple of minus the log likelihood. It is not finite at impossible parameters."""

    @property
    @abstractmethod
    def gradient(self) -> Floats: ...

    @abstractmethod
    def curvature(self) -> Curvature: ...

    def largest_change(self, other: Self) -> float:
        """The most by which a linear predictor differs at another point, or a guess at it."""
        return float(np.abs(other.parameters - self.parameters).max())


class Slope(NamedTuple):
    """A log likelihood and its gradient."""

    value: float
    gradient: Floats


class Concave(Protocol):
    """A concave log likelihood of some number of rows."""

    @property
    def size(self) -> int: ...

    def slope(self, parameters: Floats) -> Slope: ...

    def information(self, parameters: Floats) -> Floats: ...


class PenalisedPoint(Point):
    """Such a likelihood under independent normal priors, which have these `precisions`."""

    steps_per_matrix = 20
    shortest_step = 1e-6

    def __init__(self, problem: Concave, precisions: Floats | float, parameters: Floats) -> None:
        self.problem = problem
        self.precisions = np.broadcast_to(precisions, len(parameters))
        self.parameters = parameters

    def moved(self, step: Floats) -> Self:
        return type(self)(self.problem, self.precisions, self.parameters + step)

    @cached_property
    def slope(self) -> Slope:
        return self.problem.slope(self.parameters)

    @property
    def loss(self) -> float:
        return float(self.precisions @ self.parameters**2 / 2 - self.slope.value)

    @property
    def gradient(self) -> Floats:
        return self.slope.gradient - self.precisions * self.parameters

    @cached_property
    def information(self) -> Floats:
        matrix = self.problem.information(self.parameters)
        # Rounding can leave a direction without information slightly negative.
        return matrix + np.diag(self.precisions + 1e-15 * matrix.trace())

    def curvature(self) -> Curvature:
        damping = _DAMPING * np.linalg.norm(self.gradient) * np.eye(len(self.parameters))
        # scipy's own factorisation would start threads that compete with numpy's.
        return Curvature(np.linalg.cholesky(self.information + damping), total=self.problem.size)


P = TypeVar("P", bound=Point)


class _Secant(NamedTuple):
    """A step, and the fall in the gradient along it."""

    step: Floats
    fall: Floats


def newton(start: P, tolerance: float = 1e-9) -> tuple[P, bool]:
    """Step until the typical change in a linear predictor is under the tolerance.

    It returns the last point, and whether it is the maximum.
    """
    point = start
    if len(point.parameters) == 0:
        return point, True
    previous_size = np.inf
    with np.errstate(all="ignore"):
        for _ in range(start.most_matrices):
            curvature = point.curvature()
            secants: list[_Secant] = []
            while True:
                step = _step(curvature.factor, secants, point.gradient)
                size = float(np.sqrt(abs(point.gradient @ step) / curvature.total))
                if not np.isfinite(size):
                    return point, False
                length, reached = line_search(point, step, is_small=size < _SAFE_TYPICAL_CHANGE)
                has_stalled = length <= 1 and 0.9 * previous_size < size < _STALLED_CHANGE
                is_done = size < tolerance or has_stalled
                # An old matrix may understate the way that is left.
                if not secants and (is_done or length == 0):
                    return reached, bool(is_done)
                before, point = point, reached
                previous_size = size
                if is_done or length != 1 or len(secants) == point.steps_per_matrix:
                    break
                secants.append(_Secant(step, before.gradient - point.gradient))
                if not step @ secants[-1].fall > 0:
                    break
    return point, False


def _step(factor: Floats, secants: list[_Secant], gradient: Floats) -> Floats:
    """Newton's step, corrected by each secant: the two loops of limited-memory BFGS."""
    from scipy.linalg.blas import dtrsv

    shares = []
    for step, fall in reversed(secants):
        shares.append(step @ gradient / (step @ fall))
        gradient = gradient - shares[-1] * fall
    # Unlike LAPACK's solver, this routine does not wake scipy's pool of threads.
    found = dtrsv(factor.T, dtrsv(factor.T, gradient, trans=True))
    for (step, fall), share in zip(secants, reversed(shares), strict=True):
        found += (share - fall @ found / (step @ fall)) * step
    return found


def line_search(point: P, step: Floats, *, is_small: bool = False) -> tuple[float, P]:
    """How many steps to go, or 0 if any move does harm, and the point that is reached.

    Near a plain optimum that is one step. Under separation the likelihood may go on rising for
    many steps, or fall off a cliff within a tiny share of one.
    """
    reached = point.moved(step)
    largest_change = point.largest_change(reached)
    if is_small and largest_change <= _SAFE_LARGEST_CHANGE:
        return 1.0, reached
    acceptable = point.loss + 1e-9 * abs(point.loss)
    length = 1.0
    if point.can_separate and not reached.loss <= acceptable:
        length = _last_rise(point, step, shortest=0.01 / max(largest_change, 1.0))
    elif point.can_separate and largest_change > 0.5:
        while length < _LONGEST_STEP and _is_rising(point, step, 2 * length):
            length *= 2
    if length != 1:
        reached = point.moved(length * step)
    while not reached.loss <= acceptable:
        length /= 2
        # The allowance for rounding shrinks too, or tiny harmful steps would never end.
        acceptable = (acceptable + point.loss) / 2
        if length < point.shortest_step:
            return 0.0, point
        reached = point.moved(length * step)
    return length, reached


def _is_rising(point: Point, step: Floats, length: float) -> bool:
    return bool(point.moved(length * step).gradient @ step > 0)


def _last_rise(point: Point, step: Floats, shortest: float) -> float:
    """Bisect, on the log scale, for the length at which the likelihood turns down."""
    rising = shortest
    falling = 1.0
    for _ in range(_BISECTIONS):
        middle = np.sqrt(rising * falling)
        if _is_rising(point, step, middle):
            rising = middle
        else:
            falling = middle
    return rising
