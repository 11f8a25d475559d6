"""The speed goal of `importance`: no more than 1.5 fits and predictions for each term."""

from functools import partial

import conformal_stats as cs
from benchmarks.measure import formula, frames

TERMS = 10
FORMULA = formula(TERMS)


def importance(n, family):
    data, new = frames(n, family, TERMS)
    fit = cs.conformal(FORMULA, data, family)

    def once_for_each_term():
        for _ in range(TERMS):
            cs.conformal(FORMULA, data, family).predict(new)

    return fit.importance, [once_for_each_term]


# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [
    (
        f"`importance`, {family}, n = {n:,}",
        "our fit and prediction, once a term",
        1 / 1.5,
        None,
        partial(importance, n, family),
    )
    for n, family in ((200, "gaussian"), (100_000, "gaussian"), (5000, "poisson"))
]
