"""The uniform draws that place each discrete response within its step."""

from collections.abc import Iterable

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.rows import Rows
from conformal_stats.matrices import Matrix, each_column

# Sets the draws apart from the other uses of the fit's seed, such as its folds.
_STREAM = 0x51DE
_DECIMALS = 9
_TIE_BREAKERS = ("groups", "by_x", "spread_x", "spread_offset", "clusters", "levels", "slopes")


def draws_for(rows: Rows, y: Floats, seed: int) -> Floats:
    """Independent uniforms inside (0, 1), handed out in an order that the rows' values decide.

    With times, that is the order of time, so that no later row changes an earlier draw.
    """
    if "times" not in rows.roles:
        order = _order_by_value(rows, y)
    else:
        order = np.lexsort((*rows.x.T, y, rows.roles.get("tracks", y), rows.roles["times"]))
    draws = np.empty(len(y))
    draws[order] = np.random.default_rng([_STREAM, seed]).random(len(y))
    return np.maximum(draws, np.finfo(float).epsneg)


def _order_by_value(rows: Rows, y: Floats) -> Ints:
    """An order that survives rounding, a change of units, and another coding of the same model.

    The design enters by the least squares fit to the response. Its columns only break ties.
    """
    x = rows.matrix
    basis = find_basis(x)
    fitted = basis.combine(x, basis.project(x, y)) / (np.abs(y).max() or 1.0)
    # An irrational shift keeps simple fractions away from the points where rounding turns.
    coarse = np.round(fitted + np.pi, _DECIMALS)
    key = coarse + _mixture(len(y), [y, rows.offset, rows.weights, rows.roles.get("trials")])
    order = np.argsort(key)
    if (np.diff(key[order]) > 0).all():
        return order
    others = [rows.roles.get(name) for name in _TIE_BREAKERS]
    return np.lexsort((_mixture(len(y), others), _mixture(len(y), [x]), key))


def _mixture(count: int, blocks: Iterable[Matrix | None]) -> Floats:
    """A fixed random mixture of columns, each on its own range.

    Later columns weigh more, so that a factor's dummies give the order of its codes.
    """
    shares = np.random.default_rng(_STREAM)
    total = np.zeros(count)
    share = 0.0
    for block in blocks:
        if block is None:
            continue
        for column in each_column(block):
            share += 0.5 + shares.random()
            least = column.min()
            span = column.max() - least
            if span > 0:
                total += (column - least) * (share / span)
    return total
