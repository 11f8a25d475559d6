"""Penalised least squares at given variances, with the REML criterion and its derivatives.

The coordinates are b = Λu, where u has a standard normal prior unless it is free. With C for the
design and W for the weights, u solves A u = ΛᵀCᵀW y, where A is ΛᵀCᵀWCΛ plus that prior's I.

References
----------
Bates, Mächler, Bolker and Walker (2015), "Fitting linear mixed-effects models using lme4",
Journal of Statistical Software 67, sections 3.2 to 3.4.
"""

from functools import cached_property
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, row_products
from conformal_stats.blocks import blocks
from conformal_stats.core.learners.penalised.cholesky import (
    ByLevel,
    Dense,
    Factor,
    Partitioned,
    by_grouping,
    factorise,
    from_level_blocks,
    gram_by_column,
)
from conformal_stats.core.learners.penalised.design import MixedDesign
from conformal_stats.matrices import weighted_gram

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

    def random_factor(self, prior: Prior) -> Factor:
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

    def fitted_variances(self) -> Floats:
        """The variance of each row's fitted linear predictor, over the scale."""
        whitened = self.equations.design.combine(self.prior.times(self.dense_root))
        variances = row_products(whitened, whitened)
        if len(self.random.effects) == 1:
            (effects,) = self.random.effects
            slopes = self.prior.blocks[0].T @ effects.slopes.T
            inverses = self.factor.first.inverses.take(effects.codes, axis=2)
            variances += np.sum(inverses * slopes * slopes[:, None], axis=(0, 1))
        elif self.random.effects:
            scaled = self.random.matrix @ self.prior.sparse()
            for block in blocks(*whitened.shape):
                variances[block] += self.factor.first.forms([scaled[block]])[0, 0]
        return variances
