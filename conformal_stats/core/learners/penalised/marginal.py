"""The marginal likelihood of a GLM with random effects, with its exact gradient.

The linear predictor is η = offset + z c + ZΛu, where c holds the dense coordinates and the effects
u are independent N(0, φ). With D for the deviance, the likelihood is the integral

    L(c, Λ) = ∫ exp(−(D(η) + |u|²) / 2φ) du / (2πφ)^(m/2).

`Laplace` approximates it at the mode of u, and `Quadrature` computes it for one random intercept.
Smooths and ridge keep their penalties on c.

References
----------
Pinheiro and Bates (1995), "Approximations to the log-likelihood function in the nonlinear
mixed-effects model", Journal of Computational and Graphical Statistics 4.
Liu and Pierce (1994), "A note on Gauss-Hermite quadrature", Biometrika 81.
Cox and Reid (1987), "Parameter orthogonality and approximate conditional inference", Journal of
the Royal Statistical Society B 49.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.blocks import CELLS
from conformal_stats.core.learners.likelihood import Likelihood, mean_term
from conformal_stats.core.learners.penalised.cholesky import (
    ByLevel,
    CholeskyFactor,
    by_grouping,
    factorise,
)
from conformal_stats.core.learners.penalised.design import MixedDesign, RandomDesign
from conformal_stats.core.learners.penalised.reml import (
    NormalEquations,
    ParameterLayout,
    PenalisedSolution,
    Reml,
    Variances,
    nearest_maximum,
)
from conformal_stats.core.linalg.newton import Curvature
from conformal_stats.core.request import Grouping
from conformal_stats.core.rows import Rows
from conformal_stats.matrices import weighted_gram

# --------------------------------------------------------------------------------------------------
# The mode of the effects, given all else.

# Changes in a linear predictor. A step under the first needs no check, the search ends with one
# under the second, and none is over the third.
_SAFE_CHANGE = 0.1
_LEAST_CHANGE = 1e-9
_LARGEST_CHANGE = 5.0
# A factor is kept while each step is under this share of the one before.
_CONTRACTION = 0.1
_MOST_STEPS = 50


class Mode(NamedTuple):
    """The `effects` u that minimise D(η) + |u|², with that η."""

    effects: Floats
    eta: Floats


def _factor(random: RandomDesign, weights: Floats) -> CholeskyFactor:
    """That of A = ΛᵀZᵀWZΛ + I, for a design that is scaled by Λ."""
    if len(random.effects) == 1:
        (grams,) = random.level_grams(weights)
        return ByLevel(grams + np.eye(len(grams))[..., None])
    from scipy import sparse

    matrix = random.transposed @ random.matrix.multiply(weights[:, None])
    matrix = sparse.csr_array(matrix + sparse.identity(random.size))
    return factorise(matrix, random.shapes[: random.nested])


def _observed(
    problem: Likelihood, random: RandomDesign, eta: Floats
) -> tuple[Floats, CholeskyFactor]:
    """The observed weights and their factor, or Fisher's where that is not positive definite."""
    weights = problem.curvature(eta)
    try:
        return weights, _factor(random, weights)
    except np.linalg.LinAlgError:
        weights = problem.expected_curvature(eta)
        return weights, _factor(random, weights)


def _solve(factor: CholeskyFactor, values: Floats) -> Floats:
    return factor.backward(factor.forward(values[:, None]))[:, 0]


def _find_mode(problem: Likelihood, random: RandomDesign, fixed: Floats, near: Floats) -> Mode:
    """Newton's method, from the quadratic model about a linear predictor that is `near`."""

    def loss(effects: Floats, eta: Floats) -> float:
        return problem.deviance(eta) + effects @ effects

    weights, factor = _observed(problem, random, near)
    u = _solve(factor, random.transposed @ (problem.gradients(near) + weights * (near - fixed)))
    eta = fixed + random.matrix @ u
    previous = np.max(np.abs(eta - near) / problem.eta_scale(near))
    if not previous < _SAFE_CHANGE and not loss(u, eta) <= problem.deviance(fixed):
        u, eta = np.zeros(random.size), fixed
    unit = np.mean(problem.eta_scale(eta))
    is_stale = not previous < _SAFE_CHANGE
    for _ in range(_MOST_STEPS):
        if is_stale:
            factor = _observed(problem, random, eta)[1]
        step = _solve(factor, random.transposed @ problem.gradients(eta) - u)
        move = random.matrix @ step
        change = np.max(np.abs(move) / problem.eta_scale(eta))
        length = 1.0
        if change > _SAFE_CHANGE:
            length = min(1.0, _LARGEST_CHANGE / change)
            here = loss(u, eta)
            while length > 1e-6 and not loss(u + length * step, eta + length * move) <= here:
                length /= 2
        u, eta = u + length * step, eta + length * move
        if length <= 1e-6 or not np.abs(move).max() > _LEAST_CHANGE * unit:
            break
        is_stale = change > min(_SAFE_CHANGE, _CONTRACTION * previous)
        previous = change
    return Mode(u, eta)


# --------------------------------------------------------------------------------------------------
# The likelihood and its exact gradient, by Laplace's approximation or by quadrature.

_DIFFERENCE = 1e-4
_TINY = 1e-300
# The rules, by their number of nodes. One serves if the next changes −2 log L by under this much.
_NODES = (9, 25, 61, 151, 301)
_QUADRATURE_ERROR = 0.01
# The largest credible standard deviation of a row's effects, in logs or log odds.
_LARGEST_DEVIATION = 15.0


@cache
def _hermite(count: int) -> tuple[Floats, Floats]:
    """Nodes x, and the logs of weights that give ∫ f(x) dx / √(2π) for a nearly normal f."""
    from scipy.special import roots_hermitenorm

    nodes, weights = roots_hermitenorm(count)
    return nodes[:, None], (np.log(weights / weights.sum()) + nodes**2 / 2)[:, None]


def _shares(log_weights: Floats, losses: Floats) -> tuple[Floats, Floats]:
    """Each node's share in Σ weight · exp(−loss/2), and −2 log of that sum. NaN counts as ∞."""
    logs = log_weights - np.fmin(losses, np.inf) / 2
    highest = logs.max(axis=0)
    terms = np.exp(logs - highest)
    totals = terms.sum(axis=0)
    return terms / totals, -2 * (highest + np.log(totals))


@dataclass(eq=False)
class Laplace(Variances):
    """−2 log L = (D(η) + |u|²)/φ + log|A| at the mode, where A = ΛᵀZᵀWZΛ + I.

    The `parameters` are those of the variances, and then c. The strengths among them are held.
    A `held_scale` of None stands for the φ that is best at each point. With equations to be
    `restricted_by`, the loss gains the log determinant of their information on c, as REML's does.
    """

    problem: Likelihood
    design: MixedDesign
    layout: ParameterLayout
    parameters: Floats
    # A linear predictor from which to seek the mode.
    near: Floats
    held_scale: float | None
    restricted_by: NormalEquations | None = None

    steps_per_matrix = 20
    most_matrices = 4

    @classmethod
    def at(cls, problem: Likelihood, coordinates: Floats, reml: Reml, scale: float | None) -> Self:
        """Start from a design's coordinates, and the variances of a working model."""
        design = reml.design
        parameters = np.append(reml.parameters, coordinates[design.random.size :])
        near = problem.rows.plus_offset(design.combine(coordinates))
        return cls(problem, design, reml.layout, parameters, near, scale)

    def but(self, **changes: Any) -> Self:
        """Another point, which seeks its mode from this one's."""
        return replace(self, near=self.mode.eta, **changes)

    def moved(self, step: Floats) -> Self:
        return self.but(parameters=self.parameters + step)

    def restarted(self, layout: ParameterLayout, parameters: Floats) -> Self:
        return self.but(layout=layout, parameters=np.append(parameters, self.dense))

    @property
    def dense(self) -> Floats:
        return self.parameters[len(self.layout.rows) :]

    @cached_property
    def random(self) -> RandomDesign:
        return self.design.random.scaled(self.prior.blocks)

    @property
    def has_run_off(self) -> bool:
        """Whether the variances are so large that the levels must separate the responses."""
        variance = sum(np.vdot(each.slopes, each.slopes) for each in self.random.effects)
        deviation = np.sqrt(self.scale * variance / len(self.near))
        return not self.problem.family.has_power_link and bool(deviation > _LARGEST_DEVIATION)

    @cached_property
    def precisions(self) -> Floats:
        return self.design.is_penalised / self.prior.deviations**2

    @cached_property
    def mode(self) -> Mode:
        fixed = self.problem.rows.plus_offset(self.design.z @ self.dense)
        return _find_mode(self.problem, self.random, fixed, self.near)

    @cached_property
    def mode_gradients(self) -> Floats:
        return self.problem.gradients(self.mode.eta)

    @cached_property
    def _weights_at(self) -> Callable[[Floats], Floats]:
        """Fisher's weights, as in lme4, unless the response is an amount under the log link.

        There they hardly move with η, so that the approximation would miss the integrand's skew.
        """
        family = self.problem.family
        is_skewed = not family.discrete and family.link == "Log" and 1 <= family.power <= 2
        return self.problem.curvature if is_skewed else self.problem.expected_curvature

    @cached_property
    def weights(self) -> Floats:
        return self._weights_at(self.mode.eta)

    @cached_property
    def factor(self) -> CholeskyFactor:
        return _factor(self.random, self.weights)

    @cached_property
    def squares(self) -> float:
        """D(η) + |u|² at the mode."""
        u, eta = self.mode
        return self.problem.deviance(eta) + float(u @ u) + _TINY

    @cached_property
    def penalty(self) -> float:
        return float(self.precisions @ self.dense**2)

    @property
    def count(self) -> float:
        """The number of responses. As in R, weights are precisions only in the Gaussian family."""
        weights = self.problem.rows.weights
        is_each_one = weights is None or self.problem.family.power == 0
        return len(self.near) if is_each_one else weights.sum()  # type: ignore[union-attr]

    @cached_property
    def scale(self) -> float:
        return self.held_scale or (self.squares + self.penalty) / self.count

    @property
    def log_volume(self) -> float:
        """What integrating adds to the loss, beyond the integrand's own at the mode."""
        return self.factor.log_determinant

    @cached_property
    def _restriction(self) -> PenalisedSolution:
        assert self.restricted_by is not None
        return PenalisedSolution(self.restricted_by, self.prior)

    @cached_property
    def loss(self) -> float:
        try:
            if self.is_too_large or np.isinf(self.squares):
                return np.inf
            loss = (self.squares + self.penalty) / self.scale + self.log_volume
            if self.restricted_by is not None:
                loss += self._restriction.dense.log_determinant
        except np.linalg.LinAlgError:
            # Variances this large have drowned the equations in rounding.
            return np.inf
        return loss if self.held_scale else loss + self.count * np.log(self.scale)

    def log_likelihood(self, rows: Rows, y: Floats) -> float:
        """With all its constants, for the rows and responses as they were read."""
        u, eta = self.mode
        family = self.problem.family
        with np.errstate(all="ignore"):
            given_effects = family.log_likelihood(rows, y, family.mean(eta), self.squares)
        scale = self.held_scale or self.squares / self.count
        return float(given_effects - (u @ u / scale + self.log_volume) / 2)

    # The gradient. The volume depends on the weights, and so on η, with the derivative t. The mode
    # solves ΛᵀZᵀg = u, where g holds the rows' gradients, so it moves with c and Λ. With
    # s = A⁻¹ΛᵀZᵀt, the derivative of log L in the offsets is g/φ − (t − WZΛs)/2. That of the loss
    # in the variance of a level's u is I − A⁻¹ − u(u/φ − s)ᵀ, made symmetric.

    def expected(self, of: Callable[[Floats], Floats]) -> Floats:
        """Each row's value of a function of η, averaged as the integral averages it."""
        return of(self.mode.eta)

    @property
    def _mean_gradients(self) -> Floats:
        return self.mode_gradients

    @cached_property
    def volume_by_weight(self) -> Floats:
        """The derivative of the volume in each row's weight."""
        return self.random.row_variances(self.factor)

    @property
    def _loss_by_mode(self) -> Floats | float:
        """The derivative of the loss in the mode, at fixed weights."""
        return 0.0

    @cached_property
    def _through_mode(self) -> tuple[Floats, Floats]:
        """s, and t − WZΛs. Here A and W are the observed ones, by which the mode moves."""
        problem, random, eta = self.problem, self.random, self.mode.eta
        weights, factor = self.weights, self.factor
        if not (problem.family.is_canonical or problem.family.is_least_squares):
            weights, factor = _observed(problem, random, eta)
        tilt = self.volume_by_weight * problem.slopes_of(self._weights_at, eta)
        shift = _solve(factor, random.transposed @ tilt + self._loss_by_mode)
        return shift, tilt - weights * (random.matrix @ shift)

    @cached_property
    def row_gradients(self) -> Floats:
        """The derivative of log L in each row's offset."""
        return self._mean_gradients / self.scale - self._through_mode[1] / 2

    def _effect_products(self) -> list[Floats]:
        """For each level, what stands for E u uᵀ/φ beside its block of A⁻¹: q by q by m."""
        u = self.mode.effects
        pulled = by_grouping(u / self.scale - self._through_mode[0], self.random.shapes)
        products = [
            a[:, None] * b for a, b in zip(by_grouping(u, self.random.shapes), pulled, strict=True)
        ]
        return [(each + each.swapaxes(0, 1)) / 2 for each in products]

    @cached_property
    def _level_products(self) -> list[Floats]:
        products = self._effect_products()
        if self.restricted_by is not None:
            roots = by_grouping(self._restriction.dense_root, self.random.shapes)
            for each, root in zip(products, roots, strict=True):
                each += np.einsum("amk,bmk->abm", root, root)
        return products

    @cached_property
    def excess(self) -> Floats:
        shapes = self.random.shapes
        parts = zip(shapes, self.factor.inverse_sums(shapes), self._level_products, strict=True)
        levels = [shape.levels * np.eye(shape.columns) - a - b.sum(axis=2) for shape, a, b in parts]
        return self.prior.like_root(levels, np.zeros(len(self.dense)))

    def level_scores(self) -> Iterator[Floats]:
        """For each grouping, its levels' parts of the gradient in the variances."""
        from scipy import sparse

        random = self.random
        first, second = self.changes
        identity = sparse.csr_array(sparse.identity(random.size))
        positions = by_grouping(np.arange(random.size), random.shapes)
        parts = zip(random.places, positions, self._level_products, strict=True)
        for place, own, products in parts:
            moments = self.factor.forms([identity[each] for each in own]) + products
            moments -= np.eye(len(own))[..., None]
            yield np.einsum("ak,abm,bk->mk", first[place], moments, second[place])

    def posterior_mean(self, of: Callable[[Floats], Floats]) -> Floats:
        """Each row's mean of a function of η, given the responses.

        The row's own likelihood is taken exactly, and the rest of the integrand as normal.
        """
        nodes, logs = _hermite(_NODES[0])
        problem, random, eta = self.problem, self.random, self.mode.eta
        weights, factor = _observed(problem, random, eta)
        variances = random.row_variances(factor)
        # The skew of the other rows' likelihoods moves the centre of that normal law.
        skews = variances * problem.slopes_of(problem.curvature, eta)
        shift = skews * variances - random.matrix @ _solve(factor, random.transposed @ skews)
        moves = self.scale * shift / 2 + nodes * np.sqrt(self.scale * variances)
        etas = eta + moves
        losses = problem.deviances(etas) + moves * (2 * self.mode_gradients - weights * moves)
        shares, _ = _shares(logs - nodes**2 / 2, losses / self.scale)
        return np.sum(shares * of(etas), axis=0, where=shares > 0)

    def dispersion_score(self) -> float:
        """The derivative of log L in the negative binomial's α."""
        problem = self.problem
        family = problem.family
        alpha = family.dispersion
        terms = self.expected(
            lambda eta: mean_term(np.broadcast_to(problem.y, eta.shape), family.mean(eta), alpha)
        )
        score = problem.dispersion_score.count_total(alpha) + problem.rows.weighted(terms).sum()
        mean = family.mean(self.mode.eta)
        # Each row's weight and gradient fall with α at the rate μ/(1 + αμ).
        effects = self.volume_by_weight * self.weights
        effects += self.mode_gradients * (self.random.matrix @ self._through_mode[0])
        return float(score + effects @ (mean / (1 + alpha * mean)) / 2)

    @cached_property
    def gradient(self) -> Floats:
        if not np.isfinite(self.loss):
            return np.full(len(self.parameters), np.nan)
        dense = self.row_gradients @ self.design.z - self.precisions * self.dense / self.scale
        return np.append(self.variance_gradient, dense)

    def curvature(self) -> Curvature:
        """That of the working linear model. Newton's secants supply what it lacks."""
        from scipy.linalg.lapack import dpotrf

        z = self.design.z
        count = len(self.layout.rows)
        pulls = self.pulls(np.append(self.mode.effects, 0 * self.dense))[: self.random.size]
        sums = self.random.transposed @ (z * self.weights[:, None])
        whitened = self.factor.forward(np.hstack([pulls, sums]))
        taken = whitened.T @ whitened
        variances = (pulls.T @ pulls - taken[:count, :count]) / (2 * self.scale)
        held = self.layout.diagonal[self.prior.strengths]
        variances[held, held] = 1.0
        dense = weighted_gram(z, self.weights)
        floor = 1e-12 * dense.trace() + _TINY
        dense += np.diag(self.precisions + floor) - taken[count:, count:]
        factor = np.zeros(taken.shape)
        factor[:count, :count] = self.variance_factor(variances)
        factor[count:, count:] = dpotrf(dense / self.scale, lower=True)[0]
        return Curvature(factor, total=1.0)

    def observed_information(self, directions: Floats) -> tuple[Floats, Floats, Floats]:
        """φ times that on some directions of c, across them and the variances, and on those."""
        count = len(self.layout.rows)
        falls = []
        for step in _DIFFERENCE * np.eye(count, len(self.parameters)):
            falls.append((self.moved(-step).gradient - self.moved(step).gradient) / _DIFFERENCE / 2)
        on_variances, across = np.split(self.scale * np.transpose(falls), [count])
        dense = np.empty((directions.shape[1],) * 2)
        unit = np.mean(self.problem.eta_scale(self.mode.eta))
        for place, direction in enumerate(directions.T):
            length = min(np.sqrt(self.scale), unit / np.linalg.norm(direction)) * _DIFFERENCE
            fall = (
                self.gradient - self.moved(np.append(np.zeros(count), length * direction)).gradient
            )
            dense[place] = self.scale * fall[count:] @ directions / length
        return (dense + dense.T) / 2, directions.T @ across, (on_variances + on_variances.T) / 2

    def working_equations(self, tilt: Floats) -> NormalEquations:
        """The linear mixed model that has this fit's weights, and whose solution has its c."""
        gradients = self.scale * self.row_gradients
        fitted = self.design.z @ self.dense + self.random.matrix @ (
            self.random.transposed @ gradients
        )
        weights = self.problem.working_weights(self.mode.eta, gradients)
        return NormalEquations(self.design, weights, fitted + gradients / weights, tilt, self.scale)

    @cached_property
    def working(self) -> Reml:
        equations = self.working_equations(np.zeros(len(self.near)))
        return Reml(equations, self.layout, self.variance_parameters)

    @property
    def coordinates(self) -> Floats:
        """The design's own, with the effects at their mode."""
        spherical = np.append(self.mode.effects, self.dense / self.prior.deviations)
        return self.prior.times(spherical[:, None])[:, 0]

    def restricted(self) -> Self:
        """The same c, at the variances that allow for its estimation (Cox and Reid 1987)."""
        with np.errstate(all="ignore"):
            found = nearest_maximum(self.but(restricted_by=self.working.equations)).turned()
        return found.but(parameters=np.append(found.variance_parameters, self.dense))

    def refined(self) -> Self:
        """The same point under a better rule for the integral, if that is needed."""
        return self


def has_one_effect(groupings: Sequence[Grouping]) -> bool:
    """Whether the integral is a product of single ones, as under one random intercept."""
    return [each.columns.stop - each.columns.start for each in groupings] == [1]


@dataclass(eq=False)
class Quadrature(Laplace):
    """Each level has one effect. Its `nodes` lie about its mode, at multiples of √(φ/A).

    The gradient is that of the rule itself, whose nodes move. Arrays have a line for each node.
    """

    nodes: int = _NODES[0]

    @cached_property
    def _inverses(self) -> Floats:
        assert isinstance(self.factor, ByLevel)
        return self.factor.inverses[0, 0]

    @cached_property
    def _offsets(self) -> Floats:
        """Each level's nodes, less its mode."""
        return _hermite(self.nodes)[0] * np.sqrt(self.scale * self._inverses)

    def _etas(self) -> Iterator[tuple[slice, Floats]]:
        """Some nodes at a time, with the rows' linear predictors there."""
        (effects,) = self.random.effects
        # Several arrays of this size must share the cache.
        most = max(CELLS // 8 // len(self.near), 1)
        for start in range(0, self.nodes, most):
            some = slice(start, start + most)
            eta = self._offsets[some].take(effects.codes, axis=1)
            eta *= effects.slopes[:, 0]
            eta += self.mode.eta
            yield some, eta

    def _level_sums(self, values: Floats) -> Floats:
        codes = self.random.effects[0].codes
        return np.array([np.bincount(codes, line) for line in values])

    @cached_property
    def _posterior(self) -> tuple[Floats, float]:
        """The share of each node in its level's integral, and −2 log L but for the penalty."""
        with np.errstate(all="ignore"):
            losses = [self._level_sums(self.problem.deviances(eta)) for _, eta in self._etas()]
        squares = np.concatenate(losses) + (self.mode.effects + self._offsets) ** 2
        shares, by_level = _shares(_hermite(self.nodes)[1], squares / self.scale)
        return shares, self.factor.log_determinant + by_level.sum()

    @property
    def log_volume(self) -> float:
        return self._posterior[1] - self.squares / self.scale

    def _weighted(self, of: Callable[[Floats], Floats]) -> Iterator[Floats]:
        """A function of η times the nodes' shares. A node that has none may have no value."""
        codes = self.random.effects[0].codes
        for some, eta in self._etas():
            shares = self._posterior[0][some].take(codes, axis=1)
            with np.errstate(all="ignore"):
                values = shares * of(eta)
            yield np.where(shares > 0, values, 0.0)

    def expected(self, of: Callable[[Floats], Floats]) -> Floats:
        return sum(values.sum(axis=0) for values in self._weighted(of))  # type: ignore[return-value]

    posterior_mean = expected

    @cached_property
    def _gradients(self) -> tuple[Floats, Floats]:
        """Each row's mean gradient, and the slope of the log integrand times each node's share."""
        slopes = self.random.effects[0].slopes[:, 0]
        means = np.zeros(len(slopes))
        sums = []
        for values in self._weighted(self.problem.gradients):
            means += values.sum(axis=0)
            sums.append(self._level_sums(values * slopes))
        pulls = self._posterior[0] * (self.mode.effects + self._offsets)
        return means, (np.concatenate(sums) - pulls) / self.scale

    @property
    def _mean_gradients(self) -> Floats:
        return self._gradients[0]

    @cached_property
    def _dependence(self) -> Floats:
        """How far each level's integral follows the spacing of its nodes: 0 for an exact rule."""
        return 1 + np.sum(self._gradients[1] * self._offsets, axis=0)

    @cached_property
    def volume_by_weight(self) -> Floats:
        (effects,) = self.random.effects
        return (self._dependence * self._inverses)[effects.codes] * effects.slopes[:, 0] ** 2

    @property
    def _loss_by_mode(self) -> Floats:
        return -2 * self._gradients[1].sum(axis=0)

    def _effect_products(self) -> list[Floats]:
        u = self.mode.effects
        squares = np.sum(self._posterior[0] * (u + self._offsets) ** 2, axis=0) / self.scale
        products = squares - self._through_mode[0] * u + (self._dependence - 1) * self._inverses
        return [products[None, None]]

    def refined(self) -> Self:
        point = self
        for nodes in _NODES[_NODES.index(self.nodes) + 1 :]:
            finer = point.but(nodes=nodes)
            if abs(finer.loss - point.loss) < _QUADRATURE_ERROR:
                break
            point = finer
        return point
