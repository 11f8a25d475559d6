"""Cholesky factors L of the equations of random effects, in time linear in their levels.

A grouping with m levels and q columns has q·m equations: all levels of its first column, then all
of its second, and so on. Such a part is given by its `EffectsShape`. Sparse matrices are scipy's.

References
----------
Bates, Mächler, Bolker and Walker (2015), "Fitting linear mixed-effects models using lme4",
Journal of Statistical Software 67, section 3.6.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.blocks import blocks


class EffectsShape(NamedTuple):
    columns: int
    levels: int

    @property
    def size(self) -> int:
        return self.columns * self.levels


class CholeskyFactor(ABC):
    """The factor of a positive definite matrix A = L Lᵀ, which has `size` rows."""

    size: int
    log_determinant: float

    @abstractmethod
    def forward(self, columns: Floats) -> Floats:
        """L⁻¹ times some columns."""

    @abstractmethod
    def backward(self, columns: Floats) -> Floats:
        """L⁻ᵀ times some columns."""

    @abstractmethod
    def forms(self, lines: Sequence[Any]) -> Floats:
        """Entry (a, b, i) is uᵀA⁻¹v, for the rows i of the sparse matrices a and b."""

    @abstractmethod
    def inverse_sums(self, shapes: Sequence[EffectsShape]) -> list[Floats]:
        """For each grouping, the sum of its levels' q by q blocks of A⁻¹."""


class ByLevel(CholeskyFactor):
    """One grouping, whose `matrices` of q by q by m have a block for each level."""

    def __init__(self, matrices: Floats) -> None:
        width, _, count = matrices.shape
        self.size = width * count
        # Gauss's elimination turns [A, I] into [Lᵀ, L⁻¹], here for all levels at once.
        both = np.zeros((width, 2 * width, count))
        both[:, :width] = matrices
        for row in range(width):
            if not both[row, row].min() > 0:
                raise np.linalg.LinAlgError("A level's matrix is not positive definite.")
            both[row, width + row] = 1.0
            both[row] /= np.sqrt(both[row, row])
            for below in range(row + 1, width):
                both[below] -= both[row, below] * both[row]
        self.log_determinant = 2 * np.log(both.diagonal()).sum()
        self.roots = both[:, width:]

    @property
    def inverses(self) -> Floats:
        return np.einsum("kam,kbm->abm", self.roots, self.roots)

    @cached_property
    def sparse_root(self) -> Any:
        """L⁻¹ as a sparse matrix."""
        return from_level_blocks([self.roots])

    def _times(self, subscripts: str, columns: Floats) -> Floats:
        by_level = columns.reshape(*self.roots.shape[1:], columns.shape[1])
        return np.einsum(subscripts, self.roots, by_level).reshape(columns.shape)

    def forward(self, columns: Floats) -> Floats:
        return self._times("abm,bmc->amc", columns)

    def backward(self, columns: Floats) -> Floats:
        return self._times("bam,bmc->amc", columns)

    def forms(self, lines: Sequence[Any]) -> Floats:
        return _row_products([each @ self.sparse_root.T for each in lines])

    def inverse_sums(self, shapes: Sequence[EffectsShape]) -> list[Floats]:
        return [np.einsum("kam,kbm->ab", self.roots, self.roots)]


class Dense(CholeskyFactor):
    """A matrix that has no pattern. It is overwritten."""

    def __init__(self, matrix: Floats) -> None:
        from scipy.linalg.lapack import dpotrf

        self.size = len(matrix)
        self.lower, has_failed = dpotrf(matrix.T, lower=True, overwrite_a=True)
        if has_failed:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        self.log_determinant = 2 * np.log(self.lower.diagonal()).sum()

    @cached_property
    def root(self) -> Floats:
        """L⁻¹."""
        from scipy.linalg.lapack import dtrtri

        return dtrtri(self.lower, lower=True)[0] if self.size else self.lower

    def _solved(self, columns: Floats, *, transposed: bool) -> Floats:
        from scipy.linalg.lapack import dtrtrs

        return (
            dtrtrs(self.lower, columns, lower=True, trans=transposed)[0] if self.size else columns
        )

    def forward(self, columns: Floats) -> Floats:
        return self._solved(columns, transposed=False)

    def backward(self, columns: Floats) -> Floats:
        return self._solved(columns, transposed=True)

    def forms(self, lines: Sequence[Any]) -> Floats:
        found = np.empty((len(lines), len(lines), lines[0].shape[0]))
        for block in blocks(found.shape[2], self.size):
            whitened = np.array([each[block] @ self.root.T for each in lines])
            found[..., block] = np.einsum("aik,bik->abi", whitened, whitened)
        return found

    def inverse_sums(self, shapes: Sequence[EffectsShape]) -> list[Floats]:
        return gram_by_column(self.root.T, self.root.T, shapes)


class Partitioned(CholeskyFactor):
    """L = [[first, 0], [couplingᵀ, rest]], where `rest` factors the Schur complement.

    `forms` and `inverse_sums` need a first part that is `ByLevel`, and a sparse coupling.
    """

    def __init__(self, first: Any, coupling: Any, rest: CholeskyFactor) -> None:
        self.first = first
        self.coupling = coupling
        self.rest = rest
        self.size = first.size + rest.size
        self.log_determinant = first.log_determinant + rest.log_determinant

    def forward(self, columns: Floats) -> Floats:
        top = self.first.forward(columns[: self.first.size])
        bottom = self.rest.forward(columns[self.first.size :] - self.coupling.T @ top)
        return np.concatenate([top, bottom])

    def backward(self, columns: Floats) -> Floats:
        bottom = self.rest.backward(columns[self.first.size :])
        top = self.first.backward(columns[: self.first.size] - self.coupling @ bottom)
        return np.concatenate([top, bottom])

    def forms(self, lines: Sequence[Any]) -> Floats:
        cut = self.first.size
        tops = [each[:, :cut] @ self.first.sparse_root.T for each in lines]
        bottoms = [
            each[:, cut:] - top @ self.coupling for each, top in zip(lines, tops, strict=True)
        ]
        return _row_products(tops) + self.rest.forms(bottoms)

    def inverse_sums(self, shapes: Sequence[EffectsShape]) -> list[Floats]:
        count = shapes[0].levels
        slopes = (self.first.sparse_root.T @ self.coupling).tocsr()
        lines = [slopes[start : start + count] for start in range(0, self.first.size, count)]
        own = self.first.inverses + self.rest.forms(lines)
        return [own.sum(axis=2), *self.rest.inverse_sums(shapes[1:])]


def factorise(matrix: Any, shapes: Sequence[EffectsShape]) -> CholeskyFactor:
    """Eliminate the groupings of these `shapes` level by level, and treat any others as dense.

    Each of those groupings must be nested in the next, so that its levels stay apart.
    """
    if not shapes:
        return Dense(matrix.toarray())
    first = ByLevel(_level_blocks(matrix, shapes[0]))
    cut = first.size
    if cut == matrix.shape[0]:
        return first
    coupling = first.sparse_root @ matrix[:cut, cut:]
    complement = matrix[cut:, cut:] - coupling.T.tocsr() @ coupling
    return Partitioned(first, coupling, factorise(complement, shapes[1:]))


def _level_blocks(matrix: Any, shape: EffectsShape) -> Floats:
    """Each level's block, for the grouping with which a sparse matrix starts."""
    width, count = shape
    found = np.empty((width, width, count))
    for a, b in product(range(width), repeat=2):
        start = min(a, b) * count
        found[a, b] = matrix.diagonal(abs(a - b) * count)[start : start + count]
    return found


def from_level_blocks(groupings: Sequence[Floats]) -> Any:
    """A sparse matrix from each grouping's blocks, of q by q by m."""
    from scipy import sparse

    entries = []
    size = 0
    for matrices in groupings:
        width, _, count = matrices.shape
        places = size + np.arange(width * count).reshape(width, count)
        for a, b in product(range(width), repeat=2):
            if matrices[a, b].any():
                entries.append((matrices[a, b], places[a], places[b]))
        size += width * count
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((values, (rows, columns)), shape=(size, size))


def by_grouping(columns: Floats, shapes: Sequence[EffectsShape]) -> list[Floats]:
    """Cut out each grouping's rows, as an array of q by m by columns."""
    parts = []
    start = 0
    for shape in shapes:
        parts.append(columns[start : start + shape.size].reshape(*shape, *columns.shape[1:]))
        start += shape.size
    return parts


def gram_by_column(left: Floats, right: Floats, shapes: Sequence[EffectsShape]) -> list[Floats]:
    """For each grouping, the sum of its levels' q by q blocks of `left @ right.T`."""
    pairs = zip(by_grouping(left, shapes), by_grouping(right, shapes), strict=True)
    return [a.reshape(len(a), -1) @ b.reshape(len(b), -1).T for a, b in pairs]


def _row_products(matrices: Sequence[Any]) -> Floats:
    return np.array([[a.multiply(b).sum(axis=1) for b in matrices] for a in matrices])
