"""How often each 5% test rejects a hypothesis that is true, and how often `monitor` rings."""

import numpy as np
import pandas as pd
from scipy import special

import conformal_stats as cs
from benchmarks.measure import header, row

RUNS = 2000
WATCHES = 1000
ROWS = 100
CLUSTERS = 20
SURVIVAL = ("weibull", "lognormal", "cox")
CLUSTERED = ("gaussian", "gamma", "poisson", "binomial", "ordinal", "weibull", "cox")


def table(rng, rows=ROWS):
    """Only z has an effect. In a table of clusters, `whole` and `level` are constant in each."""
    cluster = np.arange(rows) * CLUSTERS // rows
    data = pd.DataFrame({"z": rng.normal(size=rows), "x": rng.normal(size=rows), "c": cluster})
    data["h"] = rng.permutation(rows) % 5
    data["whole"] = rng.normal(size=CLUSTERS)[cluster]
    data["level"] = cluster % 5
    data["n"] = 30
    return data


def three_labels(rng, eta):
    return np.digitize(eta + rng.logistic(size=len(eta)), [-0.7, 0.7])


# The response at a linear predictor, and the rows that give 10 events a coefficient.
RESPONSES = {
    "gaussian": (lambda rng, eta: rng.normal(eta), ROWS),
    "gamma": (lambda rng, eta: rng.gamma(2, np.exp(eta)), ROWS),
    "inverse_gaussian": (lambda rng, eta: rng.wald(np.exp(eta), 3), ROWS),
    "tweedie": (lambda rng, eta: rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2)), ROWS),
    "poisson": (lambda rng, eta: rng.poisson(3 * np.exp(eta)), ROWS),
    "quasipoisson": (lambda rng, eta: rng.negative_binomial(1.5 * np.exp(eta), 1 / 3), ROWS),
    "negative_binomial": (lambda rng, eta: rng.poisson(rng.gamma(2, 1.5 * np.exp(eta))), ROWS),
    "binomial": (lambda rng, eta: rng.binomial(1, special.expit(eta)), 140),
    "binomial, trials": (lambda rng, eta: rng.binomial(30, special.expit(eta)), ROWS),
    "quasibinomial, trials": (
        lambda rng, eta: rng.binomial(
            30, rng.beta(5 * special.expit(eta), 5 * special.expit(-eta))
        ),
        ROWS,
    ),
    "multinomial": (three_labels, 210),
    "ordinal": (three_labels, 240),
    "weibull": (lambda rng, eta: np.exp(eta) * rng.weibull(1.5, len(eta)), ROWS),
    "lognormal": (lambda rng, eta: rng.lognormal(eta), ROWS),
    "cox": (lambda rng, eta: np.exp(eta) * rng.weibull(1.5, len(eta)), ROWS),
}


def rejections(name, seed, clustered):
    """Whether a slope's limits, and the tests of it and of a factor, reject."""
    rng = np.random.default_rng(seed)
    respond, rows = RESPONSES[name]
    data = table(rng, rows)
    effects = 0.5 * rng.normal(size=CLUSTERS)[data["c"]] if clustered else 0.0
    data["y"] = respond(rng, 0.4 * data["z"].to_numpy() + effects)
    family, _, trials = name.partition(", ")
    response = "y"
    if family in SURVIVAL:
        data["end"] = rng.exponential(4, rows)
        response = "Surv(pmin(y, end), y < end)"
    number, factor = ("whole", "factor(level)") if clustered else ("x", "factor(h)")
    arguments = {"trials": "n" if trials else None, "cluster": "c" if clustered else None}
    # The tests need no folds, so two stand for them.
    formula = f"{response} ~ z + {number} + {factor}"
    fit = cs.conformal(formula, data, family, method="cv+", folds=2, seed=1, **arguments)
    limits = fit.conf_int()
    lower, upper = limits[limits.index.get_level_values(-1) == number].iloc[0]
    dropped = fit.anova()["pvalue"] < 0.05
    second = fit.anova(type=2)["pvalue"] < 0.05
    return not lower <= 0 <= upper, dropped[number], dropped[factor], second[number], second[factor]


def sizes(only):
    tests = "Limits of a slope", "`anova()` of it", "Of 5 levels", "Type 2, the slope", "5 levels"
    yield header(f"Rejected of {RUNS:,} true nulls", *tests)
    cases = [(name, False) for name in RESPONSES]
    cases += [(name, True) for name in CLUSTERED]
    for name, clustered in cases:
        label = f"{name}, {CLUSTERS} clusters" if clustered else name
        if only in label:
            rejected = np.mean([rejections(name, seed, clustered) for seed in range(RUNS)], axis=0)
            yield row(label, *(f"{share:.1%}" for share in rejected))


def stream(kind, rng, rows, spread=1.0):
    x = rng.normal(size=rows)
    y = spread * rng.normal(size=rows)
    if kind != "continuous":
        y = np.abs(y) * (rng.random(rows) < 0.3)
    if kind == "near ties":
        y += 1e-6 * rng.normal(size=rows)
    return pd.DataFrame({"x": x, "y": y})


def rings(kind, arguments, seed, rows, spread=1.0):
    rng = np.random.default_rng(seed)
    fit = cs.conformal("y ~ x", stream(kind, rng, 200), seed=seed, **arguments)
    return fit.monitor(stream(kind, rng, rows, spread))["alarm"].any()


def alarms(only):
    kinds = ("continuous", "70% zeros", "near ties")
    fits = {
        f'`method="{name}"`': {"method": name} for name in ("jackknife+", "split", "cv+", "full")
    }
    fits['`penalty="ridge"`'] = {"penalty": "ridge", "folds": 2}
    yield header(
        "`monitor`", *(f"False alarms, {kind}" for kind in kinds), "Finds a doubled spread"
    )
    for name, arguments in fits.items():
        if only in f"monitor {name}":
            cases = [(kind, 1000, 1.0) for kind in kinds] + [("continuous", 200, 2.0)]
            shares = [
                np.mean([rings(kind, arguments, seed, rows, spread) for seed in range(WATCHES)])
                for kind, rows, spread in cases
            ]
            yield row(name, *(f"{share:.1%}" for share in shares))


def report(only):
    yield from sizes(only)
    yield ""
    yield from alarms(only)
