"""Tall matrices that are held either as arrays or, if they are mostly zeros, in sparse form.

Both forms have a `shape`, multiply by vectors on either side, and give arrays for `matrix[rows]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks, row_lengths, row_products
from conformal_stats.blocks import blocks

# A sparse product beats a dense one for a matrix at least this wide, and at most this full.
_FEW_COLUMNS = 150
_SPARSE_SHARE = 0.03


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Sparse `columns`, in scipy's row format, times a small `transform` if there is one."""

    columns: Any
    transform: Any = None

    # With this, numpy leaves `array @ matrix` to `__rmatmul__`.
    __array_ufunc__ = None

    @classmethod
    def of(cls, x: Floats) -> "SparseMatrix":
        from scipy import sparse

        parts = [sparse.csr_array(x[block]) for block in blocks(*x.shape)]
        return cls(sparse.csr_array(sparse.vstack(parts)))

    @property
    def shape(self) -> tuple[int, int]:
        last = self.columns if self.transform is None else self.transform
        return self.columns.shape[0], last.shape[1]

    def __len__(self) -> int:
        return self.columns.shape[0]

    def __getitem__(self, picks: Picks) -> Floats:
        return _dense(self.from_columns(self.columns[picks]))

    def __matmul__(self, vector: Floats) -> Floats:
        return self.columns @ self.to_columns(vector)

    def __rmatmul__(self, weights: Floats) -> Floats:
        return self.from_columns(weights @ self.columns)

    def to_columns(self, coefficients: Floats) -> Floats:
        """Turn each line of coefficients into those of `columns`."""
        return coefficients if self.transform is None else coefficients @ self.transform.T

    def from_columns(self, sums: Floats) -> Floats:
        """Turn each weighted sum of the rows of `columns` into that of the matrix."""
        return sums if self.transform is None else sums @ self.transform

    def subset(self, picks: Picks) -> "SparseMatrix":
        """Some rows, still in sparse form."""
        return replace(self, columns=self.columns[picks])

    def column_gram(self, weights: Floats) -> Any:
        """The weighted sums of squares and products of `columns`, which are sparse too."""
        return self.columns.T @ self.columns.multiply(weights[:, None])

    def gram(self, weights: Floats) -> Floats:
        """The weighted sums of squares and products."""
        half = self.from_columns(self.column_gram(weights))
        return _dense(self.from_columns(half.T))

    def minus_row(self, origin: Floats) -> "SparseMatrix":
        """Subtract a row from every row of `columns`. That fills those in which it is not 0."""
        from scipy import sparse

        if not origin.any():
            return self
        ones = sparse.csr_array(np.ones((len(self), 1)))
        return replace(self, columns=self.columns - ones @ sparse.csr_array(origin[None]))


Matrix: TypeAlias = Floats | SparseMatrix


def as_array(matrix: Matrix) -> Floats:
    """A matrix of either form as an array."""
    if not isinstance(matrix, SparseMatrix):
        return matrix
    if matrix.transform is None:
        # A design is kept column by column.
        return matrix.columns.toarray(order="F")
    return matrix[EVERY_ROW]


def _dense(product: Any) -> Floats:
    return product if isinstance(product, np.ndarray) else product.toarray()


def column_products(first: Any, second: Any) -> Any:
    """All products of a column of each of scipy's matrices. The first's changes fastest."""
    from scipy import sparse

    rows, width = first.shape
    entries = first.tocoo()
    # For each entry of the first matrix, the row of the second that it multiplies.
    partners = second[entries.row].tocoo()
    entry = partners.row
    products = entries.data[entry] * partners.data
    places = entries.row[entry], entries.col[entry] + width * partners.col
    return sparse.csr_array((products, places), shape=(rows, width * second.shape[1]))


def sparse_if_faster(matrix: Floats) -> Any:
    """A square matrix in the form by which it is fastest to multiply: scipy's, or as it is."""
    if len(matrix) < _FEW_COLUMNS or np.count_nonzero(matrix) > _SPARSE_SHARE * matrix.size:
        return matrix
    from scipy import sparse

    return sparse.csr_array(matrix)


def rows_at(matrix: Matrix, positions: Ints) -> Floats:
    """Put a row of the matrix in the place of each of an array of positions."""
    if isinstance(matrix, SparseMatrix):
        return matrix[positions.ravel()].reshape(*positions.shape, matrix.shape[1])
    return matrix.take(positions, axis=0)


def columns_at(matrix: Matrix, positions: Ints) -> Matrix:
    """Some columns of a matrix that has no transform, in the same form."""
    if isinstance(matrix, SparseMatrix):
        return SparseMatrix(matrix.columns[:, positions])
    return matrix[:, positions]


def each_column(matrix: Matrix) -> Iterator[Floats]:
    """Yield the columns of a matrix that has no transform. A vector is one column."""
    if not isinstance(matrix, SparseMatrix):
        yield from np.atleast_2d(matrix.T)
        return
    lines = matrix.columns.T.tocsr()
    for start, stop in zip(lines.indptr[:-1], lines.indptr[1:], strict=True):
        column = np.zeros(len(matrix))
        column[lines.indices[start:stop]] = lines.data[start:stop]
        yield column


def lengths_of_rows(matrix: Matrix) -> Floats:
    """The Euclidean length of each row."""
    if isinstance(matrix, SparseMatrix):
        return np.concatenate([row_lengths(matrix[block]) for block in blocks(*matrix.shape)])
    return row_lengths(matrix)


def products_with_rows(matrix: Matrix, vectors: Floats) -> Floats:
    """The products of some vectors with every row, as a line for each vector."""
    if isinstance(matrix, SparseMatrix):
        return np.ascontiguousarray(matrix.to_columns(vectors) @ matrix.columns.T)
    return vectors @ matrix.T


def paired_products(matrix: Matrix, vectors: Floats, picks: Ints) -> Floats:
    """The product of each row i with the vector `picks[i]`."""
    products = np.empty(len(matrix))
    for block in blocks(*matrix.shape):
        products[block] = row_products(matrix[block], vectors.take(picks[block], axis=0))
    return products


def weighted_gram(z: Matrix, weights: Floats) -> Floats:
    """Σ weight · z zᵀ."""
    if isinstance(z, SparseMatrix):
        return z.gram(weights)
    gram = np.zeros((z.shape[1], z.shape[1]))
    has_roots = weights.min(initial=0) >= 0
    for block in blocks(*z.shape):
        if has_roots:
            # A matrix times its own transpose takes half the work.
            rooted = z[block] * np.sqrt(weights[block, None])
            gram += rooted.T @ rooted
        else:
            gram += (z[block] * weights[block, None]).T @ z[block]
    return gram
