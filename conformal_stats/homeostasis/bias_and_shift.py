"""Bias and shift: what a method does to the reference's mean when there is no noise."""

from dataclasses import replace

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import Score
from conformal_stats.core.scores.residual import Pearson, Residual, ResidualModel
from conformal_stats.errors import held_warnings

# Both the reference and the noise-free learner are iterated fits, so ties are this loose.
_TIE = 1e-8
_LEAST_SQUARES_TIE = 1e-12


class Noiseless:
    """A fit's method, run again on the `kept` rows with the reference's `means` as responses.

    Successes out of trials are worked as proportions, and given back as counts.
    """

    def __init__(self, original: Calibration, kept: Mask, means: Floats) -> None:
        # The dispersion describes the noise, so it stays as the fit learned it.
        self.family = original.fit.family
        learner = original.learner.afresh(self.family)
        self.rows = original.rows if kept.all() else original.rows.take(kept)
        partition = None if original.partition is None else original.partition[kept]
        score = _score_without_noise(original)
        rows, y = self._as_glm(self.rows, means)
        with held_warnings():
            self.calibration = type(original)(learner, score, rows, y, partition)

    def _as_glm(self, rows: Rows, means: Floats) -> tuple[Rows, Floats]:
        if "trials" in rows.roles:
            # A row of no trials must weigh nothing, and yet have a finite unit.
            rows = rows.with_roles(trials=np.maximum(rows.roles["trials"], 1e-12))
        return self.family.as_glm(rows, means)

    def columns(self, new: Rows, means: Floats) -> dict[str, Floats]:
        """The bias, the mean shift, their sum, and the mid-rank of −bias among the shifts."""
        glm_rows, truth = self._as_glm(new, means)
        atoms = self.calibration.atoms(glm_rows)
        bias = self.family.expected(atoms.centre - truth, new)
        shift = self.family.expected(atoms.average() - atoms.centre, new)
        size = np.abs(truth) + np.abs(self.calibration.y).mean()
        tie = _LEAST_SQUARES_TIE if self.family.is_least_squares else _TIE
        support = self.family.support(self.calibration.magnitude, new)
        margin = support.tolerance(truth, atoms.centre) + tie * size
        mass_below, mass_at_or_below = atoms.straddle(
            np.arange(len(new)), truth - margin, truth + margin
        )
        with np.errstate(invalid="ignore"):
            percentile = (mass_below + mass_at_or_below) / 2 / atoms.total
        return {"bias": bias, "shift": shift, "net": bias + shift, "percentile": percentile}

    def shifts_at(self, row: Rows) -> Floats:
        """The shifts of the calibration rows that count for one new row."""
        glm_row, _ = self._as_glm(row, np.zeros(1))
        atoms = self.calibration.atoms(glm_row)
        shifts = atoms.matrix(np.array([0]))[0] - atoms.centre[0]
        return self.family.expected(shifts, row)

    def own_misses(self) -> Floats:
        """By how much the calibration rows were missed, which their scores hand on as shifts."""
        scored = self.calibration.scored
        misses = np.zeros(len(self.rows))
        misses[scored] = self.calibration.y[scored] - self.calibration.held.fit
        return self.family.expected(misses, self.rows)[scored]


def _score_without_noise(original: Calibration) -> Score:
    """The fit's own score with the spreads that it learned, if that is a residual; or Pearson's."""
    score = original.score
    spreads = {
        key: model.spread if isinstance(model, ResidualModel) else None
        for key, model in original.models.items()
    }
    if isinstance(score, Residual):
        return replace(score, spreads=spreads)
    return Pearson(score.request, spreads=spreads)
