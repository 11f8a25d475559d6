"""How often each 5% test of a penalised or mixed fit rejects a hypothesis that is true."""

import numpy as np
import pandas as pd
from scipy.special import expit

import conformal_stats as cs
from benchmarks.measure import header, row
from benchmarks.sizes import CLUSTERS, RESPONSES, RUNS, table

MIXED = ("gaussian", "gamma", "poisson", "negative_binomial", "binomial", "binomial, trials")
SMOOTHED = ("gaussian", "gamma", "poisson", "quasipoisson", "binomial", "quasibinomial, trials")
# The response, the terms beside those that are tested, and further arguments.
CASES = [
    *((name, "z + (1 | c)", {}) for name in MIXED),
    ("gaussian", "z + (x | c)", {}),
    ("poisson", "z + (x | c)", {}),
    *((name, "s(z)", {}) for name in SMOOTHED),
    ("gaussian", "te(z, w)", {}),
    ("gaussian", "z", {"penalty": "ridge"}),
    ("gaussian", "s(z)", {"cluster": "c"}),
    ("poisson", "s(z)", {"cluster": "c"}),
    ("gaussian", "z + (1 | c)", {"cluster": "c"}),
    ("poisson", "z + (1 | c)", {"cluster": "c"}),
    ("gaussian", "z + (1 | crossed)", {"cluster": "c"}),
    ("gaussian", "z", {"penalty": "ridge", "cluster": "c"}),
]
SMALL_RUNS = 400
# Binary rows in small levels: each level's rows, the intercept, the slope and the effects' sd.
SMALL_LEVELS = {
    "500 levels of 4 rows": (np.full(500, 4), -3.0, 1.0, 2.2),
    "2,000 levels, of 2 rows at x = 0 and 10 at x = 1": (np.tile([2, 10], 1000), -2.5, 0.0, 2.0),
}


def draw(rng, name, terms, is_clustered):
    respond, rows = RESPONSES[name]
    data = table(rng, rows).assign(w=rng.normal(size=rows), crossed=rng.integers(10, size=rows))
    eta = np.sin(2 * data["z"]) if "(z" in terms else 0.4 * data["z"]
    intercepts, slopes = rng.normal(0, 0.5, (2, CLUSTERS))[:, data["c"]]
    eta += intercepts * is_clustered + slopes * data["x"] * ("(x |" in terms)
    eta += rng.normal(0, 0.5, 10)[data["crossed"]] * ("crossed" in terms)
    return data.assign(y=respond(rng, eta.to_numpy()))


def rejections(name, terms, arguments, seed):
    """Whether the tests reject: of a slope within clusters, of one between, and of a factor."""
    rng = np.random.default_rng(seed)
    is_clustered = "|" in terms or "cluster" in arguments
    data, others = (draw(rng, name, terms, is_clustered) for _ in range(2))
    family, _, trials = name.partition(", ")
    factor = "factor(level)" if is_clustered else "factor(h)"
    # Separate calibration rows spare all refits.
    fit = cs.conformal(
        f"y ~ x + whole + {factor} + {terms}",
        data,
        family,
        method="split",
        calibration=others.assign(c=others["c"] + CLUSTERS),
        trials="n" if trials else None,
        **arguments,
    )
    return fit.anova()["pvalue"][["x", "whole", factor]] < 0.05


def misses(sizes, intercept, slope, sd, seed):
    """Whether the 95% limits miss the intercept, and the slope."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=len(g)) if np.ptp(sizes) == 0 else g % 2
    eta = intercept + slope * x + rng.normal(0, sd, len(sizes))[g]
    data = pd.DataFrame({"g": g, "x": x, "y": rng.binomial(1, expit(eta))})
    others = data[:100].assign(y=np.arange(100) % 2)
    fit = cs.conformal("y ~ x + (1 | g)", data, "binomial", method="split", calibration=others)
    limits = fit.conf_int()
    return (limits["lower"] > [intercept, slope]) | (limits["upper"] < [intercept, slope])


def report(only=""):
    tests = "A slope within groups", "A slope between groups", "A factor of 5 levels"
    yield header(f"Rejected of {RUNS:,} true nulls", *tests)
    for name, terms, arguments in CASES:
        parts = [terms, *(f'{argument}="{value}"' for argument, value in arguments.items())]
        label = ", ".join([name, *(f"`{part}`" for part in parts)]).replace("|", "\\|")
        if only in label:
            found = [rejections(name, terms, arguments, seed) for seed in range(RUNS)]
            yield row(label, *(f"{share:.1%}" for share in np.mean(found, axis=0)))
    yield ""
    yield header(f"Binary `x + (1 \\| g)`, rejected of {SMALL_RUNS}", "The intercept", "The slope")
    for name, design in SMALL_LEVELS.items():
        label = f"{name}; intercept {design[1]:g}, slope {design[2]:g}, sd {design[3]:g}"
        if only in label:
            found = [misses(*design, seed) for seed in range(SMALL_RUNS)]
            yield row(label, *(f"{share:.1%}" for share in np.mean(found, axis=0)))
