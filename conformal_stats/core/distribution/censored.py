"""The distribution of a time that was followed only so long."""

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.crps.general import Convert
from conformal_stats.core.distribution.numbers import Bounds, Distribution, Observed, Ranks
from conformal_stats.core.learners.survival.censoring import follow_up, weights_of_outcomes
from conformal_stats.core.ranks import Tail
from conformal_stats.core.rows import Rows
from conformal_stats.errors import warn

# Times are those of visits if each is shared by this many events, on average.
_EVENTS_PER_VISIT = 5


class Visits:
    """The few times at which events were seen. Each has a cell, halfway to its neighbours."""

    def __init__(self, times: Floats) -> None:
        self._times = times
        gaps = np.diff(times, prepend=0.0)
        self._ends = times + np.append(gaps[1:], gaps[-1]) / 2

    @classmethod
    def among(cls, event_times: Floats) -> Self | None:
        times = np.unique(event_times)
        return cls(times) if 0 < _EVENTS_PER_VISIT * len(times) <= len(event_times) else None

    def nearest(self, y: Floats) -> Floats:
        visits = self._times.take(self._ends.searchsorted(y), mode="clip")
        return np.where(y <= self._ends[-1], visits, y)

    def end_of_cell(self, y: Floats) -> Floats:
        """That of the last visit up to each y, or 0 before the first."""
        ends = np.append(0.0, self._ends)[self._times.searchsorted(y, "right")]
        return np.where(y <= self._ends[-1], ends, y)


@dataclass(eq=False)
class CensoredDistribution(Distribution):
    """No bound or p-value tells apart two times from the end of the `follow_up` on.

    If events were seen only at a few `visits`, curves and quantiles move each atom to the nearest.
    """

    visits: Visits | None = None

    @property
    def usual_kind(self) -> str:
        return "lower-bound"

    def interval_at(self, alpha: Tail, kind: str | None) -> Bounds:
        bounds = super().interval_at(alpha, kind or self.usual_kind)
        return replace(
            bounds,
            lower=np.minimum(bounds.lower, self.follow_up),
            upper=np.where(bounds.upper < self.follow_up, bounds.upper, np.inf),
        )

    def ranks(self, rows: Ints, y: Floats) -> Ranks:
        return CensoredRanks(self, rows, y)

    def quantile(self, probability: Fraction) -> Floats:
        atoms = super().quantile(probability)
        return atoms if self.visits is None else self.visits.nearest(atoms)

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
    distribution: CensoredDistribution

    def cdf(self) -> Floats:
        visits = self.distribution.visits
        y = self.y if visits is None else visits.end_of_cell(self.y)
        return Ranks(self.distribution, self.rows, y).cdf()

    @cached_property
    def _masses(self) -> tuple[Floats, Floats]:
        tau = self.distribution.follow_up
        followed = Ranks(self.distribution, self.rows, np.minimum(self.y, tau))
        return followed.under, np.where(self.y < tau, followed.through, self.total)
