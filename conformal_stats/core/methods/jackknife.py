"""Jackknife+: score each row under the fit without it.

The numbers are those of Xie and Zheng (2022). With μ̂₋ᵢ the fit without row i, their (7) is

    Rᵢ = yᵢ − μ̂₋ᵢ(xᵢ)  and  Rᵢ* = y* − μ̂₋ᵢ(x),  for i = 1, ..., m = n.

Rᵢ* ≥ Rᵢ holds just where y* is at or above row i's *atom*,

    aᵢ = μ̂₋ᵢ(x) + Rᵢ.

So their (3) and (4) count atoms:

    Q⁻(y*) = (#{aᵢ ≤ y*} + 1)/(m + 1)
    Q⁺(y*) = #{aᵢ < y*}/(m + 1)
    PV(y*) = 2 min(Q⁻(y*), 1 − Q⁺(y*))

`core.distribution.Ranks` has these as `q_minus`, `q_plus` and `pv`. It caps PV at 1, and gives it
that value at a discrete median, so that no set is empty. The atoms are computed in
`core.scores.residual.ResidualAtoms.values`. Another score puts its own inverse in place of the sum.

A GLM needs no refits, since μ̂₋ᵢ is a small move from the full fit. For least squares, their
section 3.2 gives Rᵢ = eᵢ/(1 − hᵢ) and aᵢ = μ̂(x) + (1 − hᵢₓ) Rᵢ. Its display for the wrong model
has the inequalities of (3) reversed; we follow (3). Any other learner is refitted, as cv+ with one
row in each fold.

References
----------
Barber, Candès, Ramdas and Tibshirani (2021), "Predictive inference with the jackknife+", Annals of
Statistics 49.
Xie and Zheng (2022), "Homeostasis phenomenon in conformal prediction and predictive distribution
functions", International Journal of Approximate Reasoning 141.
"""

from functools import cached_property
from typing import Self

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.base import MAIN
from conformal_stats.core.learners.leave_out import LeaveOneOut
from conformal_stats.core.methods.base import METHODS, Calibration, Guarantee, Method
from conformal_stats.core.methods.cv import FoldCalibration
from conformal_stats.core.rows import Rows


class MovedCalibration(Calibration):
    """Jackknife+ without refits, for a learner that has moves and a score that follows them."""

    left_out: LeaveOneOut

    def learn(self, like: Self | None) -> None:
        learner = self.learner
        self.fits = like.fits if like else {MAIN: learner.fit(self.rows, self.y)}
        # μ̂₋ᵢ, for every i.
        self.left_out = like.left_out if like else learner.moves(self.fit, self.rows, self.y)
        self.models = {MAIN: self.model_of(self.fit)}
        self.moved = self.score.follow(self.model, self.left_out, self.rows, self.y)
        # μ̂₋ᵢ(xᵢ), from which `scores` takes Rᵢ.
        self.held = self.moved.held

    @cached_property
    def search_pool(self) -> Pool:
        return self.moved.search_pool(self.pool)

    def atoms_among(self, new: Rows, pool: Pool, own: float | Floats) -> Atoms:
        """aᵢ = μ̂₋ᵢ(x) + Rᵢ, at each new x."""
        return self.moved.atoms(new, self.pool, pool, own)


@METHODS.register
class Jackknife(Method):
    name = "jackknife+"

    @property
    def refits(self) -> bool:
        return not (self.learner.has_moves and self.score.follows_moves)

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("cluster", "sampling", "n_jobs") if self.refits else ("cluster", "sampling")

    def calibrate(self, rows: Rows, y: Floats, partition: Ints | None) -> Calibration:
        kind = FoldCalibration if self.refits else MovedCalibration
        return kind(self.learner, self.score, rows, y, partition)

    def guarantee(self, alpha: float, independent: int) -> Guarantee:
        """Xie and Zheng's Proposition 2."""
        return Guarantee(1 - 2 * alpha, is_tight=False)
