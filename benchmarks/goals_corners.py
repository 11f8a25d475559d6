"""The goals of calls and shapes that lie off the main path."""

from functools import partial

import conformal_stats as cs
from benchmarks import shapes
from benchmarks.measure import formula, frames

FORMULA = formula()
ROWS = 1_000_000


def intervals(data, new, **arguments):
    return cs.conformal(FORMULA, data, seed=1, **arguments).predict(new)


def evaluation(family, method):
    data, new = frames(ROWS, family)

    def fresh_fit():
        return (cs.conformal(FORMULA, data, family, method=method, seed=1),)

    work = (lambda fit: fit.evaluate(new), fresh_fit)
    return work, [partial(intervals, data, new, family=family, method=method)]


def levels(shape):
    return partial(shapes.ours, *shapes.SHAPES[shape](100_000)), []


EVALUATED = {
    "Gaussian jackknife+": ("gaussian", "jackknife+"),
    "Gaussian cv+": ("gaussian", "cv+"),
    "Poisson jackknife+": ("poisson", "jackknife+"),
}
# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [
    *(
        (
            f"`evaluate`, {name}, n = 1,000,000",
            "our fit and prediction",
            1 / 3,
            None,
            partial(evaluation, *arguments),
        )
        for name, arguments in EVALUATED.items()
    ),
    ("500 levels, n = 100,000", "", None, 0.6, partial(levels, "a factor with 500 levels")),
    ("500 levels, Poisson, n = 100,000", "", None, 0.6, partial(levels, "500 levels, Poisson")),
]
