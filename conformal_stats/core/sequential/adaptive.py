"""Adaptive conformal inference: a level that moves with the past misses."""

import math
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints, Picks
from conformal_stats.core.atoms.base import Atoms, PooledAtoms
from conformal_stats.core.methods.base import Method
from conformal_stats.core.ranks import Side, Sign, Tail, rows_needed
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.base import RULES
from conformal_stats.core.scores.base import Score
from conformal_stats.core.sequential.errors import TrackRecord
from conformal_stats.core.sequential.method import Adaptive
from conformal_stats.core.sequential.prefixes import count_below
from conformal_stats.core.sequential.rule import RollingRule, outward_scores

# The step γ at horizon 1, as a share of the tail. For an equal-tailed interval, that makes it α/10.
_STEP_SHARE = Fraction(1, 5)


@RULES.register
class AdaptiveRule(RollingRule):
    """Each tail at each horizon has its own share, which its misses lower."""

    name = "adaptive"
    precedence = 3
    intervals_only = (
        'method="aci" adapts one level at a time, and does not combine with {asked}. '
        'Use predict(), or method="rolling".'
    )
    cause_of_unbounded = "the latest forecasts missed so often that the adapted level is too high"

    @classmethod
    def claims(cls, request: Request, score: Score, named: Method | None) -> bool:
        return isinstance(named, Adaptive)

    def past_ranks(self, record: TrackRecord, tail: Fraction, side: Side) -> Ints:
        return _ranks(record, tail, side, Sign.KEPT)[:-1]

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        assert rows is not None
        assert isinstance(tail, Fraction)
        horizons = self.calibration.horizons(rows)

        def bound(part: PooledAtoms, picks: Picks) -> Floats:
            record = self.calibration.record(int(horizons[picks][0]))
            rank = int(_ranks(record, tail, side, sign)[-1])
            return part.bound(Fraction(rank, len(record) + 1), side, sign)

        return atoms.by_pool(bound)


def _ranks(record: TrackRecord, tail: Fraction, side: Side, sign: Sign) -> Ints:
    scores = outward_scores(record, side, sign)
    # Forecasts that overlap miss together, so that one surprise counts `horizon` times.
    step = _STEP_SHARE * tail / record.horizon
    return adapted_ranks(scores, record.origins, record.known, tail, step)


def adapted_ranks(scores: Floats, times: Ints, known: Ints, tail: Fraction, step: Fraction) -> Ints:
    """The rank of the lower bound of each past forecast, and last that of the next one.

    Forecast i ranks among the first `known[i]` scores, and misses if its own lies below the bound.
    At a rank of 0 the bound is infinite. The tail's share starts at `tail`, once the scores are
    enough for that. As each time's misses come in, it moves by `step` × (`tail` − their mean).
    """
    at_or_below = count_below(scores, known, np.nextafter(scores, np.inf)).tolist()
    starts = np.flatnonzero(np.diff(times, prepend=-1))
    stops = np.append(starts[1:], len(scores))
    counts = np.append(known[starts], len(scores))
    times_known = starts.searchsorted(counts).tolist()
    needed = rows_needed(tail)
    target = float(tail)
    rate = float(step)

    # Entry j is the tail's share once the first j times have come in.
    shares = [target]
    ranks = []
    for time, count in enumerate(counts.tolist()):
        share = shares[times_known[time]]
        # The margin keeps a product that is whole in theory from rounding down.
        rank = min(max(math.floor(share * (count + 1) + 1e-9), 0), count)
        ranks.append(rank)
        if time == len(starts):
            break
        change = 0.0
        if count >= needed:
            misses = [below < rank for below in at_or_below[starts[time] : stops[time]]]
            change = rate * (target - sum(misses) / len(misses))
        shares.append(shares[-1] + change)
    return np.repeat(ranks, np.append(stops - starts, 1)[: len(ranks)])
