"""Conformalised quantile regression, on top of split or cv+. It yields two ends, no more."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members, progress
from conformal_stats.core.atoms.base import Atoms, Tail
from conformal_stats.core.atoms.folds import Locate, fold_atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.quantiles import fit_quantile, quantile_learner
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.methods.cv import CrossValidation
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.model import MAIN, Model


class QuantileBand:
    """The fitted α/2 and 1 − α/2 quantiles of each fold, and the scores max(lo − y, y − hi)."""

    def __init__(self, method: Calibration, alpha: Fraction) -> None:
        self.method = method
        crossed = isinstance(method, CrossValidation)
        self.folds = method.partition if crossed else np.full(len(method.scored), MAIN)
        assert self.folds is not None
        self.quantiles: dict[tuple[int, int], Callable[[Rows], tuple[Floats, Floats]]] = {}
        self.held = {side: np.empty(len(method.scored)) for side in (-1, 1)}
        parts = list(members(self.folds))
        for fold, inside in progress(parts, len(parts), "Fitting quantiles"):
            fitting = np.delete(method.fitting, inside) if crossed else method.fitting
            for side, probability in ((-1, alpha / 2), (1, 1 - alpha / 2)):
                locate = self._fit(method.models[fold], fitting, float(probability))
                self.quantiles[fold, side] = locate
                self.held[side][inside] = locate(method.rows.take(method.scored[inside]))[0]
        y = method.y[method.scored]
        self.scores = np.maximum(self.held[-1] - y, y - self.held[1]) / method.held_unit
        everyone, slack = np.arange(len(y)), 1 + np.abs(self.scores)
        self.pools = {side: Pool(everyone, side * self.scores, slack) for side in (-1, 1)}

    def _fit(
        self, model: Model, fitting: Ints, probability: float
    ) -> Callable[[Rows], tuple[Floats, Floats]]:
        plan = self.method.plan
        direct = quantile_learner(plan.estimator, probability) is not None

        def prepare(rows: Rows) -> tuple[Floats, Floats, Floats]:
            # The mean and the unit carry the link, offset, learner and weights into the fit.
            mean, unit = model.locate(rows)
            if direct and rows.offset is None:
                return rows.x, np.zeros(len(rows)), unit
            return np.column_stack([rows.x, mean, unit]), mean, unit

        x, base, _ = prepare(self.method.rows.take(fitting))
        errors = self.method.y[fitting] - base
        quantile = fit_quantile(x, errors, probability, plan.estimator, plan.seed)

        def locate(rows: Rows) -> tuple[Floats, Floats]:
            x, base, unit = prepare(rows)
            return (base + quantile(x) if len(rows) else base), unit

        return locate

    def atoms(self, new: Rows | None, side: int) -> Atoms:
        """The atoms of one end: at new rows, or else at the calibration rows themselves."""
        method, folds = self.method, self.folds
        if new is None:
            return method.held_out_around(self.held[side], method.held_unit, self.pools[side])
        assert folds is not None
        locate: Locate = lambda fold, rows: self.quantiles[fold, side](rows)  # noqa: E731

        def make(picks: Ints | slice, pool: Pool) -> Atoms:
            rows = new.take(picks)
            return fold_atoms(*locate(int(folds[0]), rows), pool, folds, locate, rows)

        return method.within_groups(new.groups, self.pools[side], make)


class QuantileEnds(Atoms):
    """Answers `end` alone, by fitting the band for the level asked."""

    def __init__(
        self, plain: Atoms, new: Rows | None, band: Callable[[Fraction], QuantileBand]
    ) -> None:
        self.centre, self.count, self._new, self._band = plain.centre, plain.count, new, band

    def end(self, tail: Tail, side: int, symmetric: bool) -> Floats:
        assert isinstance(tail, Fraction)
        return self._band(tail).atoms(self._new, side).end(tail, side, symmetric=False)
