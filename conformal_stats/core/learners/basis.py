"""An orthonormal basis for a design: the one cure for bad scaling and aliased columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.blocks import blocks

# R's tolerance, applied to a centred column so that a change of origin changes nothing.
ALIAS_TOLERANCE = 1e-7
# A column that varies by less than this share of its size varies by rounding alone.
_ROUNDING = 1e-14
# Cholesky squares the condition number, so it serves only tame designs.
_TAME_CONDITION = 300.0
# Sparse arithmetic pays for designs that are at least this large, and at most this full.
_FEW_COLUMNS = 20
_FEW_ROWS = 1000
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

    def whiten(self, x: Floats) -> Floats:
        """Return z."""
        z = np.empty((len(x), self.rank))
        for block in blocks(*x.shape):
            np.matmul(x[block] - self.centre, self.transform, out=z[block])
        return z

    def combine(self, x: Floats, coordinates: Floats) -> Floats:
        """Return z @ coordinates, without forming z."""
        slopes = self.transform @ coordinates
        values = np.empty(len(x))
        for block in blocks(*x.shape):
            np.matmul(x[block] - self.centre, slopes, out=values[block])
        return values

    def project(self, x: Floats, weighted_values: Floats) -> Floats:
        """Return the coordinates of the least squares fit to some values."""
        sums = np.zeros(x.shape[1])
        for block in blocks(*x.shape):
            sums += weighted_values[block] @ (x[block] - self.centre)
        return sums @ self.transform / self.total_weight

    def to_coefficients(self, origin: Floats | float = 0.0) -> Floats:
        """The matrix that turns coordinates into coefficients of the kept columns of x − origin."""
        matrix = self.transform.copy()
        matrix[:1] -= (self.centre - origin) @ self.transform
        return matrix[self.kept]


@dataclass(frozen=True, eq=False)
class SparseDesign:
    """A whitened design as the product of sparse `columns` and a small `transform`."""

    columns: Any
    transform: Floats

    def gram(self, weights: Floats) -> Floats:
        """Σ weight · z zᵀ."""
        gram = (self.columns.T @ self.columns.multiply(weights[:, None])).toarray()
        return self.transform.T @ gram @ self.transform


def sparse_design(basis: Basis, x: Floats) -> SparseDesign | None:
    """The sparse form of a whitened design, if it is large, mostly zeros and well conditioned."""
    if basis.rank < _FEW_COLUMNS or len(x) < _FEW_ROWS:
        return None
    is_nonzero = x[thinned(len(x), 1000)] != 0
    condition = np.linalg.norm(basis.transform * basis.spread[:, None])
    if is_nonzero.mean() > _SPARSE_SHARE or condition > _SPARSE_CONDITION:
        return None
    from scipy import sparse

    # Centring a column that is mostly zeros would fill it.
    origin = np.where(is_nonzero.mean(axis=0) > 0.5, basis.centre, 0.0)
    parts = [sparse.csr_array(x[block] - origin) for block in blocks(*x.shape)]
    columns = sparse.csr_array(sparse.vstack(parts))[:, basis.kept]
    return SparseDesign(columns, basis.to_coefficients(origin))


def find_basis(x: Floats, weights: Floats | None = None) -> Basis:
    """Whiten a design, dropping each column that earlier ones already span."""
    total = float(len(x) if weights is None else weights.sum())
    width = x.shape[1]
    centre = np.zeros(width)
    if width > 1 and (x[:, 0] == 1).all():
        sums = x[:, 1:].sum(axis=0) if weights is None else weights @ x[:, 1:]
        centre[1:] = sums / total

    def centred(block: slice) -> Floats:
        part = x[block] - centre
        return part if weights is None else part * np.sqrt(weights[block, None])

    gram = np.zeros((width, width))
    for block in blocks(len(x), width, "Factorising"):
        part = centred(block)
        gram += part.T @ part
    spread = np.sqrt(gram.diagonal() / total)
    kept = np.flatnonzero(spread > _ROUNDING * np.abs(centre))
    correlation = gram[kept][:, kept] / np.outer(spread[kept], spread[kept]) / total
    inverse = _cholesky_inverse(correlation)
    if inverse is None:
        from scipy.linalg import solve_triangular

        triangle: Any = np.zeros((0, len(kept)))
        step = max(8192, 8 * len(kept))
        for start in range(0, len(x), step):
            part = centred(slice(start, start + step))[:, kept] / (spread[kept] * np.sqrt(total))
            triangle = np.linalg.qr(np.vstack([triangle, part]), mode="r")
        noise = _ROUNDING * np.abs(centre[kept]) / spread[kept]
        triangle, independent = _drop_aliased(triangle, np.maximum(ALIAS_TOLERANCE, noise))
        kept = kept[independent]
        inverse = solve_triangular(triangle, np.eye(len(kept)))
    transform = np.zeros((width, len(kept)))
    transform[kept] = inverse / spread[kept, None]
    return Basis(centre=centre, transform=transform, kept=kept, spread=spread, total_weight=total)


def _cholesky_inverse(correlation: Floats) -> Floats | None:
    """The inverse of the upper Cholesky factor, if the design is tame."""
    try:
        inverse = np.linalg.inv(np.linalg.cholesky(correlation)).T
    except np.linalg.LinAlgError:
        return None
    return inverse if np.sum(inverse**2) <= _TAME_CONDITION**2 else None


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
