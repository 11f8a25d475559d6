"""Fits and rows for which an answer would mislead are refused, and the rest are not."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ends, simulate, words

import conformal_stats as cs


def coarse(n, seed):
    """Rows of which many are equal by chance."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.integers(0, 6, (n, 3)), columns=["x0", "x1", "x2"])
    return data.assign(y=rng.poisson(1 + data["x0"] / 2))


@pytest.mark.parametrize("data", [simulate("gaussian", 400, 1), coarse(400, 1)])
def test_repeated_rows_are_known_by_their_values(data):
    formula = "y ~ x0 + x1" + " + x2" * ("x2" in data)
    again = data.sample(100, random_state=1, ignore_index=True)
    with pytest.raises(cs.ConformalError, match="repeats rows"):
        cs.conformal(formula, data, method="split", calibration=again)
    with pytest.warns(cs.ConformalWarning, match="rows that the fit has seen"):
        cs.conformal(formula, data).evaluate(again)


@pytest.mark.parametrize("n", [60, 400, 3000])
def test_rows_that_agree_by_chance_are_no_repeats(n):
    for seed in range(15):
        data = coarse(n, seed)
        fit = cs.conformal(
            "y ~ x0 + x1 + x2", data, method="split", calibration=coarse(n, seed + 99)
        )
        assert fit.nobs == 2 * n


def test_the_same_units_measured_again_are_no_repeats():
    data = simulate("poisson", 500, 2)
    again = data.assign(y=np.random.default_rng(3).poisson(np.exp(0.8 + 0.5 * data["x0"])))
    assert cs.conformal("y ~ x0 + x1", data, method="split", calibration=again).nobs == 1000


def test_a_design_that_nearly_interpolates():
    data = simulate("gaussian", 40, 4, p=38).drop(columns=["g", "w", "t"])
    with pytest.raises(cs.ConformalError, match='penalty="ridge"'):
        cs.conformal("y ~ .", data)
    with pytest.warns(cs.ConformalWarning, match="nearly interpolates"):
        fit = cs.conformal("y ~ .", data, method="jackknife+")
    assert np.isfinite(ends(fit.predict(simulate("gaussian", 3, 5, p=38), 0.8))).all()
    assert cs.conformal("y ~ .", data, penalty="ridge").nobs == 40


@pytest.mark.parametrize("formula", ["y ~ g * h", "y ~ relevel(g, ref='b') * h", "y ~ g:h + s(x0)"])
def test_an_empty_cell_cannot_be_estimated(formula):
    data = simulate("gaussian", 200, 6).assign(h=np.tile(["u", "v"], 100))
    fit = cs.conformal(formula, data.query("g == 'a' or h == 'u'"), seed=1)
    new = pd.DataFrame({"g": ["a", "b", "b"], "h": ["v", "v", "u"], "x0": 0.0})
    for predictor in (fit, fit.under_shift()):
        with pytest.raises(cs.ConformalError, match=r'cannot be estimated in row 1.*unseen="nan"'):
            predictor.predict(new)
    assert fit._fitted.read(new, "nan").complete.tolist() == [True, False, True]


@pytest.mark.filterwarnings("ignore:.* times as wide as the range")
def test_collinear_columns_serve_rows_that_keep_their_relation():
    data = simulate("gaussian", 100, 7).eval("days = 20000 + 3 * x0 - x1")
    fit = cs.conformal("y ~ x0 + x1 + days", data)
    far = simulate("gaussian", 5, 8).eval("x0 = x0 * 1e4").eval("days = 20000 + 3 * x0 - x1")
    assert_allclose(fit.predict(far), cs.conformal("y ~ x0 + x1", data).predict(far))
    with pytest.raises(cs.ConformalError, match="effect of 'days'"):
        fit.predict(data.eval("days = days + 0.01"))


def test_a_row_past_the_pole_cannot_be_estimated():
    rng = np.random.default_rng(9)
    x = rng.uniform(0, 1, 200)
    data = pd.DataFrame({"x": x, "y": rng.gamma(20, 1 / (2 - x) / 20)})
    fit = cs.conformal("y ~ x", data, sm.families.Gamma())
    with pytest.raises(cs.ConformalError, match="row 1: they lie past the pole"):
        fit.predict({"x": [0.5, 5]})


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
def test_pv_and_intervals_agree_when_a_folds_mean_is_far_out():
    for seed in range(12):
        data = simulate("gamma", 60, seed)
        data.loc[0, "x0"] = 120.0
        new = simulate("gamma", 30, seed + 50).assign(x0=np.linspace(0, 130, 30))
        dist = cs.conformal("y ~ x0", data, "gamma", method="cv+", seed=seed).distribution(new)
        lower, upper = ends(dist.interval(0.9)).T
        for y in (new["y"].to_numpy(), lower, upper, lower * 0.99, lower * 1.01 + 1e-9):
            assert_array_equal(dist.pv(y) > 0.1, (lower <= y) & (y <= upper))


def test_a_spread_for_rare_levels_stays_near_the_common_one():
    rng = np.random.default_rng(10)
    level = np.repeat(np.arange(16), [20, 12, 12, 6, 5, 3, 3, 2, 2, 2, 2, 1, 1, 1, 1, 1])
    data = pd.DataFrame({"g": pd.Categorical(level), "y": rng.normal(size=16)[level]})
    data["y"] += rng.normal(size=len(data))
    plain = np.diff(ends(cs.conformal("y ~ g", data).predict(data)))
    scaled = np.diff(ends(cs.conformal("y ~ g", data, scale="~ g", seed=1).predict(data)))
    assert (scaled < 2 * plain).all()


def test_a_dot_keeps_its_columns_with_or_without_a_pickle():
    data = simulate("gaussian", 60, 11)
    fit = cs.conformal("y ~ .", data[["x0", "w", "y"]])
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        assert list(each.update(data=data).params.index) == ["Intercept", "x0", "w"]
        assert list(each.update(weights="w").params.index) == ["Intercept", "x0"]


def test_an_offset_alone_is_split_conformal():
    data = simulate("gaussian", 100, 12)
    assert "at least 95%, whether" in words(cs.conformal("y ~ 0 + offset(x0)", data).summary())


def test_one_fit_serves_many_threads():
    data = simulate("gaussian", 2000, 13)
    fit = cs.conformal("y ~ x0 + x1", data)
    levels = np.linspace(0.5, 0.99, 50).round(2).tolist() * 8
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda level: fit.predict(data[:20], level), levels))
    for level, table in zip(levels[:50], found[-50:], strict=True):
        assert_allclose(table, fit.update().predict(data[:20], level))


def test_the_multiprocessing_backend():
    from sklearn.linear_model import Ridge

    data = simulate("gaussian", 60, 14)
    with joblib.parallel_config(backend="multiprocessing"):
        fit = cs.conformal("y ~ x0", data, learner=Ridge(), n_jobs=2, seed=1)
    assert_allclose(fit.scores, fit.update(n_jobs=1).scores)
