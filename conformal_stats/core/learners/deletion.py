"""Solve a GLM's equations without each row in turn, all rows at once.

Each row iterates against the full-data Hessian, less its own rank-one part. The sum over the
other rows is first replaced by its Taylor expansion, whose cost is free of n. Rows for which
the remainder may matter go on with the exact sum.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import blocks
from conformal_stats.core.learners import dispersion
from conformal_stats.core.learners.likelihood import Likelihood, weighted_gram

# The error allowed in a leave-out linear predictor. Small data can afford far less.
TOLERANCE, SMALL_DATA_TOLERANCE, SMALL_DATA = 2e-7, 1e-11, 300
_ITERATIONS = 40


def solve_deletions(
    problem: Likelihood, eta: Floats, skip: Mask, sparse: tuple[Any, Floats] | None
) -> tuple[Floats, Floats | None, Ints]:
    """Return the moves in coordinates, the dispersions if learned, and the rows to refit.

    `sparse` gives the problem's design as a sparse matrix times a small one.
    """
    n, p = problem.rows.x.shape
    with np.errstate(all="ignore"):
        system = _System(problem, eta, sparse)
        everyone = np.flatnonzero(~skip)
        delta = np.zeros((n, system.size))
        for rows in (everyone[block] for block in blocks(len(everyone), system.size)):
            delta[rows] = system.step(rows, delta[rows], system.gradient)
        rate = np.zeros(n)
        # Both costs are per row, in multiplications.
        if len(system.pairs[0]) * p < n * (p if sparse is None else 200):
            expansion = _Expansion(system)
            before = delta.copy()
            failed = system.iterate(everyone, delta, rate, expansion.total, len(system.pairs[0]))
            delta[failed], rate[failed] = before[failed], 0.0
            rough = ~(expansion.remainder(delta) <= system.tolerance)
            rough[failed] = True
            everyone = np.flatnonzero(rough & ~skip)
        failed = system.iterate(everyone, delta, rate, system.exact_total, n)
        unsettled = np.union1d(failed, np.flatnonzero(skip | system.swamped(delta)))
    delta[unsettled] = 0.0
    moves = delta @ system.unwhiten.T
    excess = np.maximum(system.excess + moves[:, p], 0.0) if system.joint else None
    return np.ascontiguousarray(moves[:, :p]), excess, unsettled


class _System:
    """The equations in coordinates where the Hessian is near I. A learned α comes last."""

    def __init__(self, problem: Likelihood, eta: Floats, sparse: tuple[Any, Floats] | None) -> None:
        self.problem, self.eta = problem, eta
        self.joint, self.excess = problem.family.learns_excess, problem.family.excess
        z = problem.rows.x
        self.p, self.size = z.shape[1], z.shape[1] + self.joint
        self.curvature = problem.curvature(eta)
        factor = np.zeros((self.size, self.size))
        factor[: self.p, : self.p] = problem.factor(eta)[0]
        if self.joint:
            mean = problem.family.mean(eta)
            self.sensitivity = float(np.max(mean / (1 + self.excess * mean)))
            self.alpha_step = 2e-3 / max(self.sensitivity, 1 / (self.excess + 1e-3))
            self.alpha_step = min(
                self.alpha_step, 1e-3 * (self.excess + 1 / problem.y.max(initial=1))
            )
            self._extend(factor, mean)
        self.unwhiten = np.linalg.inv(factor).T
        self.z = z @ self.unwhiten[: self.p]
        self.alpha_axis = self.unwhiten[self.p :].ravel()
        self.norms = np.einsum("ij,ij->i", self.z[:, : self.p], self.z[:, : self.p])
        self.live = ~problem.at_edge(eta)
        # A step of length 1 changes no linear predictor that matters by more than this.
        scaled = np.sqrt(self.norms) / np.mean(problem.grain(eta))
        self.reach = float(scaled[self.live].max() if self.live.any() else scaled.min())
        # z = columns @ lift, and only some pairs of columns are ever both nonzero.
        self.is_sparse = sparse is not None
        self.columns: Any
        self.pairs: tuple[Ints, ...]
        if sparse is None:
            self.columns, self.lift = self.z, np.eye(self.size)
            self.pairs = np.triu_indices(self.size)
        else:
            self.columns, self.lift = sparse[0], sparse[1] @ self.unwhiten[: self.p]
            self.pairs = np.nonzero(np.triu((abs(self.columns).T @ abs(self.columns)).toarray()))
        self.tolerance = SMALL_DATA_TOLERANCE if len(eta) <= SMALL_DATA else TOLERANCE
        self.gradient = self.exact_total(np.zeros((1, self.size)))[0]

    def _extend(self, factor: Floats, mean: Floats) -> None:
        """Add α's row to the Cholesky factor, from the expected curvature where need be."""
        hessian = self.raw_hessian(self.excess)
        cross = np.linalg.solve(factor[:-1, :-1], hessian[-1, :-1])
        expected = self.problem.rows.weighted((mean / (1 + self.excess * mean)) ** 2).sum() / 2
        rest = hessian[-1, -1] - cross @ cross
        factor[-1] = *cross, np.sqrt(rest if rest > 1e-3 * expected else expected)

    def raw_hessian(self, excess: float) -> Floats:
        """Minus the Hessian, in the problem's own coordinates."""
        problem, z = self.problem, self.problem.rows.x
        hessian = np.zeros((self.size, self.size))
        hessian[: self.p, : self.p] = weighted_gram(z, problem.curvature(self.eta, excess))
        if self.joint:
            mean, step = problem.family.mean(self.eta), self.alpha_step
            low, high = (
                np.append(
                    problem.pull(self.eta, alpha) @ z, problem.dispersion_score.total(mean, alpha)
                )
                for alpha in (excess - step, excess + step)
            )
            hessian[-1] = hessian[:, -1] = (low - high) / (2 * step)
        return hessian

    def exact_total(self, delta: Floats) -> Floats:
        """The gradient summed over all rows, at each of some moves."""
        eta = delta @ self.lift.T @ self.columns.T
        eta += self.eta
        if not self.joint:
            return self.problem.pull(eta) @ self.columns @ self.lift
        alpha = self.excess + (delta @ self.alpha_axis)[:, None]
        score = self.problem.dispersion_score.total(self.problem.family.mean(eta), alpha)
        return self.problem.pull(eta, alpha) @ self.columns @ self.lift + np.outer(
            score, self.alpha_axis
        )

    def step(self, rows: Ints, delta: Floats, total: Floats) -> Floats:
        """One step for each row, given the gradient of all rows at its present move."""
        problem, z, p = self.problem, self.z.take(rows, axis=0), self.p
        eta = self.eta[rows] + np.einsum("ij,ij->i", z, delta)
        alpha = self.excess + delta @ self.alpha_axis if self.joint else None
        step = total - z * problem.pull(eta, alpha, rows)[:, None]
        if alpha is not None:
            y, weights = problem.y[rows], problem.dispersion_score.weights[rows]
            mean = problem.family.mean(eta)
            own = dispersion.count_term(y, alpha) + dispersion.mean_term(y, mean, alpha)
            step[:, p] -= weights * own * self.alpha_axis[p]
            step[:, p] = np.maximum(step[:, p], -alpha / self.alpha_axis[p])
        gain = self.curvature[rows] / (1 - self.curvature[rows] * self.norms[rows])
        step[:, :p] += z[:, :p] * (gain * np.einsum("ij,ij->i", z[:, :p], step[:, :p]))[:, None]
        return step

    def iterate(
        self, rows: Ints, delta: Floats, rate: Floats, total: Callable[[Floats], Floats], width: int
    ) -> Ints:
        """Improve `delta` in place until each row has settled. Return those that did not."""
        failed = [rows[:0]]
        for block in blocks(len(rows), width, "Leaving out each row"):
            active = rows[block]
            last = self.length(delta[active])
            for _ in range(_ITERATIONS):
                moved = delta[active]
                step = self.step(active, moved, total(moved))
                delta[active] = moved + step
                size = self.length(step)
                rate[active] = np.fmax(rate[active], size / last)
                # What is left after a step is about the step times the rate of contraction.
                settled = size * np.minimum(4 * rate[active], 4.0) <= self.tolerance
                astray = ~settled & ~(size < 0.8 * last)
                failed.append(active[astray])
                active, last = active[~settled & ~astray], size[~settled & ~astray]
                if len(active) == 0:
                    break
            failed.append(active)
        return np.concatenate(failed)

    def swamped(self, delta: Floats) -> Mask:
        """Mark the rows whose own term grew so large that taking it from the total lost digits."""
        own = self.problem.pull(self.eta + np.einsum("ij,ij->i", self.z, delta))
        return ~(2e-16 * np.abs(own) * np.sqrt(self.norms) * self.reach <= self.tolerance)

    def length(self, delta: Floats) -> Floats:
        """A bound on how far a move changes any linear predictor or log variance."""
        length = self.reach * np.sqrt(np.einsum("ij,ij->i", delta, delta))
        return length + self.sensitivity * np.abs(delta @ self.alpha_axis) if self.joint else length


class _Expansion:
    """The gradient of all rows to second order in the move, with a bound on the rest."""

    def __init__(self, system: _System) -> None:
        self.system = system
        problem, eta, z, size = system.problem, system.eta, system.z, system.size
        step = 4e-3 * problem.grain(eta)
        below, above = problem.curvature(eta - step), problem.curvature(eta + step)
        second = system.live * (below - above) / (2 * step)
        third = system.live * np.abs(below - 2 * system.curvature + above) / step**2
        self.hessian = system.unwhiten.T @ system.raw_hessian(system.excess) @ system.unwhiten
        self.moments = weighted_gram(z, third * system.norms)
        # Single precision is ample for a second-order term, in coordinates that are well scaled.
        self.dtype: Any = np.float64 if system.is_sparse else np.float32
        self.unit = 1.0 if system.is_sparse else system.reach
        first, other = system.pairs
        tensor = np.zeros((len(first), size))
        for block in blocks(len(z), len(first), "Expanding the likelihood"):
            columns = system.columns[block].toarray() if system.is_sparse else z[block]
            pulls = (z[block] * (second[block, None] * self.unit)).astype(self.dtype)
            tensor += self._products(columns / self.unit) @ pulls
        self.tensor = (tensor * np.where(first == other, 0.5, 1.0)[:, None]).astype(self.dtype)
        if system.joint:
            # The third derivatives that involve α are the change of the Hessian along it.
            step = system.alpha_step
            low, high = (system.raw_hessian(system.excess + side * step) for side in (-1, 1))
            self.along_alpha = (low - high) / (2 * step)

    def _products(self, matrix: Floats) -> Floats:
        columns = np.ascontiguousarray(matrix.T, self.dtype)
        products = columns[self.system.pairs[0]]
        products *= columns[self.system.pairs[1]]
        return products

    def total(self, delta: Floats) -> Floats:
        system = self.system
        bend = self._products(delta @ system.lift.T * self.unit).T @ self.tensor / self.unit
        total = system.gradient - delta @ self.hessian + bend
        if system.joint:
            move = delta @ system.unwhiten.T
            half = move.copy()
            half[:, -1] /= 2
            terms = half @ self.along_alpha * move[:, -1:]
            terms[:, -1] = np.einsum("ij,ij->i", move @ self.along_alpha, move) / 2
            total += terms @ system.unwhiten
        return total

    def remainder(self, delta: Floats) -> Floats:
        """Bound the error in a linear predictor, by Cauchy–Schwarz on the next term."""
        system = self.system
        length = system.length(delta)
        bound = length * np.einsum("ij,ij->i", delta @ self.moments, delta) / 6
        if system.joint:
            bound += system.sensitivity * np.abs(delta @ system.alpha_axis) * length**2
        # The derivatives may grow along the move, and the row's own leverage magnifies errors.
        return bound * np.exp(length) / np.abs(1 - system.curvature * system.norms)
