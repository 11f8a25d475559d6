"""The speed goals, each beside its peer, from data frame to answer with 10 predictors."""

import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import patsy
from sklearn.linear_model import Ridge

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
from conformal_stats.formula import learn_design

FORMULA = formula()


def ours(data, new, **arguments):
    return cs.conformal(FORMULA, data, seed=1, **arguments).predict(new)


def tilt(rows):
    return np.exp(0.3 * rows["x0"])


def against(peer, n, rows=None, **arguments):
    problem = frames(n, arguments.get("family", "gaussian"), new=rows)
    options = peer if isinstance(peer, list) else [peer]
    return partial(ours, *problem, **arguments), [partial(p, FORMULA, *problem) for p in options]


def on_a_split_fit(question, peer_question):
    """Both sides start from a fitted learner and its residuals, and end with the answer."""
    data, new = frames(10_000)
    peer = peers.Crepes(FORMULA, data)
    fresh = lambda: (cs.conformal(FORMULA, data, method="split", seed=1), new)  # noqa: E731
    return (question, fresh), [lambda: peer_question(peer, new)]


def one_row():
    data, new = frames(2000, new=1)
    fit, peer = cs.conformal(FORMULA, data), peers.statsmodels_fit(FORMULA, data)
    return partial(fit.predict, new), [partial(peer.get_prediction, new)]


def text_factor():
    data = pd.DataFrame({"g": np.random.default_rng(1).choice(list("abcde"), 10**6), "y": 1.0})
    return partial(learn_design, "y ~ g", data, {}), [partial(patsy.dmatrices, "y ~ g", data)]


def homeostasis(reference):
    data, new = frames(100_000)
    fresh = lambda: (cs.conformal(FORMULA, data),)  # noqa: E731
    return (lambda fit: fit.homeostasis(new, reference), fresh), [partial(ours, data, new)]


def weighted_million():
    data, new = frames(2 * 10**6, new=10**6)
    fresh = lambda: (cs.conformal(FORMULA, data, method="split", seed=1),)  # noqa: E731
    work = lambda fit: fit.under_shift(ratio=tilt).predict(new)  # noqa: E731
    return (work, fresh), [partial(ours, data, new, method="split")]


def debiased():
    data, new = frames(200_000, new=100_000)
    fit, target = cs.conformal(FORMULA, data, method="split", seed=1), new.eval("x0 = x0 + 0.3")
    return lambda: fit.under_shift(target, rho=0.01, debias=True).predict(), []


def importing():
    run = lambda name: subprocess.run([sys.executable, "-c", f"import {name}"], check=True)  # noqa: E731
    return partial(run, "conformal_stats"), [partial(run, "statsmodels.formula.api")]


SPLIT = [peers.mapie_split, peers.crepes_split]
POISSON = {"family": "poisson"}
# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [
    (
        "Gaussian jackknife+, n = 2,000",
        "MAPIE",
        1000,
        None,
        lambda: against(peers.mapie_cross, 2000),
    ),
    (
        "Poisson jackknife+, n = 2,000",
        "MAPIE",
        150,
        None,
        lambda: against(partial(peers.mapie_cross, **POISSON), 2000, **POISSON),
    ),
    (
        "Gaussian jackknife+, n = 1,000,000",
        "`smf.ols`, classical",
        1 / 2,
        1.5,
        lambda: against(peers.classical, 10**6),
    ),
    (
        "Poisson jackknife+, n = 100,000",
        "`smf.glm`, classical",
        1 / 3,
        None,
        lambda: against(partial(peers.classical, **POISSON), 10**5, **POISSON),
    ),
    ("split, n = 500", "MAPIE or crepes", 2, None, lambda: against(SPLIT, 500, method="split")),
    ("split, n = 2,000", "MAPIE or crepes", 2, None, lambda: against(SPLIT, 2000, method="split")),
    (
        "split, n = 1,000,000",
        "MAPIE or crepes",
        1,
        None,
        lambda: against(SPLIT, 10**6, method="split"),
    ),
    (
        "cv+, n = 10,000",
        "MAPIE",
        75,
        None,
        lambda: against(partial(peers.mapie_cross, folds=10), 10**4, method="cv+"),
    ),
    ("cv+, n = 1,000,000", "", None, 2, lambda: against([], 10**6, method="cv+")),
    ("cv+ with `Ridge`, n = 1,000,000", "", None, 2, lambda: against([], 10**6, learner=Ridge())),
    (
        "split CQR, n = 10,000",
        "MAPIE",
        10,
        None,
        lambda: against(peers.mapie_cqr, 10**4, method="split", score="cqr"),
    ),
    (
        "full, n = 1,000, 200 new rows",
        "online-cp",
        5,
        None,
        lambda: against(peers.online_full, 1000, 200, method="full"),
    ),
    (
        "CRPS, 10,000 rows on 5,000 scores",
        "crepes",
        100,
        None,
        lambda: on_a_split_fit(
            lambda f, new: f.distribution(new).crps(new["y"]), peers.Crepes.crps
        ),
    ),
    (
        "p-values, the same",
        "crepes",
        20,
        None,
        lambda: on_a_split_fit(
            lambda f, new: f.distribution(new).pvalue(new["y"]), peers.Crepes.pvalues
        ),
    ),
    (
        "weighted intervals, the same",
        "crepes-weighted",
        30,
        None,
        lambda: on_a_split_fit(
            lambda fit, new: fit.under_shift(ratio=tilt).predict(new),
            lambda peer, new: peer.weighted(new, tilt),
        ),
    ),
    (
        "weighted, 1,000,000 on 1,000,000",
        "our split fit and prediction",
        1 / 2,
        None,
        weighted_million,
    ),
    ("D-WRCP, 100,000 on 100,000", "", None, 1, debiased),
    ("homeostasis, n = 100,000", "our fit and prediction", 1 / 10, None, lambda: homeostasis(None)),
    (
        "the same homeostasis, reference given",
        "our fit and prediction",
        1 / 10,
        None,
        lambda: homeostasis(". ~ . + x0:x1"),
    ),
    ("`predict` for one row", "`get_prediction`", 1, None, one_row),
    ("coding a text factor, n = 1,000,000", "patsy", 5, None, text_factor),
    ("`import conformal_stats`", "`statsmodels.formula.api`", 1, None, importing),
]


def report(only):
    yield from measured([*TARGETS, *_of_other_modules()], only)


def _of_other_modules():
    for module in sorted(Path(__file__).parent.glob("goals_*.py")):
        yield from import_module(f"benchmarks.{module.stem}").TARGETS


def measured(targets, only):
    yield header("work", "time", "against", "its time", "speed-up", "goal", "met")
    for name, peer, speed_up, gigabytes, build in targets:
        if only not in name:
            continue
        work, rivals = build()
        work = work if isinstance(work, tuple) else (work,)
        mine, theirs = seconds(*work), min(map(seconds, rivals), default=None)
        goals, met, spent = [], True, duration(mine)
        if speed_up:
            goals, met = [f"{figure(speed_up)}×"], theirs / mine >= speed_up
        if gigabytes:
            peak = peak_bytes(*work)
            goals.append(f"{gigabytes} GB")
            met, spent = met and peak < gigabytes * 1e9, f"{spent}, {memory(peak)}"
        compared = (duration(theirs), f"{figure(theirs / mine)}×") if rivals else ("", "")
        yield row(name, spent, peer, *compared, ", ".join(goals), "yes" if met else "**no**")
