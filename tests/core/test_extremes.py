"""Data at the edges of what floating point and Newton's method can do."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import conformal_stats as cs


def inverse_link_fit(x, y):
    """Newton's method that never crosses the pole."""
    beta = np.array([1 / y.mean(), 0.0])
    for _ in range(60):
        eta = x @ beta
        step = np.linalg.solve(x.T / eta**2 @ x, x.T @ (1 / eta - y))
        beta = beta + step / max(1, 2 * np.abs(x @ step / eta).max())
    return beta


@pytest.mark.parametrize("seed", [3, 44])
def test_the_inverse_link_stays_on_its_side_of_the_pole(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=50)
    y, design = rng.gamma(2, 1 / (0.05 + x) / 2), sm.add_constant(x)
    fit = cs.conformal("y ~ x", {"x": x, "y": y}, sm.families.Gamma())
    assert_allclose(fit.params, inverse_link_fit(design, y), 1e-8)
    held = [row @ inverse_link_fit(design[x != row[1]], y[x != row[1]]) for row in design]
    assert_allclose(fit.scores, y * np.maximum(held, 0) - 1, atol=1e-7)


def test_a_poisson_fit_does_not_hide_a_better_negative_binomial():
    rng = np.random.default_rng(79)
    x = rng.normal(size=12)
    y = rng.negative_binomial(0.5, 0.5 / (0.5 + np.exp(1 + x)))
    fit = cs.conformal("y ~ x", {"x": x, "y": y}, "negative_binomial")
    best = sm.NegativeBinomial(y, sm.add_constant(x)).fit([1, 0, 1], disp=0)
    assert_allclose([*fit.params, fit.model.family.alpha], best.params, 1e-3)


def test_huge_counts_converge():
    y = np.random.default_rng(0).poisson(1e8, 30)
    fit = cs.conformal("y ~ 1", {"y": y}, "negative_binomial")
    assert fit.model.converged
    assert fit.params.item() == pytest.approx(np.log(y.mean()))


def test_crps_with_one_atom_far_below_the_support():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=100)})
    data["y"] = rng.gamma(4, np.exp(data["x"] / 2) / 4)
    data.loc[50, "x"] = 999
    options = {"method": "split", "score": "residual", "calibration": data.index >= 50}
    fit = cs.conformal("y ~ x", data, "gamma", **options)
    atoms = np.maximum(np.exp(fit.params["Intercept"]) + fit.scores.to_numpy(), 0)
    expected = np.abs(atoms - 1).mean() - np.abs(atoms - atoms[:, None]).mean() / 2
    assert fit.distribution({"x": 0}).crps(1).item() == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize(("family", "y"), [("gamma", 2.0), ("poisson", 7e12)])
def test_classical_bounds_where_scipy_has_no_quantile(family, y):
    fit = cs.conformal("y ~ 1", {"y": np.full(50, y)}, family)
    ends = fit.predict({"id": 1}, classical=True)[["classical_lower", "classical_upper"]]
    spread = np.sqrt(y) * (family == "poisson")
    # scipy 1.12 does give a Poisson quantile here, which is off by 2e-10 of itself.
    assert_allclose(ends.iloc[0], y + spread * stats.norm.ppf([0.025, 0.975]), 1e-9)


@pytest.mark.parametrize(
    ("family", "method"), [("gaussian", "jackknife+"), ("gaussian", "full"), ("gamma", None)]
)
def test_a_perfect_fit_gives_intervals_that_hold_just_the_response(family, method):
    data = pd.DataFrame({"year": np.tile(np.arange(1994.0, 2001.0), 100)})
    data["wave"] = data["year"].astype(str) + "s"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cs.ConformalWarning)
        table = cs.conformal("year ~ wave", data, family, method=method).predict(data)
    assert (table["lower"] <= data["year"]).all()
    assert (data["year"] <= table["upper"]).all()
    assert (table["upper"] - table["lower"]).max() < 1e-7


@pytest.mark.parametrize("power", [1.1, 1.5, 1.9])
@pytest.mark.parametrize("unit", [1e-6, 1e7])
def test_a_level_whose_amounts_are_all_zero_disturbs_no_other_row(power, unit):
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(size=400), "g": rng.choice(list("abcde"), 400)})
    claims = rng.poisson(2 * np.exp(0.5 * data["x"])) * (data["g"] != "a")
    data["y"] = unit * rng.gamma(claims)
    family = sm.families.Tweedie(var_power=power)
    with pytest.warns(cs.ConformalWarning, match="a group with only zeros"):
        fit = cs.conformal("y ~ x + g", data, family, seed=1)
    without = cs.conformal("y ~ x + g", data[data["g"] != "a"], family, seed=1)
    assert fit.params["x"] == pytest.approx(without.params["x"], abs=1e-5)

    new = data[:12]
    together = fit.distribution(new).pvalue(new["y"])
    alone = [fit.distribution(new[i : i + 1]).pvalue(new["y"][i]).item() for i in range(12)]
    assert_allclose(together, alone)
    others = new[new["g"] != "a"]
    assert_allclose(fit.predict(others, 0.8)["upper"], without.predict(others, 0.8)["upper"], 0.2)


def test_an_absurd_row_leaves_the_crps_of_the_others_alone(monkeypatch):
    monkeypatch.setattr("conformal_stats.core.atoms.crps.EXACT_CELLS", 0)
    x, noise = np.random.default_rng(1).normal(size=(2, 5300))
    data = pd.DataFrame({"x": x, "y": x + noise})
    fit = cs.conformal("y ~ x", data[:5000], method="cv+", seed=1)
    new = data[5000:].copy()
    expected = fit.distribution(new).crps(new["y"])[1:]
    for far in (1e18, 1e20, 1e37):
        new.loc[5000, "x"] = far
        assert_allclose(fit.distribution(new).crps(new["y"])[1:], expected, atol=2e-5)
