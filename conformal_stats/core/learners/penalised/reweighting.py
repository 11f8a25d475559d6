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
from conformal_stats.core.learners.glm.dispersion import DispersionScore
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.core.learners.penalised.design import MixedDesign, mixed_design
from conformal_stats.core.learners.penalised.equations import NormalEquations, Prior
from conformal_stats.core.learners.penalised.reml import (
    Reml,
    first_guess,
    highest_maximum,
    nearest_maximum,
)
from conformal_stats.core.linalg.newton import Curvature, Point, newton
from conformal_stats.core.penalties import Penalty
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError

_TOLERANCE = 1e-5
# The working model is near enough at this turn to search it for other maxima.
_TURN_OF_SEARCH = 2
# The variances can cycle, as under separation, so after this many turns they are held.
_TURNS_WITH_REML = 40
_MOST_TURNS = 100
_DIFFERENCE = 1e-4


class Optimum(NamedTuple):
    """Where the turns ended. `reml` is that of the last working model, which had these weights."""

    coordinates: Floats
    reml: Reml
    weights: Floats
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
    reml = highest_maximum(first_guess(NormalEquations(design, weights, target, scale=None)))
    return Optimum(base + reml.solution.coordinates, reml, weights, family)


def _free_part(design: MixedDesign, rows: Rows, eta: Floats) -> Floats:
    """The coordinates of a linear predictor's projection on the free directions."""
    weights = rows.weighted(np.ones(len(eta)))
    values = eta if rows.offset is None else eta - rows.offset
    coordinates = np.zeros(design.size)
    free = design.random.size + np.arange(design.free_rank)
    coordinates[free] = (weights * values) @ design.z[:, : design.free_rank] / weights.sum()
    return coordinates


def _reweighted(problem: Likelihood, penalties: Sequence[Penalty]) -> Optimum:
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
    if not np.isfinite(eta).all():
        eta = base_eta

    coordinates = base
    reml = None
    for turn in range(_MOST_TURNS):
        gradients = problem.gradients(eta)
        # The floor keeps the working response finite where a fit has run to the wrong edge.
        weights = np.maximum(problem.expected_curvature(eta), 1e-8 * np.abs(gradients))
        target = eta - base_eta + gradients / np.maximum(weights, 1e-300)
        equations = NormalEquations(design, weights, target, None if family.has_free_scale else 1.0)
        if reml is not None:
            reml = Reml(equations, reml.layout, reml.parameters)
        if reml is None or not np.isfinite(reml.loss):
            reml = nearest_maximum(first_guess(equations))
            variances = np.zeros(len(eta))
        else:
            variances = reml.solution.fitted_variances()
            equations.tilt = design.sums(variances * _weight_slopes(problem, eta))
            reml = Reml(equations, reml.layout, reml.parameters)
            if turn < _TURNS_WITH_REML:
                reml = highest_maximum(reml) if turn == _TURN_OF_SEARCH else nearest_maximum(reml)
        goal = base + reml.solution.coordinates
        coordinates = _toward(goal, coordinates, problem, design, reml.prior)

        before = eta
        eta = rows.plus_offset(design.combine(coordinates))
        change = np.average(
            ((eta - before) / problem.eta_scale(eta)) ** 2, weights=weights + 1e-300
        )
        if family.learns_dispersion:
            score = _AdjustedScore(problem.y, rows.weights, leverages=variances * weights)
            dispersion = score.maximise(family.mean(eta), near=problem.family.dispersion)
            problem = replace(problem, family=family.held_at(dispersion))
        if turn >= _TURN_OF_SEARCH and change < _TOLERANCE**2:
            return Optimum(coordinates, reml, weights, problem.family)
    assert reml is not None
    return Optimum(coordinates, reml, weights, problem.family, converged=False)


def _weight_slopes(problem: Likelihood, eta: Floats) -> Floats:
    """The derivative of each row's working weight in its linear predictor."""
    step = _DIFFERENCE * problem.eta_scale(eta)
    above = problem.expected_curvature(eta + step)
    below = problem.expected_curvature(eta - step)
    return (above - below) / (2 * step)


class _AdjustedScore(DispersionScore):
    """The negative binomial's score for α, with Cox and Reid's allowance for the fitted means."""

    def __init__(self, y: Floats, weights: Floats | None, leverages: Floats) -> None:
        super().__init__(y, weights)
        self.leverages = leverages

    def total(self, mean: Floats, alpha: float) -> float:
        return super().total(mean, alpha) + float(self.leverages @ (mean / (1 + alpha * mean))) / 2


@dataclass(frozen=True, eq=False)
class _OnTheWay(Point):
    """The penalised deviance on a line. Each pair holds a start, and its change over one step."""

    problem: Likelihood
    etas: tuple[Floats, Floats]
    penalised: tuple[Floats, Floats]
    parameters: Floats

    most_matrices = 10

    def moved(self, step: Floats) -> Self:
        return replace(self, parameters=self.parameters + step)

    def _here(self, pair: tuple[Floats, Floats]) -> Floats:
        return pair[0] + self.parameters * pair[1]

    @cached_property
    def loss(self) -> float:
        return self.problem.deviance(self._here(self.etas)) + np.sum(
            self._here(self.penalised) ** 2
        )

    @cached_property
    def gradient(self) -> Floats:
        rise = self.problem.gradients(self._here(self.etas)) @ self.etas[1]
        return np.array([rise - self._here(self.penalised) @ self.penalised[1]])

    def curvature(self) -> Curvature:
        curvatures = np.abs(self.problem.curvature(self._here(self.etas)))
        information = (
            curvatures @ self.etas[1] ** 2 + self.penalised[1] @ self.penalised[1] + 1e-300
        )
        return Curvature(np.sqrt([[information]]), total=information)


def _toward(
    goal: Floats, start: Floats, problem: Likelihood, design: MixedDesign, prior: Prior
) -> Floats:
    """Go from `start` toward `goal`, as far as the penalised deviance falls."""
    step = goal - start
    is_penalised = np.append(np.ones(prior.cut, bool), prior.is_penalised)
    here, change = prior.spherical(np.column_stack([start, step]))[is_penalised].T
    etas = problem.rows.plus_offset(design.combine(start)), design.combine(step)
    lowest, _ = newton(_OnTheWay(problem, etas, (here, change), np.zeros(1)), tolerance=0.1)
    return start + lowest.parameters * step
