"""Names for the kinds of array that pass between the layers."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Mask: TypeAlias = NDArray[Any]
# Whatever picks rows out of an array.
Picks: TypeAlias = NDArray[Any] | slice

EVERY_ROW = slice(None)


def thinned(rows: int, most: int) -> slice:
    """Pick evenly spaced rows, and no more than `most` of them."""
    return slice(None, None, rows // most + 1)


def row_products(left: Floats, right: Floats) -> Floats:
    """The inner product of each row of one matrix with the same row of another."""
    return np.einsum("ij,ij->i", left, right)


def row_lengths(matrix: Floats) -> Floats:
    """The Euclidean length of each row."""
    return np.sqrt(row_products(matrix, matrix))


def quadratic_forms(vectors: Floats, matrix: Floats) -> Floats:
    """vᵀ · matrix · v, for each row v of `vectors`."""
    return row_products(vectors @ matrix, vectors)
