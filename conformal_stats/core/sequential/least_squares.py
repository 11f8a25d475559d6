"""Least squares on the first so many rows, for many such numbers at once."""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Ints, row_products
from conformal_stats.blocks import blocks
from conformal_stats.core.linalg.basis import ALIAS_TOLERANCE, Basis, find_basis

# Rows are added this many at a time.
_BLOCK_ROWS = 96
# A basis serves until new rows hold this many times the information that it was found on.
_MOST_GROWTH = 1e3


@dataclass(frozen=True, eq=False)
class CoefficientPath:
    """One row of coefficients for each fit. They apply to x − `centre`."""

    centre: Floats
    coefficients: Floats

    def predict(self, fits: Ints, x: Floats, positions: Ints) -> Floats:
        """The value of each of some fits at the row of x that is paired with it."""
        values = np.empty(len(fits))
        for block in blocks(len(fits), x.shape[1]):
            centred = x[positions[block]] - self.centre
            values[block] = row_products(centred, self.coefficients[fits[block]])
        return values


def least_squares_path(
    x: Floats, y: Floats, weights: Floats | None, sizes: Ints
) -> CoefficientPath:
    """Fit the first `size` rows, for each of some increasing sizes.

    A fit is made afresh whenever the rows have doubled, or a column stops being aliased. Those
    in between are updates of it. No fit reads a later response, not even in its rounding.
    """
    centre = np.zeros(x.shape[1])
    if len(sizes) and x.shape[1] > 1 and (x[:, 0] == 1).all():
        centre[1:] = x[0, 1:]
    weights = np.ones(len(y)) if weights is None else weights
    coefficients = np.zeros((len(sizes), x.shape[1]))
    first = 0
    while first < len(sizes):
        size = sizes[first]
        basis = find_basis(x[:size], weights[:size])
        stop = min(2 * size, sizes[-1])
        z = basis.whiten(x[:stop])
        stop = size + _rows_served(basis, x[:stop], z, weights[:stop], size)
        last = sizes.searchsorted(stop, side="right")
        coordinates = _updates(z[:stop], y[:stop], weights[:stop], size)
        to_coefficients = basis.to_coefficients(centre)
        path = coordinates[sizes[first:last] - size] @ to_coefficients.T
        coefficients[first:last, basis.kept] = path
        first = last
    return CoefficientPath(centre, coefficients)


def _rows_served(basis: Basis, x: Floats, z: Floats, weights: Floats, size: int) -> int:
    """Count the rows after the first `size` that the basis of those can take in."""
    later = slice(size, None)
    information = np.cumsum(weights[later] * row_products(z[later], z[later]))
    served = information <= _MOST_GROWTH * basis.total_weight
    aliased = np.setdiff1d(np.arange(x.shape[1]), basis.kept)
    columns = x[:, aliased] - basis.centre[aliased]
    explained = z[:size].T @ (weights[:size, None] * columns[:size]) / basis.total_weight
    rest = columns[later] - z[later] @ explained
    unexplained = np.cumsum(weights[later, None] * rest**2, axis=0) / basis.total_weight
    tolerance = ALIAS_TOLERANCE * basis.spread[aliased] + 1e-14 * np.abs(basis.centre[aliased])
    served &= (unexplained <= tolerance**2).all(axis=1)
    return int(served.sum())


def _updates(z: Floats, y: Floats, weights: Floats, size: int) -> Floats:
    """The coordinates on the first `size` rows, and after each further row."""
    from scipy.linalg import cho_factor, cho_solve, solve_triangular

    path = np.zeros((len(y) - size + 1, z.shape[1]))
    if z.shape[1] == 0:
        return path
    roots = np.sqrt(weights)
    z = z * roots[:, None]
    y = y * roots
    gram = z[:size].T @ z[:size]
    path[0] = np.linalg.solve(gram, y[:size] @ z[:size])
    # A second pass removes the rounding of the first.
    path[0] += np.linalg.solve(gram, (y[:size] - z[:size] @ path[0]) @ z[:size])
    step = max(_BLOCK_ROWS, z.shape[1])
    for start in range(size, len(y), step):
        block = z[start : start + step]
        done = start - size
        directions = cho_solve(cho_factor(gram, check_finite=False), block.T, check_finite=False)
        # The Cholesky factor of the errors' covariance turns them into one-step innovations.
        factor = np.linalg.cholesky(np.eye(len(block)) + block @ directions)
        errors = y[start : start + step] - block @ path[done]
        sides = np.column_stack([errors, directions.T])
        solved = solve_triangular(factor, sides, lower=True, check_finite=False)
        changes = solved[:, :1] * solved[:, 1:]
        path[done + 1 : done + 1 + len(block)] = path[done] + np.cumsum(changes, axis=0)
        gram += block.T @ block
    return path
