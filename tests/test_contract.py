"""One contract for every allowed combination, and an error for every forbidden one."""

import itertools
import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from oracle import KINDS, ends, simulate
from pandas.testing import assert_frame_equal
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import conformal_stats as cs

FAMILIES = ("gaussian", "poisson", "binomial", "negative_binomial", "gamma")
METHODS = ("jackknife+", "split", "cv+", "full")
SCORES = ("pearson", "residual", "cqr")
OPTIONS = {"exposure": "t", "weights": "w", "scale": "~ x0", "by": "g", "learner": "tree"}
N = 70


def forbidden(family, method, score, options):
    plain = "scale" not in options and score != "cqr"
    return (
        (method == "full" and not (family == "gaussian" and plain and "learner" not in options))
        or (method == "jackknife+" and not plain)
        or ("exposure" in options and family in ("gaussian", "binomial"))
        or ("weights" in options and family == "binomial")
    )


def combinations(allowed):
    """Each family, method and score, with every subset of the options."""
    subsets = [s for size in range(len(OPTIONS) + 1) for s in itertools.combinations(OPTIONS, size)]
    for family, method, score in itertools.product(FAMILIES, METHODS, SCORES):
        chosen = [s for s in subsets if forbidden(family, method, score, s) != allowed]
        if chosen:
            yield pytest.param(family, method, score, chosen, id=f"{family}-{method}-{score}")


def build(data, family, method, score, options):
    arguments = {name: OPTIONS[name] for name in options}
    if "learner" in options:
        tree = DecisionTreeClassifier if family == "binomial" else DecisionTreeRegressor
        arguments["learner"] = tree(max_depth=2, min_samples_leaf=8)
    if method == "cv+":
        arguments["folds"] = 2
    return cs.conformal("y ~ x0", data, family, method=method, score=score, seed=1, **arguments)


def check_distribution(dist, table, new, discrete):
    lower, upper = ends(table).T
    assert_array_equal(ends(dist.interval(0.7, "equal-tailed")), ends(table))
    step = 1 if discrete else 1e-7
    for y in (new["y"].to_numpy(), lower, upper, lower - step, upper + step):
        possible = dist.cdf(y).between(0, 1) & (y >= dist._distribution.support.lowest)
        possible &= y <= dist._distribution.support.highest
        inside = (lower <= y) & (y <= upper)
        assert_array_equal((dist.pv(y) > 0.3)[possible], inside[possible])
    curve = dist[:2].curve([0, 1, 2.5])
    assert ((curve["q_plus"] <= curve["q"]) & (curve["q"] <= curve["q_minus"])).all()


@pytest.mark.parametrize(("family", "method", "score", "subsets"), list(combinations(True)))
def test_allowed(family, method, score, subsets):
    data, new = simulate(family, N, 1), simulate(family, 6, 2).set_axis(list("abcdea"))
    new.iloc[3, 0] = np.nan
    discrete = family not in ("gaussian", "gamma")
    columns = ["fit", "lower", "upper"] + ["size"] * discrete + ["labels"] * (family == "binomial")
    for options in subsets:
        fit = build(data, family, method, score, options)
        table = fit.predict(new, 0.7)
        assert list(table) == columns
        assert table.index.equals(new.index)
        assert table.isna().all(axis=1).tolist() == table.isna().any(axis=1).tolist()
        assert table["fit"].isna().tolist() == [row == 3 for row in range(6)]
        assert not (table["lower"] > table["upper"]).any()
        assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(new, 0.7), table)
        if score == "cqr":
            continue
        for kind in KINDS:
            inner, outer = (ends(fit.predict(new.dropna(), level, kind)) for level in (0.5, 0.7))
            assert (outer[:, 0] <= inner[:, 0]).all()
            assert (inner[:, 1] <= outer[:, 1]).all()
        equal_tailed = fit.predict(new, 0.7, "equal-tailed")
        check_distribution(fit.distribution(new), equal_tailed, new, discrete)


@pytest.mark.parametrize(("family", "method", "score", "subsets"), list(combinations(True)))
def test_reports_work(family, method, score, subsets):
    data, new = simulate(family, N, 3), simulate(family, 30, 4)
    for options in (subsets[0], subsets[-1]):
        fit = build(data, family, method, score, options)
        assert fit.summary(0.7).coverage["n"].iloc[-1] == len(fit.scores)
        assert np.isnan(fit.evaluate(new, 0.7)["crps"].item()) == (score == "cqr")
        assert len(fit.predict(new.head(0), 0.7)) == 0
        assert_allclose(ends(fit.predict(new[2:3], 0.7)), ends(fit.predict(new, 0.7))[2:3])
        if score == "cqr":
            continue
        assert np.isfinite(fit.homeostasis(new, "y ~ x0 + x1", 0.7).table).all(axis=None)
        if method == "split" and "by" not in options:
            assert_frame_equal(fit.under_shift().predict(new, 0.7), fit.predict(new, 0.7))


@pytest.mark.parametrize(("family", "method", "score", "subsets"), list(combinations(False)))
def test_forbidden(family, method, score, subsets):
    data = simulate(family, N, 1)
    for options in subsets:
        with pytest.raises(cs.ConformalError, match=r"does not combine|needs the log link"):
            build(data, family, method, score, options)


DATA = simulate("gaussian", 200, 5)
TREE = DecisionTreeRegressor(max_depth=2)
SPLIT = {"method": "split", "seed": 1}


@pytest.mark.parametrize(
    ("arguments", "question", "message"),
    [
        ({"score": "cqr", **SPLIT}, lambda fit: fit.distribution(DATA), "distribution"),
        ({"score": "cqr", **SPLIT}, lambda fit: fit.homeostasis(), "homeostasis"),
        ({"score": "cqr", **SPLIT}, lambda fit: fit.under_shift(), "under_shift"),
        (
            {"score": "cqr", **SPLIT},
            lambda fit: fit.predict(DATA, 0.9, "equal-tailed"),
            "symmetric",
        ),
        ({"by": "g", **SPLIT}, lambda fit: fit.under_shift(), r"update\(by=None\)"),
        ({}, lambda fit: fit.under_shift(DATA, debias=True), r'update\(method="split"'),
        (SPLIT, lambda fit: fit.under_shift(DATA, debias=True).distribution(), "debias"),
        ({"learner": TREE}, lambda fit: fit.predict(DATA, classical=True), "learner"),
        ({"learner": TREE}, lambda fit: fit.params, "learner"),
        ({"learner": TREE}, lambda fit: fit.confidence_distribution("x0"), "learner"),
        ({}, lambda fit: fit.update(calibration=0.3), "cannot use `calibration`"),
        (SPLIT, lambda fit: fit.update(folds=3), "cannot use `folds`"),
        (SPLIT, lambda fit: fit.update(n_jobs=2), "cannot use `n_jobs`"),
        (
            {"method": "full"},
            lambda fit: fit.update(family=sm.families.Gaussian(sm.families.links.Log())),
            "Log link",
        ),
    ],
)
def test_forbidden_questions(arguments, question, message):
    fit = cs.conformal("y ~ x0", DATA, **arguments)
    with pytest.raises(cs.ConformalError, match=message):
        question(fit)
