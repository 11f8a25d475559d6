"""The adaptive level, against its recursion in exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from conformal_stats.core.sequential.adaptive import adapted_ranks

TAIL = Fraction(1, 20)
STEP = Fraction(1, 100)


def plain_ranks(scores, times, known):
    changes = {}
    ranks = []
    for row, count in enumerate([*known, len(scores)]):
        share = TAIL + sum(changes.get(earlier, 0) for earlier in range(count))
        rank = min(max(math.floor(share * (count + 1)), 0), count)
        ranks.append(rank)
        if row < len(scores) and count >= 19:
            missed = rank > 0 and scores[row] < np.sort(scores[:count])[rank - 1]
            changes[row] = STEP * (TAIL - int(missed)) / int((times == times[row]).sum())
    return ranks


@pytest.mark.parametrize("horizon", [1, 6])
@pytest.mark.parametrize("most_rows", [1, 3])
def test_ranks_follow_the_recursion(horizon, most_rows):
    rng = np.random.default_rng(horizon)
    times = np.repeat(np.arange(120), rng.integers(1, most_rows + 1, 120))
    scores = np.round(rng.normal(size=len(times)) * (1 + times / 20), 1)
    known = times.searchsorted(times - horizon, side="right")
    ranks = adapted_ranks(scores, times, known, TAIL, STEP)
    assert ranks.tolist() == plain_ranks(scores, times, known.tolist())


def test_without_scores_the_bound_is_infinite():
    nothing = np.arange(0)
    assert adapted_ranks(nothing * 1.0, nothing, nothing, TAIL, STEP).tolist() == [0]
