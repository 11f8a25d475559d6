"""The audit's size and power, and how well the record of misses foresees coverage."""

import numpy as np
import pandas as pd
from scipy import special
from sklearn.ensemble import RandomForestRegressor

import conformal_stats as cs
from benchmarks.measure import header, row

RUNS = 1000


def predictors(rng, rows=200):
    """Seven numbers, and a factor with a level of 15%."""
    data = pd.DataFrame({f"x{j}": rng.normal(size=rows) for j in range(1, 8)})
    return data.assign(g=rng.choice(list("abc"), rows, p=[0.5, 0.35, 0.15]))


def departure(rng, spread=lambda data: 1, bend=0.0, rows=200):
    data = predictors(rng, rows)
    errors = rng.standard_t(5, rows) * spread(data)
    return data.assign(y=3 * data["x1"] + bend * data["x3"] ** 2 + errors)


def rare_levels(rng):
    shares = 1 / np.arange(1, 21)
    return departure(rng).assign(
        g=rng.choice(list("abcdefghijklmnopqrst"), 200, p=shares / shares.sum())
    )


def clustered(rng):
    data = departure(rng, rows=400)
    school = np.repeat(np.arange(40), 10)
    x2, effect = rng.normal(size=(2, 40))[:, school]
    return data.assign(school=school, x2=x2, y=data["y"] + effect)


def response(rng, draw):
    data = predictors(rng)
    return data.assign(y=draw(0.7 * data["x1"].to_numpy()))


def counts(rng):
    return response(rng, lambda eta: rng.poisson(np.exp(eta)))


def events(rng):
    return response(rng, lambda eta: rng.binomial(1, special.expit(eta)))


def labels(rng):
    utilities = rng.gumbel(size=(200, 3))
    return response(rng, lambda eta: (utilities + np.outer(eta, [-1, 0, 1])).argmax(axis=1))


def noise(rng):
    return response(rng, lambda eta: rng.normal(size=len(eta)))


def surveyed(rng):
    return departure(rng).assign(weight=rng.lognormal(0, 0.7, 200))


FOREST = RandomForestRegressor(5, min_samples_leaf=5, max_features=3)
DESIGNS = {
    "None": (departure, {}),
    "None, with rare levels": (rare_levels, {}),
    "None, in 40 clusters": (clustered, {"cluster": "school"}),
    "None, in a survey": (surveyed, {"sampling": "weight"}),
    "None, under split": (departure, {"method": "split"}),
    "None, for counts": (counts, {"family": "poisson"}),
    "None, for two labels": (events, {"family": "binomial"}),
    "None, for three labels": (labels, {"family": "multinomial", "folds": 5}),
    "None, for a forest on noise": (noise, {"learner": FOREST, "folds": 5}),
    "e times exp(0.35 x₂)": (
        lambda rng: departure(rng, lambda data: np.exp(0.35 * data["x2"])),
        {},
    ),
    "0.35 x₃² is added": (lambda rng: departure(rng, bend=0.35), {}),
    "e is doubled in a level of 15%": (
        lambda rng: departure(rng, lambda data: 1 + (data["g"] == "c")),
        {},
    ),
}


def audit(runs=RUNS):
    yield header("Departure", "A 5% audit rejects", "Calls coverage uneven")
    for name, (draw, arguments) in DESIGNS.items():
        rng = np.random.default_rng(1)
        tables = [
            cs.conformal("y ~ .", draw(rng), seed=rng, **arguments).audit() for _ in range(runs)
        ]
        rejects = np.mean([table["pvalue"].iloc[0] <= 0.05 for table in tables])
        uneven = np.mean([table["uneven"].any() for table in tables])
        yield row(name, f"{rejects:.3f}", f"{uneven:.3f}")
    yield ""


def report(only):
    for part in (audit,):
        if only in part.__name__:
            yield from part()
