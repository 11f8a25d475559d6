"""Solve a GLM's equations without each group of rows in turn, many groups at once.

Each group iterates against the information matrix of all rows, less its own part. The gradient of
all rows comes first from a Taylor series. Groups for which its error may matter go on to the exact
sum.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, Picks, row_lengths, row_products
from conformal_stats.blocks import progress
from conformal_stats.core.learners.glm.dispersion import count_term
from conformal_stats.core.learners.glm.maximum import maximise
from conformal_stats.core.learners.leave_out.equations import Equations
from conformal_stats.core.learners.leave_out.series import (
    QuadraticSeries,
    column_pairs,
)
from conformal_stats.core.linalg.leverage import Downdate, Groups, along, summed
from conformal_stats.matrices import rows_at

# The error allowed in a leave-out linear predictor, once for the series and once for the
# iteration. Few rows or groups can afford far less.
TOLERANCE = 4e-7
SMALL_DATA_TOLERANCE = 1e-11
SMALL_DATA = 300
_LOOSEST_TOLERANCE = 1e-4
_MOST_ITERATIONS = 40
# Steps that shrink more slowly than this are not converging.
_SLOWEST_RATE = 0.8
# The error of a series is seldom less than this share of its estimate.
_SHARE_OF_ESTIMATE = 1e-3
# A series repays its making where the rows times the groups are at least this many.
_MANY_TERMS = 300_000
_FEW_GROUPS = 50


@dataclass(frozen=True, eq=False)
class _Batch:
    """Groups of one size, with their rows, those rows' design, and their downdates."""

    groups: Ints
    rows: Ints
    z: Floats
    downdate: Downdate

    def take(self, picks: Picks) -> "_Batch":
        return _Batch(
            self.groups[picks], self.rows[picks], self.z[picks], self.downdate.take(picks)
        )


class _Iterate(NamedTuple):
    """Some groups' moves, and the step that led to each."""

    moves: Floats
    step: Floats

    def take(self, picks: Picks) -> "_Iterate":
        return _Iterate(self.moves[picks], self.step[picks])


class Deletions:
    """The move that leaves out each group. `ranks_lost` counts the ranks that go with each."""

    def __init__(self, equations: Equations, groups: Groups, ranks_lost: Ints) -> None:
        self.equations = equations
        self.groups = groups
        self.ranks_lost = ranks_lost
        self.moves = np.zeros((len(groups), equations.size))
        is_small = len(equations.eta) <= SMALL_DATA or len(groups) <= _FEW_GROUPS
        wanted = SMALL_DATA_TOLERANCE if is_small else TOLERANCE
        self._first_total = equations.total_at_rest()
        # Under separation, rounding leaves the full fit itself less sure than that.
        rounding = equations.reach * row_lengths(self._first_total[:, : equations.rank])[0]
        self.tolerance = max(wanted, min(10 * rounding, _LOOSEST_TOLERANCE))
        # The slowest rate at which each group's steps have shrunk.
        self._rates = np.zeros(len(groups))

    def solve(self, chosen: Ints) -> Ints:
        """Find the moves of some groups. Return those that are left to be refitted."""
        pending = chosen
        for gradient in self._gradients(len(chosen)):
            unsettled = [pending[:0]]
            for groups, rows in self.groups.batches(pending, self.equations.size, gradient.width):
                unsettled.append(groups[~self._settle(self._batch(groups, rows), gradient)])
            pending = np.concatenate(unsettled)
            if len(pending) == 0:
                break
        self.moves[pending] = 0.0
        keeps_rank = self.ranks_lost[pending] == 0
        for group in progress(pending[keeps_rank], keeps_rank.sum(), "Refitting"):
            self._maximise_without(group)
        return pending[~keeps_rank]

    def _gradients(self, count: int) -> Iterator[QuadraticSeries | Equations]:
        """The ways to find the gradient of all rows, from the cheapest to the exact."""
        equations = self.equations
        rows = len(equations.eta)
        if count > _FEW_GROUPS and count * rows > _MANY_TERMS and equations.rank > 0:
            pairs = column_pairs(equations)
            # The tensor must cost less to make, and to use, than passes over the rows.
            if len(pairs[0]) < min(rows / 2, 5 * count):
                yield QuadraticSeries(equations, pairs)
        yield equations

    def _batch(self, groups: Ints, rows: Ints) -> _Batch:
        z = rows_at(self.equations.z, rows)
        curvature = np.maximum(self.equations.curvature[rows], 0.0)
        return _Batch(groups, rows, z, Downdate.of(z, curvature, self.ranks_lost[groups]))

    def _settle(self, batch: _Batch, gradient: QuadraticSeries | Equations) -> Mask:
        """Improve the moves of a batch, and mark those that are now within the tolerance."""
        moves = self.moves.take(batch.groups, axis=0)
        fresh = np.flatnonzero(row_lengths(moves) == 0)
        if len(fresh) == len(moves):
            moves = self._step(batch, moves, self._first_total)
        elif len(fresh):
            moves[fresh] = self._step(batch.take(fresh), moves[fresh], self._first_total)
        remaining = self._iterate(batch, moves, gradient)
        # A group that went astray starts afresh with the next gradient.
        astray = np.isinf(remaining)
        moves[astray] = 0.0
        self._rates[batch.groups[astray]] = 0.0
        self.moves[batch.groups] = moves
        error = gradient.error(moves) * batch.downdate.magnification
        # Only the exact sum settles moves that are long enough for rounding to matter.
        if gradient is self.equations:
            error += self._rounding(batch, moves)
        return (remaining <= self.tolerance) & (error <= self.tolerance)

    def _iterate(
        self, batch: _Batch, moves: Floats, gradient: QuadraticSeries | Equations
    ) -> Floats:
        """Improve `moves` in place. Return how far each has still to go, or ∞ if it diverged."""
        remaining = np.full(len(moves), np.inf)
        active = np.arange(len(moves))
        current = moves
        previous = None
        previous_size = self.equations.length(moves)
        tolerance = np.full(len(moves), self.tolerance)
        for _ in range(_MOST_ITERATIONS):
            step = self._step(batch, current, gradient.total(current))
            latest = _Iterate(current + step, step)
            moves[active] = latest.moves
            size = self.equations.length(step)
            rate = np.fmax(self._rates[batch.groups], size / previous_size)
            self._rates[batch.groups] = rate
            # What is left after a step is about the step times the rate of contraction.
            left = 4 * size * np.minimum(rate, 1.0)
            is_done = left <= tolerance[active]
            remaining[active[is_done]] = left[is_done]
            goes_on = np.flatnonzero(~is_done & (size < _SLOWEST_RATE * previous_size))
            if len(goes_on) == 0:
                break
            batch = batch.take(goes_on)
            active = active[goes_on]
            latest = latest.take(goes_on)
            if previous is None:
                current = latest.moves
                # A series that is too short for a group only prepares it for the exact sum.
                error = gradient.error(current)
                tolerance[active] = np.maximum(self.tolerance, _SHARE_OF_ESTIMATE * error)
            else:
                current = self._extrapolate(previous.take(goes_on), latest)
            previous = latest
            previous_size = size[goes_on]
        return remaining

    def _extrapolate(self, previous: _Iterate, latest: _Iterate) -> Floats:
        """Anderson's secant step: the blend of two iterates whose own step would be least."""
        rank = self.equations.rank
        change = (latest.step - previous.step)[:, :rank]
        share = row_products(change, latest.step[:, :rank]) / row_lengths(change) ** 2
        return latest.moves - np.nan_to_num(share)[:, None] * (latest.moves - previous.moves)

    def _own_eta(self, batch: _Batch, moves: Floats) -> Floats:
        """The linear predictors of each group's rows, after its own move."""
        return self.equations.eta[batch.rows] + along(batch.z, moves[:, : self.equations.rank])

    def _step(self, batch: _Batch, moves: Floats, total: Floats) -> Floats:
        """One step for each group, given the gradient of all rows at its present move."""
        gradients, mean_terms = self.equations.terms(self._own_eta(batch, moves), moves, batch.rows)
        rest = total[:, : self.equations.rank] - summed(batch.z, gradients)
        step = batch.downdate.solve(rest)
        dispersion = self.equations.dispersion
        if dispersion is None or mean_terms is None:
            return step

        # The dispersion takes its step after the coordinates, which then allow for it.
        alpha = dispersion.after(moves)
        score = dispersion.score
        own = mean_terms + score.weights[batch.rows] * count_term(score.y[batch.rows], alpha)
        share_left = 1 - batch.rows.shape[1] / len(score.y)
        change = total[:, -1] - own.sum(axis=1) - step @ dispersion.cross
        change /= share_left * dispersion.information
        change = np.maximum(change, -alpha[:, 0])
        return np.column_stack([step - np.outer(change, dispersion.cross), change])

    def _rounding(self, batch: _Batch, moves: Floats) -> Floats:
        """The error from taking a group's own terms out of the total, as they may grow huge."""
        equations = self.equations
        gradients = equations.problem.gradients(self._own_eta(batch, moves), batch.rows)
        own = (np.abs(gradients) * equations.norms[batch.rows]).sum(axis=1)
        return np.finfo(float).eps * own * equations.reach

    def _maximise_without(self, group: int) -> None:
        """Run Newton's method on the other rows, from the fit to all of them."""
        equations = self.equations
        problem = equations.problem
        others = np.flatnonzero(self.groups.codes != group)
        rows = replace(problem.rows, offset=equations.eta).take(others)
        rest = replace(problem, rows=rows, y=problem.y[others])
        solution = maximise(rest, np.zeros(equations.rank))
        self.moves[group, : equations.rank] = solution.coordinates
        self.moves[group, equations.rank :] = solution.dispersion - problem.family.dispersion
