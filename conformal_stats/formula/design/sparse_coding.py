"""The design matrix in sparse form, for large tables whose columns are mostly dummies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformal_stats.formula.design.coding import Block, BlockPart
from conformal_stats.matrices import SparseMatrix, column_products

# The sparse form pays for designs that are at least this large, and at most this full.
_FEW_CELLS = 10**6
_SPARSE_SHARE = 0.05


def is_mostly_zeros(blocks: Sequence[Block], rows: int) -> bool:
    """Whether a design is large, and few of its cells can be other than 0."""
    columns = blocks[-1].stop if blocks else 0
    if rows * columns < _FEW_CELLS:
        return False
    entries = sum(math.prod(map(_most_entries, block.parts)) for block in blocks)
    return entries <= _SPARSE_SHARE * columns


def _most_entries(part: BlockPart) -> int:
    """The most columns of a part that are not 0 in one row."""
    if part.contrast is None:
        return len(part.suffixes)
    return int(np.count_nonzero(part.contrast, axis=0).max())


def fill_sparse(blocks: Sequence[Block], values: Sequence[Any], rows: int) -> SparseMatrix:
    """Return the design matrix of rows that have no missing value."""
    from scipy import sparse

    filled = []
    for block in blocks:
        columns = sparse.csr_array(np.ones((rows, 1)))
        for part in block.parts:
            value = values[part.variable]
            if part.contrast is None:
                own = sparse.csr_array(value.reshape(rows, -1), dtype=float)
            else:
                own = sparse.csr_array(part.contrast.T)[value.codes]
            columns = column_products(columns, own)
        filled.append(columns)
    return SparseMatrix(sparse.csr_array(sparse.hstack(filled)))
