"""The maximum of a GLM's likelihood, over its coordinates and any dispersion that it learns."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.core.linalg.newton import Curvature, Point, newton

_MOST_TURNS = 200
_FEW_ROWS = 300


class _GlmPoint(Point):
    def __init__(self, problem: Likelihood, coordinates: Floats) -> None:
        self.problem = problem
        self.parameters = coordinates
        self.eta = problem.eta(coordinates)

    def moved(self, step: Floats) -> Self:
        return type(self)(self.problem, self.parameters + step)

    @cached_property
    def loss(self) -> float:
        return self.problem.deviance(self.eta) + self.problem.penalty(self.parameters)

    @cached_property
    def gradient(self) -> Floats:
        problem = self.problem
        return problem.gradients(self.eta) @ problem.z - problem.ridge * self.parameters

    def curvature(self) -> Curvature:
        factor, curvatures = self.problem.factor(self.eta)
        return Curvature(factor, np.sum(np.abs(curvatures) * self.problem.eta_scale(self.eta) ** 2))

    def largest_change(self, other: Self) -> float:
        return float(np.abs((other.eta - self.eta) / self.problem.eta_scale(self.eta)).max())


def best_coordinates(
    problem: Likelihood, start: Floats, tolerance: float = 1e-9
) -> tuple[Floats, bool]:
    """Maximise with the dispersion held. Also say whether the steps converged."""
    point, converged = newton(_GlmPoint(problem, start), tolerance)
    return point.parameters, converged


class Solution(NamedTuple):
    """Where a likelihood is highest."""

    coordinates: Floats
    dispersion: float
    converged: bool


def maximise(problem: Likelihood, start: Floats) -> Solution:
    """Maximise over the coordinates and, where the family learns it, the dispersion."""
    family = problem.family
    if not family.learns_dispersion:
        coordinates, converged = best_coordinates(problem, start)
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
    for _ in range(_MOST_TURNS):
        held = replace(problem, family=family.held_at(dispersion))
        coordinates, converged = best_coordinates(held, coordinates)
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
