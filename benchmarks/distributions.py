"""Whole distributions on the sweep's real tables, judged on a quarter of each that is held out.

`python -m benchmarks.distributions` also lists the ten fits that do worst against `y ~ 1`.
"""

import warnings

import numpy as np
import pandas as pd

import conformal_stats as cs
from benchmarks.measure import header, row
from benchmarks.quality import Regression
from benchmarks.quality import load as load_regression
from benchmarks.sweep import LABELS, cases

FEWEST_ROWS = 200
MOST_NEW_ROWS = 500
AMOUNTS = [
    Regression("Ecdat", "MedExp", "med ~ age + sex + ndisease + health + physlim"),
    Regression("Ecdat", "Workinghours", "hours ~ income + age + education + child5 + child13"),
    Regression("wooldridge", "mroz", "hours ~ educ + exper + age + kidslt6"),
]


def figures(formula, family, data, new, plain_family=None):
    """The means of the distributions and of the responses, their zeros, and two mean CRPS."""
    # statsmodels puts its own warning filters first, when it is imported.
    warnings.simplefilter("ignore")
    response = formula.partition(" ~ ")[0]
    y = new[response]
    dist = cs.conformal(formula, data, family, seed=1).distribution(new, unseen="nan")
    plain = cs.conformal(f"{response} ~ 1", data, plain_family or family, seed=1).distribution(new)
    table = pd.DataFrame({"crps": dist.crps(y), "plain": plain.crps(y)})
    if family not in LABELS:
        table = table.assign(mean=dist.mean(), y=y, chance_of_zero=dist.cdf(0), zeros=y <= 0)
    return table.dropna().mean()


def judged():
    lines = {}
    for case in cases():
        if len(case.data) >= FEWEST_ROWS:
            is_new = np.random.default_rng(0).random(len(case.data)) < 0.25
            new = case.data[is_new].sample(frac=1, random_state=0)[:MOST_NEW_ROWS]
            try:
                found = figures(case.formula, case.family, case.data[~is_new], new)
            except cs.ConformalError:
                continue
            lines[case.family, case.table, case.response] = found
    table = pd.DataFrame(lines).T.dropna(subset="crps")
    return table.assign(ratio=table["crps"] / table["plain"])


def report(only):
    yield header(
        "Family",
        "Fits",
        "Median CRPS over `y ~ 1`'s",
        "Over 1.05",
        "Mean off by 25%",
        "`cdf(0)` off by 0.1",
    )
    for family, own in judged().groupby(level=0, sort=False):
        is_off = (own["mean"] - own["y"]).abs() > 0.25 * np.maximum(own["y"].abs(), own["plain"])
        misses_zeros = (own["chance_of_zero"] - own["zeros"]).abs() > 0.1
        checks = [
            "" if family in LABELS else f"{each.mean():.0%}" for each in (is_off, misses_zeros)
        ]
        is_worse = own["ratio"] > 1.05
        yield row(
            family, len(own), f"{own['ratio'].median():.2f}", f"{is_worse.mean():.0%}", *checks
        )
    yield "\n" + header(
        "Tweedie",
        "Share of zeros",
        "`cdf(0)`",
        "Mean over the true one",
        "CRPS over the response's own",
    )
    for regression in AMOUNTS:
        data = load_regression(regression)
        folds = np.arange(len(data)) % 4
        found = sum(
            figures(regression.formula, "tweedie", data[folds != k], data[folds == k], "gaussian")
            / 4
            for k in range(4)
        )
        ratios = found["mean"] / found["y"], found["crps"] / found["plain"]
        cells = found["zeros"], found["chance_of_zero"], *ratios
        yield row(regression.name, *(f"{cell:.3f}" for cell in cells))


if __name__ == "__main__":
    print(judged().nlargest(10, "ratio").round(3).to_string())
