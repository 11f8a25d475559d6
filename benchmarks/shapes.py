"""Awkward data, from data frame to jackknife+ intervals, beside the classical interval."""

from functools import partial

import numpy as np

import conformal_stats as cs
from benchmarks import peers
from benchmarks.measure import (
    duration,
    figure,
    formula,
    frames,
    header,
    memory,
    peak_bytes,
    row,
    seconds,
)

PLAIN = formula()


def changed(n, change, model=PLAIN, family="gaussian", p=10):
    rng = np.random.default_rng(1)
    return model, *(change(part, rng) for part in frames(n, family, p)), family


def same(rows, rng):
    return rows


def levels(rows, rng):
    return rows.assign(g=[f"g{level}" for level in rng.permutation(len(rows)) % 500])


def heavy(rows, rng):
    return rows.assign(
        x0=rng.standard_t(2, len(rows)), y=rows["y"] + rng.standard_cauchy(len(rows))
    )


def tied(rows, rng):
    return (rows > 0).astype(int).assign(y=rows["y"].round())


def rare(rows, rng):
    return rows.assign(y=rng.binomial(rows["y"], 0.005))


def far(n, family):
    data, new = frames(n, family)
    return PLAIN, data, new * 10, family


SHAPES = {
    "200 predictors": lambda n: changed(n, same, formula(200), p=200),
    "200 predictors, Poisson": lambda n: changed(n, same, formula(200), "poisson", 200),
    "a factor with 500 levels": lambda n: changed(n, levels, "y ~ x0 + g"),
    "500 levels, Poisson": lambda n: changed(n, levels, "y ~ x0 + g", "poisson"),
    "splines": lambda n: changed(
        n, same, "y ~ cr(x0, df=6) + cr(x1, df=6, constraints='center') - 1"
    ),
    "heavy tails": lambda n: changed(n, heavy),
    "heavy ties": lambda n: changed(n, tied, formula(3)),
    "rare counts": lambda n: changed(n, rare, family="poisson"),
    "new rows 10 times as far out": lambda n: far(n, "gaussian"),
    "the same, Poisson": lambda n: far(n, "poisson"),
}
SIZES = (10_000, 100_000)


def ours(model, data, new, family, score=None):
    return cs.conformal(model, data, family, score=score).predict(new)


def row_by_row(predict, new):
    for position in range(200):
        predict(new[position : position + 1])


def report(only):
    yield header(
        "shape",
        *(f"n = {n:,}" for n in SIZES),
        "memory",
        "speed-up on classical",
        "with Pearson's score",
    )
    for name, build in SHAPES.items():
        if only in name:
            problems = [build(n) for n in SIZES]
            times = [seconds(partial(ours, *problem), budget=0.5) for problem in problems]
            theirs = [seconds(partial(peers.classical, *p), budget=0.5) for p in problems]
            peaks = (memory(peak_bytes(partial(ours, *problem))) for problem in problems)
            gains = (f"{figure(other / mine)}×" for mine, other in zip(times, theirs, strict=True))
            pearson = ""
            if problems[0][-1] != "gaussian":
                others = [seconds(partial(ours, *p, "pearson"), budget=0.5) for p in problems]
                pearson = ", ".join(
                    f"{figure(t / mine)}×" for mine, t in zip(others, theirs, strict=True)
                )
            yield row(name, *map(duration, times), ", ".join(peaks), ", ".join(gains), pearson)
    name, times, gains = "200 new rows, one at a time", [], []
    if only in name:
        for data, new in map(frames, SIZES):
            fresh = lambda data=data, new=new: (cs.conformal(PLAIN, data).predict, new)  # noqa: E731
            peer = partial(row_by_row, peers.statsmodels_fit(PLAIN, data).get_prediction, new)
            times.append(seconds(row_by_row, fresh))
            gains.append(f"{figure(seconds(peer) / times[-1])}×")
        yield row(name, *map(duration, times), "", ", ".join(gains), "")
