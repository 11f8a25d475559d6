"""The score of a censored time, and its distribution as far as it was followed."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import members
from conformal_stats.core.atoms.crps import Convert
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.distribution import Bounds, Distribution, Observed, Ranks
from conformal_stats.core.laws.times import hazard_of_score, score_of_hazard
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.survival import (
    Censoring,
    SurvivalFit,
    follow_up,
    weights_of_outcomes,
)
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Side, Tail
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model, Score, draws_for
from conformal_stats.errors import warn

# --------------------------------------------------------------------------------------------------
# The distribution of a time that was followed only so long.


@dataclass(eq=False)
class CensoredDistribution(Distribution):
    """No bound or p-value tells apart two times from the end of the `follow_up` on."""

    @property
    def fit(self) -> Floats:
        """Its median. A row without calibration rows gets the model's."""
        median = self.quantile(Fraction(1, 2))
        return np.where(np.isnan(median), self.atoms.centre, median)

    @property
    def usual_kind(self) -> str:
        return "lower-bound"

    def interval_at(self, alpha: Tail, kind: str | None, only: Side | None = None) -> Bounds:
        bounds = super().interval_at(alpha, kind or self.usual_kind, only)
        return replace(
            bounds,
            lower=np.minimum(bounds.lower, self.follow_up),
            upper=np.where(bounds.upper < self.follow_up, bounds.upper, np.inf),
        )

    def ranks(self, rows: Ints, y: Floats) -> Ranks:
        return CensoredRanks(self, rows, y)

    def mean(self, convert: Convert | None = None) -> Floats:
        if self.follow_up < np.inf:
            warn(
                f"The mean rests on the model's guess past the follow-up, which ends at "
                f"{self.follow_up:.4g}. Use median() or survival()."
            )
        return super().mean(convert)

    def observed(self, rows: Rows, y: Floats) -> Observed:
        """These rows' own censoring gives their weights. Their follow-up may end sooner."""
        events = rows.roles["events"]
        tau = self.follow_up
        if y.max() < tau and not events.all():
            tau = follow_up(events, y)
            warn(
                f"None of these rows was followed as long as the fitted ones, so they are judged "
                f"only up to {tau:.4g}. A later bound cannot be seen to fail."
            )
        return Observed(np.minimum(y, tau), weights_of_outcomes(rows, y, tau), tau)


class CensoredRanks(Ranks):
    @cached_property
    def _masses(self) -> tuple[Floats, Floats]:
        tau = self.distribution.follow_up
        followed = Ranks(self.distribution, self.rows, np.minimum(self.y, tau))
        return followed.mass_below, np.where(self.y < tau, followed.mass_at_or_below, self.total)


# --------------------------------------------------------------------------------------------------
# The score of a censored time, and the masses that make up for the censoring.
#
# References
# ----------
# Kaplan and Meier (1958), "Nonparametric estimation from incomplete observations", Journal of the
# American Statistical Association 53.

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

    def draws(self, rows: Rows, y: Floats) -> Floats | None:
        """A law jumps only at tied times and at 0. A censored row has outlived its whole jump."""
        events = np.flatnonzero(rows.roles["events"])
        if (np.diff(np.sort(y[events]), prepend=0.0) > 0).all():
            return None
        draws = np.ones(len(y))
        draws[events] = draws_for(rows.take(events), y[events], self.request.seed)
        return draws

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
        outlived = calibration.held.threshold(np.nextafter(times, np.inf))
        scores = np.where(is_event, calibration.scores, outlived)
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
        return CensoredDistribution(**parts)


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
