"""The speed goals, each beside its peer, from data frame to answer with 10 predictors."""

import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import patsy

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


def with_a_factor(family):
    """Seven numbers, and a factor of four levels that is held as text."""
    rng = np.random.default_rng(1)
    problem = [rows.assign(g=rng.choice(list("abcd"), 2000)) for rows in frames(2000, family, p=7)]
    text = formula(7) + " + g"

    def work():
        return cs.conformal(text, problem[0], family).predict(problem[1])

    return work, [partial(peers.mapie_cross, text, *problem, family=family)]


def one_row():
    data, new = frames(2000, new=1)
    fit, peer = cs.conformal(FORMULA, data), peers.statsmodels_fit(FORMULA, data)
    return partial(fit.predict, new), [partial(peer.get_prediction, new)]


def text_factor():
    data = pd.DataFrame({"g": np.random.default_rng(1).choice(list("abcde"), 10**6), "y": 1.0})
    return partial(learn_design, "y ~ g", data, {}), [partial(patsy.dmatrices, "y ~ g", data)]


def importing():
    run = lambda name: subprocess.run([sys.executable, "-c", f"import {name}"], check=True)  # noqa: E731
    return partial(run, "conformal_stats"), [partial(run, "statsmodels.formula.api")]


SPLIT = [peers.mapie_split, peers.crepes_split]
POISSON = {"family": "poisson"}
# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [
    (
        "Gaussian jackknife+, n = 2,000, seven numbers and a factor",
        "MAPIE",
        1500,
        None,
        lambda: with_a_factor("gaussian"),
    ),
    ("Poisson jackknife+, the same", "MAPIE", 300, None, lambda: with_a_factor("poisson")),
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
    """A goal that is missed is named beside the table, and not in it."""
    alone = []
    yield header("Work", "Beside", "Its time", "Speed-up")
    for name, peer, speed_up, gigabytes, build in targets:
        if only not in name:
            continue
        work, rivals = build()
        work = work if isinstance(work, tuple) else (work,)
        theirs = min(map(seconds, rivals), default=None)
        mine = seconds(*work)
        peak = peak_bytes(*work) if gigabytes else 0
        if (speed_up and theirs / mine < speed_up) or (gigabytes and peak > gigabytes * 1e9):
            print(f"Missed its goal: {name}", file=sys.stderr)
        if rivals:
            yield row(name, peer, duration(theirs), f"{figure(theirs / mine)}×")
        else:
            alone.append(row(name, duration(mine), memory(peak)))
    yield "\n" + header("Without a peer", "Time", "Memory")
    yield from alone
