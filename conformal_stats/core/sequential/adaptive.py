"""Adaptive conformal inference: a level that moves with the past misses.

Each tail at each horizon leaves out a share of the scores, which its misses move by steps of γ. In
T steps at horizon 1, its misses then exceed T × tail by at most tail / γ + 1, which is 6.

References
----------
Gibbs, I. and Candès, E. (2021). Adaptive conformal inference under distribution shift. NeurIPS.
"""

from itertools import pairwise

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.methods.base import Method
from conformal_stats.core.ranks import Side, Sign, Tail
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.base import RULES
from conformal_stats.core.scores.base import Score
from conformal_stats.core.sequential.calibration import groups_of
from conformal_stats.core.sequential.method import Adaptive
from conformal_stats.core.sequential.record import HORIZONS_SCORED, Record
from conformal_stats.core.sequential.rule import RollingRule, outward_scores

# The step γ at horizon 1, as a share of the tail. For an equal-tailed interval, that makes it α/10.
_STEP_SHARE = 1 / 5


@RULES.register
class AdaptiveRule(RollingRule):
    """Each tail at each scored horizon has its own share, which its misses lower."""

    name = "adaptive"
    precedence = 3
    intervals_only = (
        'method="aci" adapts one level at a time, and does not combine with {asked}. '
        'Use predict(), or method="rolling".'
    )
    cause_of_unbounded = (
        "the latest forecasts missed so often that the adapted level is too high, or else "
        + RollingRule.cause_of_unbounded
    )
    remedy_for_unbounded = 'Use method="rolling", or add earlier rows'

    @classmethod
    def claims(cls, request: Request, score: Score, named: Method | None) -> bool:
        return isinstance(named, Adaptive)

    def shares(
        self, record: Record, horizons: Ints, times: Floats, tail: float, side: Side, sign: Sign
    ) -> Floats:
        shares = np.empty(len(times))
        scores = outward_scores(record.scores, side, sign)
        for horizon, some in members(np.minimum(horizons, HORIZONS_SCORED)):
            scored = record.scored[record.scored.horizons == horizon]
            places = record.places(scores, scored.made, outward_scores(scored.scores, side, sign))
            # Forecasts that overlap miss together, so that one shock counts `horizon` times.
            step = _STEP_SHARE * tail / horizon
            path = adapted_shares(places, scored.made, scored.due, tail, step)
            shares[some] = path[np.unique(scored.due).searchsorted(times[some], side="right")]
        return shares

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        assert rows is not None
        horizons = self.calibration.horizons(rows)
        shares = np.empty(len(rows))
        for group, some in members(groups_of(rows)):
            now = np.full(len(some), np.inf)
            record = self.calibration.record(group)
            shares[some] = self.shares(record, horizons[some], now, float(tail), side, sign)
        return np.where(shares > 0, atoms.bound(shares, side, sign), side * np.inf)


def adapted_shares(places: Floats, made: Floats, due: Floats, tail: float, step: float) -> Floats:
    """The tail's share at first, and after each distinct time at which outcomes came `due`.

    A forecast misses if its score's place is at most the share when it was `made`. As each time's
    misses come in, the share moves by `step` × (`tail` − their mean).
    """
    times, starts = np.unique(due, return_index=True)
    times_known = times.searchsorted(made, side="right").tolist()
    edges = [*starts.tolist(), len(due)]
    found = places.tolist()
    shares = [tail]
    for start, stop in pairwise(edges):
        # The margin keeps a share that is 0 in theory from rounding to above it.
        misses = sum(1e-12 < shares[times_known[i]] >= found[i] for i in range(start, stop))
        shares.append(shares[-1] + step * (tail - misses / (stop - start)))
    path = np.array(shares)
    return np.where(path > 1e-12, path, 0.0)
