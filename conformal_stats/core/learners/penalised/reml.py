"""The variances that maximise the restricted likelihood, by Newton's method.

References
----------
Gilmour, Thompson and Cullis (1995), "Average information REML", Biometrics 51.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Mask, quadratic_forms
from conformal_stats.core.learners.penalised.cholesky import by_grouping
from conformal_stats.core.learners.penalised.equations import (
    NormalEquations,
    PenalisedSolution,
    Prior,
)
from conformal_stats.core.learners.penalised.layout import ParameterLayout
from conformal_stats.core.linalg.newton import Curvature, Point, newton

# Added to each standard deviation in quadrature, so that the prior can always be inverted.
_LEAST_DEVIATION = 1e-5
# The search ends with a step of under this many standard errors.
_TOLERANCE = 1e-3
# A parameter of 0 has no gradient, so one that should grow is started again from here.
_RESTART = 0.1
# No step is longer than this, and no standard deviation is greater.
_LONGEST_STEP = 2.0
_LARGEST_DEVIATION = 1e12
# Each standard deviation is tried at these values, in search of another maximum. That leaves out a
# random effect which has more degrees of freedom than this, and so is well determined.
_SCAN = np.sinh([0, *np.arange(0.4, 15, 1.25)])
_MOST_FREEDOM_SCANNED = 50
_MOST_RESTARTS = 10
# The criterion can differ by this much through rounding.
_NO_GAIN = 1e-4


class Reml(Point):
    """The REML criterion of some equations, at some parameters."""

    steps_per_matrix = 2
    most_matrices = 8
    can_separate = False
    shortest_step = 0.01

    def __init__(
        self, equations: NormalEquations, layout: ParameterLayout, parameters: Floats
    ) -> None:
        self.equations = equations
        self.layout = layout
        self.parameters = parameters
        self.root = layout.root(parameters)

    def moved(self, step: Floats) -> Self:
        return type(self)(self.equations, self.layout, self.parameters + step)

    def turned(self, equations: NormalEquations, deviations: Floats | None = None) -> "Reml":
        """Start again from the principal axes, where Newton's method does best."""
        axes, own = self.principal
        parameters = self.layout.parameters(own if deviations is None else deviations)
        return Reml(equations, self.layout._replace(axes=axes), parameters)

    def with_deviation(self, axes: Mask | int, value: float) -> "Reml":
        """Change the standard deviation along some of the principal axes."""
        deviations = self.principal[1].copy()
        deviations[axes] = value
        return self.turned(self.equations, deviations)

    @cached_property
    def principal(self) -> tuple[Floats, Floats]:
        return self.layout.principal(self.root)

    @cached_property
    def prior(self) -> Prior:
        axes, deviations = self.principal
        return Prior(self.equations.design, axes, np.hypot(deviations, _LEAST_DEVIATION))

    @cached_property
    def solution(self) -> PenalisedSolution:
        return PenalisedSolution(self.equations, self.prior)

    @cached_property
    def loss(self) -> float:
        if not np.abs(self.root).max(initial=0) < _LARGEST_DEVIATION:
            return np.inf
        try:
            return self.solution.criterion
        except np.linalg.LinAlgError:
            # Variances this large have drowned the equations in rounding.
            return np.inf

    @cached_property
    def _rates(self) -> Floats:
        return self.layout.slopes(self.parameters, self.root)

    @cached_property
    def _changes(self) -> tuple[Floats, Floats]:
        """A column p and a column q for each parameter, which moves Var(u) by p qᵀ + q pᵀ."""
        inverse = self.prior.inverse_root
        return inverse @ self._rates, inverse @ self.root.take(self.layout.columns, axis=1)

    @cached_property
    def gradient(self) -> Floats:
        if not np.isfinite(self.loss):
            return np.full(len(self.parameters), np.nan)
        first, second = self._changes
        return -np.einsum("ia,ia->a", first, self.solution.excess @ second)

    @cached_property
    def _slopes(self) -> Floats:
        """The criterion's derivative in the variances."""
        return self.prior.inverse_root.T @ self.solution.excess @ self.prior.inverse_root

    def curvature(self) -> Curvature:
        """The average information, and the part of the Hessian that remains at a variance of 0."""
        from scipy.linalg.lapack import dpotrf, dsyev

        solution = self.solution
        pulls = self._pulls(solution.spherical[:, 0])
        whitened = solution.factor.forward(pulls)
        matrix = (pulls.T @ pulls - whitened.T @ whitened) / (2 * solution.scale)
        if self.equations.scale is None:
            with_scale = solution.spherical[:, 0] @ pulls / solution.scale
            matrix -= np.outer(with_scale, with_scale) / (2 * self.equations.residual_rows)

        layout = self.layout
        bending = self._rates.T @ layout.absolute(self._slopes) @ self._rates
        matrix += bending * (layout.columns[:, None] == layout.columns)
        values, vectors, _ = dsyev(matrix)
        # The data may say nothing of a variance.
        least = np.abs(self.gradient @ vectors) / _LONGEST_STEP + 1e-6 + 1e-14 * abs(values[-1])
        factor, _ = dpotrf(vectors * np.maximum(values, least) @ vectors.T, lower=True)
        return Curvature(factor, total=1.0)

    def _pulls(self, spherical: Floats) -> Floats:
        """Each parameter's change in Var(u) times u, as a column."""
        prior = self.prior
        first, second = self._changes
        random = prior.design.random
        by_level = by_grouping(spherical, random.shapes)
        pulls = []
        for place, effects in zip(random.places, by_level, strict=True):
            p = first[place]
            q = second[place]
            pulls.extend(p[:, None] * (effects.T @ q) + q[:, None] * (effects.T @ p))
        rates = 2 * first[prior.strengths] * second[prior.strengths]
        return np.concatenate([*pulls, spherical[random.size :, None] * (prior.shares.T @ rates)])

    def released(self) -> "Reml | None":
        """Where to go on from, if a variance is stuck at 0 but should grow."""
        axes, deviations = self.principal
        is_small = deviations < _RESTART / 10
        if not is_small.any():
            return None
        falling = (self.layout.absolute(self._slopes) - self._slopes) / 2
        is_stuck = is_small & (quadratic_forms(axes.T, falling) > 1e-2)
        return self.with_deviation(is_stuck, _RESTART) if is_stuck.any() else None


def first_guess(equations: NormalEquations) -> Reml:
    """A moment estimate of each variance, but not so small that its gradient vanishes."""
    design = equations.design
    scale = equations.scale or equations.total / equations.residual_rows or 1.0

    def estimate(squares: Floats, information: Floats, least: float) -> float:
        excess = squares.sum() / scale - information.sum()
        return min(max(excess / (information @ information + 1e-300), least), 1e8)

    squares = equations.columns[:, 0] ** 2
    by_level = by_grouping(squares, design.random.shapes)
    variances = []
    for own, grams in zip(by_level, equations.level_grams, strict=True):
        variances += [estimate(line, grams[a, a], 0.25) for a, line in enumerate(own)]
    for roughness, middling in zip(design.roughness, design.middling, strict=True):
        inverse = 1 / np.where(roughness > 0, roughness, np.inf)
        own = squares[design.random.size :] * inverse
        variances.append(estimate(own, equations.information * inverse, 1 / middling))
    layout = ParameterLayout.of(design)
    return Reml(equations, layout, layout.parameters(np.sqrt(variances)))


def nearest_maximum(start: Reml, *, one_step: bool = False) -> Reml:
    """Climb from a point, and release any variance that is stuck at 0."""
    best = start
    for restart in range(_MOST_RESTARTS):
        # In an exact fit, rounding hides what a small step gains.
        rounding = 1e-15 * start.equations.total / start.solution.scale
        found, converged = newton(start, np.inf if one_step else _TOLERANCE + np.sqrt(rounding))
        if restart and not found.loss < best.loss:
            break
        has_gained = found.loss < best.loss - _NO_GAIN
        best = found
        following = best.released() if converged else best.turned(best.equations)
        if following is None or not (has_gained or converged) or np.isinf(following.loss):
            break
        start = following
    return best


def highest_maximum(point: Reml) -> Reml:
    """Search from one maximum for others, as when a weak direction holds a strong signal."""
    for _ in range(_MOST_RESTARTS):
        climbed = map(nearest_maximum, _rivals(point))
        better = next((each for each in climbed if each.loss < point.loss - _NO_GAIN), None)
        if better is None:
            break
        point = better
    return point


def _rivals(point: Reml) -> Iterator[Reml]:
    """The points that are better, or in another dip of the criterion, along each variance."""
    axes, deviations = point.principal
    freedom = point.prior.like_root(point.solution.level_freedom, 0 * point.prior.deviations)
    for axis, own in enumerate(deviations):
        if axes[:, axis] @ freedom @ axes[:, axis] > _MOST_FREEDOM_SCANNED:
            continue
        line = sorted([(own, point.loss), *_scan(point, axis, own)])
        losses = [np.inf, *(loss for _, loss in line), np.inf]
        for before, (value, loss), after in zip(losses, line, losses[2:], strict=False):
            if value != own and loss + _NO_GAIN < max(min(before, after), point.loss):
                yield point.with_deviation(axis, value)


def _scan(point: Reml, axis: int, own: float) -> Iterator[tuple[float, float]]:
    """Raise one variance from 0, until its determinant costs more than any fit can gain."""
    falling = (point.with_deviation(axis, value) for value in _SCAN[::-1])
    freest = next((each for each in falling if np.isfinite(each.loss)), point)
    least_misfit = freest.loss - freest.solution.factor.log_determinant
    # The point itself stands in for the nearest value.
    nearest = np.abs(np.arcsinh(_SCAN) - np.arcsinh(own)).argmin()
    for value in np.delete(_SCAN, nearest):
        each = point.with_deviation(axis, value)
        if not np.isfinite(each.loss):
            return
        yield value, each.loss
        if least_misfit + each.solution.factor.log_determinant > point.loss:
            return
