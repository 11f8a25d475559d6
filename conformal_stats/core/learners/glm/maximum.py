"""Newton's method for a GLM's coordinates, and for its dispersion where that is learned."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.glm.likelihood import Likelihood

_MOST_STEPS = 200
# The limits of a line search, in whole steps.
_SHORTEST_STEP = 1e-15
_LONGEST_STEP = 64.0
_BISECTIONS = 12
_FEW_ROWS = 300
# A change in η this small needs no line search, and one this tiny may be rounding.
_SMALL_CHANGE = 0.1
_ROUNDING = 1e-7


def newton(problem: Likelihood, start: Floats, tolerance: float = 1e-9) -> tuple[Floats, bool]:
    """Maximise over the coordinates by damped Newton steps. Also say whether they converged."""
    from scipy.linalg import cho_solve

    if len(start) == 0:
        return start, True
    coordinates = start
    previous_size = np.inf
    for _ in range(_MOST_STEPS):
        eta = problem.eta(coordinates)
        scale = problem.eta_scale(eta)
        gradient = problem.gradients(eta) @ problem.z - problem.ridge * coordinates
        factor, curvature = problem.factor(eta)
        step = cho_solve((factor, True), gradient, check_finite=False)
        # The root mean square change in η, with each row weighted by its information.
        size = np.sqrt(abs(gradient @ step) / np.sum(np.abs(curvature) * scale**2))
        if not np.isfinite(size):
            break
        line = _Line(problem, coordinates, step, eta, change=problem.z @ step)
        largest_change = np.abs(line.change / scale).max()
        length = 1.0
        if size > 1e-4 or largest_change > _SMALL_CHANGE:
            with np.errstate(all="ignore"):
                length = line.search(largest_change)
        coordinates = coordinates + length * step
        # Small steps that have stopped shrinking are at the limit of the arithmetic.
        has_stalled = length <= 1 and 0.9 * previous_size < size < _ROUNDING
        if size < tolerance or has_stalled:
            return coordinates, True
        if length == 0:
            break
        previous_size = size
    return coordinates, False


@dataclass(frozen=True, eq=False)
class _Line:
    """A likelihood along a `step` from `start`, which adds `change` to its linear predictor."""

    problem: Likelihood
    start: Floats
    step: Floats
    eta: Floats
    change: Floats

    def loss(self, length: float) -> float:
        deviance = self.problem.deviance(self.eta + length * self.change)
        return deviance + self.problem.penalty(self.start + length * self.step)

    def is_rising(self, length: float) -> bool:
        slope = self.problem.gradients(self.eta + length * self.change) @ self.change
        return bool(slope > (self.problem.ridge * (self.start + length * self.step)) @ self.step)

    def search(self, largest_change: float) -> float:
        """How many steps to go, or 0 if any move does harm.

        Near a plain optimum that is one step. Under separation the likelihood may go on rising
        for many steps, or fall off a cliff within a tiny share of one.
        """
        loss = self.loss(0.0)
        acceptable = loss + 1e-9 * abs(loss)
        length = 1.0
        if self.loss(length) > acceptable:
            length = self._last_rise(shortest=0.01 / max(largest_change, 1.0))
        elif largest_change > 0.5:
            while length < _LONGEST_STEP and self.is_rising(2 * length):
                length *= 2
        while length != 1 and self.loss(length) > acceptable:
            length /= 2
            if length < _SHORTEST_STEP:
                return 0.0
        return length

    def _last_rise(self, shortest: float) -> float:
        """Bisect, on the log scale, for the length at which the likelihood turns down."""
        rising = shortest
        falling = 1.0
        for _ in range(_BISECTIONS):
            middle = np.sqrt(rising * falling)
            if self.is_rising(middle):
                rising = middle
            else:
                falling = middle
        return rising


class Solution(NamedTuple):
    """Where a likelihood is highest."""

    coordinates: Floats
    dispersion: float
    converged: bool


def maximise(problem: Likelihood, start: Floats) -> Solution:
    """Maximise over the coordinates and, where the family learns it, the dispersion."""
    family = problem.family
    if not family.learns_dispersion:
        coordinates, converged = newton(problem, start)
        return Solution(coordinates, family.dispersion, converged)
    found = _alternate(problem, start, family.dispersion)
    if found.dispersion > 0 or len(problem.y) > _FEW_ROWS:
        return found

    def log_likelihood(solution: Solution) -> float:
        mean = family.mean(problem.eta(solution.coordinates))
        law = family.held_at(solution.dispersion).law(mean)
        return float(problem.rows.weighted(law.logpmf(problem.y)).sum())

    # Among few rows, a Poisson fit can bend to an outlier and hide a higher maximum.
    return max(found, _alternate(problem, start, 1.0), key=log_likelihood)


def _alternate(problem: Likelihood, start: Floats, dispersion: float) -> Solution:
    """Take turns at the coordinates and the dispersion."""
    family = problem.family
    coordinates = start
    previous_change = np.inf
    for _ in range(_MOST_STEPS):
        held = replace(problem, family=family.held_at(dispersion))
        coordinates, converged = newton(held, coordinates)
        mean = family.mean(problem.eta(coordinates))
        best = problem.dispersion_score.maximise(mean, near=dispersion)
        change = best - dispersion
        if abs(change) <= 1e-10 * (best + 1 / problem.y.max(initial=1)):
            return Solution(coordinates, best, converged)
        # Where the changes shrink geometrically, jump to their sum, as Aitken did.
        rate = change / previous_change
        if 0 < rate < 0.9 and abs(change) < 0.05 * best:
            dispersion += change / (1 - rate)
            previous_change = np.inf
        else:
            dispersion = best
            previous_change = change
    return Solution(coordinates, dispersion, converged=False)
