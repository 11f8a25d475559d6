"""Every leave-one-out fit of a linear learner, as a move away from the full fit."""

from dataclasses import dataclass, replace

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import progress
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.basis import sparse_factors
from conformal_stats.core.learners.deletion import solve_deletions
from conformal_stats.core.learners.likelihood import Likelihood
from conformal_stats.core.learners.linear import LinearFit, fit_linear
from conformal_stats.core.rows import Rows

# Closer to 1 than this, a leverage has lost too many digits to divide by its complement.
NEAR_ONE = 1e-4


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """Without row i, the coordinates move by `moves[i]` and the dispersion is `excess[i]`.

    `eta` is each row's linear predictor under the fit without it.
    """

    moves: Floats
    eta: Floats
    excess: Floats | None


def leverages(fit: LinearFit, rows: Rows, z: Floats) -> Floats:
    return rows.weighted(np.einsum("ij,ij->i", z, z)) / fit.basis.total_weight


def leave_one_out(fit: LinearFit, rows: Rows, y: Floats, family: Family) -> LeaveOneOut:
    """Find all leave-one-out fits, refitting only the rows that the updates cannot settle."""
    z = fit.basis.whiten(rows.x)
    eta = rows.plus_offset(z @ fit.coordinates)
    leverage = leverages(fit, rows, z)
    pivotal = leverage > 1 - NEAR_ONE
    total = fit.basis.total_weight
    excess = None
    if family.is_least_squares:
        deleted = (y - eta) / np.where(pivotal, 1.0, 1 - leverage)
        moves, held = z * (rows.weighted(deleted) / -total)[:, None], y - deleted
        unsettled = np.flatnonzero(pivotal)
    else:
        learned = replace(family, excess=fit.family.excess)
        problem = Likelihood(replace(rows, x=z), y, learned)
        moves, excess, unsettled = solve_deletions(
            problem, eta, pivotal, sparse_factors(fit.basis, rows.x)
        )
        held = eta + np.einsum("ij,ij->i", z, moves)

    own_effects = {} if family.learns_excess else _own_effects(fit, rows, unsettled)
    for row in progress(unsettled.tolist(), len(unsettled), "Refitting"):
        if row in own_effects:
            change = np.where(np.arange(len(y)) == row, -own_effects[row], 0.0)
        else:
            others = np.delete(np.arange(len(y)), row)
            start = replace(family, excess=fit.family.excess)
            refit = fit_linear(rows.take(others), y[others], start, near=eta[others])
            change = refit.eta(rows) - eta
            if excess is not None:
                excess[row] = refit.family.excess
        moves[row] = rows.weighted(change) @ z / total
        held[row] = eta[row] + z[row] @ moves[row]
    return LeaveOneOut(moves, held, excess)


def _own_effects(fit: LinearFit, rows: Rows, suspects: Ints) -> dict[int, float]:
    """Find rows with a column to themselves, such as a level seen once, and its effect.

    Without such a row that column is dropped, and nothing else moves.
    """
    if len(suspects) == 0:
        return {}
    coefficients = fit.basis.to_coefficients() @ fit.coordinates
    effects = {}
    for column, coefficient in zip(fit.basis.kept, coefficients, strict=True):
        used = np.flatnonzero(rows.x[:, column])
        if len(used) == 1:
            effects[int(used[0])] = coefficient * rows.x[used[0], column]
    return effects
