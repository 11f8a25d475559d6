"""A GLM's likelihood on a whitened design, and Newton's method to maximise it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Mask, Picks
from conformal_stats.blocks import blocks
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.basis import SparseDesign
from conformal_stats.core.learners.dispersion import DispersionScore
from conformal_stats.core.learners.row_terms import NUDGE, RowTerms, eta_scale, row_terms
from conformal_stats.core.rows import Rows

# A mean this near to the edge has reached it.
NEGLIGIBLE = 1e3 * NUDGE
_MOST_STEPS = 200
_SHORTEST_STEP = 1e-15
_LONGEST_STEP = 64.0
_BISECTIONS = 12
_FEW_ROWS = 300
# A change in η this small needs no line search, and one this tiny may be rounding.
_SMALL_CHANGE = 0.1
_ROUNDING = 1e-7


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
    def _terms(self) -> RowTerms:
        return row_terms(self.family, self.y)

    @property
    def response(self) -> Floats:
        """The response, nudged away from the edge of a discrete support."""
        return self._terms.response

    @cached_property
    def dispersion_score(self) -> DispersionScore:
        return DispersionScore(self.y, self.rows.weights)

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
        return eta_scale(self.family, eta)

    def pull(self, eta: Floats, picks: Picks = EVERY_ROW) -> Floats:
        """Each row's derivative of the log likelihood in η."""
        gradients = self._terms.gradients(eta, picks)
        if self.rows.weights is not None:
            gradients *= self.rows.weights[picks]
        return gradients

    def curvature(self, eta: Floats) -> Floats:
        """Each row's observed information on its η."""
        return self.rows.weighted(self._terms.curvatures(eta))

    def expected_curvature(self, eta: Floats) -> Floats:
        """Each row's Fisher information on its η."""
        return self.rows.weighted(self._terms.expected_curvatures(eta))

    def gram(self, weights: Floats) -> Floats:
        """Σ weight · z zᵀ."""
        if self.sparse is not None:
            return self.sparse.gram(weights)
        # Under separation, most rows have far less weight than the nudge gives any direction.
        sizes = np.abs(weights)
        is_negligible = sizes < NUDGE**2 * sizes.max(initial=0)
        if is_negligible.sum() < len(weights) / 4:
            return weighted_gram(self.rows.x, weights)
        return weighted_gram(self.rows.x[~is_negligible], weights[~is_negligible])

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
        return self.deviance(self.eta(coordinates)) + self.penalty(coordinates)

    def penalty(self, coordinates: Floats) -> float:
        return float((self.ridge * coordinates) @ coordinates)

    def deviance(self, eta: Floats) -> float:
        """Twice the shortfall from a perfect fit; infinite where a mean leaves the support."""
        deviance = self.rows.weighted(self._terms.deviances(eta)).sum()
        return float(deviance) if np.isfinite(deviance) else np.inf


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
    previous_size = np.inf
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
        line = _Line(problem, coordinates, step, eta, change=problem.rows.x @ step)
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
        slope = self.problem.pull(self.eta + length * self.change) @ self.change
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
