"""Penalised least squares, and the variances that maximise its restricted likelihood."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, quadratic_forms, row_products
from conformal_stats.core.learners.penalised.cholesky import (
    ByLevel,
    CholeskyFactor,
    Dense,
    Partitioned,
    by_grouping,
    factorise,
    from_level_blocks,
    gram_by_column,
)
from conformal_stats.core.learners.penalised.design import MixedDesign
from conformal_stats.core.linalg.newton import Curvature, Point, newton
from conformal_stats.matrices import weighted_gram

# --------------------------------------------------------------------------------------------------
# The parameters of the variances. As lme4's θ do, they fill a lower triangular root.
#
# An entry on the diagonal is the sinh of its parameter, which is linear near a variance of 0 and
# logarithmic far from it. Those below it are their parameters times its cosh.


class ParameterLayout(NamedTuple):
    """The root is `axes` times a triangle that has a block for each term.

    Each strength λ counts as a term, whose root is 1/√λ. `rows` and `columns` place the parameters.
    `diagonal` lists those on the diagonal, and `wide_terms` the terms that have others.
    """

    wide_terms: list[slice]
    rows: Ints
    columns: Ints
    diagonal: Ints
    axes: Floats

    @classmethod
    def of(cls, design: MixedDesign) -> "ParameterLayout":
        wide_terms = []
        start = 0
        for effects in design.random.effects:
            for term in effects.grouping.terms.values():
                if term.stop - term.start > 1:
                    wide_terms.append(slice(start + term.start, start + term.stop))
            start += effects.shape.columns
        axes = np.eye(start + len(design.roughness))
        triangle = axes.copy()
        for term in wide_terms:
            triangle[term, term] = np.tri(term.stop - term.start)
        rows, columns = triangle.nonzero()
        return cls(wide_terms, rows, columns, np.flatnonzero(rows == columns), axes)

    def parameters(self, deviations: Floats) -> Floats:
        """Those that give independent effects along the axes, with these standard deviations."""
        return np.arcsinh(deviations[self.rows]) * (self.rows == self.columns)

    def root(self, parameters: Floats) -> Floats:
        diagonal = parameters[self.diagonal]
        triangle = np.zeros(self.axes.shape)
        triangle[self.rows, self.columns] = parameters
        triangle *= np.cosh(diagonal)
        triangle.flat[:: len(triangle) + 1] = np.sinh(diagonal)
        return self.axes @ triangle

    def slopes(self, parameters: Floats, root: Floats) -> Floats:
        """For each parameter, the derivative of the one column of the root that it moves."""
        diagonal = parameters[self.diagonal]
        slopes = self.axes.take(self.rows, axis=1) * np.cosh(diagonal)[self.columns]
        slopes[:, self.diagonal] += (root - self.axes * np.sinh(diagonal)) * np.tanh(diagonal)
        return slopes

    def principal(self, root: Floats) -> tuple[Floats, Floats]:
        """The axes along which the effects are independent, and their standard deviations."""
        axes = self.axes.copy()
        deviations = np.abs(root.diagonal())
        for term in self.wide_terms:
            axes[term, term], deviations[term], _ = np.linalg.svd(root[term, term])
        return axes, deviations

    def absolute(self, matrix: Floats) -> Floats:
        """Each term's block of a symmetric matrix, without the signs of its eigenvalues."""
        blocks = np.diag(np.abs(matrix.diagonal()))
        for term in self.wide_terms:
            values, vectors = np.linalg.eigh(matrix[term, term])
            blocks[term, term] = vectors * np.abs(values) @ vectors.T
        return blocks


# --------------------------------------------------------------------------------------------------
# Penalised least squares at given variances, with the REML criterion and its derivatives.
#
# The coordinates are b = Λu, where u has a standard normal prior unless it is free. With C for the
# design and W for the weights, u solves A u = ΛᵀCᵀW y, where A is ΛᵀCᵀWCΛ plus that prior's I.
#
# References
# ----------
# Bates, Mächler, Bolker and Walker (2015), "Fitting linear mixed-effects models using lme4",
# Journal of Statistical Software 67, sections 3.2 to 3.4.

# Each dense coordinate is penalised by at least this share of its information, which keeps the
# equations solvable under separation, and where penalised terms repeat each other.
_LEAST_PENALTY = 1e-13
# The residuals keep this share of the sum of squares, so that an exact fit has finite variances.
_LEAST_RESIDUAL = 1e-11
_TINY = 1e-300
# The two parts of `NormalEquations.columns`.
_SIDES = slice(None, 2)
_MATRIX = slice(2, None)


class Prior:
    """The map Λ, from the principal axes of the variances and the standard deviations along them.

    Those are relative to the errors'. Their `root` has a block for each grouping, and then 1/√λ
    for each strength λ.
    """

    def __init__(self, design: MixedDesign, axes: Floats, deviations: Floats) -> None:
        self.design = design
        self.root = axes * deviations
        self.inverse_root = (axes / deviations).T
        self.blocks = [self.root[place, place] for place in design.random.places]
        self.strengths = np.arange(len(axes) - len(design.roughness), len(axes))
        self._lambdas = deviations[self.strengths] ** -2
        self.deviations = (self._lambdas @ design.roughness + ~design.is_penalised) ** -0.5

    @cached_property
    def shares(self) -> Floats:
        """Each strength's share in the precision of each dense coordinate."""
        return self._lambdas[:, None] * self.design.roughness * self.deviations**2

    def times(self, columns: Floats, *, transposed: bool = False) -> Floats:
        """Λ times some columns, or Λᵀ."""
        return self._scaled(columns, self.root.T if transposed else self.root, self.deviations)

    def whitened(self, columns: Floats) -> Floats:
        """Λ⁻¹ times some columns, with 0 for the free coordinates."""
        return self._scaled(columns, self.inverse_root, self.design.is_penalised / self.deviations)

    def _scaled(self, columns: Floats, root: Floats, factors: Floats) -> Floats:
        random = self.design.random
        dense = factors[:, None] * columns[random.size :]
        if not random.effects:
            return dense
        parts = []
        for place, part in zip(random.places, by_grouping(columns, random.shapes), strict=True):
            parts.append((root[place, place] @ part.reshape(len(part), -1)).ravel())
        return np.concatenate([*parts, dense.ravel()]).reshape(columns.shape)

    def sparse(self) -> Any:
        """The part of Λ that acts on the random effects."""
        pairs = zip(self.blocks, self.design.random.shapes, strict=True)
        return from_level_blocks(
            [block[..., None] * np.ones(shape.levels) for block, shape in pairs]
        )

    def like_root(self, blocks: list[Floats], dense: Floats) -> Floats:
        """Lay out a block for each grouping, and the sums of a value for each dense coordinate."""
        whole = np.zeros(self.root.shape)
        for place, block in zip(self.design.random.places, blocks, strict=True):
            whole[place, place] = block
        whole[self.strengths, self.strengths] = self.shares @ dense
        return whole


class NormalEquations:
    """The weighted regression of `target` on a design. A `scale` of None is to be estimated.

    The criterion gains the sum of `tilt` times the fitted values, by which a GLM says how its
    weights would change.
    """

    def __init__(
        self,
        design: MixedDesign,
        weights: Floats,
        target: Floats,
        tilt: Floats,
        scale: float | None,
    ) -> None:
        self.design = design
        self.weights = weights
        self.scale = scale
        self.total = float(weights @ target**2)
        self.residual_rows = max(int(np.count_nonzero(weights)) - design.free_rank, 1)
        self.level_grams = design.random.level_grams(weights)
        gram = weighted_gram(design.z, weights)
        gram.flat[:: len(gram) + 1] *= 1 + _LEAST_PENALTY
        self.information = gram.diagonal()
        if design.random.effects:
            gram = np.vstack([design.random.transposed @ (design.z * weights[:, None]), gram])
        # The two right sides, and then the dense coordinates' columns of CᵀWC.
        self.columns = np.hstack([design.sums(np.array([weights * target, tilt]).T), gram])

    @cached_property
    def _random_gram(self) -> Any:
        random = self.design.random
        return (random.transposed @ random.matrix.multiply(self.weights[:, None])).tocsr()

    def by_level(self, prior: Prior, grouping: int) -> ByLevel:
        """The factor of one grouping's own part of A."""
        block = prior.blocks[grouping]
        grams = self.level_grams[grouping]
        half = (block.T @ grams.reshape(len(block), -1)).reshape(grams.shape)
        return ByLevel(block.T @ half + np.eye(len(block))[..., None])

    def random_factor(self, prior: Prior) -> CholeskyFactor:
        random = self.design.random
        if len(random.effects) == 1:
            return self.by_level(prior, 0)
        from scipy import sparse

        scaling = prior.sparse()
        matrix = scaling.T.tocsr() @ self._random_gram @ scaling + sparse.identity(random.size)
        return factorise(sparse.csr_array(matrix), random.shapes[: random.nested])


class PenalisedSolution:
    """The solution u at one prior, which is `spherical`, and what REML asks of it."""

    def __init__(self, equations: NormalEquations, prior: Prior) -> None:
        self.equations = equations
        self.prior = prior
        self.random = equations.design.random
        columns = prior.times(equations.columns, transposed=True)
        columns[:, _MATRIX] *= prior.deviations
        top, bottom = columns[: self.random.size], columns[self.random.size :]
        if self.random.effects:
            first = equations.random_factor(prior)
            top = first.forward(top)
            bottom -= top[:, _MATRIX].T @ top
        complement = bottom[:, _MATRIX]
        complement.flat[:: len(complement) + 1] += equations.design.is_penalised + _TINY
        self.dense = Dense(complement)
        self.factor: Any = (
            Partitioned(first, top[:, _MATRIX], self.dense) if len(top) else self.dense
        )

        self._whitened = np.concatenate([top[:, _SIDES], self.dense.forward(bottom[:, _SIDES])])
        explained, tilt = (self._whitened[:, 0] @ self._whitened).tolist()
        least = _LEAST_RESIDUAL * equations.total + _TINY
        self.squares = max(equations.total - explained, 0.0) + least
        self.scale = equations.scale or self.squares / equations.residual_rows
        if equations.scale is None:
            misfit = equations.residual_rows * np.log(self.squares)
        else:
            misfit = self.squares / self.scale
        # Minus twice the restricted log likelihood, but for a constant.
        self.criterion = float(misfit + self.factor.log_determinant + tilt)

    @cached_property
    def _solved(self) -> Floats:
        return self.factor.backward(self._whitened)

    @property
    def spherical(self) -> Floats:
        return self._solved[:, :1]

    @property
    def coordinates(self) -> Floats:
        return self.prior.times(self.spherical)[:, 0]

    @cached_property
    def dense_root(self) -> Floats:
        """The last columns of L⁻ᵀ. With the random effects' own factor, they make up A⁻¹."""
        root = self.dense.root.T
        if not self.random.effects:
            return root
        return np.concatenate([-self.factor.first.backward(self.factor.coupling @ root), root])

    @cached_property
    def dense_freedom(self) -> Floats:
        """The effective degrees of freedom of each dense coordinate."""
        root = self.dense.root.T
        return 1 - self.equations.design.is_penalised * row_products(root, root)

    @cached_property
    def level_freedom(self) -> list[Floats]:
        """For each grouping, I − Var(u) summed over its levels. Its trace is their freedom."""
        shapes = self.random.shapes
        if not shapes:
            return []
        own = self.factor.first.inverse_sums(shapes)
        shared = gram_by_column(self.dense_root, self.dense_root, shapes)
        parts = zip(shapes, own, shared, strict=True)
        return [shape.levels * np.eye(shape.columns) - a - b for shape, a, b in parts]

    @cached_property
    def excess(self) -> Floats:
        """The criterion's derivative in the variances of u, laid out as the prior's root is.

        It is the degrees of freedom less the penalty, and so is 0 at a maximum of REML.
        """
        solved, tilted = self._solved.T
        pulled = solved / self.scale - tilted
        penalties = gram_by_column(solved, pulled, self.random.shapes)
        levels = [a - (b + b.T) / 2 for a, b in zip(self.level_freedom, penalties, strict=True)]
        dense = self.dense_freedom - (solved * pulled)[self.random.size :]
        return self.prior.like_root(levels, dense)

    def dense_variances(self) -> Floats:
        """The part of `fitted_variances` that comes from the dense coordinates."""
        whitened = self.equations.design.combine(self.prior.times(self.dense_root))
        return row_products(whitened, whitened)

    def fitted_variances(self) -> Floats:
        """The variance of each row's fitted linear predictor, over the scale."""
        variances = self.dense_variances()
        if self.random.effects:
            variances += self.random.scaled(self.prior.blocks).row_variances(self.factor.first)
        return variances


# --------------------------------------------------------------------------------------------------
# The variances that maximise the restricted likelihood, by Newton's method.
#
# References
# ----------
# Gilmour, Thompson and Cullis (1995), "Average information REML", Biometrics 51.

# Added to each standard deviation in quadrature, so that the prior can always be inverted.
_LEAST_DEVIATION = 1e-5
# The search ends with a step of under this many standard errors.
_TOLERANCE = 1e-3
# A search that stalls within this multiple of its tolerance has done well enough.
_NEAR_ENOUGH = 30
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


class Variances(Point):
    """Minus twice a log likelihood, whose first parameters are those of the `layout`."""

    design: MixedDesign
    layout: ParameterLayout
    # Whether Newton's method has found it to be a maximum.
    has_converged = False
    can_separate = False
    shortest_step = 0.01

    @property
    @abstractmethod
    def excess(self) -> Floats:
        """The loss's derivative in the variances of u, laid out as the prior's root is."""

    @abstractmethod
    def restarted(self, layout: ParameterLayout, parameters: Floats) -> Self:
        """The same likelihood at other variances."""

    @property
    def tolerance(self) -> float:
        return _TOLERANCE

    @property
    def has_run_off(self) -> bool:
        """Whether it is on its way to a maximum at infinity, which is not worth seeking."""
        return False

    @property
    def variance_parameters(self) -> Floats:
        return self.parameters[: len(self.layout.rows)]

    def turned(self, deviations: Floats | None = None) -> Self:
        """Start again from the principal axes, where Newton's method does best."""
        axes, own = self.principal
        parameters = self.layout.parameters(own if deviations is None else deviations)
        return self.restarted(self.layout._replace(axes=axes), parameters)

    def with_deviation(self, axes: Mask | Ints | int, value: Floats | float) -> Self:
        """Change the standard deviation along some of the principal axes."""
        deviations = self.principal[1].copy()
        deviations[axes] = value
        return self.turned(deviations)

    @cached_property
    def root(self) -> Floats:
        return self.layout.root(self.variance_parameters)

    @property
    def is_too_large(self) -> bool:
        return not np.abs(self.root).max(initial=0) < _LARGEST_DEVIATION

    @cached_property
    def principal(self) -> tuple[Floats, Floats]:
        return self.layout.principal(self.root)

    @cached_property
    def prior(self) -> Prior:
        axes, deviations = self.principal
        return Prior(self.design, axes, np.hypot(deviations, _LEAST_DEVIATION))

    @cached_property
    def _rates(self) -> Floats:
        return self.layout.slopes(self.variance_parameters, self.root)

    @cached_property
    def changes(self) -> tuple[Floats, Floats]:
        """A column p and a column q for each parameter, which moves Var(u) by p qᵀ + q pᵀ."""
        inverse = self.prior.inverse_root
        return inverse @ self._rates, inverse @ self.root.take(self.layout.columns, axis=1)

    @cached_property
    def variance_gradient(self) -> Floats:
        first, second = self.changes
        return -np.einsum("ia,ia->a", first, self.excess @ second)

    @cached_property
    def _slopes(self) -> Floats:
        """The loss's derivative in the variances."""
        return self.prior.inverse_root.T @ self.excess @ self.prior.inverse_root

    def pulls(self, spherical: Floats) -> Floats:
        """Each parameter's change in Var(u) times u, as a column."""
        prior = self.prior
        first, second = self.changes
        random = prior.design.random
        by_level = by_grouping(spherical, random.shapes)
        pulls = []
        for place, effects in zip(random.places, by_level, strict=True):
            p = first[place]
            q = second[place]
            pulls.extend(p[:, None] * (effects.T @ q) + q[:, None] * (effects.T @ p))
        rates = 2 * first[prior.strengths] * second[prior.strengths]
        return np.concatenate([*pulls, spherical[random.size :, None] * (prior.shares.T @ rates)])

    def variance_factor(self, average_information: Floats) -> Floats:
        """Add the part of the Hessian that remains at a variance of 0, and factorise."""
        from scipy.linalg.lapack import dpotrf, dsyev

        layout = self.layout
        bending = self._rates.T @ layout.absolute(self._slopes) @ self._rates
        bending *= layout.columns[:, None] == layout.columns
        values, vectors, _ = dsyev(average_information + bending)
        # The data may say nothing of a variance.
        least = np.abs(self.variance_gradient @ vectors) / _LONGEST_STEP
        least += 1e-6 + 1e-14 * abs(values[-1])
        return dpotrf(vectors * np.maximum(values, least) @ vectors.T, lower=True)[0]

    def released(self) -> Self | None:
        """Where to go on from, if a variance is stuck at 0 but should grow."""
        axes, deviations = self.principal
        is_small = deviations < _RESTART / 10
        if not is_small.any():
            return None
        falling = (self.layout.absolute(self._slopes) - self._slopes) / 2
        is_stuck = is_small & (quadratic_forms(axes.T, falling) > 1e-2)
        return self.with_deviation(is_stuck, _RESTART) if is_stuck.any() else None

    def is_maximum(self) -> bool:
        """Whether Newton's step from here is a small share of a standard error."""
        if not self.has_converged and np.isfinite(self.loss):
            step = np.linalg.solve(self.curvature().factor, self.gradient)
            return bool(np.linalg.norm(step) < _NEAR_ENOUGH * self.tolerance)
        return self.has_converged


class Reml(Variances):
    """The REML criterion of some equations, at some parameters."""

    steps_per_matrix = 2
    most_matrices = 8

    def __init__(
        self, equations: NormalEquations, layout: ParameterLayout, parameters: Floats
    ) -> None:
        self.equations = equations
        self.design = equations.design
        self.layout = layout
        self.parameters = parameters

    def moved(self, step: Floats) -> Self:
        return self.restarted(self.layout, self.parameters + step)

    def restarted(self, layout: ParameterLayout, parameters: Floats) -> Self:
        return type(self)(self.equations, layout, parameters)

    @cached_property
    def solution(self) -> PenalisedSolution:
        return PenalisedSolution(self.equations, self.prior)

    @property
    def excess(self) -> Floats:
        return self.solution.excess

    @property
    def tolerance(self) -> float:
        # In an exact fit, rounding hides what a small step gains.
        return _TOLERANCE + np.sqrt(1e-15 * self.equations.total / self.solution.scale)

    @cached_property
    def loss(self) -> float:
        try:
            return np.inf if self.is_too_large else self.solution.criterion
        except np.linalg.LinAlgError:
            # Variances this large have drowned the equations in rounding.
            return np.inf

    @property
    def gradient(self) -> Floats:
        if not np.isfinite(self.loss):
            return np.full(len(self.parameters), np.nan)
        return self.variance_gradient

    def curvature(self) -> Curvature:
        solution = self.solution
        pulls = self.pulls(solution.spherical[:, 0])
        whitened = solution.factor.forward(pulls)
        matrix = (pulls.T @ pulls - whitened.T @ whitened) / (2 * solution.scale)
        if self.equations.scale is None:
            with_scale = solution.spherical[:, 0] @ pulls / solution.scale
            matrix -= np.outer(with_scale, with_scale) / (2 * self.equations.residual_rows)
        return Curvature(self.variance_factor(matrix), total=1.0)


V = TypeVar("V", bound=Variances)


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


def nearest_maximum(start: V, *, one_step: bool = False) -> V:
    """Climb from a point, and release any variance that is stuck at 0."""
    best = start
    for restart in range(_MOST_RESTARTS):
        found, converged = newton(start, np.inf if one_step else start.tolerance)
        found.has_converged = converged and not one_step
        if restart and not found.loss < best.loss:
            break
        has_gained = found.loss < best.loss - _NO_GAIN
        best = found
        if best.has_run_off:
            break
        following = best.released() if converged else best.turned()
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
