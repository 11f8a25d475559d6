"""Adaptive conformal inference: a level that moves with the past misses."""

import math
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.prefixes import count_below
from conformal_stats.core.ranks import rows_needed

# The level moves in steps of this share of α.
STEP_SHARE = Fraction(1, 10)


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
