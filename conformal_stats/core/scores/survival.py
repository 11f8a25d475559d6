"""The score of a censored time, and the masses that make up for the censoring.

References
----------
Kaplan and Meier (1958), "Nonparametric estimation from incomplete observations", Journal of the
American Statistical Association 53.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.blocks import members
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.distribution.censored import CensoredDistribution
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.laws.times import hazard_of_score, score_of_hazard
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.survival.censoring import censoring_weights, follow_up
from conformal_stats.core.learners.survival.fit import SurvivalFit
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model, Score


@dataclass(frozen=True, eq=False)
class TimeModel(Model):
    fit: SurvivalFit

    def locate(self, rows: Rows) -> ScoreMap:
        return self.fit.locate(rows)


class TimeScore(Score):
    """A time's place in the working law. That of a censored time is only a lower limit."""

    name = "quantile"
    default_method = "cv+"

    def learn(self, learner: Learner, fit: Fit, sample: Sample, key: int = MAIN) -> Model:
        assert isinstance(fit, SurvivalFit)
        return TimeModel(fit)

    def pool(self, calibration: Any) -> Pool:
        """The law of the scores, by Kaplan and Meier, from rows that are weighted for censoring.

        Weights deal with all censoring before τ. A row that reaches τ passes its mass to higher
        scores. That is right under a right model, and under a wrong one errs to the safe side.
        """
        pool = super().pool(calibration)
        rows = calibration.rows.take(calibration.scored)
        y = calibration.y[calibration.scored]
        tau = follow_up(rows.roles["events"], y)
        if tau == np.inf:
            return pool
        scores = calibration.held.score(np.minimum(y, tau))
        is_event = (rows.roles["events"] == 1) & (y < tau)
        masses = np.ones(len(y)) if pool.masses is None else pool.masses.copy()
        for _, own in members(np.zeros(len(y), int) if rows.groups is None else rows.groups):
            weights = censoring_weights(rows.take(own), y[own], tau, masses[own])
            scores[own], masses[own] = _product_limit(scores[own], is_event[own], weights)
        return Pool(pool.positions, scores, masses=masses, clusters=pool.clusters)

    def distribution(self, calibration: Any, build: Callable[[Any], Distribution]) -> Distribution:
        plain = build(calibration)
        scored = calibration.scored
        tau = follow_up(calibration.rows.roles["events"][scored], calibration.y[scored])
        parts = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return replace(CensoredDistribution(**parts), follow_up=tau)


def _product_limit(scores: Floats, is_event: Mask, weights: Floats) -> tuple[Floats, Floats]:
    """Scores and masses. The rows without events carry what is left after the last score.

    They spread it as the working law spreads its own tail.
    """
    order = np.lexsort((~is_event, scores))
    at_risk = weights[order][::-1].cumsum()[::-1]
    hazards = (weights * is_event)[order] / np.maximum(at_risk, 1e-300)
    survival = np.cumprod(1 - hazards)
    masses = np.empty(len(scores))
    masses[order] = -np.diff(survival, prepend=1.0) * at_risk[0]
    others = np.flatnonzero(~is_event)
    masses[others] = survival[-1] * at_risk[0] / max(len(others), 1)
    further = -np.log1p(-(np.arange(len(others)) + 0.5) / max(len(others), 1))
    scores = scores.copy()
    scores[others] = score_of_hazard(hazard_of_score(scores[weights > 0].max()) + further)
    return scores, masses
