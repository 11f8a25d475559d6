"""The variances that maximise the restricted likelihood, by Newton's method.

References
----------
Gilmour, Thompson and Cullis (1995), "Average information REML", Biometrics 51.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, quadratic_forms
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
# Each parameter is tried at these values, in search of another maximum. That leaves out a
# random effect which has more degrees of freedom than this, and so is well determined.
_SCAN = np.append(0.0, np.arange(0.4, 15, 1.25))
_MOST_FREEDOM_SCANNED = 50
_MOST_RESTARTS = 10
# The criterion can differ by this much through rounding.
_NO_GAIN = 1e-4


class Reml(Point):
    """The REML criterion of some equations, at some parameters."""

    steps_per_matrix = 3
    most_matrices = 8

    def __init__(
        self, equations: NormalEquations, layout: ParameterLayout, parameters: Floats
    ) -> None:
        self.equations = equations
        self.layout = layout
        self.parameters = parameters

    def moved(self, step: Floats) -> Self:
        return type(self)(self.equations, self.layout, self.parameters + step)

    def with_parameter(self, place: int, value: float) -> "Reml":
        parameters = self.parameters.copy()
        parameters[place] = value
        return Reml(self.equations, self.layout, parameters)

    @cached_property
    def root(self) -> Floats:
        return self.layout.root(self.parameters)

    @cached_property
    def prior(self) -> Prior:
        stacked = np.vstack([self.root.T, _LEAST_DEVIATION * np.eye(len(self.root))])
        return Prior(self.equations.design, _lower_root(stacked))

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
    def _inverse_root(self) -> Floats:
        return np.linalg.inv(self.prior.root)

    @cached_property
    def _changes(self) -> tuple[Floats, Floats]:
        """A column p and a column q for each parameter, which moves Var(u) by p qᵀ + q pᵀ."""
        layout = self.layout
        first = self._inverse_root @ layout.slopes(self.parameters)
        return first, self._inverse_root @ self.root[:, layout.columns]

    @cached_property
    def gradient(self) -> Floats:
        if not np.isfinite(self.loss):
            return np.full(len(self.parameters), np.nan)
        first, second = self._changes
        return -np.einsum("ia,ia->a", first, self.solution.excess @ second)

    @cached_property
    def _slopes(self) -> tuple[Floats, Floats]:
        """The positive and the negative part of the criterion's derivative in the variances."""
        slopes = self._inverse_root.T @ self.solution.excess @ self._inverse_root
        within = np.zeros_like(slopes)
        for term in self.layout.terms:
            within[term, term] = slopes[term, term]
        values, vectors = np.linalg.eigh(within)
        falling = vectors * np.maximum(-values, 0) @ vectors.T
        return within + falling, falling

    def curvature(self) -> Curvature:
        """The average information, and the part of the Hessian that remains at a variance of 0."""
        solution = self.solution
        pulls = self._pulls(solution.spherical[:, 0])
        whitened = solution.factor.forward(pulls)
        matrix = (pulls.T @ pulls - whitened.T @ whitened) / (2 * solution.scale)
        if self.equations.scale is None:
            with_scale = solution.spherical[:, 0] @ pulls / solution.scale
            matrix -= np.outer(with_scale, with_scale) / (2 * self.equations.residual_rows)

        layout = self.layout
        rates = layout.slopes(self.parameters)
        matrix += (
            rates.T @ np.add(*self._slopes) @ rates * (layout.columns[:, None] == layout.columns)
        )
        values, vectors = np.linalg.eigh(matrix)
        # The data may say nothing of a variance.
        roots = vectors * np.sqrt(
            np.maximum(values, np.abs(self.gradient @ vectors) / _LONGEST_STEP + 1e-6)
        )
        return Curvature(_lower_root(roots.T), total=1.0)

    def _pulls(self, spherical: Floats) -> Floats:
        """Each parameter's change in Var(u) times u, as a column."""
        prior = self.prior
        first, second = self._changes
        pulls = []
        for place, effects in zip(prior.places, by_grouping(spherical, prior.shapes), strict=True):
            p = first[place]
            q = second[place]
            pulls.extend(p[:, None] * (effects.T @ q) + q[:, None] * (effects.T @ p))
        rates = 2 * first[prior.strengths] * second[prior.strengths]
        return np.vstack([*pulls, spherical[prior.cut :, None] * (prior.shares.T @ rates)])

    def turned(self) -> "Reml":
        """The same variances, with no parameters off the diagonal."""
        if len(self.parameters) == len(self.root):
            return self
        return Reml(self.equations, *self.layout.turned(self.parameters))

    def released(self) -> Self | None:
        """For a `turned` point, where to go on from if a variance is stuck at 0 but should grow."""
        layout = self.layout
        is_small = np.abs(self.parameters[layout.diagonal]) < _RESTART / 10
        if not is_small.any():
            return None
        is_stuck = is_small & (quadratic_forms(layout.axes.T, self._slopes[1]) > 1e-2)
        return self.moved(layout.parameters(_RESTART * is_stuck)) if is_stuck.any() else None


def _lower_root(lines: Floats) -> Floats:
    """A lower triangular root of `lines.T @ lines`, without the digits that the product loses."""
    return np.transpose(np.linalg.qr(lines, mode="r"))


def first_guess(equations: NormalEquations) -> Reml:
    """Middling strengths, and for each column of a grouping a moment estimate of its variance."""
    design = equations.design
    layout = ParameterLayout.of(design)
    scale = equations.scale or equations.total / equations.residual_rows or 1.0
    variances = []
    sums = by_grouping(equations.sums, design.random.shapes)
    for own, grams in zip(sums, equations.level_grams, strict=True):
        information = np.einsum("aam->am", grams)
        excess = (own**2 / scale - information).sum(axis=1)
        variances.append(np.maximum(excess / (np.sum(information**2, axis=1) + 1e-300), 0.25))
    deviations = np.sqrt(np.concatenate([*variances, 1 / design.middling]))
    return Reml(equations, layout, layout.parameters(deviations))


def nearest_maximum(start: Reml) -> Reml:
    """Climb from a point, and return a `turned` one."""
    best = start
    for restart in range(_MOST_RESTARTS):
        found, converged = newton(start, _TOLERANCE)
        if restart and not found.loss < best.loss:
            break
        has_gained = found.loss < best.loss - _NO_GAIN
        best = found.turned()
        following = best.released() if converged else best
        if following is None or not (has_gained or converged):
            break
        start = following
    return best


def highest_maximum(start: Reml) -> Reml:
    """REML can have several maxima, as when a weak direction holds a strong signal."""
    point = nearest_maximum(start)
    for _ in range(_MOST_RESTARTS):
        climbed = map(nearest_maximum, _rivals(point))
        better = next((each for each in climbed if each.loss < point.loss - _NO_GAIN), None)
        if better is None:
            break
        point = better
    return point


def _rivals(point: Reml) -> Iterator[Reml]:
    """The points that are better, or in another dip of the criterion, along each variance."""
    freedom = point.prior.like_root(point.solution.level_freedom, 0 * point.prior.deviations)
    for place, axis in zip(point.layout.diagonal, point.layout.axes.T, strict=True):
        if axis @ freedom @ axis > _MOST_FREEDOM_SCANNED:
            continue
        own = abs(point.parameters[place])
        line = sorted([(own, point.loss), *_scan(point, place)])
        losses = [np.inf, *(loss for _, loss in line), np.inf]
        for before, (value, loss), after in zip(losses, line, losses[2:], strict=False):
            if value != own and loss + _NO_GAIN < max(min(before, after), point.loss):
                yield point.with_parameter(place, value)


def _scan(point: Reml, place: int) -> Iterator[tuple[float, float]]:
    """Raise one variance from 0, until its determinant costs more than any fit can gain."""
    falling = (point.with_parameter(place, value) for value in _SCAN[::-1])
    freest = next((each for each in falling if np.isfinite(each.loss)), point)
    least_misfit = freest.loss - freest.solution.factor.log_determinant
    for value in _SCAN:
        each = point.with_parameter(place, value)
        if not np.isfinite(each.loss):
            return
        yield value, each.loss
        if least_misfit + each.solution.factor.log_determinant > point.loss:
            return
