"""A running test of exchangeability: sequential p-values, and a martingale that bets on them.

References
----------
Vovk, Petej, Nouretdinov, Ahlberg, Carlsson and Gammerman (2021), "Retrain or not retrain: conformal
test martingales for change-point detection", Conformal and Probabilistic Prediction and
Applications.
"""

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.sequential.prefixes import count_below

JUMP_RATE = 0.01


def sequential_pvalues(reference: Floats, arrivals: Floats, draws: Floats) -> Floats:
    """The smoothed p-value of each arrival among the reference and all earlier arrivals.

    Large values get small p-values. `draws` are uniform, and break the ties.
    """
    ordered = np.sort(reference)
    earlier = np.arange(len(arrivals))
    smaller = ordered.searchsorted(arrivals) + count_below(arrivals, earlier, arrivals)
    tied = ordered.searchsorted(arrivals, side="right") - ordered.searchsorted(arrivals)
    tied += _earlier_ties(arrivals)
    others = len(reference) + earlier
    larger = others - smaller - tied
    return (larger + draws * (tied + 1)) / (others + 1)


def _earlier_ties(values: Floats) -> Floats:
    """Count, for each value, the equal ones before it."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    ties = np.empty(len(values), dtype=np.intp)
    ties[order] = np.arange(len(values)) - ordered.searchsorted(ordered)
    return ties


def simple_jumper(pvalues: Floats) -> Floats:
    """The Simple Jumper's capital after each p-value, from a capital of 1.

    One account bets on small p-values, one on large ones, and one does not bet. Before each bet,
    a share `JUMP_RATE` of the capital is divided equally among them.
    """
    stay = 1 - JUMP_RATE
    jump = JUMP_RATE / 3
    on_small = on_large = 1 / 3
    growths = []
    # The accounts are held as shares of the capital, which itself may overflow.
    for excess in (pvalues - 0.5).tolist():
        on_small = stay * on_small + jump
        on_large = stay * on_large + jump
        growth = 1 + (on_large - on_small) * excess
        on_small *= (1 - excess) / growth
        on_large *= (1 + excess) / growth
        growths.append(growth)
    with np.errstate(over="ignore", under="ignore"):
        return np.exp(np.cumsum(np.log(growths)))
