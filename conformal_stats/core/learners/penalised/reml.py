"""The variances that maximise the restricted likelihood, by Newton's method.

The parameters fill a lower triangular matrix, as lme4's θ do. Each entry is the sinh of its
parameter, which is linear near a variance of 0, and logarithmic far from it.

References
----------
Gilmour, Thompson and Cullis (1995), "Average information REML", Biometrics 51.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.penalised.cholesky import by_grouping
from conformal_stats.core.learners.penalised.design import MixedDesign
from conformal_stats.core.learners.penalised.equations import NormalEquations, Prior, Solution
from conformal_stats.core.linalg.newton import Curvature, Point, newton

# Added to each standard deviation in quadrature, so that the prior can always be inverted.
_LEAST_DEVIATION = 1e-5
# The search ends with a step of under this many standard errors.
_TOLERANCE = 1e-3
# A parameter of 0 has no gradient, so one that should grow is started again from here.
_RESTART = 0.1
_LARGEST_PARAMETER = 40.0
# Each penalty is tried at these standard deviations, in search of another maximum. That leaves
# out a grouping which has more degrees of freedom than this, and so is well determined.
_SCAN = np.append(0.0, np.exp(np.arange(-1, 14, 1.25)))
_MOST_FREEDOM_SCANNED = 50
_MOST_RESTARTS = 10


class Layout:
    """Where each parameter stands in the triangular matrix, which has a block for each `term`."""

    def __init__(self, design: MixedDesign) -> None:
        self.terms: list[slice] = []
        start = 0
        for effects in design.random.effects:
            for term in effects.grouping.terms.values():
                self.terms.append(slice(start + term.start, start + term.stop))
            start += effects.shape.columns
        self.size = start + len(design.roughness)
        self.terms += [slice(place, place + 1) for place in range(start, self.size)]
        is_parameter = np.zeros((self.size, self.size), dtype=bool)
        for term in self.terms:
            is_parameter[term, term] = True
        self.rows, self.columns = np.nonzero(np.tril(is_parameter))
        self.is_diagonal = self.rows == self.columns

    def triangle(self, parameters: Floats) -> Floats:
        triangle = np.zeros((self.size, self.size))
        triangle[self.rows, self.columns] = np.sinh(parameters)
        return triangle

    def places(self, term: slice) -> Ints:
        return np.flatnonzero((term.start <= self.rows) & (self.rows < term.stop))


class Reml(Point):
    """The REML criterion of some equations, at some parameters."""

    steps_per_matrix = 3

    def __init__(self, equations: NormalEquations, layout: Layout, parameters: Floats) -> None:
        self.equations = equations
        self.layout = layout
        self.parameters = parameters.clip(-_LARGEST_PARAMETER, _LARGEST_PARAMETER)

    def moved(self, step: Floats) -> Self:
        return type(self)(self.equations, self.layout, self.parameters + step)

    @cached_property
    def triangle(self) -> Floats:
        return self.layout.triangle(self.parameters)

    @cached_property
    def prior(self) -> Prior:
        stacked = np.vstack([self.triangle.T, _LEAST_DEVIATION * np.eye(self.layout.size)])
        return Prior(self.equations.design, _lower_root(stacked))

    @cached_property
    def solution(self) -> Solution:
        return Solution(self.equations, self.prior)

    @cached_property
    def loss(self) -> float:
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
        first = self._inverse_root[:, layout.rows] * np.cosh(self.parameters)
        return first, self._inverse_root @ self.triangle[:, layout.columns]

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
        rates = np.cosh(self.parameters)
        sizes = np.add(*self._slopes)[np.ix_(layout.rows, layout.rows)]
        matrix += sizes * np.outer(rates, rates) * (layout.columns[:, None] == layout.columns)
        values, vectors = np.linalg.eigh(matrix)
        # The data may say nothing of a variance.
        roots = vectors * np.sqrt(np.maximum(values, 1e-6))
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

    def released(self) -> Self | None:
        """A point from which to go on, if a variance is stuck at 0 but should grow."""
        is_small = self.layout.is_diagonal & (np.abs(self.parameters) < _RESTART / 10)
        if not is_small.any():
            return None
        is_stuck = is_small & (self._slopes[1].diagonal()[self.layout.rows] > 1e-2)
        return self.moved(_RESTART * is_stuck) if is_stuck.any() else None

    def rivals(self) -> Iterator["Reml"]:
        """The other local minima of the criterion along the scale of each term."""
        freedom = self.prior.like_root(self.solution.level_freedom, 0 * self.prior.deviations)
        for term in self.layout.terms:
            if freedom[term, term].trace() > _MOST_FREEDOM_SCANNED:
                continue
            own = float(np.abs(self.triangle[term, term]).max())
            line = {own: self} | dict(self._scan(term, own))
            points = [line[deviation] for deviation in sorted(line)]
            losses = np.array([np.inf, *(point.loss for point in points), np.inf])
            # Rounding makes no dip.
            is_dip = losses[1:-1] + 1e-4 < np.minimum(losses[:-2], losses[2:])
            is_rival = is_dip | (losses[1:-1] + 1e-4 < self.loss)
            yield from (
                point
                for point, is_one in zip(points, is_rival, strict=True)
                if is_one and point is not self
            )

    def _scan(self, term: slice, own: float) -> Iterator[tuple[float, "Reml"]]:
        """Rescale one term, up to where its determinant costs more than any fit can gain."""
        places = self.layout.places(term)
        shape = (
            np.sinh(self.parameters[places]) / own if own > 0 else self.layout.is_diagonal[places]
        )

        def at(deviation: float) -> "Reml":
            step = np.zeros(len(self.parameters))
            step[places] = np.arcsinh(deviation * shape) - self.parameters[places]
            return self.moved(step)

        least_misfit = -np.inf
        for deviation in _SCAN[::-1]:
            if np.isfinite((point := at(deviation)).loss):
                least_misfit = point.loss - point.solution.factor.log_determinant
                break
        for deviation in _SCAN:
            point = at(deviation)
            if not np.isfinite(point.loss):
                return
            yield deviation, point
            if least_misfit + point.solution.factor.log_determinant > self.loss:
                return


def _lower_root(lines: Floats) -> Floats:
    """A lower triangular root of `lines.T @ lines`, without the digits that the product loses."""
    return np.transpose(np.linalg.qr(lines, mode="r"))


def first_guess(equations: NormalEquations) -> Reml:
    """Middling strengths, and for each column of a grouping a moment estimate of its variance."""
    design = equations.design
    layout = Layout(design)
    scale = equations.scale or equations.total / equations.residual_rows or 1.0
    variances = []
    sums = by_grouping(equations.sums, design.random.shapes)
    for own, grams in zip(sums, equations.level_grams, strict=True):
        information = np.einsum("aam->am", grams)
        excess = (own**2 / scale - information).sum(axis=1)
        variances.append(np.maximum(excess / (np.sum(information**2, axis=1) + 1e-300), 0.25))
    deviations = np.sqrt(np.concatenate([*variances, 1 / design.middling]))
    return Reml(equations, layout, np.arcsinh(deviations[layout.rows]) * layout.is_diagonal)


def nearest_maximum(start: Reml) -> Reml:
    point = newton(start, _TOLERANCE)[0]
    for _ in range(_MOST_RESTARTS):
        released = point.released()
        if released is None:
            break
        found = newton(released, _TOLERANCE)[0]
        if not found.loss < point.loss:
            break
        point = found
    return point


def highest_maximum(start: Reml) -> Reml:
    """REML can have several maxima, as when a weak direction holds a strong signal."""
    point = nearest_maximum(start)
    for _ in range(_MOST_RESTARTS):
        climbed = (nearest_maximum(rival) for rival in point.rivals())
        better = next((each for each in climbed if each.loss < point.loss - 1e-3), None)
        if better is None:
            break
        point = better
    return point
