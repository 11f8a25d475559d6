"""Random effects, through users' calls."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from statsmodels.regression.mixed_linear_model import MixedLMParams

import conformal_stats as cs

ROWS = pd.read_csv(Path(__file__).with_name("rows.csv"))


@pytest.fixture(scope="module")
def sloped():
    return cs.conformal("y ~ x + (x | g)", ROWS, seed=1)


def test_the_effects_add_up_to_the_fit(sloped):
    effects = sloped.random_effects["g"].loc[ROWS["g"]] + sloped.params
    expected = effects["Intercept"].to_numpy() + effects["x"].to_numpy() * ROWS["x"]
    assert_allclose(sloped.predict(ROWS)["fit"], expected)
    parts = sloped.variance_components
    assert list(parts) == ["group", "term", "sd", "correlation"]
    assert parts["group"].tolist() == ["g", "g", "Residual"]


def test_nested_levels_are_named_by_both_labels():
    fit = cs.conformal("y ~ (1 | school/room)", ROWS, folds=3, seed=1)
    school, room = fit.random_effects.values()
    new = pd.DataFrame({"school": [2, 2, 99], "room": [1, 7, 1]})
    own = [school.loc[2].item() + room.loc[2, 1].item(), school.loc[2].item(), 0]
    assert_allclose(fit.predict(new, 0.5)["fit"], fit.params.item() + np.array(own))


@pytest.mark.parametrize("formula", ["y ~ x + (x | g)", "y ~ offset(u) + (x || school:room)"])
def test_the_model_is_statsmodels_own_mixed_model(formula):
    fit = cs.conformal(formula, ROWS, folds=2, seed=1)
    model = pickle.loads(pickle.dumps(fit.model))
    assert_allclose(model.fe_params, fit.params, 1e-4)
    assert_allclose([*np.diag(model.cov_re), model.scale], fit.variance_components["sd"] ** 2, 1e-4)
    (effects,) = fit.random_effects.values()
    assert_allclose(pd.DataFrame(model.random_effects).T, effects, atol=1e-4)
    assert len(model.predict(ROWS[:3])) == 3


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("slopes", "free", "term"),
    [
        (None, None, "(1 | g)"),
        ("~ x", None, "(1 + x | g)"),
        ("~ 0 + f", None, "(0 + f | g)"),
        ("~ x", MixedLMParams.from_components(np.ones(2), np.eye(2)), "(1 + x || g)"),
    ],
)
def test_a_mixed_model_of_statsmodels_is_converted(slopes, free, term):
    # statsmodels' default search stops short of the maximum, and Powell's can run off it.
    model = smf.mixedlm("y ~ x", ROWS, slopes, groups=ROWS["g"])
    result = model.fit(free=free, method="lbfgs")
    fit = cs.conformal(result, folds=2)
    assert f"y ~ x + {term}" in repr(fit)
    assert fit.model.llf > result.llf - 1e-6
    assert_allclose(fit.params, result.fe_params, atol=0.005)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + whole"])
@pytest.mark.parametrize(
    ("groups", "slopes", "term"),
    [("g", None, "(1 | g)"), (ROWS["g"], None, "(1 | Group)"), ("g", "0 + x", "(0 + x | Group)")],
)
def test_a_mixed_model_that_dropped_rows_keeps_its_own_groups(formula, groups, slopes, term):
    data = ROWS.assign(whole=np.cos(ROWS["g"]), y=ROWS["y"].mask(ROWS.index == 5))
    result = smf.mixedlm(formula, data, slopes, groups=groups, missing="drop").fit()
    fit = cs.conformal(result, folds=2)
    assert f"{formula} + {term}" in repr(fit)
    (effects,) = fit.random_effects.values()
    theirs = pd.DataFrame(result.random_effects).T
    assert effects.index.tolist() == theirs.index.tolist()
    assert_allclose(effects, theirs, atol=1e-3)


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
@pytest.mark.parametrize("labels", [("a", "b"), (False, True)])
def test_independent_effects_of_a_factor_are_converted_only_as_numbers(labels):
    free = MixedLMParams.from_components(np.ones(2), np.eye(2))
    is_high = (ROWS["v"] > 1.5).astype(int)
    data = ROWS.assign(label=np.take(labels, is_high), number=is_high)
    with pytest.raises(cs.ConformalError, match="Code any factor as columns of 0 and 1"):
        cs.conformal(smf.mixedlm("y ~ x", data, "label", groups="g").fit(free=free))
    result = smf.mixedlm("y ~ x", data, "number", groups="g").fit(free=free)
    variances = cs.conformal(result, folds=2).variance_components["sd"] ** 2
    assert_allclose(variances, [*np.diag(result.cov_re), result.scale], atol=5e-3)


@pytest.mark.parametrize("cluster", [None, "school"])
def test_the_model_has_the_summarys_standard_errors(cluster):
    fit = cs.conformal("y ~ x + between + (x | g)", ROWS[:70], cluster=cluster, folds=2, seed=1)
    errors = fit.coefficients()["std_error"]
    assert_allclose(fit.model.bse_fe, errors)
    assert_allclose(fit.model.t_test(np.eye(3)).sd, errors)
    assert f"{errors['x']:.3f}" in str(fit.model.summary())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.update(". ~ . + (1 | h)").model, "statsmodels has no"),
        (
            lambda fit: fit.update("event ~ s(u)", family="binomial").model,
            r"statsmodels has no.* 's\(u\)' in this binomial fit",
        ),
        (lambda fit: fit.update("y ~ x").variance_components, "needs a random term"),
        (lambda fit: fit.predict({"x": [0]}), "To predict for a new level"),
        (lambda fit: fit.predict({"x": [0], "g": ["7"]}), "'7' where the fitted rows had 7"),
        (
            lambda fit: fit.update(data=ROWS.astype({"g": str})).predict({"x": [0], "g": [7.0]}),
            "7 where the fitted rows had '7'",
        ),
        (
            lambda fit: cs.conformal(
                smf.mixedlm("y ~ x", ROWS, groups="school", vc_formula={"a": "0 + C(room)"}).fit()
            ),
            "vc_formula",
        ),
    ],
)
def test_mistakes_are_named(sloped, call, message):
    with pytest.raises(cs.ConformalError, match=message):
        call(sloped)


def test_any_other_label_is_a_new_level(sloped):
    found = sloped.predict({"x": 0, "g": ["new", "99", 99]}, 0.8)
    assert_allclose(found["fit"], sloped.params["Intercept"])


def test_a_new_levels_interval_follows_the_variance_of_its_effects(sloped):
    x = np.array([0, 4.0])
    found = sloped.predict({"x": x, "g": "new"}, 0.8)
    intercept, slope, residual = sloped.variance_components["sd"]
    covariance = sloped.variance_components["correlation"][1] * intercept * slope
    spreads = np.sqrt(intercept**2 + 2 * covariance * x + (slope * x) ** 2 + residual**2)
    widths = (found["upper"] - found["lower"]).to_numpy()
    assert widths[1] / widths[0] == pytest.approx(spreads[1] / spreads[0], rel=0.15)


@pytest.mark.parametrize(("family", "argument"), [("poisson", "exposure"), ("binomial", "trials")])
def test_new_levels_are_covered_at_every_size(family, argument):
    rng = np.random.default_rng(1)

    def draw(g):
        t = rng.choice([1, 10, 100], len(g))
        odds = np.exp(rng.normal(0, 0.8, g.max() + 1)[g])
        y = rng.poisson(t * odds) if family == "poisson" else rng.binomial(t, odds / (1 + odds))
        return pd.DataFrame({"g": g, "t": t, "y": y})

    data = draw(np.arange(1500) % 300)
    fit = cs.conformal("y ~ (1 | g)", data, family, folds=4, seed=1, **{argument: "t"})
    found = fit.evaluate(draw(np.arange(300, 3300)), 0.9, by="t")
    assert found["coverage"].min() > 0.87
    assert found["width"].iloc[0] < 8


def test_the_summary_names_what_the_data_cannot_tell():
    data = ROWS.assign(y=ROWS["y"] - ROWS.groupby("h")["y"].transform("mean"))
    assert "variance of 'Intercept' is estimated as 0" in words("y ~ (1 | h)", data)
    data = ROWS.assign(g=ROWS["g"].mask(ROWS.index == 0, 99), x=ROWS["x"].mask(ROWS["g"] == 3, 1))
    text = words("y ~ x + (x | g)", data)
    assert "only one row in 1 level of g (labelled 99)." in text
    assert "x never varies in 1 level of g (labelled 3)." in text
    assert "cannot be told from the residual" in words("y ~ (1 | i)", ROWS.assign(i=ROWS.index))
    data = ROWS.assign(y=np.cos(ROWS["g"]) * (3 + ROWS["x"]) + 0.01 * (-1) ** ROWS.index.to_numpy())
    assert "perfectly correlated" in words(
        "y ~ (x | g)", data.assign(y=data["y"] + np.cos(ROWS.index))
    )


def words(formula, data):
    return " ".join(repr(cs.conformal(formula, data, folds=2, seed=1).summary(0.8)).split())


def test_a_learner_gets_a_dummy_for_each_effect():
    fit = cs.conformal("y ~ x + (x | g)", ROWS, learner=Ridge(), folds=3, seed=1)
    dummies = pd.get_dummies(ROWS["g"]).to_numpy()
    x = np.column_stack([np.ones(len(ROWS)), ROWS["x"], dummies, dummies * ROWS[["x"]].to_numpy()])
    assert_allclose(fit.predict(ROWS)["fit"], Ridge().fit(x, ROWS["y"]).predict(x))
    new = {"x": [0], "g": ["new"]}
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(new, 0.8), fit.predict(new, 0.8))
    labels = cs.conformal("f ~ (1 | g)", ROWS, "multinomial", learner=LogisticRegression(), folds=2)
    assert labels.model.n_features_in_ == 25


def test_many_levels_need_no_columns():
    rng = np.random.default_rng(2)
    g = np.arange(36_000) // 3
    y = rng.normal(rng.normal(0, 2, 12_000)[g] + rng.normal(size=6000)[g // 2])
    data = pd.DataFrame({"g": g, "pair": g // 2, "y": y, "other": rng.permutation(g)})
    fit = cs.conformal("y ~ (1 | pair/g)", data, folds=2, seed=1)
    assert_allclose(fit.variance_components["sd"], [1, 2, 1], rtol=0.1)
    with pytest.raises(cs.ConformalError, match="limit for crossed"):
        fit.update("y ~ (1 | g) + (1 | other)")
    with pytest.raises(cs.ConformalError, match="a column for each random effect"):
        fit.update(learner=Ridge())


def test_clustered_errors_are_those_of_the_marginal_model():
    """In a balanced design, a contrast between levels is that of the levels' means."""
    rng = np.random.default_rng(3)
    g = np.arange(100) // 5
    data = pd.DataFrame({"g": g, "z": rng.normal(size=20)[g]})
    data["y"] = rng.normal(rng.normal(size=20)[g] * (1 + data["z"] ** 2))
    mixed = cs.conformal("y ~ z + (1 | g)", data, cluster="g", folds=2, seed=1)
    assert_allclose(mixed.conf_int(), cs.conformal("y ~ z", data, cluster="g").conf_int(), 1e-6)


def test_the_plot_sorts_the_levels(sloped):
    names = [
        int(label.get_text()) for label in sloped.plot("g", [0.8], at={"x": 0}).get_xticklabels()
    ]
    assert names == sloped.random_effects["g"].sort_values("Intercept").index.tolist()
    ax = cs.conformal("y ~ (1 | g/f)", ROWS, folds=2, seed=1).plot("f", [0.8])
    assert ax.get_xlabel().startswith("g:f: 71 levels")
    assert (np.diff(ax.lines[0].get_ydata()) >= 0).all()


def test_results_of_format_2_keep_their_rows_and_their_meaning():
    """Their designs had dummies, and their te(x, z) was a product."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        stored = pickle.loads(Path(__file__).with_name("format_2.pickle").read_bytes())
    assert "variance of random effects" in " ".join(str(each.message) for each in caught)
    new = ROWS[:4].assign(g=[1, 2, 99, 3])
    mixed, distribution = stored["mixed"]
    assert_allclose(distribution.median(), mixed.distribution(new).median())
    assert_allclose(mixed.predict(new, 0.8)["fit"], stored["means"], atol=1e-2)
    for fit, intervals in stored["unchanged"]:
        assert_allclose(fit.predict(new, 0.8), intervals, 1e-6)
