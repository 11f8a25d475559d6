"""A penalised GLM, by turns at its working linear model and at that model's variances.

The working model's REML leaves out that the weights move with the fit. With that term added, as
a `tilt`, the turns end where Laplace's approximation to REML is highest.

References
----------
Wood (2011), "Fast stable restricted maximum likelihood and marginal likelihood estimation of
semiparametric generalized linear models", Journal of the Royal Statistical Society B 73.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.likelihood import DispersionScore, Likelihood
from conformal_stats.core.learners.penalised.design import MixedDesign, mixed_design
from conformal_stats.core.learners.penalised.reml import (
    NormalEquations,
    Prior,
    Reml,
    first_guess,
    highest_maximum,
    nearest_maximum,
)
from conformal_stats.core.linalg.newton import Curvature, Point, newton
from conformal_stats.core.request import Penalty
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError

# Typical changes in the linear predictor. Under the first, other maxima are sought. Under the
# second, each turn climbs all the way to the best variances. Under the third, the turns end.
_NEAR = 0.1
_SETTLED = 1e-3
_TOLERANCE = 1e-5
# The first two working models lack the right tilt, which comes from the turn before.
_FEWEST_UPDATES = 3
_MOST_UPDATES_BEFORE_SEARCH = 10
# The variances can grow without end, as under separation, so after this many updates they are held.
_MOST_UPDATES = 40
_MOST_TURNS = 100
_DIFFERENCE = 1e-4


class Optimum(NamedTuple):
    """Where the turns ended. `reml` is that of the last working model."""

    coordinates: Floats
    reml: Reml
    family: Family
    converged: bool = True


def maximise(rows: Rows, y: Floats, family: Family, penalties: Sequence[Penalty]) -> Optimum:
    """Choose the variances, and the coordinates at those."""
    if not family.is_least_squares:
        return _reweighted(Likelihood(rows, y, family), penalties)
    weights = rows.weighted(np.ones(len(y)))
    design = mixed_design(rows, penalties, weights)
    # Sums of squares would cancel if the response kept its level.
    base = _free_part(design, rows, y)
    target = y - rows.plus_offset(design.combine(base))
    equations = NormalEquations(design, weights, target, tilt=np.zeros(len(y)), scale=None)
    reml = highest_maximum(nearest_maximum(first_guess(equations)))
    return Optimum(base + reml.solution.coordinates, reml, family)


def _free_part(design: MixedDesign, rows: Rows, eta: Floats) -> Floats:
    """The coordinates of a linear predictor's projection on the free directions."""
    weights = rows.weighted(np.ones(len(eta)))
    values = eta if rows.offset is None else eta - rows.offset
    coordinates = np.zeros(design.size)
    free = design.random.size + np.arange(design.free_rank)
    coordinates[free] = (weights * values) @ design.z[:, : design.free_rank] / weights.sum()
    return coordinates


def _start(problem: Likelihood, penalties: Sequence[Penalty]) -> tuple[MixedDesign, Floats, Floats]:
    """The design, the coordinates of a flat fit, and a linear predictor near the responses."""
    family = problem.family
    rows = problem.rows
    average = np.full(len(problem.y), problem.response.mean())
    with np.errstate(all="ignore"):
        level = family.link_object(average)
        eta = family.link_object((problem.response + average) / 2)
        is_valid = np.isfinite(level).all()
        precisions = problem.expected_curvature(level) if is_valid else np.ones(len(eta))
        design = mixed_design(rows, penalties, precisions + 1e-100)
        base = _free_part(design, rows, level)
        base_eta = rows.plus_offset(design.combine(base))
    if not np.isfinite(base_eta).all() or np.isinf(problem.deviance(base_eta)):
        raise ConformalError(
            f"The {family.link} link gives no valid {family.name} fit to start from. "
            "Use the family's default link, and keep the intercept."
        )
    return design, base, eta if np.isfinite(eta).all() else base_eta


def _reweighted(problem: Likelihood, penalties: Sequence[Penalty]) -> Optimum:
    original = problem
    family = problem.family
    scale = None if family.has_free_scale else 1.0
    design, base, eta = _start(problem, penalties)
    base_eta = problem.rows.plus_offset(design.combine(base))
    base_deviance = problem.deviance(base_eta)
    coordinates = base
    move = np.zeros(len(base))
    leverages = np.zeros(len(eta))
    change = np.inf
    reml = None
    updates = 0
    has_searched = False
    for _ in range(_MOST_TURNS):
        deviance = problem.deviance(eta)
        if deviance > 2 * base_deviance + 1:
            # New variances have thrown the fit so far that it is quicker to start again.
            coordinates, eta, deviance = base, base_eta, base_deviance
        gradients = problem.gradients(eta)
        # The floor keeps the working response finite where a fit has run to the wrong edge.
        weights = np.maximum(problem.expected_curvature(eta), 1e-8 * np.abs(gradients) + 1e-300)
        residuals = gradients / weights
        tilt = leverages * _weight_slopes(problem, eta) / weights
        equations = NormalEquations(design, weights, eta - base_eta + residuals, tilt, scale)
        following = first_guess(equations) if reml is None else reml.turned(equations)
        if not np.isfinite(following.loss):
            break
        reml = following

        # A working model that promises a negative deviance is no guide to the variances.
        is_guide = gradients @ residuals - reml.solution.squares < deviance + 1
        if is_guide and updates < _MOST_UPDATES:
            # Until the working model has settled, it is trusted for one step.
            reml = nearest_maximum(reml, one_step=change > _SETTLED)
            updates += 1
            if not has_searched and (change < _NEAR or updates == _MOST_UPDATES_BEFORE_SEARCH):
                reml = highest_maximum(reml)
                has_searched = True
        leverages = weights * reml.solution.fitted_variances()
        # Fisher's steps can zigzag, which the last move corrects, as in conjugate gradients.
        directions = np.array([base + reml.solution.coordinates - coordinates, move])
        move = _best_move(coordinates, directions, problem, reml.prior)
        coordinates = coordinates + move

        before = eta
        eta = problem.rows.plus_offset(design.combine(coordinates))
        change = np.sqrt(weights @ ((eta - before) / problem.eta_scale(eta)) ** 2 / weights.sum())
        if family.learns_dispersion:
            score = _AdjustedScore(original.dispersion_score, leverages)
            dispersion = score.maximise(family.mean(eta), near=problem.family.dispersion)
            problem = replace(problem, family=family.held_at(dispersion))
        if is_guide and has_searched and updates >= _FEWEST_UPDATES and change < _TOLERANCE:
            return Optimum(coordinates, reml, problem.family)
    assert reml is not None
    return Optimum(coordinates, reml, problem.family, converged=False)


def _weight_slopes(problem: Likelihood, eta: Floats) -> Floats:
    """The derivative of each row's working weight in its linear predictor."""
    step = _DIFFERENCE * problem.eta_scale(eta)
    above = problem.expected_curvature(eta + step)
    below = problem.expected_curvature(eta - step)
    return (above - below) / (2 * step)


class _AdjustedScore(DispersionScore):
    """The negative binomial's score for α, with Cox and Reid's allowance for the fitted means."""

    def __init__(self, plain: DispersionScore, leverages: Floats) -> None:
        self.y = plain.y
        self.plain = plain
        self.leverages = leverages

    def total(self, mean: Floats, alpha: float) -> float:
        allowance = float(self.leverages @ (mean / (1 + alpha * mean))) / 2
        return self.plain.total(mean, alpha) + allowance


@dataclass(frozen=True, eq=False)
class _OnTheWay(Point):
    """The penalised deviance in a plane. The first line of each array is the start."""

    problem: Likelihood
    etas: Floats
    penalised: Floats
    parameters: Floats

    most_matrices = 1

    def moved(self, step: Floats) -> Self:
        return replace(self, parameters=self.parameters + step)

    def _here(self, lines: Floats) -> Floats:
        return lines[0] + self.parameters @ lines[1:]

    @cached_property
    def loss(self) -> float:
        penalised = self._here(self.penalised)
        return self.problem.deviance(self._here(self.etas)) + penalised @ penalised

    @cached_property
    def gradient(self) -> Floats:
        rise = self.etas[1:] @ self.problem.gradients(self._here(self.etas))
        return rise - self.penalised[1:] @ self._here(self.penalised)

    def curvature(self) -> Curvature:
        from scipy.linalg.lapack import dpotrf

        curvatures = np.abs(self.problem.curvature(self._here(self.etas)))
        etas, penalised = self.etas[1:], self.penalised[1:]
        matrix = etas * curvatures @ etas.T + penalised @ penalised.T
        # Where the directions are parallel, the first one is taken.
        matrix += np.diag([1e-300, 1e-300 + 1e-8 * matrix[1, 1]])
        return Curvature(dpotrf(matrix, lower=True)[0], total=matrix[0, 0])


def _best_move(start: Floats, directions: Floats, problem: Likelihood, prior: Prior) -> Floats:
    """Go from `start` along two directions, as far as the penalised deviance falls."""
    columns = np.vstack([start, directions]).T
    etas = prior.design.combine(columns).T.copy()
    etas[0] = problem.rows.plus_offset(etas[0])
    lowest, _ = newton(_OnTheWay(problem, etas, prior.whitened(columns).T, np.zeros(2)))
    return lowest.parameters @ directions
