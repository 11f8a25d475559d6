"""How 90% intervals from an informative sample cover the real table that it was drawn from.

A row's chance of being sampled follows its response, and varies tenfold.
"""

import numpy as np
from scipy import stats

import conformal_stats as cs
from benchmarks.measure import header, row
from benchmarks.quality import LEVEL, Regression, load

SAMPLED = 500
REPEATS = 40
TABLES = [
    Regression("AER", "CPS1988", "wage ~ education + experience + smsa"),
    Regression("ggplot2", "diamonds", "price ~ carat + cut", "gamma"),
    Regression("mlmRev", "Exam", "normexam ~ standLRT + sex"),
    Regression("wooldridge", "k401ksubs", "nettfa ~ inc + age + fsize"),
    Regression("wooldridge", "gpa2", "colgpa ~ sat + hsperc + athlete"),
    Regression("ISLR", "Wage", "wage ~ age + education + jobclass"),
]
WAYS = ("Unweighted", "`sampling`", "New rows without weights", "Under split", "Under cv+")


def trial(regression, data, seed):
    response = regression.formula.split(" ~ ")[0]
    chances = 0.1 + 0.9 * (stats.rankdata(data[response]) / len(data)) ** 2
    chances *= SAMPLED / chances.sum()
    data = data.assign(weight=1 / chances)
    sample = data[np.random.default_rng(seed).random(len(data)) < chances]
    plain = cs.conformal(regression.formula, sample, regression.family, seed=seed)
    weighted = plain.update(sampling="weight")
    tables = [
        plain.predict(data, LEVEL),
        weighted.predict(data, LEVEL),
        weighted.predict(data.drop(columns="weight"), LEVEL),
        weighted.update(method="split").predict(data, LEVEL),
        weighted.update(method="cv+").predict(data, LEVEL),
    ]
    return [data[response].between(table["lower"], table["upper"]).mean() for table in tables]


def report(only):
    yield header("Coverage of the whole table", *WAYS)
    for regression in TABLES:
        if only in regression.name:
            data = load(regression)
            found = np.mean([trial(regression, data, seed) for seed in range(REPEATS)], axis=0)
            yield row(f"`{regression.name}`", *(f"{each:.3f}" for each in found))
