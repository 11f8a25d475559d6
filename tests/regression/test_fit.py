"""The fit as a statistician uses it: arguments, inference, updates and guards."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from oracle import FAMILIES, ends, simulate, words
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import PoissonRegressor

import conformal_stats as cs

DATA, NEW = simulate("gaussian", 120, 1), simulate("gaussian", 10, 2)
COUNTS = simulate("poisson", 120, 3)
FIT = cs.conformal("y ~ x0 + g", DATA)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_model_is_what_statsmodels_fits(family, weighted):
    data = simulate(family, 150, 4)
    weighted = weighted and family != "binomial"
    fit = cs.conformal("y ~ g + x0", data, family, weights="w" if weighted else None)
    weights = data["w"] if weighted else np.ones(150)
    if family == "gaussian":
        plain = smf.wls("y ~ g + x0", data, weights=weights).fit()
    else:
        plain = smf.glm("y ~ g + x0", data, family=FAMILIES[family], var_weights=weights)
        plain = plain.fit(tol=1e-13)
    assert list(fit.params.index) == list(fit.model.params.index) == list(plain.params.index)
    for name in ("params", "bse", "pvalues", "llf", "aic", "df_resid", "fittedvalues"):
        assert_allclose(getattr(fit.model, name), getattr(plain, name), 1e-5, 1e-9)
    assert_allclose(fit.summary().coefficients["std_error"], plain.bse, 1e-5)
    assert "g[T.b]" in fit.model.summary().as_text()
    if not weighted:
        plain = smf.ols("y ~ g + x0", data).fit() if family == "gaussian" else plain
        assert_allclose(*(m.get_influence().hat_matrix_diag for m in (fit.model, plain)), 1e-5)
    if family != "gamma":
        assert_allclose(
            fit.confidence_distribution("x0").interval(0.95), plain.conf_int().loc["x0"]
        )


def test_a_split_model_saw_only_the_fitting_rows():
    fit = FIT.update(method="split", calibration=0.25, seed=1)
    rest = DATA.drop(fit.scores.index)
    assert (len(fit.scores), fit.model.nobs, fit.nobs) == (30, 90, 120)
    assert_allclose(
        fit.params[["Intercept", "g[T.b]", "x0"]], smf.ols("y ~ g + x0", rest).fit().params
    )


def test_classical_intervals():
    plain = smf.ols("y ~ x0 + g", DATA).fit().get_prediction(NEW)
    table = FIT.predict(NEW, 0.9, classical=True)
    assert_allclose(table[["classical_lower", "classical_upper"]], plain.conf_int(True, 0.1))
    one_sided = FIT.predict(NEW, 0.95, "upper-bound", classical=True)
    assert_allclose(one_sided["classical_upper"], table["classical_upper"])
    assert (one_sided["classical_lower"] == -np.inf).all()
    counts = cs.conformal("y ~ x0", COUNTS, "poisson").predict(NEW, 0.9, classical=True)
    assert_allclose(counts.iloc[:, -2:].T, stats.poisson.interval(0.9, counts["fit"]))


def test_evaluate():
    new = simulate("gaussian", 200, 5)
    table, (lower, upper), y = FIT.evaluate(new, 0.8), ends(FIT.predict(new, 0.8)).T, new["y"]
    covered = y.between(lower, upper)
    limits = stats.binomtest(covered.sum(), 200).proportion_ci()
    score = upper - lower + 10 * (np.maximum(lower - y, 0) + np.maximum(y - upper, 0))
    crps = FIT.distribution(new).crps(y)
    expected = [200, covered.mean(), *limits, (upper - lower).mean(), score.mean(), crps.mean()]
    assert_allclose(table.loc["all"], expected)
    grouped = FIT.evaluate(new, 0.8, by="g")
    assert_allclose(grouped["coverage"], covered.groupby(new["g"]).mean())
    assert grouped.index.name == "g"
    assert FIT.evaluate(new.assign(y=y.mask(new.index < 7)))["n"].item() == 193


@pytest.mark.parametrize("rows", [DATA, DATA[40:45], DATA.set_axis(range(500, 620))])
def test_evaluate_warns_of_fitted_rows(rows):
    with pytest.warns(cs.ConformalWarning, match="has seen"):
        FIT.evaluate(rows)


def test_compare():
    fits, new = {"wrong": FIT.update("y ~ 1"), "right": FIT}, simulate("gaussian", 300, 6)
    table = cs.compare(fits, new, 0.9)
    assert_allclose(table.loc["right", :"crps"], FIT.evaluate(new, 0.9).loc["all"])
    assert cs.compare(fits)["crps"].idxmin() == "right"
    with pytest.raises(cs.ConformalError, match="one column"):
        cs.compare({"a": FIT, "b": FIT.update("floor(y) ~ x0")})


def test_update():
    split = FIT.update(method="split", calibration=0.3, seed=1)
    assert split.update(". ~ . + x1").scores.index.equals(split.scores.index)
    assert_frame_equal(split.update(method="jackknife+").predict(NEW), FIT.predict(NEW))
    assert "cv+" in repr(FIT.update(scale="~ x0"))
    assert FIT.update(data=DATA[:50]).nobs == 50
    with pytest.raises(cs.ConformalError, match="Did you mean 'method'"):
        FIT.update(metod="split")
    with pytest.raises(AttributeError, match="cannot be changed"):
        FIT.params = None


def test_update_keeps_frozen_constants_and_sees_new_ones():
    power = 2
    fit = cs.conformal("y ~ I(x0**power)", DATA)
    power = 3  # noqa: F841
    assert_allclose(fit.update(". ~ . + x1").params, FIT.update("y ~ I(x0**2) + x1").params)
    assert_allclose(fit.update("y ~ I(x0**power)").params, FIT.update("y ~ I(x0**3)").params)


def test_the_three_ways_to_calibrate_agree():
    mask = pd.Series(np.arange(120) >= 70)
    fits = [
        FIT.update(method="split", calibration=mask),
        FIT.update(method="split", calibration=mask[::-1]),
        FIT.update(method="split", data=DATA[:70], calibration=DATA[70:]),
    ]
    for fit in fits[1:]:
        assert_frame_equal(fit.predict(NEW), fits[0].predict(NEW))
        assert fit.scores.index.equals(DATA.index[70:])


def test_seeds():
    state = np.random.get_state()[1:3]  # noqa: NPY002
    forest = RandomForestRegressor(3)
    fit = FIT.update(learner=forest, folds=3)
    seed = int(words(fit.summary()).split("seed ")[1].split()[0])
    again = FIT.update(learner=forest, folds=3, seed=seed, n_jobs=2)
    assert_frame_equal(fit.predict(NEW), again.predict(NEW))
    assert not hasattr(forest, "estimators_")
    np.testing.assert_equal(np.random.get_state()[1:3], state)  # noqa: NPY002
    drawn = [FIT.update(method="split", seed=np.random.default_rng(1)).scores for _ in range(2)]
    assert drawn[0].equals(drawn[1])


def test_a_learner_reads_exposure_as_a_rate():
    fit = cs.conformal("y ~ x0", COUNTS, "poisson", method="split", exposure="t", seed=1)
    learner = PoissonRegressor(alpha=0, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    assert_allclose(fit.update(learner=learner).predict(NEW), fit.predict(NEW), 1e-6)


def test_cqr_uses_a_learner_that_knows_quantiles():
    rng = np.random.default_rng(7)
    x = rng.uniform(-1, 1, 2000)
    data = pd.DataFrame({"x": x, "y": rng.normal(0, 0.1 + 3 * (np.abs(x) < 0.3))})
    learner = HistGradientBoostingRegressor(max_iter=40, max_depth=2, learning_rate=0.3)
    fit = cs.conformal("y ~ x", data, method="split", score="cqr", learner=learner, seed=1)
    wide, narrow = np.diff(ends(fit.predict({"x": [0, 0.8]}, 0.8))).ravel()
    assert wide > 8 * narrow


@pytest.mark.parametrize("keyword", ["offset", "logged offset", "exposure", "var_weights"])
def test_from_a_statsmodels_result(keyword):
    data = COUNTS.assign(x0=COUNTS["x0"].mask(COUNTS.index == 5))
    given, formula, arguments = {
        "offset": ({"offset": data["x1"]}, "y ~ x0 + offset(x1)", {}),
        "logged offset": ({"offset": np.log(data["t"])}, "y ~ x0", {"exposure": "t"}),
        "exposure": ({"exposure": data["t"]}, "y ~ x0", {"exposure": "t"}),
        "var_weights": ({"var_weights": data["w"]}, "y ~ x0", {"weights": "w"}),
    }[keyword]
    result = smf.glm("y ~ x0", data, family=FAMILIES["poisson"], **given).fit()
    expected = cs.conformal(formula, data, "poisson", **arguments).predict(NEW)
    assert_frame_equal(cs.conformal(result).predict(NEW), expected)


def test_from_ols_and_what_cannot_be_carried_over():
    result = smf.ols("y ~ x0 + C(g)", DATA, subset=DATA.index < 100).fit()
    assert_frame_equal(cs.conformal(result).predict(NEW), FIT.update(data=DATA[:100]).predict(NEW))
    assert "split" in repr(cs.conformal(result, method="split"))
    loose = smf.glm("y ~ x0", COUNTS, family=FAMILIES["poisson"], offset=COUNTS["x1"] / 7).fit()
    with pytest.raises(cs.ConformalError, match="offset is not a column"):
        cs.conformal(loose)
    with pytest.raises(cs.ConformalError, match=r"from smf\.ols"):
        cs.conformal(sm.OLS(DATA["y"], DATA[["x0"]]).fit())
    with pytest.warns(cs.ConformalWarning, match="other values than"):
        cs.conformal(smf.ols("x0 ~ I(y^2)", COUNTS).fit())


def test_too_few_rows():
    fit = FIT.update("y ~ x0", data=DATA[:25])
    with pytest.warns(cs.ConformalWarning, match="both tails share the misses") as caught:
        table = fit.predict(NEW)
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert_frame_equal(table, fit.predict(NEW, interval="symmetric"))
    message = r"need 39 calibration rows.* 0\.923 or less, or use interval=\"symmetric\""
    with pytest.warns(cs.ConformalWarning, match=message):
        table = fit.predict(NEW, interval="equal-tailed")
    assert np.isinf(ends(table)).all()
    assert np.isfinite(ends(fit.predict(NEW, 0.923, "equal-tailed"))).all()


def test_small_and_unseen_groups_are_unbounded():
    data = DATA.assign(site=[1] * 115 + [2] * 5)
    fit = cs.conformal("y ~ x0", data, by="site")
    with pytest.warns(cs.ConformalWarning, match="2 and an unseen group"):
        table = fit.predict({"x0": [0, 0, 0, 0], "site": [1.0, 2, 3, None]})
    assert_allclose(table["upper"][1:], [np.inf, np.inf, np.nan])
    assert np.isfinite(table["upper"][0])


def test_rare_counts_keep_zero_in_their_sets():
    data = simulate("poisson", 3000, 8)
    data["y"] = np.random.default_rng(9).binomial(data["y"], 0.003)
    fit = cs.conformal("y ~ x0", data, "poisson")
    assert (fit.predict(data)["lower"] == 0).all()
    assert (fit.distribution(data).pv(0) == 1).all()


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_badly_scaled_columns(family):
    data = simulate(family, 120, 10).assign(year=np.arange(120) % 40 + 1980)
    data["stamp"] = 1.7e18 + 1e12 * data["x0"]
    raw = cs.conformal("y ~ stamp + year + I(year^2) + I(year^3)", data, family)
    tame = cs.conformal("y ~ x0 + poly(year, 3)", data, family)
    assert_allclose(raw.predict(data), tame.predict(data), 1e-6, 1e-6)
    assert_allclose(raw.model.fittedvalues, tame.model.fittedvalues, 1e-6, 1e-6)
    assert raw.model.df_resid == 115
    assert raw.model.tvalues["stamp"] == pytest.approx(tame.model.tvalues["x0"], rel=1e-5)


def test_aliased_columns_are_dropped_in_term_order():
    data = DATA.assign(is_b=DATA["g"].eq("b") * 1.0, double=2 * DATA["x0"])
    fit = cs.conformal("y ~ x0 + is_b + double + g", data)
    assert list(fit.params.index) == ["Intercept", "x0", "is_b"]
    assert "aliased with earlier columns: 'double' and 'g[T.b]'" in words(fit.summary())
    assert_allclose(fit.predict(data), FIT.predict(data))


@pytest.mark.parametrize("method", ["jackknife+", "cv+"])
def test_more_columns_than_rows(method):
    data = simulate("gaussian", 12, 11, p=20).drop(columns=["g", "w", "t"])
    with pytest.warns(cs.ConformalWarning, match="nearly interpolates"):
        fit = cs.conformal("y ~ .", data, method=method, seed=1)
    assert list(fit.params.index) == ["Intercept", *data.columns[:11]]
    assert np.isfinite(fit.predict(data + 0.1, 0.8)).all(axis=None)
    assert len(fit.summary(0.8).coefficients) == 12


@pytest.mark.parametrize("method", ["jackknife+", "split", "cv+"])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma", "negative_binomial"])
def test_an_offset_alone(family, method):
    data = simulate(family, 100, 15)
    fit = cs.conformal("y ~ 0 + offset(x0)", data, family, method=method, seed=1)
    expected = NEW["x0"] if family == "gaussian" else np.exp(NEW["x0"])
    assert_allclose(fit.predict(NEW)["fit"], expected)
    assert fit.summary().coefficients.empty


def test_a_level_wholly_among_the_calibration_rows():
    data = DATA.assign(g=DATA["g"].mask(DATA.index >= 117, "c"))
    with pytest.warns(cs.ConformalWarning, match=r"g\[T\.c\]"):
        fit = cs.conformal("y ~ x0 + g", data, method="split", calibration=data.index >= 60)
    assert fit.predict({"x0": [0, 0], "g": ["a", "c"]})["fit"].nunique() == 1


@pytest.mark.parametrize("method", ["jackknife+", "split", "cv+"])
@pytest.mark.parametrize("score", ["pearson", "residual"])
@pytest.mark.parametrize("trouble", ["separation", "zeros", "all zeros"])
def test_infinite_coefficients_warn_and_give_bounds(trouble, score, method):
    family, y = {
        "separation": ("binomial", DATA["x0"] > 0),
        "zeros": ("poisson", COUNTS["y"] * (DATA["g"] == "a")),
        "all zeros": ("negative_binomial", 0),
    }[trouble]
    data = DATA.assign(y=y)
    with pytest.warns(cs.ConformalWarning, match="edge of its range"):
        fit = cs.conformal("y ~ x0 + g", data, family, method=method, score=score, seed=1)
    table = fit.predict(data, 0.9)
    assert np.isfinite(ends(table)).all()
    assert data["y"].between(*ends(table).T).mean() > 0.85


def test_no_convergence_warns():
    """Under the log link, the best binomial fit lies on the boundary μ = 1."""
    family = sm.families.Binomial(sm.families.links.Log())
    data = pd.DataFrame({"x": np.arange(60.0), "y": [0, 0, 1] * 10 + [1] * 30})
    with pytest.warns(cs.ConformalWarning, match="did not converge"):
        fit = cs.conformal("y ~ x", data, family)
    with warnings.catch_warnings(action="ignore", category=cs.ConformalWarning):
        assert not np.isnan(ends(fit.predict({"x": [-50, 30, 90]}))).any()


def test_the_later_level_is_the_event():
    data = simulate("binomial", 120, 12)
    expected = cs.conformal("y ~ x0", data, "binomial").params
    for y in (data["y"] == 1, data["y"].map({0: "alive", 1: "dead"})):
        assert_allclose(cs.conformal("y ~ x0", data.assign(y=y), "binomial").params, expected)
    with pytest.raises(cs.ConformalError, match="Recode"):
        cs.conformal("y ~ x0", data.eval("y = y + 1"), "binomial")


def test_gamma_has_the_log_link_and_the_dispersion_is_estimated():
    gamma = cs.conformal("y ~ x0", simulate("gamma", 120, 13), "gamma")
    assert isinstance(gamma.model.family.link, sm.families.links.Log)
    data = simulate("negative_binomial", 400, 14)
    alpha = smf.negativebinomial("y ~ x0 + x1", data).fit(disp=0, method="newton").params["alpha"]
    fit = cs.conformal("y ~ x0 + x1", data, "negative_binomial")
    assert fit.model.family.alpha == pytest.approx(alpha, rel=1e-6)


@pytest.mark.parametrize(("family", "value"), [("poisson", -1), ("poisson", 0.5), ("gamma", 0)])
def test_impossible_responses_name_their_rows(family, value):
    data = DATA.assign(y=np.where(DATA.index.isin([3, 8]), value, 2))
    with pytest.raises(cs.ConformalError, match="rows 3 and 8"):
        cs.conformal("y ~ x0", data, family)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FIT.predict(NEW, 95), r"between 0 and 1, such as 0\.95"),
        (lambda: FIT.predict(NEW, 0), "between 0 and 1"),
        (lambda: FIT.predict(NEW, interval="prediction"), "'equal-tailed', 'symmetric'"),
        (lambda: FIT.update(method="jackknife"), r"'jackknife\+', 'split'"),
        (lambda: FIT.update(family="normal"), "'gaussian', 'poisson'"),
        (lambda: FIT.update(score="abs"), "'pearson', 'residual' or 'cqr'"),
        (lambda: FIT.update(weights=DATA["w"]), "name of one column"),
        (lambda: FIT.update(weights="x0"), "must be positive"),
        (lambda: FIT.update(seed=1.5), "whole number"),
        (lambda: FIT.update(learner="forest"), "scikit-learn style"),
        (lambda: FIT.update(scale="~ y"), "uses the response"),
        (lambda: FIT.update(method="cv+", folds=1), "from 2 up"),
        (lambda: FIT.update(method="cv+", folds=[1, 2]), "each of the 120 rows"),
        (lambda: FIT.update(method="split", calibration=50), "share between 0 and 1"),
        (lambda: FIT.update(method="split", calibration=np.arange(120) % 2), "True and False"),
        (lambda: FIT.update(method="split", calibration=DATA[["x0", "y"]]), "no column 'g'"),
        (lambda: FIT.confidence_distribution("x"), "Did you mean 'x0'"),
        (lambda: FIT.update("floor(y) ~ x0").predict(NEW, back_transform=True), "cannot undo"),
        (lambda: cs.conformal("y ~ x0"), "`data` is missing"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(cs.ConformalError, match=message):
        call()
