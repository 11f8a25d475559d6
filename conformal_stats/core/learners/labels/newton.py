"""The maximum of a likelihood of labels, by Newton's method with secant updates.

The information matrix costs far more than a gradient. So it is kept for several steps, and
corrected by what their gradients show, as in the method of Broyden, Fletcher, Goldfarb and Shanno.
"""

from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.labels.likelihoods import RIDGE, LabelLikelihood, Slope

_TOLERANCE = 1e-8
_MOST_STEPS = 2000
_STEPS_PER_MATRIX = 20
# This share of the gradient's length keeps steps short where separation leaves no information.
_DAMPING = 0.003


class Optimum(NamedTuple):
    """The parameters of greatest likelihood, or the last that were tried."""

    parameters: Floats
    converged: bool


class _Secant(NamedTuple):
    """A step, and the fall in the gradient along it."""

    step: Floats
    fall: Floats


class _Curvature:
    """The information matrix at some parameters, with the `secants` that were seen since."""

    def __init__(self, problem: LabelLikelihood, parameters: Floats, damping: float) -> None:
        matrix = problem.information(parameters)
        # Rounding can leave a direction without information slightly negative.
        rounding = 1e-15 * matrix.trace()
        matrix.flat[:: len(matrix) + 1] += RIDGE + rounding + damping
        self.damping = damping
        # scipy's own factorisation would start threads that compete with numpy's.
        self._factor = np.linalg.cholesky(matrix).T
        self.secants: list[_Secant] = []

    def step(self, gradient: Floats) -> Floats:
        """Newton's step, corrected by each secant: the two loops of limited-memory BFGS."""
        from scipy.linalg import cho_solve

        shares = []
        for step, fall in reversed(self.secants):
            shares.append(step @ gradient / (step @ fall))
            gradient = gradient - shares[-1] * fall
        found = cho_solve((self._factor, False), gradient, check_finite=False)
        for (step, fall), share in zip(self.secants, reversed(shares), strict=True):
            found += (share - fall @ found / (step @ fall)) * step
        return found


def maximise(problem: LabelLikelihood, start: Floats) -> Optimum:
    """Step from `start` until Newton's own step is negligible."""
    if len(start) == 0:
        return Optimum(start, converged=True)
    parameters = start
    current = problem.penalised(parameters)
    curvature = None
    for _ in range(_MOST_STEPS):
        if not np.isfinite(current.loss):
            break
        if curvature is None:
            damping = _DAMPING * float(np.linalg.norm(current.gradient))
            curvature = _Curvature(problem, parameters, damping)
        step = curvature.step(current.gradient)
        # The root mean square change in the linear predictors, weighted by information.
        size = np.sqrt(abs(step @ current.gradient) / len(problem.codes))
        if not np.isfinite(size):
            break
        if size < _TOLERANCE:
            if curvature.damping == 0 and not curvature.secants:
                return Optimum(parameters + step, converged=True)
            # An old or damped matrix may understate the way that is left.
            curvature = _Curvature(problem, parameters, damping=0.0)
            continue
        length, reached = _line_search(problem, parameters, step, current)
        parameters = parameters + length * step
        fall = current.gradient - reached.gradient
        current = reached
        if length == 1 and step @ fall > 0 and len(curvature.secants) < _STEPS_PER_MATRIX:
            curvature.secants.append(_Secant(step, fall))
        else:
            curvature = None
    return Optimum(parameters, converged=False)


def _line_search(
    problem: LabelLikelihood, start: Floats, step: Floats, current: Slope
) -> tuple[float, Slope]:
    """Halve a step until it does no harm. Return its length, and the slope that it reaches."""
    allowed = current.loss + 1e-12 * (abs(current.loss) + len(problem.codes))
    length = 1.0
    while not (reached := problem.penalised(start + length * step)).loss <= allowed:
        length /= 2
    return length, reached
