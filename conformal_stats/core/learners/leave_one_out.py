"""Every fit of a GLM without one row, or one group of rows, as a move away from the full fit."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks, progress
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.basis import sparse_design
from conformal_stats.core.learners.deletion import Deletions
from conformal_stats.core.learners.equations import Equations
from conformal_stats.core.learners.groups import NEAR_ONE, Downdate, Groups, along, summed
from conformal_stats.core.learners.likelihood import Likelihood
from conformal_stats.core.learners.linear import LinearFit, fit_linear
from conformal_stats.core.rows import Rows


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """The fits that leave out each group in turn.

    Without group k, the coordinates move by `moves[k]` and a learned dispersion is `excess[k]`.
    `eta` is each row's linear predictor under the fit without its group.
    """

    moves: Floats
    eta: Floats
    excess: Floats | None


def leave_one_out(
    fit: LinearFit, rows: Rows, y: Floats, family: Family, groups: Ints | None = None
) -> LeaveOneOut:
    """Leave out each row, or each of the `groups`, whose codes run from 0.

    A fit that loses rank drops the aliased columns, as a refit does.
    """
    leaver = _Leaver(fit, rows, y, replace(family, excess=fit.family.excess), groups)
    if not family.is_least_squares:
        result, unsolved = leaver.by_iteration()
    elif groups is None:
        result, unsolved = leaver.least_squares_rows()
    else:
        result, unsolved = leaver.least_squares_groups()
    leaver.drop_own_columns(result)
    for group in progress(unsolved, len(unsolved), "Refitting"):
        leaver.refit(result, group)
    return result


def fits_without(
    fit: LinearFit, rows: Rows, y: Floats, family: Family, groups: Ints
) -> list[LinearFit]:
    """The fit without each of the `groups`, as a model of its own in the basis of `fit`."""
    left_out = leave_one_out(fit, rows, y, family, groups)
    fits = [replace(fit, coordinates=fit.coordinates + move) for move in left_out.moves]
    if left_out.excess is None:
        return fits
    pairs = zip(fits, left_out.excess, strict=True)
    return [replace(moved, family=family.held_at(dispersion)) for moved, dispersion in pairs]


class _Leaver:
    """The steps of `leave_one_out`. Each way to solve also returns the groups that it could not.

    A group's own columns are those that are 0 in all other rows, as for a level seen once. If
    they are all the rank that it takes along, it needs no refit.
    """

    def __init__(
        self, fit: LinearFit, rows: Rows, y: Floats, family: Family, codes: Ints | None
    ) -> None:
        self.fit = fit
        self.rows = rows
        self.y = y
        self.family = family
        self.groups = Groups(codes, len(y))
        # The solvers write over z, to save memory.
        self.z = fit.basis.whiten(rows.x)
        self.eta = rows.plus_offset(self.z @ fit.coordinates)
        # Under these weights, Σ weight · z zᵀ is I.
        self.weights = rows.weighted(np.full(len(y), 1 / fit.basis.total_weight))
        self.own_columns: dict[int, list[int]] = {}

    def least_squares_rows(self) -> tuple[LeaveOneOut, Ints]:
        """A row's deleted residual is e/(1 − h)."""
        leverages = self._row_leverages()
        loses_rank = leverages > 1 - NEAR_ONE
        residuals = self.y - self.eta
        deleted = residuals / np.where(loses_rank, 1.0, 1 - leverages)
        moves = self.z
        moves *= -(self.weights * deleted)[:, None]
        moves[loses_rank] = 0.0
        return LeaveOneOut(moves, self.y - deleted, None), self._find_own_columns(loses_rank)

    def least_squares_groups(self) -> tuple[LeaveOneOut, Ints]:
        """A group's deleted residuals are (I − H)⁻¹e, for its block H of the hat matrix."""
        result = LeaveOneOut(np.zeros((len(self.groups), self.z.shape[1])), self.eta.copy(), None)
        weighted_residuals = self.weights * (self.y - self.eta)
        ranks_lost = np.zeros(len(self.groups), int)
        for groups, rows in self.groups.batches(np.arange(len(self.groups)), self.z.shape[1]):
            z = self.z.take(rows, axis=0)
            downdate = Downdate.of(z, self.weights[rows])
            ranks_lost[groups] = _ranks_lost(downdate)
            if ranks_lost[groups].any():
                downdate = Downdate.of(z, self.weights[rows], ranks_lost[groups])
            moves = -downdate.solve(summed(z, weighted_residuals[rows]))
            result.moves[groups] = moves
            result.eta[rows] += along(z, moves)
        return result, self._find_own_columns(ranks_lost)

    def by_iteration(self) -> tuple[LeaveOneOut, Ints]:
        """Other families have no closed form."""
        ranks_lost = self._count_ranks_lost()
        unsolved = self._find_own_columns(ranks_lost)
        sparse = sparse_design(self.fit.basis, self.rows.x)
        problem = Likelihood(replace(self.rows, x=self.z), self.y, self.family, sparse=sparse)
        with np.errstate(all="ignore"):
            equations = Equations(problem, self.eta)
            deletions = Deletions(equations, self.groups, ranks_lost)
            failed = deletions.solve(np.delete(np.arange(len(self.groups)), unsolved))

        dispersions = None
        if equations.dispersion is not None:
            dispersions = np.maximum(equations.dispersion.after(deletions.moves)[:, 0], 0.0)
        moves = np.ascontiguousarray(deletions.moves[:, : equations.rank])
        eta = self.eta.copy()
        for block in blocks(*self.z.shape):
            own_moves = moves.take(self.groups.codes[block], axis=0)
            eta[block] += np.einsum("ij,ij->i", equations.z[block], own_moves)
        for block in blocks(*moves.shape):
            moves[block] = moves[block] @ equations.to_basis.T
        return LeaveOneOut(moves, eta, dispersions), np.append(unsolved, failed)

    def _row_leverages(self) -> Floats:
        return self.weights * np.einsum("ij,ij->i", self.z, self.z)

    def _count_ranks_lost(self) -> Ints:
        # Only a group whose leverages add up to 1 can have an eigenvalue of 1.
        traces = np.bincount(self.groups.codes, self._row_leverages())
        ranks_lost = np.zeros(len(self.groups), int)
        suspects = np.flatnonzero(traces > 1 - NEAR_ONE)
        for groups, rows in self.groups.batches(suspects, self.z.shape[1]):
            ranks_lost[groups] = _ranks_lost(Downdate.of(self.z[rows], self.weights[rows]))
        return ranks_lost

    def _find_own_columns(self, ranks_lost: Ints) -> Ints:
        """Note the groups whose loss of rank their own columns explain, and return the others."""
        losers = np.flatnonzero(ranks_lost)
        if len(losers) == 0:
            return losers
        owned = defaultdict(list)
        for position, column in enumerate(self.fit.basis.kept):
            users = self.groups.codes[self.rows.x[:, column] != 0]
            if (users == users[0]).all():
                owned[int(users[0])].append(position)
        self.own_columns = {
            group: columns for group, columns in owned.items() if len(columns) == ranks_lost[group]
        }
        return np.setdiff1d(losers, list(self.own_columns))

    def drop_own_columns(self, result: LeaveOneOut) -> None:
        """Set the coefficients of each group's own columns to 0, which changes no other row."""
        if not self.own_columns:
            return
        basis = self.fit.basis
        to_coefficients = basis.to_coefficients()
        to_coordinates = np.linalg.inv(to_coefficients)
        for group, columns in self.own_columns.items():
            coefficients = to_coefficients[columns] @ (self.fit.coordinates + result.moves[group])
            result.moves[group] -= to_coordinates[:, columns] @ coefficients
            inside = self.groups.rows_of(group)
            result.eta[inside] -= self.rows.x[np.ix_(inside, basis.kept[columns])] @ coefficients

    def refit(self, result: LeaveOneOut, group: int) -> None:
        """Fit the other rows in a basis of their own, and express that fit in the full one."""
        others = np.flatnonzero(self.groups.codes != group)
        refit = fit_linear(self.rows.take(others), self.y[others], self.family, self.eta[others])
        eta = refit.eta(self.rows)
        change = self.rows.weighted(eta - self.eta)
        result.moves[group] = self.fit.basis.project(self.rows.x, change)
        inside = self.groups.rows_of(group)
        result.eta[inside] = eta[inside]
        if result.excess is not None:
            result.excess[group] = refit.family.excess


def _ranks_lost(downdate: Downdate) -> Ints:
    return np.count_nonzero(downdate.leverages > 1 - NEAR_ONE, axis=1)
