"""How often 90% intervals hold the total of new rows, on real tables of amounts and counts.

Each line is from random divisions of each table into fitted and new rows.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor

import conformal_stats as cs
from benchmarks.measure import header, row
from benchmarks.quality import LEVEL, Regression, load

FITTED_ROWS = 400
FEW = 10
REPEATS = 200
FOREST_REPEATS = 60
TOLERANCE_FITS = 2000


class Table(NamedTuple):
    regression: Regression
    # A column of a few groups, and one of many clusters.
    group: str
    cluster: str | None = None


def table(package, name, formula, family, group, cluster=None):
    return Table(Regression(package, name, formula, family), group, cluster)


TABLES = [
    table("ggplot2", "diamonds", "price ~ carat + depth", "gaussian", "cut"),
    table("ISLR", "Wage", "wage ~ age + education", "gaussian", "jobclass", "age"),
    table("ISLR", "College", "Apps ~ Enroll + Outstate", "gaussian", "Private"),
    table("mosaicData", "SaratogaHouses", "price ~ livingArea + age", "gaussian", "centralAir"),
    table("AER", "CPS1988", "wage ~ education + experience", "gaussian", "region"),
    table("AER", "Guns", "violent ~ income + afam", "gaussian", "law", "state"),
    table("plm", "Produc", "gsp ~ emp + unemp", "gaussian", "region", "state"),
    table("plm", "Cigar", "sales ~ price + ndi", "gaussian", None, "state"),
    table(
        "gapminder", "gapminder", "gdpPercap ~ lifeExp + year", "gaussian", "continent", "country"
    ),
    table("Ecdat", "MedExp", "med ~ age + ndisease + health", "tweedie", "sex"),
    table("Ecdat", "Workinghours", "hours ~ income + age + education", "tweedie", "owned"),
    table("AER", "NMES1988", "visits ~ chronic + health + school", "poisson", "gender"),
    table("AER", "DoctorVisits", "visits ~ illness + reduced + age", "poisson", "gender"),
    table("pscl", "bioChemists", "art ~ ment + kid5 + phd", "poisson", "fem"),
    table("lme4", "grouseticks", "TICKS ~ HEIGHT + YEAR", "negative_binomial", "YEAR", "BROOD"),
]


def rows_of(each):
    data = load(each.regression)
    return data, each.regression.formula.split(" ~ ")[0]


def divided(data, rng, cluster=None):
    """Fitted rows and as many new ones, of other clusters if a column of those is named."""
    if cluster is None:
        size = min(FITTED_ROWS, len(data) // 2)
        picks = rng.permutation(len(data))
        return data.iloc[picks[:size]], data.iloc[picks[size : 2 * size]]
    labels = rng.permutation(data[cluster].unique())
    is_fitted = data[cluster].isin(labels[::2])
    new = data[~is_fitted]
    return data[is_fitted], new.iloc[rng.permutation(len(new))]


def covers(totals, new, response, by=None):
    sums = new[response].sum() if by is None else new.groupby(by, observed=True)[response].sum()
    return np.mean((totals["lower"] <= sums) & (sums <= totals["upper"]))


def independent_draws(fit, new, response, seed):
    sums = fit.distribution(new).sample(400, seed).sum()
    lower, upper = sums.quantile([(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return lower <= new[response].sum() <= upper


def ways(each, is_positive):
    """The arguments of the fit and of the total, by the name of the line."""
    _, _, formula, family = each.regression
    response, terms = formula.split(" ~ ")
    plain = {"formula": formula, "family": family}
    forest = RandomForestRegressor(30, min_samples_leaf=5)
    yield "The family's GLM", plain, {}
    yield "Sums of independent draws from it", plain, None
    if is_positive:
        yield "A log response", {"formula": f"log({response}) ~ {terms}"}, {"back_transform": True}
        yield "A wrong gamma model", plain | {"family": "gamma"}, {}
    yield "A forest", {"formula": formula, "learner": forest, "folds": 5}, {}
    if each.group:
        yield "Each group", plain, {"by": each.group}
    if each.cluster:
        yield "New clusters", plain | {"cluster": each.cluster}, {}


def coverages(data, response, fitting, asking):
    """With a few new rows, and with all."""
    hits = []
    for seed in range(FOREST_REPEATS if "learner" in fitting else REPEATS):
        old, new = divided(data, np.random.default_rng(seed), fitting.get("cluster"))
        fit = cs.conformal(data=old, seed=seed, **fitting)
        hits.append(
            [
                independent_draws(fit, part, response, seed)
                if asking is None
                else covers(
                    fit.total(part, level=LEVEL, **asking), part, response, asking.get("by")
                )
                for part in (new[:FEW], new)
            ]
        )
    return np.mean(hits, axis=0)


def report(only):
    found = {}
    for each in TABLES:
        data, response = rows_of(each)
        for name, fitting, asking in ways(each, data[response].min() > 0):
            if only in name:
                line = coverages(data, response, fitting, asking)
                found.setdefault(name, {})[each.regression.name] = line
    yield header("Totals by", "Tables", f"{FEW} new rows", "As many as fitted", "Under 0.8")
    for name, lines in found.items():
        few, many = np.mean(list(lines.values()), axis=0)
        short = [f"`{each}` {min(line):.2f}" for each, line in lines.items() if min(line) < 0.8]
        listed = ", ".join(short) if len(short) < 5 else f"{len(short)} tables"
        yield row(name, len(lines), f"{few:.3f}", f"{many:.3f}", listed)
    if only in "tolerance":
        yield from tolerance()


def tolerance():
    """A wrong model of skewed errors, in a population so large that its contents can be counted."""
    rng = np.random.default_rng(0)
    population = pd.DataFrame({"x": rng.uniform(0, 3, 50_000)})
    population["y"] = np.exp(population["x"]) * rng.gamma(2, size=len(population))
    kinds = ("equal-tailed", "symmetric", "upper-bound")
    hits = []
    for seed in range(TOLERANCE_FITS):
        sample = population.sample(FITTED_ROWS, replace=True, random_state=seed)
        fit = cs.conformal("y ~ x", sample, method="split", seed=seed)
        tables = [fit.predict(population, 0.95, kind, confidence=0.9) for kind in kinds]
        hits.append(
            [population["y"].between(t["lower"], t["upper"]).mean() >= 0.95 for t in tables]
        )
    yield "\n" + header("Tolerance intervals at 95%, with 90% confidence", *kinds)
    shares = (f"{share:.1%}" for share in np.mean(hits, axis=0))
    yield row(f"Hold 95% or more, of {TOLERANCE_FITS:,} fits of a wrong model", *shares)
