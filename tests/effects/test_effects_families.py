"""Treatment effects under each family and kind of term."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import conformal_stats as cs

OUTCOMES = {
    "gaussian": lambda eta, rng: rng.normal(np.sin(2 * eta)),
    "poisson": lambda eta, rng: rng.poisson(np.exp(1 + eta)),
    "binomial": lambda eta, rng: rng.binomial(1, expit(eta)),
    "trials": lambda eta, rng: rng.binomial(12, expit(eta)),
    "tweedie": lambda eta, rng: rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2)),
}


def study(kind, n=3000):
    rng = np.random.default_rng(1)
    x = rng.uniform(-1.5, 1.5, n)
    t = rng.binomial(1, expit(x))
    y0 = OUTCOMES[kind](x, rng)
    y1 = OUTCOMES[kind](x + 0.5, rng)
    columns = {"x": x, "t": t, "y": np.where(t, y1, y0), "effect": y1 - y0}
    return pd.DataFrame(columns | {"g": rng.integers(4, size=n)})


@pytest.mark.parametrize(
    ("kind", "formula", "family"),
    [
        ("gaussian", "y ~ s(x)", "gaussian"),
        ("poisson", "y ~ x", "poisson"),
        ("binomial", "y ~ x", "binomial"),
        ("trials", "cbind(y, 12 - y) ~ x", "binomial"),
        ("tweedie", "y ~ x", "tweedie"),
    ],
)
def test_effects_are_covered(kind, formula, family):
    data = study(kind)
    effects = cs.treatment_effects(formula, data, "t", family, seed=1)
    table = effects.predict(level=0.8)
    assert data["effect"].between(table["lower"], table["upper"]).mean() > 0.78
    average = effects.average().loc["all"]
    assert abs(average["estimate"] - data["effect"].mean()) < 3 * average["std_error"]
    assert average["std_error"] < 0.06 * data["y"].std()
    assert_allclose(pickle.loads(pickle.dumps(effects)).predict(level=0.8), table)


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("g ~ x", "multinomial", "the multinomial family"),
        ("g ~ x", "ordinal", "the ordinal family"),
        ("y ~ x + (1 | g)", "gaussian", "random term"),
    ],
)
def test_refusals(formula, family, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.treatment_effects(formula, study("gaussian", 200), "t", family)


def test_a_level_in_one_arm_only_is_warned_of():
    data = study("gaussian", 400).query("g < 3 or t == 1")
    with pytest.warns(cs.ConformalWarning, match="control arm has no units like"):
        cs.treatment_effects("y ~ x + factor(g)", data, "t", seed=1)
