"""The search for a penalised GLM's coefficients and variances, by turns at working linear models.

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
from conformal_stats.core.learners.penalised.marginal import Laplace, Quadrature, has_one_effect
from conformal_stats.core.learners.penalised.reml import (
    NormalEquations,
    PenalisedSolution,
    Prior,
    Reml,
    first_guess,
    highest_maximum,
    nearest_maximum,
)
from conformal_stats.core.linalg.newton import Curvature, Point, newton
from conformal_stats.core.request import Penalty, groupings_among
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError


class Optimum(NamedTuple):
    """Where a search ended. `reml` is that of the last working model."""

    coordinates: Floats
    reml: Reml
    family: Family
    converged: bool
    # The likelihood that was maximised, if random effects were integrated out of a GLM's.
    marginal: Laplace | None = None


def maximise(rows: Rows, y: Floats, family: Family, penalties: Sequence[Penalty]) -> Optimum:
    """Choose the variances, and the coordinates at those."""
    if not family.is_least_squares:
        search = _integrated if groupings_among(penalties) else _reweighted
        return search(Likelihood(rows, y, family), penalties)
    weights = rows.weighted(np.ones(len(y)))
    design = mixed_design(rows, penalties, weights)
    # Sums of squares would cancel if the response kept its level.
    base = _free_part(design, rows, y)
    target = y - rows.plus_offset(design.combine(base))
    equations = NormalEquations(design, weights, target, tilt=np.zeros(len(y)), scale=None)
    reml = highest_maximum(nearest_maximum(first_guess(equations)))
    return Optimum(base + reml.solution.coordinates, reml, family, reml.is_maximum())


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


# --------------------------------------------------------------------------------------------------
# Smooths and ridge, by turns at the working model and at that model's strengths.
#
# The working model's REML leaves out that the weights move with the fit. With that term added, as
# a `tilt`, the turns end where Laplace's approximation to REML is highest.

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


def _reweighted(problem: Likelihood, penalties: Sequence[Penalty]) -> Optimum:
    """Choose the strengths, and the coordinates at those."""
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
        weights = problem.working_weights(eta, gradients)
        residuals = gradients / weights
        tilt = leverages * problem.slopes_of(problem.expected_curvature, eta) / weights
        equations = NormalEquations(design, weights, eta - base_eta + residuals, tilt, scale)
        if reml is None:
            following = first_guess(equations)
        else:
            following = Reml(equations, reml.layout, reml.parameters).turned()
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
            return Optimum(coordinates, reml, problem.family, converged=True)
    assert reml is not None
    return Optimum(coordinates, reml, problem.family, converged=False)


class _AdjustedScore(DispersionScore):
    """The negative binomial's score for α, with Cox and Reid's allowance for the fitted means.

    Any `shift` is added to it.
    """

    shift = 0.0

    def __init__(self, plain: DispersionScore, leverages: Floats) -> None:
        self.y = plain.y
        self.plain = plain
        self.leverages = leverages

    def total(self, mean: Floats, alpha: float) -> float:
        allowance = float(self.leverages @ (mean / (1 + alpha * mean))) / 2
        return self.plain.total(mean, alpha) + allowance + self.shift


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


# --------------------------------------------------------------------------------------------------
# Random effects, by turns at the marginal likelihood and at the dispersion and strengths it holds.

_MOST_MARGINAL_TURNS = 30
# The turns end once a dispersion changes by under this share, and no edf by more than this.
_DISPERSION_CHANGE = 1e-3
_FREEDOM_CHANGE = 1e-3
# A linear predictor whose variance is over this is on its way to infinity.
_LARGEST_VARIANCE = 1e4


def _integrated(problem: Likelihood, penalties: Sequence[Penalty]) -> Optimum:
    family = problem.family
    dispersions = _Secants()
    converged = False
    with np.errstate(all="ignore"):
        following = _first_point(problem, penalties)
        for turn in range(_MOST_MARGINAL_TURNS):
            point = nearest_maximum(following)
            if point.has_run_off:
                break
            following = point.refined()
            if following is not point:
                continue
            if not point.is_maximum():
                break
            following = _with_strengths(point, search=turn < 2)
            if family.learns_dispersion and (alpha := _next_alpha(point)) is not None:
                held = family.held_at(dispersions.after(point.problem.family.dispersion, alpha))
                following = following.but(problem=replace(problem, family=held))
            if family.has_free_scale and (scale := _next_scale(point)) is not None:
                following = following.but(held_scale=dispersions.after(point.scale, scale))
            if following is point:
                converged = not _is_separated(point)
                break
    family = family.held_at(point.problem.family.dispersion)
    return Optimum(point.coordinates, point.working, family, converged, point)


def _first_point(problem: Likelihood, penalties: Sequence[Penalty]) -> Laplace:
    """One step of a working linear model about the responses, or else a flat fit."""
    design, base, eta = _start(problem, penalties)
    base_eta = problem.rows.plus_offset(design.combine(base))
    gradients = problem.gradients(eta)
    weights = problem.working_weights(eta, gradients)
    target = eta - base_eta + gradients / weights
    scale = None if problem.family.has_free_scale else 1.0
    guess = first_guess(NormalEquations(design, weights, target, 0 * target, scale))
    guess = nearest_maximum(guess, one_step=True)
    kind = Quadrature if has_one_effect(groupings_among(penalties)) else Laplace
    first = kind.at(problem, base + guess.solution.coordinates, guess, guess.solution.scale)
    return first if np.isfinite(first.loss) else kind.at(problem, base, guess, first.scale)


def _is_separated(point: Laplace) -> bool:
    """Whether the likelihood is flat because some means run to the edge of a discrete range."""
    family = point.problem.family
    if not family.discrete or family.has_power_link:
        return False
    return bool(point.working.solution.dense_variances().max() > _LARGEST_VARIANCE)


def _with_strengths(point: Laplace, *, search: bool) -> Laplace:
    """Take the strengths that the working model's REML chooses, unless they have settled."""
    strengths = point.prior.strengths
    if len(strengths) == 0:
        return point
    problem = point.problem
    here = point.working.solution
    tilt = here.dense_variances() * problem.slopes_of(problem.expected_curvature, point.mode.eta)
    start = Reml(point.working_equations(tilt), point.layout, point.variance_parameters)
    reml = nearest_maximum(start)
    reml = highest_maximum(reml) if search else reml
    following = point.with_deviation(strengths, reml.principal[1][strengths])
    change = PenalisedSolution(here.equations, following.prior).dense_freedom - here.dense_freedom
    return following if np.abs(change).max() > _FREEDOM_CHANGE else point


def _next_alpha(point: Laplace) -> float | None:
    """The negative binomial's α, nearer to its maximum likelihood, unless it has settled."""
    problem = point.problem
    alpha = problem.family.dispersion
    mean = problem.family.mean(point.mode.eta)
    # The score at the mode has nearly the right slope, and is shifted to the right height.
    leverages = point.weights * point.random.row_variances(point.factor)
    score = _AdjustedScore(problem.dispersion_score, leverages)
    score.shift = point.dispersion_score() - score.total(mean, alpha)
    found = score.maximise(mean, near=alpha)
    return found if abs(found - alpha) > _DISPERSION_CHANGE * (found + 1 / mean.max()) else None


def _next_scale(point: Laplace) -> float | None:
    """Pearson's statistic over the residual rows, unless φ has settled there.

    The statistic is averaged over the effects. At their mode it is far too small in sparse data.
    """
    problem = point.problem
    family = problem.family

    def pearson(eta: Floats) -> Floats:
        mean = family.mean(eta)
        return problem.rows.weighted((problem.y - mean) ** 2 / family.variance(mean))

    working = point.working
    weights = working.equations.weights
    freedom = weights @ working.solution.fitted_variances()
    # Taking the effects' part out of both sides leaves the solution as it is, and is quicker.
    of_effects = freedom - weights @ working.solution.dense_variances()
    squares = point.posterior_mean(pearson).sum() - point.scale * of_effects
    rows = np.count_nonzero(problem.rows.weighted(np.ones(len(weights))))
    found = np.clip(squares / max(rows - freedom, 1), point.scale / 10, point.scale * 10)
    # An exact fit keeps a little of a scale.
    found = max(found, 1e-12 * np.mean(weights * problem.eta_scale(point.mode.eta) ** 2))
    return float(found) if abs(found - point.scale) > _DISPERSION_CHANGE * found else None


class _Secants:
    """Hastens a number toward a fixed point, by the secant through its last two turns."""

    last: tuple[float, float] | None = None

    def after(self, given: float, found: float) -> float:
        last, self.last = self.last, (given, found)
        if last is None or last[0] == given:
            return found
        rate = min((found - last[1]) / (given - last[0]), 0.9)
        return float(np.clip(given + (found - given) / (1 - rate), found / 2, found * 2))
