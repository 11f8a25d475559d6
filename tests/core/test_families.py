"""Trials, Tweedie amounts, the quasi families and bounds, through users' calls."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracle import simulate
from pandas.testing import assert_frame_equal
from scipy import stats
from scipy.special import expit

import conformal_stats as cs


def herds(rows, seed, bend=0.0):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    n = random.integers(0, 60, rows)
    chance = expit(x - 1 + bend * x**2)
    y = random.binomial(n, random.beta(9 * chance, 9 * (1 - chance)))
    chance_of_0 = stats.betabinom(n, 9 * chance, 9 * (1 - chance)).pmf(0)
    return pd.DataFrame({"x": x, "n": n, "y": y, "chance_of_0": chance_of_0})


def claims(rows, seed, bend=0.0):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    root = np.exp((x + bend * x**2) / 2)
    y = random.gamma(random.poisson(root), root)
    return pd.DataFrame({"x": x, "y": y, "chance_of_0": np.exp(-root)})


MODELS = [(herds, {"family": "binomial", "trials": "n"}), (claims, {"family": "tweedie"})]


def covered(fit, new, level):
    table = fit.predict(new, level)
    return new["y"].between(table["lower"], table["upper"])


def test_trials_give_expected_counts_and_sets_within_the_trials():
    data = herds(200, 0)
    new = herds(50, 1).drop(columns="y")
    table = cs.conformal("y ~ x", data, "binomial", trials="n").predict(new)
    tried = data[data["n"] > 0]
    both = np.column_stack([tried["y"], tried["n"] - tried["y"]])
    model = sm.GLM(both, sm.add_constant(tried["x"]), sm.families.Binomial()).fit()
    assert_allclose(table["fit"], new["n"] * model.predict(sm.add_constant(new["x"])), atol=1e-6)
    assert (table["upper"] <= new["n"]).all()
    assert_frame_equal(cs.conformal("cbind(y, n - y) ~ x", data, "binomial").predict(new), table)


def test_tweedie_equals_statsmodels_and_takes_its_power():
    data = claims(200, 2)
    family = sm.families.Tweedie(var_power=1.3)
    expected = sm.GLM(data["y"], sm.add_constant(data["x"]), family).fit(tol=1e-12)
    assert_allclose(cs.conformal("y ~ x", data, family).predict(data)["fit"], expected.mu, 1e-6)


@pytest.mark.parametrize(("draw", "arguments"), MODELS)
@pytest.mark.parametrize("method", ["jackknife+", "cv+", "split"])
def test_a_wrong_model_reaches_the_level(draw, arguments, method):
    new = draw(300, 0, bend=-0.6)
    coverages = []
    for seed in range(1, 9):
        fit = cs.conformal("y ~ x", draw(200, seed, -0.6), method=method, seed=seed, **arguments)
        coverages.append(covered(fit, new, 0.8).mean())
    assert 0.79 <= np.mean(coverages) <= 0.94


@pytest.mark.parametrize(("draw", "arguments"), MODELS)
def test_a_right_model_covers_in_every_fifth(draw, arguments):
    fit = cs.conformal("y ~ x", draw(3000, 3), **arguments)
    new = draw(8000, 4)
    fifths = pd.qcut(new["x"], 5, labels=False)
    assert covered(fit, new, 0.9).groupby(fifths).mean().min() > 0.87
    # Against the true chance, since a fifth's own share of zeros is off by up to 0.04.
    at_zero = fit.distribution(new).cdf(0) - new["chance_of_0"]
    assert at_zero.groupby(fifths).mean().abs().max() < 0.025


@pytest.mark.parametrize("amount", [0.3, 200.0, 7e6])
def test_a_common_amount_ties_with_its_own_atoms(amount):
    data = pd.DataFrame({"y": [0, amount, amount] * 40})
    fit = cs.conformal("y ~ 1", data, "tweedie", method="split", seed=1)
    assert covered(fit, data, 0.8).all()
    assert (fit.distribution(data).cdf(amount) == 1).all()


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_a_quasi_family_has_the_plain_sets(family):
    data = simulate(family, 100, 5)
    quasi = pickle.loads(pickle.dumps(cs.conformal("y ~ x0", data, f"quasi{family}")))
    assert_frame_equal(quasi.predict(data), cs.conformal("y ~ x0", data, family).predict(data))


def test_bounds_cut_intervals_and_distributions():
    data = simulate("gaussian", 200, 6)
    data["y"] = data["y"].clip(0, 2)
    free = cs.conformal("y ~ x0", data)
    fit = pickle.loads(pickle.dumps(free.update(bounds=(0, 2))))
    ends = ["lower", "upper"]
    assert_frame_equal(fit.predict(data)[ends], free.predict(data)[ends].clip(0, 2))
    distribution = fit.distribution(data)
    assert (distribution.cdf(-0.01) == 0).all()
    assert (distribution.cdf(2) == 1).all()
    assert (distribution.crps(data["y"]) <= free.distribution(data).crps(data["y"]) + 1e-12).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": (1, None)}, "within the `bounds` 1 and inf"),
        ({"bounds": (None, 3), "family": "tweedie"}, "within the `bounds` -inf and 3"),
        ({"bounds": (5, 0)}, "is not valid"),
        ({"bounds": 0}, "is not valid"),
        ({"bounds": ("0", None)}, "is not valid"),
        ({"bounds": (0, 99), "family": "poisson"}, "continuous response"),
        ({"trials": "few", "family": "binomial"}, "from 0 to the number of trials"),
        ({"trials": "n", "family": "binomial", "weights": "few"}, "trials weigh each row"),
        ({"trials": "n", "family": "binomial", "score": "cqr"}, "does not combine with `trials`"),
        ({"trials": "n", "family": "poisson"}, "`trials` does not combine"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal("y ~ x", herds(50, 7).assign(few=2), **arguments)


def test_heavy_tails_leave_tweedie_its_zeros_and_its_mean():
    random = np.random.default_rng(1)
    x = random.normal(size=3000)
    y = (random.random(3000) < 0.77) * np.exp(0.3 * x + 1.5 * random.normal(size=3000))
    data = pd.DataFrame({"x": x, "y": y})
    dist = cs.conformal("y ~ x", data, "tweedie", seed=1).distribution(data[:200])
    assert dist.cdf(0).mean() == pytest.approx(0.23, abs=0.03)
    assert dist.mean().mean() == pytest.approx(y.mean(), rel=0.1)


def test_an_amount_over_an_exposure_is_a_sum():
    random = np.random.default_rng(2)
    years = random.choice([1 / 12, 1], 60_000)
    data = pd.DataFrame({"years": years, "y": random.gamma(random.poisson(years / 2), 1000)})
    fit = cs.conformal("y ~ 1", data, "tweedie", exposure="years", method="split", seed=1)
    bounds = fit.predict({"years": [1 / 12, 1]}, 0.99, "upper-bound")["upper"]
    assert_allclose(bounds, [1450, 4600], 0.08)
    whole = fit.update(method="cv+")
    assert np.exp(whole.params.item()) == pytest.approx(data["y"].sum() / years.sum())
