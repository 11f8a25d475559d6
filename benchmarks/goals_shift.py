"""The speed goal of weights on atoms that move."""

from functools import partial

import conformal_stats as cs
from benchmarks.measure import frames
from benchmarks.targets import FORMULA, ours, tilt


def weighted(data, new):
    return cs.conformal(FORMULA, data).under_shift(ratio=tilt).predict(new)


def weighted_jackknife():
    problem = frames(100_000)
    return partial(weighted, *problem), [partial(ours, *problem)]


# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [("weighted jackknife+, n = 100,000", "our jackknife+", 1 / 3, None, weighted_jackknife)]
