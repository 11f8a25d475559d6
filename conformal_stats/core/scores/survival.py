"""The score of a censored time, and the masses that make up for the censoring.

References
----------
Kaplan and Meier (1958), "Nonparametric estimation from incomplete observations", Journal of the
American Statistical Association 53.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.blocks import members
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.distribution.censored import CensoredDistribution, Visits
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.laws.times import hazard_of_score, score_of_hazard
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.survival.censoring import Censoring, follow_up
from conformal_stats.core.learners.survival.fit import SurvivalFit
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model, Score

# The weights for censoring are renewed so many times along the scores.
_STAGES = 25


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

        That is right under a right model of the times, whatever the weights. Under a wrong one,
        and right weights, it errs to the safe side.
        """
        pool = super().pool(calibration)
        rows = calibration.rows.take(calibration.scored)
        y = calibration.y[calibration.scored]
        tau = follow_up(rows.roles["events"], y)
        if tau == np.inf:
            return pool
        is_event = (rows.roles["events"] == 1) & (y <= tau)
        times = np.minimum(y, tau)
        if visits := Visits.among(y[rows.roles["events"] == 1]):
            # A row that was well at a visit has outlived that visit's whole cell.
            times = np.where(is_event, times, visits.end_of_cell(times))
        scores = calibration.held.score(times)
        is_lost = ~is_event & (y < tau)
        masses = np.ones(len(y)) if pool.masses is None else pool.masses.copy()
        for _, group in members(np.zeros(len(y), int) if rows.groups is None else rows.groups):
            own = group[np.lexsort((~is_event[group], scores[group]))]
            censoring = None
            if is_lost[own].any():
                censoring = Censoring(rows.take(own), times[own], is_lost[own])
            maps = calibration.held[own]
            hazards = _hazards(scores[own], is_event[own], masses[own], maps, censoring)
            scores[own], shares = _product_limit(scores[own], is_event[own], hazards)
            masses[own] = shares * masses[own].sum()
        return Pool(pool.positions, scores, masses=masses, clusters=pool.clusters)

    def distribution(self, calibration: Any, build: Callable[[Any], Distribution]) -> Distribution:
        plain = build(calibration)
        events = calibration.rows.roles["events"][calibration.scored]
        y = calibration.y[calibration.scored]
        parts = {field.name: getattr(plain, field.name) for field in fields(plain)}
        parts["follow_up"] = follow_up(events, y)
        return CensoredDistribution(**parts, visits=Visits.among(y[events == 1]))


def _hazards(
    scores: Floats, is_event: Mask, masses: Floats, maps: ScoreMap, censoring: Censoring | None
) -> Floats:
    """Each event's share of the weight that is at risk at its score. The scores are in order.

    A row's weight is that of the time which would have this score. It is renewed in stages.
    """
    hazards = np.zeros(len(scores))
    events = np.flatnonzero(is_event)
    if len(events) == 0:
        return hazards
    for stage in np.array_split(events, min(len(events), _STAGES)):
        at_risk = slice(stage[0], None)
        weights = masses[at_risk]
        if censoring is not None:
            weights = weights * censoring.weights(maps[at_risk].response(scores[stage[0]]), at_risk)
        places = stage - stage[0]
        hazards[stage] = weights[places] / weights[::-1].cumsum()[::-1][places]
    return hazards


def _product_limit(scores: Floats, is_event: Mask, hazards: Floats) -> tuple[Floats, Floats]:
    """Scores and their shares. The rows without events carry what is left after the last score.

    They spread it as the working law spreads its own tail.
    """
    survival = np.cumprod(1 - hazards)
    shares = -np.diff(survival, prepend=1.0)
    others = np.flatnonzero(~is_event)
    shares[others] = survival[-1] / max(len(others), 1)
    further = -np.log1p(-(np.arange(len(others)) + 0.5) / max(len(others), 1))
    moved = scores.copy()
    moved[others] = score_of_hazard(hazard_of_score(scores[-1]) + further)
    return moved, shares
