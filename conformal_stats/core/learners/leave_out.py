"""Every fit of a GLM without one row, or one group of rows, as a move away from the full fit."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks, progress
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.deletion import Deletions, Equations
from conformal_stats.core.learners.glm import LinearFit, fit_linear
from conformal_stats.core.learners.likelihood import Likelihood
from conformal_stats.core.linalg.basis import NEAR_ONE, Downdate, Groups, along, summed
from conformal_stats.core.rows import Rows
from conformal_stats.matrices import (
    Matrix,
    as_array,
    columns_at,
    each_column,
    paired_products,
    rows_at,
)


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """For each row, the fit without it, or without its whole group.

    Row i's fit has its coordinates moved by `moves[i]`, the learned dispersion `dispersion[i]`, and
    the linear predictor `eta[i]` at that row. `groups` numbers the groups from 0, if there are any.
    """

    fit: LinearFit
    moves: Floats
    eta: Floats
    dispersion: Floats | None
    groups: Ints | None = None


def leave_one_out(
    fit: LinearFit, rows: Rows, y: Floats, family: Family, groups: Ints | None = None
) -> LeaveOneOut:
    """Leave out each row, or each of the `groups`.

    A fit that loses rank drops the aliased columns, as a refit does.
    """
    solver = _Solver(fit, rows, y, family, Groups(groups, len(y)))
    solved = solver.solve()
    if groups is None:
        return LeaveOneOut(fit, solved.moves, solved.eta, solved.dispersions)
    codes = solver.groups.codes
    dispersions = None if solved.dispersions is None else solved.dispersions[codes]
    return LeaveOneOut(fit, solved.moves[codes], solved.eta, dispersions, codes)


def fits_without(
    fit: LinearFit, rows: Rows, y: Floats, family: Family, groups: Ints
) -> list[LinearFit]:
    """The fit without each of the `groups`, in the order of their numbers."""
    solved = _Solver(fit, rows, y, family, Groups(groups, len(y))).solve()
    fits = [replace(fit, coordinates=fit.coordinates + move) for move in solved.moves]
    if solved.dispersions is None:
        return fits
    pairs = zip(fits, solved.dispersions, strict=True)
    return [replace(moved, family=family.held_at(dispersion)) for moved, dispersion in pairs]


class _Solved(NamedTuple):
    """A move and a dispersion for each group, and a held-out linear predictor for each row.

    The entries of the `unsolved` groups await a refit.
    """

    moves: Floats
    dispersions: Floats | None
    eta: Floats
    unsolved: Ints


class _Solver:
    """Finds the fit without each group.

    A group's own columns are those that are 0 in all other rows, as for a level seen once. If
    they are all the rank that it takes along, it needs no refit.
    """

    def __init__(
        self, fit: LinearFit, rows: Rows, y: Floats, family: Family, groups: Groups
    ) -> None:
        self.fit = fit
        self.rows = rows
        self.y = y
        self.family = replace(family, dispersion=fit.family.dispersion)
        self.groups = groups
        # To save memory, z is written over once it has served.
        whiten = fit.basis.whiten if family.is_least_squares else fit.basis.cheapest_z
        self.z: Matrix = whiten(rows.matrix)
        self.eta = rows.plus_offset(self.z @ fit.coordinates)
        # Under these weights, Σ weight · z zᵀ is I.
        self.weights = rows.weighted(np.full(len(y), 1 / fit.basis.total_weight))
        self.own_columns: dict[int, list[int]] = {}

    def solve(self) -> _Solved:
        if not self.family.is_least_squares:
            solved = self._by_iteration()
        elif self.groups.are_rows:
            solved = self._least_squares_rows()
        else:
            solved = self._least_squares_groups()
        self._drop_own_columns(solved)
        for group in progress(solved.unsolved, len(solved.unsolved), "Refitting"):
            self._refit(solved, group)
        return solved

    def _least_squares_rows(self) -> _Solved:
        """A row's deleted residual is e/(1 − h)."""
        leverages = self._row_leverages()
        loses_rank = leverages > 1 - NEAR_ONE
        residuals = self.y - self.eta
        deleted = residuals / np.where(loses_rank, 1.0, 1 - leverages)
        moves = as_array(self.z)
        moves *= -(self.weights * deleted)[:, None]
        moves[loses_rank] = 0.0
        unsolved = self._find_own_columns(loses_rank)
        return _Solved(moves, dispersions=None, eta=self.y - deleted, unsolved=unsolved)

    def _least_squares_groups(self) -> _Solved:
        """A group's deleted residuals are (I − H)⁻¹e, for its block H of the hat matrix."""
        moves = np.zeros((len(self.groups), self.z.shape[1]))
        eta = self.eta.copy()
        weighted_residuals = self.weights * (self.y - self.eta)
        ranks_lost = np.zeros(len(self.groups), int)
        for groups, rows in self.groups.batches(np.arange(len(self.groups)), self.z.shape[1]):
            z = rows_at(self.z, rows)
            downdate = Downdate.of(z, self.weights[rows])
            ranks_lost[groups] = _ranks_lost(downdate)
            if ranks_lost[groups].any():
                downdate = Downdate.of(z, self.weights[rows], ranks_lost[groups])
            moves[groups] = -downdate.solve(summed(z, weighted_residuals[rows]))
            eta[rows] += along(z, moves[groups])
        unsolved = self._find_own_columns(ranks_lost)
        return _Solved(moves, dispersions=None, eta=eta, unsolved=unsolved)

    def _by_iteration(self) -> _Solved:
        """Other families have no closed form."""
        ranks_lost = self._count_ranks_lost()
        unsolved = self._find_own_columns(ranks_lost)
        problem = Likelihood(replace(self.rows, matrix=self.z), self.y, self.family)
        with np.errstate(all="ignore"):
            equations = Equations(problem, self.eta)
            deletions = Deletions(equations, self.groups, ranks_lost)
            failed = deletions.solve(np.delete(np.arange(len(self.groups)), unsolved))

        dispersions = None
        if equations.dispersion is not None:
            dispersions = np.maximum(equations.dispersion.after(deletions.moves)[:, 0], 0.0)
        moves = _first_columns(deletions.moves, equations.rank)
        eta = self.eta + paired_products(equations.z, moves, self.groups.codes)
        for block in blocks(*moves.shape):
            moves[block] = moves[block] @ equations.to_basis.T
        return _Solved(moves, dispersions, eta, unsolved=np.append(unsolved, failed))

    def _row_leverages(self) -> Floats:
        return self.fit.basis.leverages(self.z, self.rows.weights)

    def _count_ranks_lost(self) -> Ints:
        # Only a group whose leverages add up to 1 can have an eigenvalue of 1.
        traces = np.bincount(self.groups.codes, self._row_leverages())
        ranks_lost = np.zeros(len(self.groups), int)
        suspects = np.flatnonzero(traces > 1 - NEAR_ONE)
        for groups, rows in self.groups.batches(suspects, self.z.shape[1]):
            ranks_lost[groups] = _ranks_lost(Downdate.of(rows_at(self.z, rows), self.weights[rows]))
        return ranks_lost

    def _find_own_columns(self, ranks_lost: Ints) -> Ints:
        """Note the groups whose loss of rank their own columns explain, and return the others."""
        losers = np.flatnonzero(ranks_lost)
        if len(losers) == 0:
            return losers
        owned = defaultdict(list)
        kept = columns_at(self.rows.matrix, self.fit.basis.kept)
        for position, column in enumerate(each_column(kept)):
            users = self.groups.codes[column != 0]
            if (users == users[0]).all():
                owned[int(users[0])].append(position)
        self.own_columns = {
            group: columns for group, columns in owned.items() if len(columns) == ranks_lost[group]
        }
        return np.setdiff1d(losers, list(self.own_columns))

    def _drop_own_columns(self, solved: _Solved) -> None:
        """Set the coefficients of each group's own columns to 0, which changes no other row."""
        if not self.own_columns:
            return
        basis = self.fit.basis
        to_coefficients = basis.to_coefficients()
        to_coordinates = np.linalg.inv(to_coefficients)
        for group, columns in self.own_columns.items():
            coefficients = to_coefficients[columns] @ (self.fit.coordinates + solved.moves[group])
            solved.moves[group] -= to_coordinates[:, columns] @ coefficients
            inside = self.groups.rows_of(group)
            solved.eta[inside] -= self.rows.matrix[inside][:, basis.kept[columns]] @ coefficients

    def _refit(self, solved: _Solved, group: int) -> None:
        """Fit the other rows in a basis of their own, and express that fit in the full one."""
        others = np.flatnonzero(self.groups.codes != group)
        refit = fit_linear(self.rows.take(others), self.y[others], self.family, self.eta[others])
        eta = refit.eta(self.rows)
        change = self.rows.weighted(eta - self.eta)
        solved.moves[group] = self.fit.basis.project(self.rows.matrix, change)
        inside = self.groups.rows_of(group)
        solved.eta[inside] = eta[inside]
        if solved.dispersions is not None:
            solved.dispersions[group] = refit.family.dispersion


def _first_columns(matrix: Floats, count: int) -> Floats:
    """The first columns as a contiguous array, which is written over the matrix to save memory."""
    rows, width = matrix.shape
    if count == width:
        return matrix
    first = matrix.ravel()[: rows * count].reshape(rows, count)
    for block in blocks(rows, width):
        first[block] = matrix[block, :count]
    return first


def _ranks_lost(downdate: Downdate) -> Ints:
    return np.count_nonzero(downdate.leverages > 1 - NEAR_ONE, axis=1)
