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
    level_blocks,
)
from conformal_stats.core.learners.penalised.design import MixedDesign
from conformal_stats.matrices import weighted_gram

# Each dense coordinate is penalised by at least this share of its information, which keeps the
# equations solvable under separation, and where penalised terms repeat each other.
_LEAST_PENALTY = 1e-13
# The residuals keep this share of the sum of squares, so that an exact fit has finite variances.
_LEAST_RESIDUAL = 1e-11
_TINY = 1e-300


class Prior:
    """The map Λ, from a lower triangular `root` of the variances relative to the errors'.

    `root` has a block for each grouping, and then 1/√λ for each strength λ.
    """

    def __init__(self, design: MixedDesign, root: Floats) -> None:
        self.root = root
        self.shapes = design.random.shapes
        self.cut = design.random.size
        ends = np.cumsum([0] + [shape.columns for shape in self.shapes]).tolist()
        self.places = list(map(slice, ends, ends[1:]))
        self.strengths = np.arange(ends[-1], len(root))
        precisions = design.roughness / root.diagonal()[self.strengths, None] ** 2
        total = precisions.sum(axis=0)
        self.is_penalised = total > 0
        total[~self.is_penalised] = 1.0
        self.deviations = total**-0.5
        # Each strength's share in the precision of each dense coordinate.
        self.shares = precisions / total

    @property
    def blocks(self) -> list[Floats]:
        return [self.root[place, place] for place in self.places]

    def times(self, columns: Floats, *, transposed: bool = False) -> Floats:
        """Λ times some columns, or Λᵀ."""
        blocks = [block.T if transposed else block for block in self.blocks]
        return self._scaled(columns, blocks, self.deviations)

    def spherical(self, columns: Floats) -> Floats:
        """Λ⁻¹ times some columns."""
        return self._scaled(columns, list(map(np.linalg.inv, self.blocks)), 1 / self.deviations)

    def _scaled(self, columns: Floats, blocks: list[Floats], factors: Floats) -> Floats:
        pairs = zip(blocks, by_grouping(columns, self.shapes), strict=True)
        parts = [(block @ part.reshape(len(block), -1)).reshape(-1) for block, part in pairs]
        dense = factors[:, None] * columns[self.cut :]
        return np.concatenate([*parts, dense.ravel()]).reshape(columns.shape)

    def sparse(self) -> Any:
        """The part of Λ that acts on the random effects."""
        pairs = zip(self.blocks, self.shapes, strict=True)
        return from_level_blocks(
            [block[..., None] * np.ones(shape.levels) for block, shape in pairs]
        )

    def like_root(self, blocks: list[Floats], dense: Floats) -> Floats:
        """Lay out a block for each grouping, and the sums of a value for each dense coordinate."""
        whole = np.zeros_like(self.root)
        for place, block in zip(self.places, blocks, strict=True):
            whole[place, place] = block
        whole[self.strengths, self.strengths] = self.shares @ dense
        return whole

    def products(self, left: Floats, right: Floats) -> Floats:
        """The parts of `left @ right.T` that belong to each entry of the root."""
        dense = row_products(left[self.cut :], right[self.cut :])
        return self.like_root(gram_by_column(left, right, self.shapes), dense)


class NormalEquations:
    """The weighted regression of `target` on a design. A `scale` of None is to be estimated.

    The criterion gains the term `tilt @ b`, by which a GLM says how its weights would change.
    """

    def __init__(
        self, design: MixedDesign, weights: Floats, target: Floats, scale: float | None
    ) -> None:
        self.design = design
        self.scale = scale
        self.tilt = np.zeros(design.size)
        self.total = float(weights @ target**2)
        self.sums = design.sums(weights * target)
        self.residual_rows = max(int(np.count_nonzero(weights)) - design.free_rank, 1)
        self.gram = weighted_gram(design.z, weights)
        self.gram.flat[:: len(self.gram) + 1] *= 1 + _LEAST_PENALTY
        random = design.random
        self.cross = np.empty((0, len(self.gram)))
        if random.effects:
            weighted = random.weighted(weights)
            self.cross = weighted @ design.z
            self.random_gram = (weighted @ random.matrix).T

    @cached_property
    def level_grams(self) -> list[Floats]:
        """Each level's own part of ZᵀWZ, by grouping."""
        grams = []
        start = 0
        for shape in self.design.random.shapes:
            rest = self.random_gram[start:, start:] if start else self.random_gram
            grams.append(level_blocks(rest, shape))
            start += shape.size
        return grams

    def by_level(self, prior: Prior, grouping: int) -> ByLevel:
        """The factor of one grouping's own part of A."""
        block = prior.blocks[grouping]
        half = np.tensordot(block, self.level_grams[grouping], (0, 0))
        return ByLevel(block.T @ half + np.eye(len(block))[..., None])

    def random_factor(self, prior: Prior) -> Factor:
        from scipy import sparse

        random = self.design.random
        if len(random.effects) > 1:
            scaling = prior.sparse()
            matrix = scaling.T.tocsr() @ self.random_gram @ scaling + sparse.identity(random.size)
            return factorise(sparse.csr_array(matrix), random.shapes[: random.nested])
        return self.by_level(prior, 0) if random.effects else ByLevel(np.empty((0, 0, 0)))


class PenalisedSolution:
    """The solution u at one prior, which is `spherical`, and what REML asks of it."""

    def __init__(self, equations: NormalEquations, prior: Prior) -> None:
        self.equations = equations
        self.prior = prior
        random = equations.random_factor(prior)
        columns = prior.times(np.vstack([equations.cross, equations.gram]), transposed=True)
        columns *= prior.deviations
        coupling = random.forward(columns[: prior.cut])
        complement = columns[prior.cut :] - coupling.T @ coupling
        complement.flat[:: len(complement) + 1] += prior.is_penalised + _TINY
        self.dense = Dense(complement)
        self.factor = Partitioned(random, coupling, self.dense)

        sides = np.column_stack([equations.sums, equations.tilt])
        self._whitened = self.factor.forward(prior.times(sides, transposed=True))
        explained, tilt = self._whitened[:, 0] @ self._whitened
        squares = max(equations.total - explained, 0.0) + _LEAST_RESIDUAL * equations.total + _TINY
        self.scale = equations.scale or squares / equations.residual_rows
        misfit = (
            squares / self.scale if equations.scale else equations.residual_rows * np.log(squares)
        )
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
        return np.vstack([-self.factor.first.backward(self.factor.coupling @ root), root])

    @cached_property
    def dense_freedom(self) -> Floats:
        """The effective degrees of freedom of each dense coordinate."""
        return 1 - self.prior.is_penalised * np.einsum("ij,ij->j", self.dense.root, self.dense.root)

    @cached_property
    def level_freedom(self) -> list[Floats]:
        """For each grouping, I − Var(u) summed over its levels. Its trace is their freedom."""
        shapes = self.prior.shapes
        own = self.factor.first.inverse_sums(shapes)
        shared = gram_by_column(self.dense_root, self.dense_root, shapes)
        parts = zip(shapes, own, shared, strict=True)
        return [shape.levels * np.eye(shape.columns) - a - b for shape, a, b in parts]

    @cached_property
    def excess(self) -> Floats:
        """The criterion's derivative in the variances of u, laid out as the prior's root is.

        It is the degrees of freedom less the penalty, and so is 0 at a maximum of REML.
        """
        solved, tilted = np.hsplit(self._solved, 2)
        penalties = self.prior.products(solved, solved / self.scale - tilted)
        freedom = self.prior.like_root(self.level_freedom, self.dense_freedom)
        return freedom - (penalties + penalties.T) / 2

    def fitted_variances(self) -> Floats:
        """The variance of each row's fitted linear predictor, over the scale."""
        design = self.equations.design
        random = design.random
        effects, dense = np.split(self.prior.times(self.dense_root), [random.size])
        variances = np.empty(len(design.z))
        scaled = random.matrix @ self.prior.sparse() if random.effects else None
        for block in blocks(len(variances), len(dense)):
            whitened = design.z[block] @ dense
            own = 0.0
            if scaled is not None:
                whitened += random.matrix[block] @ effects
                own = self.factor.first.forms([scaled[block]])[0, 0]
            variances[block] = row_products(whitened, whitened) + own
        return variances
