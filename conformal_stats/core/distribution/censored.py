"""The distribution of a time that was followed only so long."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.crps.general import Convert
from conformal_stats.core.distribution.numbers import Bounds, Distribution, Observed, Ranks
from conformal_stats.core.learners.survival.censoring import censoring_weights, follow_up
from conformal_stats.core.ranks import Tail
from conformal_stats.core.rows import Rows
from conformal_stats.errors import warn


class CensoredDistribution(Distribution):
    """No bound or p-value tells apart two times from the end of the `follow_up` on."""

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
        is_lost = (events == 0) & (y < tau)
        weights = censoring_weights(rows, y, tau, np.ones(len(y))) if is_lost.any() else None
        return Observed(np.minimum(y, tau), weights, tau)


class CensoredRanks(Ranks):
    @cached_property
    def _masses(self) -> tuple[Floats, Floats]:
        tau = self.distribution.follow_up
        followed = Ranks(self.distribution, self.rows, np.minimum(self.y, tau))
        return followed.under, np.where(self.y < tau, followed.through, self.total)
