"""A GLM's likelihood on a whitened design, and Newton's method to maximise it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Mask, Picks
from conformal_stats.blocks import blocks
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.basis import SparseDesign
from conformal_stats.core.learners.dispersion import DispersionScore
from conformal_stats.core.rows import Rows

# Responses at the edge of the support move in by this much. Every fit then has a finite
# optimum, also under separation or with a group of zeros, and no other fit notices.
NUDGE = 1e-11
# A mean this near to the edge has reached it.
NEGLIGIBLE = 1e3 * NUDGE
_LARGEST_LOG_ODDS = 200.0
_MOST_STEPS = 200
_SHORTEST_STEP = 1e-15
_FEW_ROWS = 300


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A GLM's log likelihood, as a function of the coordinates of its linear predictor η.

    `rows.x` is the whitened design z, and `sparse` a cheaper form of it. At the maximum,
    Σ z · pull(η) = ridge · coordinates. In arrays of η, the rows run along the last axis.
    """

    rows: Rows
    y: Floats
    family: Family
    ridge: Floats | float = 0.0
    sparse: SparseDesign | None = None

    @cached_property
    def response(self) -> Floats:
        """The response, nudged away from the edge of a discrete support."""
        if not self.family.discrete:
            return self.y
        return np.clip(self.y, NUDGE, self.family.highest - NUDGE)

    @cached_property
    def dispersion_score(self) -> DispersionScore:
        return DispersionScore(self.y, self.rows.weights)

    @cached_property
    def _is_logistic(self) -> bool:
        """Logistic regression works from the odds: 1 − μ has no digits left under separation."""
        return self.family.is_canonical and self.family.link == "Logit"

    @cached_property
    def _failures(self) -> Floats:
        return np.clip(1 - self.y, NUDGE, 1 - NUDGE)

    def eta(self, coordinates: Floats) -> Floats:
        return self.rows.plus_offset(self.rows.x @ coordinates)

    def at_edge(self, eta: Floats) -> Mask:
        """Mark the rows whose fitted mean has run to the edge of a discrete support."""
        if not self.family.discrete:
            return np.zeros(eta.shape, bool)
        mean = self.family.mean(eta)
        return (mean < NEGLIGIBLE) | (self.family.highest - mean < NEGLIGIBLE)

    def grain(self, eta: Floats) -> Floats | float:
        """The size of a change in η that is large: 1, unless η has the response's units."""
        if not self.family.has_power_link:
            return 1.0
        return np.abs(eta) + 1e-8 * np.abs(eta).mean()

    def pull(self, eta: Floats, picks: Picks = slice(None)) -> Floats:
        """Each row's derivative of the log likelihood in η."""
        family = self.family
        if self._is_logistic:
            odds = _odds(eta)
            gradient = self._failures[picks] * odds
            np.subtract(self.response[picks], gradient, out=gradient)
            odds += 1
            gradient /= odds
        else:
            mean = family.mean(eta)
            gradient = self.response[picks] - mean
            if not family.is_canonical:
                gradient *= mean if family.link == "Log" else family.slope(eta)
                gradient /= family.variance(mean)
        if self.rows.weights is not None:
            gradient *= self.rows.weights[picks]
        return gradient

    def expected_curvature(self, eta: Floats) -> Floats:
        """Each row's Fisher information on its η."""
        if self._is_logistic:
            odds = _odds(eta)
            return self.rows.weighted(odds / (1 + odds) ** 2)
        variance = self.family.variance(self.family.mean(eta))
        if self.family.is_canonical:
            return self.rows.weighted(variance)
        return self.rows.weighted(self.family.slope(eta) ** 2 / variance)

    def curvature(self, eta: Floats) -> Floats:
        """Each row's observed information on its η: minus the derivative of `pull`."""
        family = self.family
        if family.is_canonical:
            return self.expected_curvature(eta)
        step = 1e-4 * self.grain(eta)
        curvature = (self.pull(eta - step) - self.pull(eta + step)) / (2 * step)
        if family.highest == np.inf:
            return curvature
        # Under some links, the difference can step out of (0, 1).
        outside = np.maximum(family.mean(eta - step), family.mean(eta + step)) >= 1
        return np.where(outside, self.expected_curvature(eta), curvature)

    def gram(self, weights: Floats) -> Floats:
        """Σ weight · z zᵀ."""
        if self.sparse is None:
            return weighted_gram(self.rows.x, weights)
        return self.sparse.gram(weights)

    def factor(self, eta: Floats) -> tuple[Floats, Floats]:
        """The Cholesky factor of an information matrix, and the curvatures that made it.

        It is the observed information if that is positive definite, and else the expected.
        """
        for curvature_at in (self.curvature, self.expected_curvature):
            curvature = curvature_at(eta)
            matrix = self.gram(curvature)
            matrix.flat[:: len(matrix) + 1] += self.ridge + 1e-16 * matrix.trace()
            try:
                return np.linalg.cholesky(matrix), curvature
            except np.linalg.LinAlgError:
                continue
        return np.eye(len(matrix)) * np.sqrt(matrix.trace() + 1e-300), curvature

    def loss(self, coordinates: Floats) -> float:
        """The penalised deviance."""
        penalty = (self.ridge * coordinates) @ coordinates
        return self.deviance(self.eta(coordinates)) + float(penalty)

    def deviance(self, eta: Floats) -> float:
        """Twice the shortfall from a perfect fit; infinite where a mean leaves the support."""
        if self._is_logistic:
            return self._logistic_loss(eta) - self._least_logistic_loss
        family = self.family
        mean = family.mean(eta)
        if family.power and not ((mean >= 0) & (mean <= family.highest)).all():
            return np.inf
        # An inverse link has a pole at 0, and no mean beyond it.
        if family.has_power_link and family.link_object.power < 0 and eta.min(initial=1) <= 0:
            return np.inf
        weights = 1.0 if self.rows.weights is None else self.rows.weights
        with np.errstate(all="ignore"):
            deviance = self._statsmodels_family.deviance(self.response, mean, weights)
        return float(deviance) if np.isfinite(deviance) else np.inf

    @cached_property
    def _statsmodels_family(self) -> Any:
        return self.family.to_statsmodels()

    def _logistic_loss(self, eta: Floats) -> float:
        size = np.abs(eta)
        losses = np.log1p(_odds(-size))
        losses += size * np.where(eta > 0, self._failures, self.response)
        return 2 * float(self.rows.weighted(losses).sum())

    @cached_property
    def _least_logistic_loss(self) -> float:
        return self._logistic_loss(np.log(self.response / self._failures))


def _odds(eta: Floats) -> Floats:
    odds = eta.clip(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
    return np.exp(odds, out=odds)


def weighted_gram(z: Floats, weights: Floats) -> Floats:
    """Σ weight · z zᵀ."""
    gram = np.zeros((z.shape[1], z.shape[1]))
    has_roots = weights.min(initial=0) >= 0
    for block in blocks(*z.shape):
        if has_roots:
            # A matrix times its own transpose takes half the work.
            rooted = z[block] * np.sqrt(weights[block, None])
            gram += rooted.T @ rooted
        else:
            gram += (z[block] * weights[block, None]).T @ z[block]
    return gram


def newton(problem: Likelihood, start: Floats, tolerance: float = 1e-9) -> tuple[Floats, bool]:
    """Maximise over the coordinates by damped Newton steps. Also say whether they converged."""
    from scipy.linalg import cho_solve

    if len(start) == 0:
        return start, True
    coordinates = start
    loss = None
    damping = 1.0
    for _ in range(_MOST_STEPS):
        eta = problem.eta(coordinates)
        scale = problem.grain(eta)
        gradient = problem.pull(eta) @ problem.rows.x - problem.ridge * coordinates
        factor, curvature = problem.factor(eta)
        step = cho_solve((factor, True), gradient, check_finite=False)
        # The root mean square change in η, with each row weighted by its information.
        size = np.sqrt(abs(gradient @ step) / np.sum(np.abs(curvature) * scale**2))
        if not np.isfinite(size):
            break
        if size < tolerance:
            return coordinates + step, True
        if size > 1e-4 or np.abs(problem.rows.x @ step / scale).max() > 0.1:
            if loss is None:
                loss = problem.loss(coordinates)
            # Where full steps overshoot, as under separation, they go on doing so.
            damping = min(2 * damping, 1.0)
            while (trial := problem.loss(coordinates + damping * step)) > loss + 1e-9 * abs(loss):
                damping /= 2
                if damping < _SHORTEST_STEP:
                    return coordinates, False
            loss = trial
            step = damping * step
        coordinates = coordinates + step
    return coordinates, False


class Solution(NamedTuple):
    """Where a likelihood is highest."""

    coordinates: Floats
    dispersion: float
    converged: bool


def maximise(problem: Likelihood, start: Floats) -> Solution:
    """Maximise over the coordinates and, where the family learns it, the dispersion."""
    family = problem.family
    if not family.learns_excess:
        coordinates, converged = newton(problem, start)
        return Solution(coordinates, family.excess, converged)
    found = _alternate(problem, start, family.excess)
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
    for _ in range(_MOST_STEPS):
        held = replace(problem, family=family.held_at(dispersion))
        coordinates, converged = newton(held, coordinates)
        before = dispersion
        mean = family.mean(problem.eta(coordinates))
        dispersion = problem.dispersion_score.maximise(mean, near=before)
        if abs(dispersion - before) <= 1e-10 * (dispersion + 1 / problem.y.max(initial=1)):
            return Solution(coordinates, dispersion, converged)
    return Solution(coordinates, dispersion, converged=False)
