"""`fit.model` against the same model from statsmodels' own formulas."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from oracle import simulate
from statsmodels.stats.anova import anova_lm

import conformal_stats as cs

LOG = sm.families.links.Log()
GLMS = {
    "poisson": ("poisson", sm.families.Poisson()),
    "binomial": ("binomial", sm.families.Binomial()),
    "probit": ("binomial", sm.families.Binomial(sm.families.links.Probit())),
    "gamma": ("gamma", sm.families.Gamma(LOG)),
    "negative binomial": ("negative_binomial", sm.families.NegativeBinomial(alpha=0.5)),
    "inverse Gaussian": ("gamma", sm.families.InverseGaussian(LOG)),
    "tweedie": ("gamma", sm.families.Tweedie(LOG, var_power=1.5)),
    "Gaussian with a log link": ("gamma", sm.families.Gaussian(LOG)),
}
OURS = "y ~ h + ns(x0, knots=0.1, Boundary.knots=c(-9, 9)) + poly(x1, 2)"
# The same spans, in patsy's words.
THEIRS = "y ~ h + spline(x0) + square(x1)"


def spline(x):
    def cube(knot):
        return np.maximum(x - knot, 0) ** 3 / (9 - knot)

    return np.column_stack([x, cube(-9) - cube(0.1)])


def square(x):
    return np.column_stack([x, x**2])


def draw(family, rows, seed):
    data = simulate(family, rows, seed)
    data["h"] = np.array(["p", "q", "r"], dtype=object)[np.arange(rows) % 3]
    data["z"] = np.log(data["w"]) / 4
    return data


def term_tests(result):
    """The tests of all terms but the intercept, whose meaning depends on the basis."""
    return result.wald_test_terms(scalar=True).table.to_numpy(float)[1:]


@pytest.mark.parametrize("weighted", [False, True])
def test_least_squares(weighted):
    data = draw("gaussian", 120, 1)
    new = draw("gaussian", 9, 2)
    fit = cs.conformal(f"{OURS} + offset(z)", data, weights="w" if weighted else None)
    less_offset = data.assign(y=data["y"] - data["z"])
    if weighted:
        plain = smf.wls(THEIRS, less_offset, weights=data["w"]).fit()
    else:
        plain = smf.ols(THEIRS, less_offset).fit()
    assert type(fit.model.model) is type(plain.model)
    for kind in (1, 2, 3):
        ours = anova_lm(fit.model, typ=kind).drop("Intercept", errors="ignore")
        assert_allclose(ours, anova_lm(plain, typ=kind).drop("Intercept", errors="ignore"), 1e-7)
    assert_allclose(term_tests(fit.model), term_tests(plain), 1e-7)
    assert fit.model.aic == pytest.approx(plain.aic)
    assert_allclose(fit.model.predict(new), plain.predict(new))
    limits = fit.model.get_prediction(new).conf_int()
    assert_allclose(limits, plain.get_prediction(new).conf_int())
    if not weighted:
        influence = fit.model.get_influence()
        assert_allclose(influence.cooks_distance, plain.get_influence().cooks_distance, 1e-7)


@pytest.mark.parametrize("name", GLMS)
def test_glm(name):
    law, family = GLMS[name]
    data = draw(law, 200, 3)
    new = draw(law, 9, 4)
    fit = cs.conformal(f"{OURS} + offset(z)", data, family)
    plain = smf.glm(THEIRS, data, family=family, offset=data["z"]).fit(tol=1e-13)
    assert type(fit.model.model) is sm.GLM
    assert_allclose(term_tests(fit.model), term_tests(plain), 1e-4, 1e-9)
    assert_allclose(fit.model.aic, plain.aic)
    expected = plain.predict(new, offset=new["z"])
    assert_allclose(fit.model.predict(new), expected, 1e-5)
    assert_allclose(fit.model.predict(new, offset=new["z"]), expected, 1e-5)
    assert_allclose(fit.model.get_prediction(new).predicted_mean, expected, 1e-5)
    leverage = fit.model.get_influence(observed=False).hat_matrix_diag
    assert_allclose(leverage, plain.get_influence(observed=False).hat_matrix_diag, 1e-4)


def test_exposure_is_given_as_in_statsmodels():
    data = draw("poisson", 100, 5)
    fit = cs.conformal("y ~ x0", data, "poisson", exposure="w")
    plain = smf.glm("y ~ x0", data, family=sm.families.Poisson(), exposure=data["w"]).fit()
    assert_allclose(fit.model.fittedvalues, plain.fittedvalues)
    assert_allclose(fit.model.predict(data, exposure=data["w"]), fit.predict(data)["fit"])


def test_type_two_tests_know_which_terms_contain_which():
    data = draw("gaussian", 90, 6)
    ours = anova_lm(cs.conformal("y ~ h * x0 + g", data).model, typ=2)
    theirs = anova_lm(smf.ols("y ~ h * x0 + g", data).fit(), typ=2)
    assert_allclose(ours, theirs.loc[ours.index], 1e-7)


def test_an_estimated_dispersion_counts_as_a_parameter():
    data = draw("negative_binomial", 300, 7)
    fit = cs.conformal("y ~ x0 + h", data, "negative_binomial")
    plain = smf.negativebinomial("y ~ x0 + h", data).fit(disp=0, method="newton")
    assert fit.model.aic == pytest.approx(plain.aic)
    assert fit.model.bic_llf == pytest.approx(plain.bic)


def test_aliased_columns_are_left_out_of_their_terms():
    data = draw("gaussian", 90, 8)
    data["is_q"] = (data["h"] == "q") * 1.0
    fit = cs.conformal("y ~ is_q + x0 + I(2 * x0) + h", data)
    table = anova_lm(fit.model)
    assert table["df"].to_dict() == {"is_q": 1, "x0": 1, "h": 1, "Residual": 86}
    assert_allclose(fit.model.params, fit.params)
    assert_allclose(fit.model.predict(data), fit.predict(data)["fit"])


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_badly_scaled_columns_change_no_test(family, weights):
    data = draw(family, 120, 9).assign(year=np.arange(120) % 40 + 1980)
    data["stamp"] = 1.7e18 + 1e12 * data["x0"]
    raw = cs.conformal("y ~ stamp + year + I(year^2) + I(year^3)", data, family, weights=weights)
    tame = raw.update("y ~ x0 + poly(year, 3)")
    assert_allclose(raw.model.params, raw.params, 1e-6)
    assert_allclose(raw.model.tvalues.iloc[[1, 4]], tame.model.tvalues.iloc[[1, 4]], 1e-5)
    assert_allclose(raw.model.predict(data), tame.model.predict(data), 1e-6, 1e-6)
    assert raw.model.aic == pytest.approx(tame.model.aic)
    assert "stamp" in raw.model.summary().as_text()


def test_incomplete_rows_are_predicted_as_missing():
    data = draw("poisson", 60, 10)
    fit = cs.conformal("y ~ log(w) + offset(z)", data, "poisson")
    new = pd.DataFrame({"w": [1.0, np.nan, 2.0], "z": [0.0, 0.0, 1.0]}, ["a", "b", "c"])
    pd.testing.assert_series_equal(
        fit.model.predict(new), fit.predict(new)["fit"], check_names=False
    )


@pytest.mark.parametrize("family", ["gaussian", "negative_binomial", "ordinal", "multinomial"])
def test_the_result_pickles(family):
    data = draw("negative_binomial", 150, 11).eval("y = y.clip(0, 2)", engine="python")
    model = cs.conformal("y ~ ns(x0, 3) + h", data, family, seed=1).model
    loaded = pickle.loads(pickle.dumps(model))
    assert_allclose(loaded.predict(data), model.predict(data))
    assert loaded.aic == pytest.approx(model.aic)


def test_a_formula_without_columns_has_no_model():
    fit = cs.conformal("y ~ 0 + offset(z)", draw("gaussian", 60, 12))
    with pytest.raises(cs.ConformalError, match="no coefficients"):
        fit.model  # noqa: B018


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_badly_scaled_columns_keep_their_cluster_robust_limits(family):
    data = draw(family, 120, 13).assign(c=np.arange(120) % 8)
    tame = cs.conformal("y ~ x0", data, family, cluster="c")
    raw = tame.update("y ~ I(1e12 * x0 + 1e18)")
    assert_allclose(1e12 * raw.conf_int().iloc[1], tame.conf_int().iloc[1], 1e-6)
    assert raw.model.cov_type == "cluster"


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_model_follows_the_fits_kind_of_covariance(family):
    rng = np.random.default_rng(1)
    x = rng.normal(size=40)
    data = pd.DataFrame({"x": x, "y": rng.poisson(rng.gamma(1, np.exp(x)))})
    fit = cs.conformal("y ~ x", data, family, cov_type="HC3")
    assert fit.model.cov_type == "HC3"
    np.testing.assert_allclose(fit.model.conf_int(), fit.conf_int(), 1e-6)
