"""Means, contrasts and slopes: how often their limits hold, and their time beside a peer's."""

import time

import numpy as np
import pandas as pd
from scipy.special import expit

import conformal_stats as cs
from benchmarks.measure import duration, figure, header, row

RUNS = 2000
LEVELS = list("abcd")


def layout(sizes, rng):
    g = np.repeat(np.arange(len(sizes)), sizes)
    return pd.DataFrame({"g": np.array(LEVELS)[g], "x": rng.normal(size=len(g))}), g


def unbalanced(rng):
    data, g = layout([3, 5, 8, 14], rng)
    y = rng.normal(g * (1 + data["x"] / 2))
    truth = np.arange(4) * (1 + data["x"].mean() / 2)
    return cs.conformal("y ~ g * x", data.assign(y=y)), truth


def uneven_variance(rng):
    data, g = layout([20, 30, 40, 60], rng)
    y = rng.normal(g + data["x"], 4 - g)
    return cs.conformal("y ~ g + x", data.assign(y=y), cov_type="HC3"), np.arange(4.0)


def risks(rng):
    data, g = layout([60, 80, 100, 160], rng)
    y = rng.binomial(1, expit(g / 3 - 1 + data["x"]))
    truth = [expit(level / 3 - 1 + data["x"]).mean() for level in range(4)]
    return cs.conformal("y ~ g + x", data.assign(y=y), "binomial"), np.array(truth)


def rates(rng):
    data, g = layout([15, 20, 25, 40], rng)
    y = rng.poisson(np.exp(1 + g / 4 + data["x"] / 3))
    return cs.conformal("y ~ g + x", data.assign(y=y), "poisson"), np.exp(np.arange(4) / 4)


def clusters(rng):
    data, g = layout([20, 25, 25, 30], rng)
    unit = np.arange(100) // 5
    y = rng.normal(g + data["x"] + rng.normal(size=20)[unit])
    return cs.conformal("y ~ g + x", data.assign(y=y, unit=unit), cluster="unit"), np.arange(4.0)


def blocks(rng):
    data, g = layout([12, 12, 12, 12], rng)
    block = np.arange(48) % 12
    data = data.assign(y=rng.normal(g + rng.normal(size=12)[block]), block=block)
    # A tenth of the plots are lost. Two folds spare time, and the limits do not use them.
    data = data[rng.random(48) > 0.1]
    return cs.conformal("y ~ g + (1 | block)", data, folds=2, seed=1), np.arange(4.0)


def random_risks(rng):
    data, g = layout([150, 150, 150, 150], rng)
    unit = np.arange(600) // 5
    y = rng.binomial(1, expit(g / 2 - 1.5 + rng.normal(0, 1.5, 120)[unit]))
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    truth = expit(np.arange(4)[:, None] / 2 - 1.5 + 1.5 * nodes) @ weights / weights.sum()
    data = data.assign(y=y, unit=unit)
    return cs.conformal("y ~ g + (1 | unit)", data, "binomial", folds=2, seed=1), truth


DESIGNS = {
    "Unbalanced, 30 rows, a slope for each group": (unbalanced, False),
    "Uneven variance, HC3": (uneven_variance, False),
    "Risk differences, 400 rows": (risks, False),
    "Rate ratios, 100 rows": (rates, True),
    "20 clusters": (clusters, False),
    "12 random blocks, with lost plots": (blocks, False),
    "The population's risks, 120 random levels": (random_risks, False),
}


def coverage(draw, ratio, runs=RUNS):
    """The share of runs in which the limits of all six pairs hold their true values."""
    rng = np.random.default_rng(1)
    earlier, later = np.triu_indices(4, 1)
    held = 0
    for _ in range(runs):
        fit, means = draw(rng)
        truth = means[later] / means[earlier] if ratio else means[later] - means[earlier]
        table = fit.contrasts("g", ratio=ratio)
        held += ((table["lower"] <= truth) & (truth <= table["upper"])).all()
    return held / runs


FORMULA = "y ~ g * x + z + w"


def table_of(rows, family):
    rng = np.random.default_rng(rows)
    data = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("xzw"))
    data["g"] = pd.Categorical(rng.choice(LEVELS, rows))
    eta = data["x"] / 2 + (data["g"] == "b")
    return data.assign(y=rng.normal(eta) if family == "gaussian" else rng.binomial(1, expit(eta)))


def least_time(work, setup=tuple, runs=3):
    times = []
    for _ in range(runs):
        arguments = setup()
        start = time.process_time()
        work(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def timings(rows, family):
    """Each of our calls is the first on its fit, and so pays for the covariance."""
    import marginaleffects as me
    import statsmodels.formula.api as smf

    data = table_of(rows, family)
    theirs = (smf.ols if family == "gaussian" else smf.logit)(FORMULA, data)
    theirs = theirs.fit() if family == "gaussian" else theirs.fit(disp=0)
    calls = {
        "slopes": (
            lambda fit: fit.slopes(),
            lambda: me.avg_slopes(theirs, variables=list("xzw")),
        ),
        "contrasts": (
            lambda fit: fit.contrasts("g"),
            lambda: me.avg_comparisons(theirs, variables={"g": "pairwise"}),
        ),
    }
    for name, (ours, peer) in calls.items():
        runs = 3 if rows < 10**6 else 1
        seconds = least_time(ours, lambda: [cs.conformal(FORMULA, data, family)], runs)
        ratio = figure(least_time(peer, runs=2) / seconds) + "×" if rows < 10**6 else ""
        yield row(name, family, f"{rows:,}", duration(seconds), ratio)


def report(only=""):
    yield header("design", f"all six pairs held at 95%, of {RUNS:,} runs")
    for name, (draw, ratio) in DESIGNS.items():
        if only in f"coverage {name}":
            yield row(name, f"{coverage(draw, ratio):.3f}")
    yield ""
    yield header("call", "family", "rows", "time", "against marginaleffects")
    for family in ("gaussian", "binomial"):
        for rows in (2000, 50_000, 10**6):
            if only in f"time {family} {rows}":
                yield from timings(rows, family)
