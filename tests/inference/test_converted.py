"""A converted result keeps its own standard errors, and `fit.model` answers as statsmodels does."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from oracle import simulate

import conformal_stats as cs

DATA = simulate("gamma", 150, 1).assign(c=np.arange(150) % 15)
OLS = smf.ols("y ~ x0 + x1", DATA)
GAMMA = sm.families.Gamma(sm.families.links.Log())


def glm(family=None):
    return smf.glm("y ~ x0 + x1", DATA, family=family)


def fitted_twice():
    model = glm(GAMMA)
    first = model.fit(scale="dev")
    model.fit(scale=3.0)
    return first


@pytest.mark.parametrize(
    "fit",
    [
        fitted_twice,
        lambda: glm().fit(scale=4.0),
        lambda: glm().fit(cov_type="HC3"),
        lambda: OLS.fit(cov_type="HAC", cov_kwds={"maxlags": 6, "kernel": "uniform"}),
        lambda: glm().fit(cov_type="HC0", cov_kwds={"scaling_factor": 2.0}),
        lambda: OLS.fit(
            cov_type="cluster", cov_kwds={"groups": DATA["c"], "use_correction": False}
        ),
        lambda: OLS.fit(cov_type="fixed_scale", cov_kwds={"scale": 2.0}),
    ],
)
def test_standard_errors_are_the_results_own(fit):
    result = fit()
    assert_allclose(cs.conformal(result).summary(0.8).coefficients["std_error"], result.bse, 1e-5)


def test_deviance_is_tested_at_the_results_own_scale():
    smaller = smf.glm("y ~ x0", DATA, family=GAMMA).fit()
    larger = glm(GAMMA).fit(scale=1.0)
    found = cs.conformal(larger).anova().loc["x1", "statistic"]
    assert found == pytest.approx(smaller.deviance - larger.deviance, 1e-5)


def test_a_quasibinomial_result_allows_for_its_trials():
    data = DATA.assign(s=np.random.default_rng(2).binomial(30, 0.4, 150)).eval("f = 30 - s")
    result = smf.glm("s + f ~ x0", data, family=sm.families.Binomial()).fit(scale="X2")
    ours = cs.conformal("cbind(s, f) ~ x0", data, "quasibinomial").summary().coefficients
    assert_allclose(cs.conformal(result).summary().coefficients["std_error"], ours["std_error"])


def test_the_ordinal_model_predicts_with_its_offset_and_labels():
    levels = ["low", "mid", "high"]
    data = DATA.assign(o=pd.qcut(DATA["y"], 3, levels))
    fit = cs.conformal("o ~ x0 + offset(x1)", data, "ordinal", seed=1)
    slope, *cuts = fit.params
    below = 1 / (1 + np.exp(np.subtract.outer((slope * data["x0"] + data["x1"]).to_numpy(), cuts)))
    found = fit.model.predict(data)
    assert list(found) == levels
    assert_allclose(found.cumsum(axis=1).iloc[:, :2], below, atol=1e-5)


def test_a_raw_cube_has_the_errors_of_its_orthogonal_polynomial():
    data = DATA.assign(year=1990 + np.arange(150) % 31)
    raw, orthogonal = (
        cs.conformal(formula, data).model.get_prediction(data[:5]).se_mean
        for formula in ("y ~ year + I(year^2) + I(year^3)", "y ~ poly(year, 3)")
    )
    assert_allclose(raw, orthogonal, 1e-5)


def test_pairwise_tests_of_a_factor():
    found = cs.conformal("y ~ x0 + g", DATA).model.t_test_pairwise("g").result_frame
    expected = smf.ols("y ~ x0 + g", DATA).fit().t_test_pairwise("g").result_frame
    assert_allclose(found["t"], expected["t"])


def test_the_model_is_made_under_any_formula_engine(monkeypatch):
    pytest.importorskip("formulaic")
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", "formulaic")
    fit = cs.conformal("y ~ x0 + g", DATA)
    assert_allclose(fit.model.bse, fit.summary().coefficients["std_error"])
    assert statsmodels.formula.options.formula_engine == "formulaic"


def test_nested_fits_and_ratios():
    counts = simulate("poisson", 150, 3)
    small, large = (cs.conformal(f, counts, "poisson") for f in ("y ~ x0", "y ~ x0 + x1 + g"))
    line = small.anova(large).iloc[0]
    assert line["df"] == 2
    assert line["statistic"] == pytest.approx(small.model.deviance - large.model.deviance)
    assert_allclose(large.conf_int(exp=True)[["lower", "upper"]], np.exp(large.conf_int()))
    with pytest.raises(cs.ConformalError, match="not nested"):
        small.anova(large.update("y ~ x1 + g"))


def test_nesting_is_judged_by_rank_and_by_penalties():
    aliased = cs.conformal("y ~ x0 + I(2 * x0) + I(3 * x0)", DATA)
    larger = aliased.update("y ~ x0 + x1")
    assert aliased.anova(larger)["statistic"].item() == pytest.approx(larger.anova().iloc[1, 1])
    with pytest.raises(cs.ConformalError, match="ridge"):
        larger.anova(larger.update(". ~ . + g", penalty="ridge", seed=1))
