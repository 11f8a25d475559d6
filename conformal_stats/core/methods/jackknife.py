"""Jackknife+: score each row under the fit without it, which is a small move from the full fit.

References
----------
Barber, Candès, Ramdas and Tibshirani (2021), "Predictive inference with the jackknife+", Annals of
Statistics 49.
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
        self.left_out = like.left_out if like else learner.moves(self.fit, self.rows, self.y)
        self.models = {MAIN: self.model_of(self.fit)}
        self.moved = self.score.follow(self.model, self.left_out, self.rows, self.y)
        self.held = self.moved.held

    @cached_property
    def search_pool(self) -> Pool:
        return self.moved.search_pool(self.pool)

    def atoms_among(self, new: Rows, pool: Pool, own: float | Floats) -> Atoms:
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
        return Guarantee(1 - 2 * alpha, is_tight=False)
