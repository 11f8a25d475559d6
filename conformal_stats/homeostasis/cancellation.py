"""Bias and shift: what a method does to the reference mean when there is no noise."""

from dataclasses import replace

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.learners.odds import OddsLearner
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import Plan
from conformal_stats.core.scores.residual import Pearson, Residual

# Both the reference and the noise-free learner are iterated fits, so ties are this loose.
_TIE = 1e-8


def without_noise(method: Calibration, kept: Floats, truth: Floats) -> Calibration:
    """Run a method again on the `kept` rows, with the reference mean as their response.

    The dispersion and the spread describe the noise, so they stay as the fit learned them.
    """
    score = method.plan.score
    if isinstance(score, Residual):
        spreads = {key: getattr(model, "spread", None) for key, model in method.models.items()}
        score = replace(score, spreads=spreads)
    else:
        score = Pearson(score.request, spreads=dict.fromkeys(method.models))
    plan = Plan(method.plan.learner.afresh(method.fit.family), score)
    rows = method.rows if kept.all() else method.rows.take(kept)
    partition = None if method.partition is None else method.partition[kept]
    return type(method)(plan, rows, truth, partition)


def cancellation(noiseless: Calibration, new: Rows, truth: Floats) -> dict[str, Floats]:
    """The bias, the mean shift, their sum, and the mid-rank of −bias among the shifts."""
    atoms: Atoms = noiseless.atoms(new)
    bias, shift = atoms.centre - truth, atoms.average() - atoms.centre
    family, rows = noiseless.fit.family, np.arange(len(new))
    size = np.abs(truth) + np.abs(noiseless.y).mean()
    margin = noiseless.support(new).tolerance(truth, atoms.centre) + size * (
        _TIE if not family.is_least_squares else _TIE**1.5
    )
    mass = np.add(*atoms.straddle(rows, truth - margin, truth + margin))
    with np.errstate(invalid="ignore"):
        percentile = mass / 2 / atoms.total
    return {"bias": bias, "shift": shift, "net": bias + shift, "percentile": percentile}


def share_beyond_overlap(old: Floats, new: Floats, calibration_rows: int, tail: float) -> float:
    """The share of new rows to which weighting by a logistic ratio would give no bounds."""
    old, new = (part[:: max(len(part) // 2000, 1)] for part in (old, new))
    labels = np.arange(len(old) + len(new)) >= len(old)
    odds = OddsLearner(np.vstack([old, new]), labels).fit(0, np.ones(len(labels), dtype=bool))
    own, total = odds(new), odds(old).mean() * calibration_rows
    return float(np.mean(own > tail * (total + own)))
