"""Fits made from statsmodels results."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from oracle import simulate

import conformal_stats as cs

DATA = simulate("negative_binomial", 240, 1)
DATA = DATA.assign(n=DATA["y"] + 1 + np.arange(240) % 3, c=np.arange(240) % 48)
DATA = DATA.assign(b=(DATA["y"] > 1) * 1, k=DATA["y"].clip(0, 2), p=DATA["y"] / DATA["n"])
POISSON = sm.families.Poisson()
BINOMIAL = sm.families.Binomial()
RESULTS = {
    "logit": lambda: smf.logit("b ~ x0", DATA).fit(disp=0),
    "poisson": lambda: smf.poisson("y ~ x0", DATA, exposure=DATA["t"]).fit(disp=0),
    "two columns": lambda: smf.glm("y + I(n - y) ~ x0", DATA, family=BINOMIAL).fit(),
    "shares": lambda: smf.glm("p ~ x0", DATA, family=BINOMIAL, var_weights=DATA["n"]).fit(),
    "HC3": lambda: smf.ols("y ~ x0", DATA).fit(cov_type="HC3"),
    "HAC": lambda: smf.ols("y ~ x0", DATA).fit(cov_type="HAC", cov_kwds={"maxlags": 2}),
    "robust logit": lambda: smf.logit("b ~ x0", DATA).fit(disp=0, cov_type="HC0"),
    "scaled": lambda: smf.glm("y ~ x0", DATA, family=POISSON).fit(scale="X2"),
    "clustered": lambda: smf.ols("y ~ x0", DATA).fit(
        cov_type="cluster", cov_kwds={"groups": DATA["c"]}
    ),
}


@pytest.mark.parametrize("name", RESULTS)
def test_coefficients_and_their_limits_are_kept(name):
    result = RESULTS[name]()
    fit = pickle.loads(pickle.dumps(cs.conformal(result)))
    assert_allclose(fit.conf_int(), result.conf_int(), 1e-5)


def test_other_discrete_models():
    for model in (smf.probit("b ~ x0", DATA), smf.negativebinomial("y ~ x0", DATA)):
        result = model.fit(disp=0, method="newton")
        assert_allclose(cs.conformal(result).params, result.params[:2], 1e-5)
    result = smf.mnlogit("k ~ x0", DATA).fit(disp=0)
    assert_allclose(cs.conformal(result, seed=1).params, result.params.T.stack(), 1e-5)


@pytest.mark.parametrize("name", ["two columns", "shares"])
def test_new_rows_need_only_their_trials(name):
    result = RESULTS[name]()
    expected = 10 * result.predict(DATA[["x0"]][:3])
    assert_allclose(cs.conformal(result).predict(DATA[["x0"]][:3].assign(n=10))["fit"], expected)


def test_clustered_errors_become_clusters():
    assert cs.conformal(RESULTS["clustered"]()).evaluate()["clusters"].item() == 48


def test_a_result_without_its_data_is_refused():
    for name in ("HC3", "scaled", "logit"):
        result = RESULTS[name]()
        result.remove_data()
        with pytest.raises(cs.ConformalError, match="remove_data"):
            cs.conformal(result)
