"""The diagnostic under each family, learner and score, or its refusal by name."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import conformal_stats as cs
from conformal_stats.designs import poisson


def draw(n, seed, shift=0.0):
    """A response of each kind, all of which depend on x and z."""
    rng = np.random.default_rng(seed)
    x = rng.normal(shift, 1, n)
    z = rng.normal(size=n)
    g = rng.integers(30, size=n)
    trials = rng.integers(20, size=n)
    eta = 0.6 * x + 0.5 * z
    utilities = np.column_stack([0 * x, x, z]) + rng.gumbel(size=(n, 3))
    responses = {
        "y": rng.normal(eta),
        "grouped": rng.normal(eta + np.sin(g)),
        "count": rng.poisson(np.exp(1 + eta)),
        "event": rng.binomial(1, expit(2 * eta)),
        "successes": rng.binomial(trials, expit(eta)),
        "amount": rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2)),
        "label": np.array(list("abc"))[utilities.argmax(axis=1)],
        "grade": np.digitize(2 * eta + rng.logistic(size=n), [-1, 0, 1.5]),
    }
    return pd.DataFrame({"x": x, "z": z, "g": g, "trials": trials} | responses)


DATA = draw(800, 1)
NEW = draw(1500, 2, shift=1.0)
FITS = {
    "smooth": ("y ~ s(x) + z", {}),
    "ridge": ("y ~ x + z", {"penalty": "ridge"}),
    "random intercept": ("grouped ~ x + z + (1 | g)", {}),
    "learned scale": ("y ~ x + z", {"scale": "auto"}),
    "clusters": ("y ~ x + z", {"cluster": "g"}),
    "bounds": ("y ~ x + z", {"bounds": (-7, 8)}),
    "counts": ("count ~ x + z", {"family": "poisson"}),
    "binary": ("event ~ x + z", {"family": "binomial"}),
    "trials": ("successes ~ x + z", {"family": "binomial", "trials": "trials"}),
    "tweedie": ("amount ~ x + z", {"family": "tweedie"}),
    "multinomial": ("label ~ x + z", {"family": "multinomial"}),
    "ordinal": ("grade ~ x + z", {"family": "ordinal"}),
}


def text(result):
    return " ".join(repr(result.summary()).split())


@pytest.mark.parametrize(("formula", "arguments"), FITS.values(), ids=FITS)
def test_a_right_and_a_wrong_model(formula, arguments):
    right = cs.conformal(formula, DATA, seed=1, **arguments)
    for fit, verdict in ((right, "right model"), (right.update(". ~ . - z"), "unprotected")):
        result = fit.homeostasis(NEW, formula, level=0.8)
        assert result.verdict == verdict
        observed = fit.evaluate(NEW, level=0.8).loc["all", "coverage"]
        assert result.expected_coverage == pytest.approx(observed, abs=0.04)
        assert np.isfinite(result.table).all(axis=None)
        if fit is right and "bias" in result.table:
            assert_allclose(result.table["bias"], 0, atol=1e-5)
    assert text(pickle.loads(pickle.dumps(result))) == text(result)
    assert right.homeostasis(NEW, level=0.8).verdict == "undetermined"


def test_the_true_poisson_model_survives_the_papers_shift():
    rng = np.random.default_rng(1)
    real, expected, verdicts = [], [], []
    for _ in range(20):
        fit = cs.conformal("y ~ z + w", poisson.draw(500, rng), "poisson")
        new = poisson.draw(200, rng, shifted=True)[["z", "w"]]
        sets = fit.predict(new)
        law = poisson.oracle(new)
        real.append(np.mean(law.cdf(sets["upper"]) - law.cdf(sets["lower"] - 1)))
        result = fit.homeostasis(new, poisson.mean)
        expected.append(result.expected_coverage)
        verdicts.append(result.verdict)
    assert np.mean(real) >= 0.94
    assert np.abs(np.subtract(expected, real)).mean() < 0.03
    assert verdicts.count("right model") >= 19


def test_bias_and_shift_stay_pearsons():
    results = [
        cs.conformal("count ~ x", DATA, "poisson", score=score).homeostasis(NEW[:50], ". ~ . + z")
        for score in ("quantile", "pearson")
    ]
    columns = ["bias", "shift", "net", "percentile"]
    assert_allclose(results[0].table[columns], results[1].table[columns])


def test_the_bias_of_trials_is_in_successes():
    fit = cs.conformal("successes ~ x", DATA, "binomial", trials="trials")
    reference = fit.update(". ~ . + z")
    truth = reference.predict(NEW[:50])["fit"]
    result = fit.homeostasis(NEW[:50], lambda rows: reference.predict(rows)["fit"])
    assert_allclose(result.table["bias"], fit.predict(NEW[:50])["fit"] - truth, atol=1e-5)
    assert result.shifts(3).mean() == pytest.approx(result.table["shift"][3])


def test_labels_get_the_checks_that_have_a_meaning():
    fit = cs.conformal("label ~ x + z", DATA, "multinomial", seed=1)
    result = fit.homeostasis(NEW)
    assert list(result.checks.index) == ["covariates", "model", "response"]
    assert list(result.table) == ["coverage"]
    assert "Labels have no mean" in text(result)
    assert result.plot()[0].get_xlabel() == "chance of coverage"
    with pytest.raises(cs.ConformalError, match="no shifts"):
        result.shifts(0)
    with pytest.raises(cs.ConformalError, match="Give a formula"):
        fit.homeostasis(NEW, lambda rows: rows["x"])


def test_new_levels_of_a_random_intercept_are_refused():
    fit = cs.conformal("grouped ~ x + (1 | g)", DATA, seed=1)
    with pytest.raises(cs.ConformalError, match="new levels of a random term"):
        fit.homeostasis(NEW.assign(g=99))


@pytest.mark.parametrize("has_column", [True, False])
def test_new_clusters_are_no_shift(has_column):
    rng = np.random.default_rng(2)

    def clusters(first):
        g = np.repeat(np.arange(40), 15)
        x, effect = rng.normal(size=(2, 40))[:, g]
        z = rng.normal(size=600) * rng.lognormal(0, 0.4, 40)[g]
        y = x + z + effect + 0.3 * rng.normal(size=600)
        return pd.DataFrame({"g": first + g, "x": x, "z": z, "y": y})

    alarms = 0
    for _ in range(25):
        fit = cs.conformal("y ~ x + z", clusters(0), cluster="g")
        new = clusters(40) if has_column else clusters(40).drop(columns="g")
        alarms += (~fit.homeostasis(new, level=0.8).checks["passed"]).sum()
    assert alarms <= 3
    assert "What moved: 'z'" in text(fit.homeostasis(new.eval("z = z + 0.5"), level=0.8))
