"""A GLM's estimating equations on a whitened design, and Newton's method to finish them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Mask, Picks
from conformal_stats.blocks import blocks
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.dispersion import DispersionScore
from conformal_stats.core.rows import Rows

# Responses at the edge of the support move in by this much. Every fit then has a finite
# optimum, also under separation or with a group of zeros, and no other fit notices.
NUDGE = 1e-11
_NEGLIGIBLE = 1e3 * NUDGE
_STEPS = 100
_LEAST_SHARE = 1e-15
_FEW_ROWS = 300


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The equations Σ z·pull(η) − ridge·coordinates = 0, where `rows.x` is z."""

    rows: Rows
    y: Floats
    family: Family
    ridge: Floats | float = 0.0

    @cached_property
    def response(self) -> Floats:
        if not self.family.discrete:
            return self.y
        return np.clip(self.y, NUDGE, self.family.highest - NUDGE)

    @cached_property
    def dispersion_score(self) -> DispersionScore:
        return DispersionScore(self.y, self.rows.weights)

    def eta(self, coordinates: Floats) -> Floats:
        return self.rows.plus_offset(self.rows.x @ coordinates)

    def at_edge(self, eta: Floats) -> Mask:
        """Mark the rows whose fitted mean has run to the edge of a discrete support."""
        mean = self.family.mean(eta)
        edge = (mean < _NEGLIGIBLE) | (self.family.highest - mean < _NEGLIGIBLE)
        return edge & self.family.discrete

    def pull(
        self, eta: Floats, excess: Floats | float | None = None, picks: Picks = slice(None)
    ) -> Floats:
        """Each row's derivative of the log likelihood in η. Rows run along the last axis."""
        mean = self.family.mean(eta)
        pull = self.response[picks] - mean
        if not self.family.is_canonical:
            pull *= mean if self.family.link == "Log" else self.family.slope(eta)
            pull /= self.family.variance(mean, excess)
        if self.rows.weights is not None:
            pull *= self.rows.weights[picks]
        return pull

    def grain(self, eta: Floats) -> Floats | float:
        """The size of a change in η that is large: 1, unless η has the response's units."""
        return np.abs(eta) + 1e-8 * np.abs(eta).mean() if self.family.has_power_link else 1.0

    def expected_curvature(self, eta: Floats) -> Floats:
        variance = self.family.variance(self.family.mean(eta))
        if self.family.is_canonical:
            return self.rows.weighted(variance)
        return self.rows.weighted(self.family.slope(eta) ** 2 / variance)

    def curvature(self, eta: Floats, excess: float | None = None) -> Floats:
        """Minus the derivative of `pull`."""
        if self.family.is_canonical:
            return self.expected_curvature(eta)
        step = 1e-4 * self.grain(eta)
        curvature = (self.pull(eta - step, excess) - self.pull(eta + step, excess)) / (2 * step)
        if not self.family.is_binomial:
            return curvature
        # Under some links, the difference can step out of (0, 1).
        outside = np.maximum(self.family.mean(eta - step), self.family.mean(eta + step)) >= 1
        return np.where(outside, self.expected_curvature(eta), curvature)

    def factor(self, eta: Floats) -> tuple[Floats, Floats]:
        """A positive definite information matrix's Cholesky factor, and its row weights."""
        for weigh in (self.curvature, self.expected_curvature):
            curvature = weigh(eta)
            matrix = weighted_gram(self.rows.x, curvature)
            matrix[np.diag_indices_from(matrix)] += self.ridge + 1e-16 * np.trace(matrix)
            try:
                return np.linalg.cholesky(matrix), curvature
            except np.linalg.LinAlgError:
                continue
        return np.eye(len(matrix)) * np.sqrt(np.trace(matrix) + 1e-300), curvature

    def loss(self, coordinates: Floats) -> float:
        """The penalised deviance; infinite where a mean leaves the support."""
        family, eta = self.family, self.eta(coordinates)
        mean = family.mean(eta)
        if family.power and not ((mean >= 0) & (mean <= family.highest)).all():
            return np.inf
        # An inverse link has a pole at 0, and no mean beyond it.
        if family.has_power_link and family.link_object.power < 0 and eta.min(initial=1) <= 0:
            return np.inf
        weights = 1.0 if self.rows.weights is None else self.rows.weights
        with np.errstate(all="ignore"):
            deviance = family.to_statsmodels().deviance(self.response, mean, weights)
        penalty = np.sum(self.ridge * coordinates**2)
        return float(deviance + penalty) if np.isfinite(deviance) else np.inf


def weighted_gram(z: Floats, weights: Floats) -> Floats:
    """Σ weight · z zᵀ."""
    gram = np.zeros((z.shape[1], z.shape[1]))
    # A matrix times its own transpose takes half the work.
    roots = np.sqrt(weights) if weights.min(initial=0) >= 0 else None
    for block in blocks(*z.shape):
        part = z[block] * (weights if roots is None else roots)[block, None]
        gram += part.T @ (z[block] if roots is None else part)
    return gram


def newton(problem: Likelihood, start: Floats, tolerance: float = 1e-9) -> tuple[Floats, bool]:
    """Solve the equations by damped Newton steps. Also say whether they converged."""
    coordinates, loss, share = start, None, 1.0
    for _ in range(_STEPS):
        eta = problem.eta(coordinates)
        gradient = problem.pull(eta) @ problem.rows.x - problem.ridge * coordinates
        factor, curvature = problem.factor(eta)
        step = np.linalg.solve(factor.T, np.linalg.solve(factor, gradient))
        # The root mean square change in η, with each row weighted by its information.
        size = np.sqrt(abs(gradient @ step) / np.sum(np.abs(curvature) * problem.grain(eta) ** 2))
        if not np.isfinite(size):
            break
        if size < tolerance:
            return coordinates + step, True
        if size > 1e-4 or np.abs(problem.rows.x @ step / problem.grain(eta)).max() > 0.1:
            loss = problem.loss(coordinates) if loss is None else loss
            # Where full steps overshoot, as under separation, they go on doing so.
            share = min(2 * share, 1.0)
            while (trial := problem.loss(coordinates + share * step)) > loss + 1e-9 * abs(loss):
                share /= 2
                if share < _LEAST_SHARE:
                    return coordinates, False
            loss, step = trial, share * step
        coordinates = coordinates + step
    return coordinates, False


def maximise(problem: Likelihood, start: Floats) -> tuple[Floats, float, bool]:
    """Solve for the coordinates and, where the family learns it, the dispersion."""
    found = _climb(problem, start, problem.family.excess)
    if not problem.family.learns_excess or found[1] > 0 or len(problem.y) > _FEW_ROWS:
        return found

    def likelihood(solution: tuple[Floats, float, bool]) -> float:
        law = problem.family.held_at(solution[1]).law(problem.family.mean(problem.eta(solution[0])))
        return float(problem.rows.weighted(law.logpmf(problem.y)).sum())

    # Among few rows, a Poisson fit can bend to an outlier and hide a higher maximum.
    return max(found, _climb(problem, start, 1.0), key=likelihood)


def _climb(problem: Likelihood, start: Floats, excess: float) -> tuple[Floats, float, bool]:
    """Take turns at the coordinates and the dispersion."""
    coordinates, converged = newton(replace(problem, family=problem.family.held_at(excess)), start)
    if not problem.family.learns_excess:
        return coordinates, excess, converged
    # The score of huge counts has few digits left.
    largest = problem.y.max(initial=1)
    tolerance = 1e-9 + 1e-14 * largest
    for _ in range(_STEPS):
        mean = problem.family.mean(problem.eta(coordinates))
        before, excess = excess, problem.dispersion_score.maximise(mean, near=excess)
        held = replace(problem, family=problem.family.held_at(excess))
        coordinates, converged = newton(held, coordinates)
        if abs(excess - before) <= tolerance * (excess + 1 / largest):
            return coordinates, excess, converged
    return coordinates, excess, False
