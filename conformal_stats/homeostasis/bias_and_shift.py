"""Xie and Zheng's bias and shift: why a wrong model covers, and when it stops.

The truth is y = μ₀(x) + ε (their equation 10), and the learner fits some other μ₁ (11). The ends of
an interval are quantiles of the atoms aᵢ, one for each calibration row i:

    split (17):       aᵢ = μ̂(x_new) + yᵢ − μ̂(xᵢ)
    jackknife+ (19):  aᵢ = μ̂₋ᵢ(x_new) + yᵢ − μ̂₋ᵢ(xᵢ)

Given the predictors, an atom misses the true mean by E[aᵢ] − μ₀(x_new) = bias + shift(i). The paper
defines the two in unnumbered displays, after (17) and after (19):

    bias     = E[μ̂(x_new)] − μ₀(x_new)
    shift(i) = E[aᵢ − μ̂(x_new)]

Least squares is linear in y, so these expectations are what the method gives when each yᵢ is
replaced by μ₀(xᵢ). `Noiseless` runs it so. For other learners, that run is our definition.

With μ₀ = z'β₁ + w'β₂ (12) and a model of z alone (13), let w⊥ be what is left of w after regressing
it on z over the fitting rows, and g the hat values of z. The paper's closed forms are then

    bias = −w⊥_new' β₂
    split:       shift(i) = w⊥ᵢ' β₂
    jackknife+:  shift(i) = w⊥ᵢ' β₂ (1 − g_{i,new}) / (1 − g_{ii})

and `test_closed_forms`, in tests/homeostasis/test_homeostasis.py, holds this module to them.
In practice μ₀ is the `reference`. The atoms come
from `atoms_among`, in `core.methods.split` and `core.methods.jackknife`.

References
----------
Xie and Zheng (2022), "Homeostasis phenomenon in conformal prediction and predictive distribution
functions", International Journal of Approximate Reasoning 141, section 3.
"""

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
        # yᵢ = μ₀(xᵢ): equation 10 without ε. The split or the folds stay the same.
        rows, y = self._as_glm(self.rows, means)
        with held_warnings():
            self.calibration = type(original)(learner, score, rows, y, partition)

    def _as_glm(self, rows: Rows, means: Floats) -> tuple[Rows, Floats]:
        if "trials" in rows.roles:
            # A row of no trials must weigh nothing, and yet have a finite unit.
            rows = rows.with_roles(trials=np.maximum(rows.roles["trials"], 1e-12))
        # Survey weights are no precisions, so they keep their own role.
        glm_rows, y = self.family.as_glm(rows.with_roles(sampling=None), means)
        return glm_rows.with_roles(sampling=rows.roles.get("sampling")), y

    def columns(self, new: Rows, means: Floats) -> dict[str, Floats]:
        """The bias, the mean shift, their sum, and the mid-rank of −bias among the shifts."""
        # The truth is μ₀(x_new). The atoms are E[aᵢ], and their centre is E[μ̂(x_new)].
        glm_rows, truth = self._as_glm(new, means)
        atoms = self.calibration.atoms(glm_rows)
        # bias = E[μ̂(x_new)] − μ₀(x_new). `expected` only turns proportions into counts.
        bias = self.family.expected(atoms.centre - truth, new)
        # The average of shift(i) = E[aᵢ] − E[μ̂(x_new)], as in sections 3.1.1 and 3.2.1.
        shift = self.family.expected(atoms.average() - atoms.centre, new)
        size = np.abs(truth) + np.abs(self.calibration.y).mean()
        tie = _LEAST_SQUARES_TIE if self.family.is_least_squares else _TIE
        support = self.family.support(self.calibration.magnitude, new)
        margin = support.tolerance(truth, atoms.centre) + tie * size
        # shift(i) < −bias just where E[aᵢ] < μ₀(x_new).
        mass_below, mass_at_or_below = atoms.straddle(
            np.arange(len(new)), truth - margin, truth + margin
        )
        with np.errstate(invalid="ignore"):
            percentile = (mass_below + mass_at_or_below) / 2 / atoms.total
        return {"bias": bias, "shift": shift, "net": bias + shift, "percentile": percentile}

    def shifts_at(self, row: Rows) -> Floats:
        """shift(i) = E[aᵢ] − E[μ̂(x_new)], for the calibration rows that count for one new row."""
        glm_row, _ = self._as_glm(row, np.zeros(1))
        atoms = self.calibration.atoms(glm_row)
        shifts = atoms.matrix(np.array([0]))[0] - atoms.centre[0]
        return self.family.expected(shifts, row)

    def own_misses(self) -> Floats:
        """μ₀(xᵢ) − E[μ̂(xᵢ)], under the fit without row i. For split, these are the shifts."""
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
