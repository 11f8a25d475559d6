"""How often each 5% test of a penalised or mixed fit rejects a hypothesis that is true."""

import numpy as np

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


def report(only=""):
    tests = "A slope within groups", "A slope between groups", "A factor of 5 levels"
    yield header(f"Rejected of {RUNS:,} true nulls", *tests)
    for name, terms, arguments in CASES:
        parts = [terms, *(f'{argument}="{value}"' for argument, value in arguments.items())]
        label = ", ".join([name, *(f"`{part}`" for part in parts)]).replace("|", "\\|")
        if only in label:
            found = [rejections(name, terms, arguments, seed) for seed in range(RUNS)]
            yield row(label, *(f"{share:.1%}" for share in np.mean(found, axis=0)))
