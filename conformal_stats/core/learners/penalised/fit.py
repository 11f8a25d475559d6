"""A GLM with quadratic penalties, fitted by penalised, reweighted least squares."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.blocks import blocks
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.fit import Coefficients, Fit, Information
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.core.learners.penalised.design import (
    MixedDesign,
    PenalisedRows,
    mixed_design,
)
from conformal_stats.core.learners.penalised.reml import (
    NormalEquations,
    PenalisedSolution,
    maximise_reml,
)
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError

_TOLERANCE = 1e-6
# The strengths can cycle, as under separation, so after this many steps they are held.
_STEPS_WITH_REML = 30
_MOST_STEPS = 100
_MOST_HALVINGS = 40


@dataclass(frozen=True, eq=False)
class PenalisedFit(Fit):
    """A fitted penalised GLM, whose linear predictor is (x − centre) @ slopes.

    `strengths` and `term_freedom` are keyed by penalty: the λ of λ bᵀSb beside the deviance, and
    the term's effective degrees of freedom. `total_freedom` also counts the unpenalised columns.
    `scale` is the dispersion that REML used. The posterior covariance of the slopes of the
    `dense` columns, which are all but one random term's, is `scale * root.T @ root`.
    """

    centre: Floats
    slopes: Floats
    family: Family
    strengths: Mapping[str, float]
    term_freedom: Mapping[str, float]
    total_freedom: float
    scale: float
    dense: Ints
    root: Floats
    # The columns that have no penalty of their own, and so get tests.
    plain: Ints
    converged: bool
    magnitude: float = 0.0

    def eta(self, rows: Rows) -> Floats:
        values = np.empty(len(rows))
        for block in blocks(*rows.x.shape):
            np.matmul(rows.x[block] - self.centre, self.slopes, out=values[block])
        return rows.plus_offset(values)

    def mean(self, rows: Rows) -> Floats:
        return self.family.mean(self.eta(rows))

    @property
    def coefficients(self) -> Coefficients:
        values = self.slopes.copy()
        values[:1] -= self.centre @ self.slopes
        aliased = self.dense[~self.root.any(axis=0)]
        columns = np.delete(np.arange(len(values)), aliased)
        return Coefficients(values[columns], columns)

    @property
    def freedom(self) -> float:
        return self.total_freedom

    @property
    def freedom_by_penalty(self) -> Mapping[str, float]:
        return self.term_freedom

    def information(self, rows: Rows, y: Floats) -> Information:
        """The penalties count as priors."""
        columns = self.coefficients.columns
        tested = np.flatnonzero(np.isin(columns, self.plain))
        root = self.root.copy()
        # The intercept takes up the centring of the other columns.
        root[:, :1] -= self.root @ self.centre[self.dense, None]
        return Information(root.T[np.isin(self.dense, columns[tested])], tested=tested)


@dataclass(frozen=True, eq=False)
class _Outcome:
    """Where the iteration ended. `solution` is that of its last working model."""

    coordinates: Floats
    solution: PenalisedSolution
    family: Family
    converged: bool = True


def fit_penalised(data: PenalisedRows, y: Floats, family: Family, has_ridge: bool) -> PenalisedFit:
    """Fit a GLM, with everything chosen from these rows alone."""
    design = mixed_design(data, has_ridge)
    if family.is_least_squares:
        outcome = _least_squares(design, data.rows, y, family)
    else:
        outcome = _reweighted(design, Likelihood(data.rows, y, family))

    solution = outcome.solution
    width = design.z.shape[1]
    centre = np.zeros(data.width)
    centre[data.dense] = design.centre
    slopes = np.zeros(data.width)
    slopes[data.dense] = design.transform @ outcome.coordinates[:width]
    if design.dummies is not None:
        slopes[design.dummies.columns] = outcome.coordinates[width:]
    sample = data.rows.x[thinned(len(y), 20)] - design.centre
    freedom = np.maximum(solution.freedom, 0.0)
    scale = _known_scale(family) or solution.error_variance
    return PenalisedFit(
        centre=centre,
        slopes=slopes,
        family=outcome.family,
        strengths=dict(zip(design.names, np.exp(solution.log_strengths).tolist(), strict=True)),
        term_freedom=dict(zip(design.names, (freedom + design.free_counts).tolist(), strict=True)),
        total_freedom=design.free_rank + float(freedom.sum()),
        scale=scale,
        dense=data.dense,
        plain=np.delete(data.dense, [i for each in data.penalties for i in each.columns]),
        root=solution.root @ design.transform.T,
        magnitude=float(np.mean(np.abs(sample) @ np.abs(slopes[data.dense]))),
        converged=outcome.converged,
    )


def _known_scale(family: Family) -> float | None:
    return 1.0 if family.discrete else None


def _less_offset(rows: Rows, eta: Floats) -> Floats:
    return eta if rows.offset is None else eta - rows.offset


def _free_part(design: MixedDesign, rows: Rows, eta: Floats) -> Floats:
    """The coordinates of a linear predictor's projection on the free directions."""
    weights = rows.weighted(np.ones(len(eta)))
    free = slice(design.free_rank)
    coordinates = np.zeros(len(design.owners))
    coordinates[free] = (weights * _less_offset(rows, eta)) @ design.z[:, free] / weights.sum()
    return coordinates


def _least_squares(design: MixedDesign, rows: Rows, y: Floats, family: Family) -> _Outcome:
    # Sums of squares would cancel if the response kept its level.
    base = _free_part(design, rows, y)
    target = _less_offset(rows, y) - design.combine(base)
    equations = NormalEquations(design, rows.weighted(np.ones(len(y))), target)
    solution = maximise_reml(equations, start=None, dispersion=None)
    return _Outcome(base + solution.coordinates, solution, family)


def _reweighted(design: MixedDesign, problem: Likelihood) -> _Outcome:
    """Take turns at the working linear model and at its strengths."""
    family = problem.family
    rows = problem.rows
    average = np.full(len(problem.y), problem.response.mean())
    with np.errstate(all="ignore"):
        base = _free_part(design, rows, family.link_object(average))
        base_eta = rows.plus_offset(design.combine(base))
        eta = family.link_object((problem.response + average) / 2)
    if not np.isfinite(base_eta).all() or np.isinf(problem.deviance(base_eta)):
        raise ConformalError(
            f"The {family.link} link gives no valid {family.name} fit to start from. "
            "Use the family's default link, and keep the intercept."
        )
    if not np.isfinite(eta).all():
        eta = base_eta

    coordinates = base
    log_strengths = None
    for count in range(_MOST_STEPS):
        weights = np.maximum(problem.expected_curvature(eta), 1e-100)
        equations = NormalEquations(
            design, weights, eta - base_eta + problem.gradients(eta) / weights
        )
        if log_strengths is None or count < _STEPS_WITH_REML:
            solution = maximise_reml(equations, log_strengths, _known_scale(family))
        else:
            solution = equations.solve(log_strengths)
        log_strengths = solution.log_strengths
        coordinates = _damped(
            design, problem, log_strengths, coordinates, base + solution.coordinates
        )

        before = eta
        eta = rows.plus_offset(design.combine(coordinates))
        change = np.average(((eta - before) / problem.eta_scale(eta)) ** 2, weights=weights)
        if family.learns_dispersion:
            dispersion = problem.dispersion_score.maximise(
                family.mean(eta), near=problem.family.dispersion
            )
            problem = replace(problem, family=family.held_at(dispersion))
        if count and change < _TOLERANCE**2:
            return _Outcome(coordinates, solution, problem.family)
    return _Outcome(coordinates, solution, problem.family, converged=False)


def _damped(
    design: MixedDesign, problem: Likelihood, log_strengths: Floats, start: Floats, goal: Floats
) -> Floats:
    """Go from `start` toward `goal`, halving the step until the penalised deviance falls."""
    strengths = np.append(0.0, np.exp(log_strengths))[design.owners]

    def loss(coordinates: Floats) -> float:
        eta = problem.rows.plus_offset(design.combine(coordinates))
        return problem.deviance(eta) + float(strengths @ coordinates**2)

    before = loss(start)
    for _ in range(_MOST_HALVINGS):
        if loss(goal) <= before + 1e-9 * abs(before):
            return goal
        goal = (start + goal) / 2
    return start
