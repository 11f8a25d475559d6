"""An orthonormal basis for a design, and the leverage of its rows and groups of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Ints, Picks, thinned
from conformal_stats.blocks import blocks, members
from conformal_stats.matrices import Matrix, SparseMatrix, each_column, lengths_of_rows

# --------------------------------------------------------------------------------------------------
# An orthonormal basis for a design: the one cure for bad scaling and aliased columns.

# R's tolerance, applied to a centred column so that a change of origin changes nothing.
ALIAS_TOLERANCE = 1e-7
# A column that varies by less than this share of its size varies by rounding alone.
CONSTANT_WITHIN = 1e-14
# Cholesky squares the condition number, so it serves only tame designs.
_TAME_CONDITION = 300.0
# Sparse arithmetic pays for designs that are at least this large, and at most this full.
_FEW_COLUMNS = 28
_FEW_CELLS = 200_000
_SPARSE_SHARE = 0.15
_SPARSE_CONDITION = 3000.0


@dataclass(frozen=True, eq=False)
class Basis:
    """The map z = (x − centre) @ transform, under which the weighted mean of z zᵀ is I.

    `kept` are the columns that are not aliased with earlier ones; the other rows of
    `transform` are zero. `spread` is each centred column's root mean square.
    """

    centre: Floats
    transform: Floats
    kept: Ints
    spread: Floats
    total_weight: float

    @property
    def rank(self) -> int:
        return len(self.kept)

    @property
    def _origin(self) -> Floats:
        return _sparse_origin(self.centre, self.spread)

    def whiten(self, x: Matrix) -> Floats:
        """Return z."""
        return self._centred_times(x, self.transform)

    def combine(self, x: Matrix, coordinates: Floats) -> Floats:
        """Return z @ coordinates, without forming z."""
        return self._centred_times(x, self.transform @ coordinates)

    def _centred_times(self, x: Matrix, slopes: Floats) -> Floats:
        if isinstance(x, SparseMatrix):
            values = x.minus_row(self._origin).columns @ slopes
            values -= (self.centre - self._origin) @ slopes
            return values
        values = np.empty((len(x), *slopes.shape[1:]))
        for block in blocks(*x.shape):
            np.matmul(x[block] - self.centre, slopes, out=values[block])
        return values

    def leverages(self, z: Matrix, weights: Floats | None = None) -> Floats:
        """The diagonal of the hat matrix, for rows that are already whitened."""
        leverages = lengths_of_rows(z) ** 2 / self.total_weight
        return leverages if weights is None else leverages * weights

    def project(self, x: Matrix, weighted_values: Floats) -> Floats:
        """Return the coordinates of the least squares fit to some values."""
        if isinstance(x, SparseMatrix):
            sums = weighted_values @ x.minus_row(self._origin)
            sums -= weighted_values.sum() * (self.centre - self._origin)
        else:
            sums = np.zeros(x.shape[1])
            for block in blocks(*x.shape):
                sums += weighted_values[block] @ (x[block] - self.centre)
        return sums @ self.transform / self.total_weight

    def cheapest_z(self, x: Matrix) -> Matrix:
        """Return the fitted rows' z: in sparse form if x is mostly zeros and well conditioned."""
        if self.rank < _FEW_COLUMNS or len(x) * self.rank < _FEW_CELLS:
            return self.whiten(x)
        if np.linalg.norm(self.transform * self.spread[:, None]) > _SPARSE_CONDITION:
            return self.whiten(x)
        if not isinstance(x, SparseMatrix):
            if np.mean(x[thinned(len(x), 1000)] != 0) > _SPARSE_SHARE:
                return self.whiten(x)
            x = SparseMatrix.of(x)
        columns = x.minus_row(self._origin).columns[:, self.kept]
        return SparseMatrix(columns, self.to_coefficients(self._origin))

    def to_coefficients(self, origin: Floats | float = 0.0) -> Floats:
        """The matrix that turns coordinates into coefficients of the kept columns of x − origin."""
        matrix = self.transform.copy()
        matrix[:1] -= (self.centre - origin) @ self.transform
        return matrix[self.kept]


def _sparse_origin(centre: Floats, spread: Floats) -> Floats:
    """The part of the centre that must be subtracted before any product, or digits are lost.

    The other columns, which include all that are mostly zeros, can stay sparse.
    """
    return np.where(np.abs(centre) > spread, centre, 0.0)


def find_basis(x: Matrix, weights: Floats | None = None) -> Basis:
    """Whiten a design, dropping each column that earlier ones already span."""
    total = float(len(x) if weights is None else weights.sum())
    width = x.shape[1]
    centre = np.zeros(width)
    if width > 1 and (next(each_column(x)) == 1).all():
        centre[1:] = _column_sums(x, weights)[1:] / total

    def centred(block: slice) -> Floats:
        part = x[block] - centre
        return part if weights is None else part * np.sqrt(weights[block, None])

    if isinstance(x, SparseMatrix):
        gram = _sparse_gram(x, centre, np.ones(len(x)) if weights is None else weights)
    else:
        gram = np.zeros((width, width))
        for block in blocks(len(x), width, "Factorising"):
            part = centred(block)
            gram += part.T @ part
    spread = np.sqrt(gram.diagonal() / total)
    kept = np.flatnonzero(spread > CONSTANT_WITHIN * np.abs(centre))
    correlation = gram[kept][:, kept] / np.outer(spread[kept], spread[kept]) / total
    inverse = _cholesky_inverse(correlation)
    if inverse is None:
        triangle: Any = np.zeros((0, len(kept)))
        step = max(8192, 8 * len(kept))
        for start in range(0, len(x), step):
            part = centred(slice(start, start + step))[:, kept] / (spread[kept] * np.sqrt(total))
            triangle = np.linalg.qr(np.vstack([triangle, part]), mode="r")
        noise = CONSTANT_WITHIN * np.abs(centre[kept]) / spread[kept]
        triangle, independent = _drop_aliased(triangle, np.maximum(ALIAS_TOLERANCE, noise))
        kept = kept[independent]
        inverse = np.linalg.inv(triangle)
    transform = np.zeros((width, len(kept)))
    transform[kept] = inverse / spread[kept, None]
    return Basis(centre=centre, transform=transform, kept=kept, spread=spread, total_weight=total)


def _column_sums(x: Matrix, weights: Floats | None) -> Floats:
    if weights is not None:
        return weights @ x
    return x.columns.sum(axis=0) if isinstance(x, SparseMatrix) else x.sum(axis=0)


def _sparse_gram(x: SparseMatrix, centre: Floats, weights: Floats) -> Floats:
    """The weighted sums of squares and products about the centre."""
    total = weights.sum()
    variances = weights @ x.columns.power(2) / total - centre**2
    origin = _sparse_origin(centre, np.sqrt(np.maximum(variances, 0.0)))
    shifted = x.minus_row(origin)
    rest = centre - origin
    cross = np.outer(weights @ shifted, rest)
    return shifted.column_gram(weights).toarray() - cross - cross.T + total * np.outer(rest, rest)


def _cholesky_inverse(correlation: Floats) -> Floats | None:
    """The inverse of the upper Cholesky factor, if the design is tame."""
    try:
        inverse = np.linalg.inv(np.linalg.cholesky(correlation)).T
    except np.linalg.LinAlgError:
        return None
    return inverse if np.vdot(inverse, inverse) <= _TAME_CONDITION**2 else None


def _drop_aliased(triangle: Floats, tolerances: Floats) -> tuple[Floats, list[int]]:
    """Delete aliased columns from a QR factor, from left to right, and list those that stay."""
    from scipy.linalg import qr_delete

    independent = list(range(triangle.shape[1]))
    position = 0
    rotation = np.eye(len(triangle), order="F")
    while position < min(triangle.shape):
        if abs(triangle[position, position]) > tolerances[independent[position]]:
            position += 1
            continue
        rotation, triangle = qr_delete(
            rotation, triangle, position, which="col", overwrite_qr=True, check_finite=False
        )
        del independent[position]
    return triangle[:position, :position], independent[:position]


# --------------------------------------------------------------------------------------------------
# Groups of rows that are left out together, and what each takes from the information matrix.

# Closer to 1 than this, a leverage has lost too many digits to divide by its complement.
NEAR_ONE = 1e-4


class Groups:
    """Rows in groups, by their `numbers`. Without numbers, each row is a group.

    `codes` numbers the groups afresh, from 0 and in the same order.
    """

    def __init__(self, numbers: Ints | None, rows: int) -> None:
        self.are_rows = numbers is None
        if numbers is None:
            self.codes = self._order = self._starts = np.arange(rows)
            self.sizes = np.ones(rows, np.intp)
        else:
            parts = [inside for _, inside in members(numbers)]
            self.sizes = np.array([len(inside) for inside in parts])
            self._order = np.concatenate(parts)
            self._starts = np.cumsum(self.sizes) - self.sizes
            self.codes = np.empty(rows, np.intp)
            self.codes[self._order] = np.repeat(np.arange(len(parts)), self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def rows_of(self, group: int) -> Ints:
        start = self._starts[group]
        return self._order[start : start + self.sizes[group]]

    def batches(self, chosen: Ints, columns: int, width: int = 0) -> Iterator[tuple[Ints, Ints]]:
        """Yield groups of equal size, and their rows as a matrix with one line per group.

        A batch fits the cache, if each row takes `columns` cells and each group `width` more.
        """
        for size, positions in members(self.sizes[chosen]):
            for block in blocks(len(positions), size * columns + width, "Leaving out rows"):
                groups = chosen[positions[block]]
                yield groups, self._order[self._starts[groups, None] + np.arange(size)]


def along(z: Floats, vectors: Floats) -> Floats:
    """For each group, the products of its rows of z with its own vector."""
    return np.einsum("grc,gc->gr", z, vectors)


def summed(z: Floats, weights: Floats) -> Floats:
    """For each group, the weighted sum of its rows of z."""
    return np.einsum("grc,gr->gc", z, weights)


@dataclass(frozen=True, eq=False)
class Downdate:
    """For each group of a batch, the inverse of I − Σ weight · z zᵀ over its rows.

    That inverse is I + Σ gain · d dᵀ, over the group's `directions` d. Its `leverages` are the
    eigenvalues of its block of the hat matrix, in rising order. Each 1 among them is a rank lost.
    """

    leverages: Floats
    directions: Floats
    gains: Floats

    @classmethod
    def of(cls, z: Floats, weights: Floats, ranks_lost: Ints | None = None) -> "Downdate":
        """`z` is groups by rows by columns. The directions of `ranks_lost` are left as they are."""
        _, size, columns = z.shape
        if size == 1:
            directions = z
            leverages = weights * np.einsum("grc,grc->gr", z, z)
            scales = weights
        else:
            rooted = z * np.sqrt(weights)[:, :, None]
            # Solve in the smaller of the two dimensions.
            if size <= columns:
                leverages, vectors = np.linalg.eigh(rooted @ rooted.swapaxes(1, 2))
                directions = vectors.swapaxes(1, 2) @ rooted
                scales = np.ones_like(leverages)
            else:
                leverages, vectors = np.linalg.eigh(rooted.swapaxes(1, 2) @ rooted)
                directions = vectors.swapaxes(1, 2)
                scales = leverages
        if ranks_lost is not None and ranks_lost.any():
            is_lost = np.arange(leverages.shape[1])[::-1] < ranks_lost[:, None]
            leverages = np.where(is_lost, 0.0, leverages)
            scales = np.where(is_lost, 0.0, scales)
        return cls(leverages, directions, scales / np.maximum(1 - leverages, 1e-16))

    def solve(self, vectors: Floats) -> Floats:
        return vectors + summed(self.directions, self.gains * along(self.directions, vectors))

    @property
    def magnification(self) -> Floats:
        """The most by which `solve` lengthens a vector."""
        return 1 / np.maximum(1 - self.leverages.max(axis=1, initial=0), 1e-16)

    def take(self, picks: Picks) -> "Downdate":
        return Downdate(self.leverages[picks], self.directions[picks], self.gains[picks])
