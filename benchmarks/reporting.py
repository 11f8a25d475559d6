"""The time of diagnostics and summaries, and the sizes of the tests that they print."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import conformal_stats as cs
from benchmarks.measure import duration, figure, formula, frames, header, row, seconds

SIZES = (2_000, 100_000, 1_000_000)
CALLS = {
    "`diagnostics()`": ("gaussian", {}, lambda fit: fit.diagnostics()),
    "`diagnostics()`, Poisson": ("poisson", {}, lambda fit: fit.diagnostics()),
    "`coefficients()`, HC3": ("gaussian", {"cov_type": "HC3"}, lambda fit: fit.coefficients()),
    "`vif()`": ("gaussian", {}, lambda fit: fit.vif()),
    "`cs.table`, of one fit": ("gaussian", {}, lambda fit: cs.table([fit])),
}
RUNS = 400


def times(only):
    yield header("Call", *(f"{n:,} rows" for n in SIZES))
    for name, (family, arguments, call) in CALLS.items():
        if only in name:
            yield row(name, *(duration(time_of(call, n, family, arguments)) for n in SIZES))


def time_of(call, n, family, arguments):
    data, _ = frames(n, family, new=1)
    return seconds(call, lambda: [cs.conformal(formula(), data, family, **arguments)], 0.5)


def against_statsmodels():
    data, _ = frames(SIZES[0])
    ours = time_of(lambda fit: fit.diagnostics(), SIZES[0], "gaussian", {})
    result = smf.ols(formula(), data).fit()
    theirs = seconds(lambda: result.get_influence().summary_frame())
    return f"At 2,000 rows, `diagnostics` is {figure(theirs / ours)} times `summary_frame`'s speed."


def null_rows(seed, n=200):
    """Responses of several kinds, all of which follow x and ignore z and the groups."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": np.arange(n) % 25,
            "y": x + rng.normal(size=n),
            "clustered": x + rng.normal(size=n) + rng.normal(size=25)[np.arange(n) % 25],
            "count": rng.poisson(np.exp(x / 2)),
            "event": rng.logistic(size=n) < x,
            "time": rng.exponential(np.exp(x / 2)),
            "seen": rng.random(n) < 0.7,
        }
    )


def of_smooth(response, rows, **arguments):
    fit = cs.conformal(f"{response} ~ x + s(z)", rows, folds=2, seed=1, **arguments)
    return fit.anova().loc["s(z)", "pvalue"] < 0.05


def of_random_term(rows):
    small = cs.conformal("y ~ x", rows, method="cv+", folds=2, seed=1)
    return small.anova(small.update(". ~ . + (1 | g)"))["pvalue"].item() < 0.05


def summary_says(words, formula, family, rows):
    return words in " ".join(str(cs.conformal(formula, rows, family, seed=1).summary()).split())


TESTS = {
    "A smooth": lambda rows: of_smooth("y", rows),
    "A smooth, Poisson": lambda rows: of_smooth("count", rows, family="poisson"),
    "A smooth, 25 clusters": lambda rows: of_smooth("clustered", rows, cluster="g"),
    "A random intercept": of_random_term,
    "An outlier": lambda rows: cs.conformal("y ~ x", rows).diagnostics()["pvalue"].min() < 0.05,
    "Proportional hazards": lambda rows: summary_says(
        "least so for", "Surv(time, seen) ~ x + z", "cox", rows
    ),
    "Calibration, at 1%": lambda rows: summary_says(
        "off the observed", "event ~ x + z", "binomial", rows
    ),
}


def report(only):
    yield from times(only)
    yield ""
    if only in "summary_frame":
        yield against_statsmodels()
        yield ""
    yield header("5% test of a true hypothesis, on 200 rows", f"Rejections, of {RUNS} runs")
    for name, rejects in TESTS.items():
        if only in name:
            yield row(name, f"{np.mean([rejects(null_rows(seed)) for seed in range(RUNS)]):.3f}")
