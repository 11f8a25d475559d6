"""What the summary of a fit says of its held-out rows."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from oracle import simulate, words

import conformal_stats as cs


def test_overall_held_out_coverage_is_not_shown_as_a_validation():
    summary = cs.conformal("y ~ x0", simulate("gaussian", 300, 1)).summary(detail=True)
    assert summary.coverage.loc["all", ["coverage_lower", "coverage_upper"]].isna().all()
    assert "near the level by construction" in words(summary)


@pytest.mark.parametrize("as_text", [False, True])
def test_the_summary_names_an_unused_column_of_clusters(as_text):
    data = simulate("gaussian", 300, 7).assign(site=np.arange(300) % 30, age=np.arange(300) // 10)
    effects = np.random.default_rng(8).normal(size=30)
    clustered = data.assign(y=data["y"] + effects[data["site"]])
    if as_text:
        clustered["site"] = "s" + clustered["site"].astype(str)
    assert "cluster='site'" in words(cs.conformal("y ~ x0", clustered).summary())
    assert "cluster=" not in words(cs.conformal("y ~ x0", clustered, cluster="site").summary(0.9))
    assert "cluster=" not in words(cs.conformal("y ~ x0", data).summary())
    assert "cluster=" not in words(cs.conformal("y ~ x0", data.eval("y = y + age / 9")).summary())


def test_a_loaded_fit_has_the_notices_of_the_columns_that_it_holds():
    rng = np.random.default_rng(9)
    data = simulate("gaussian", 300, 7).assign(site=np.arange(300) % 30)
    data["day"] = pd.date_range("2020", periods=300)
    data["y"] += 2 * rng.normal(size=30)[data["site"]] + rng.normal(size=300).cumsum() / 2

    def loaded(fit):
        return pickle.loads(pickle.dumps(fit))

    for arguments in ({"cluster": "site"}, {"time": "day"}):
        fit = cs.conformal("y ~ x0 + day", data, **arguments)
        assert words(loaded(fit).summary(0.8)) == words(fit.summary(0.8))

    plain = loaded(cs.conformal("y ~ x0", data))
    for notice in ("cluster='site'", "time='day'"):
        assert notice not in words(plain.summary())
        assert notice in words(plain.update(data=data).summary())


@pytest.mark.parametrize("arguments", [{}, {"cov_type": "HC3"}, {"method": "split", "seed": 1}])
def test_a_sound_fit_has_a_short_summary_that_holds_every_table(arguments):
    fit = cs.conformal("y ~ x0 + x1", simulate("gaussian", 400, 1), **arguments)
    short = pickle.loads(pickle.dumps(fit.summary()))
    whole = fit.summary(detail=True)
    assert len(str(short).splitlines()) - len(fit.params) <= 20
    assert list(short.tables) == list(whole.tables)
    assert "Held-out scores" in str(whole)
    assert "Held-out scores" not in str(short) + short._repr_html_() + short.to_latex()


def test_a_logistic_fit_has_no_table_of_ones_and_is_checked_for_calibration():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(size=1500)})
    data["y"] = rng.logistic(size=1500) < data["x"] + data["x"] ** 2 - 1
    right = cs.conformal("y ~ x + I(x^2)", data, "binomial").summary()
    assert "1.000" not in str(right)
    assert "agree with the observed shares" in words(right)
    assert "predicted" not in str(right)
    wrong = cs.conformal("y ~ x", data, "binomial").summary()
    assert "off the observed shares" in words(wrong)
    assert "predicted" in str(wrong)


def test_a_fit_without_predictors_ranks_by_chance():
    summary = cs.conformal("g ~ 1", simulate("gaussian", 200, 1), "binomial").summary()
    assert summary.figures["auc"].item() == pytest.approx(0.5)
    assert "agree with the observed shares" in words(summary)


def test_hazards_that_cross_are_reported():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.normal(size=300), "arm": np.arange(300) % 2, "e": 1})
    data["t"] = rng.weibull(1 + 2 * data["arm"])
    fit = cs.conformal("Surv(t, e) ~ x + arm", data, "cox", seed=1)
    assert "least so for arm" in words(fit.summary())
    assert "Hazards" not in words(fit.update(family="lognormal").summary())
    assert "no sign" in words(fit.update(". ~ x").summary())


def advice_of(fit):
    """The arguments that a summary suggests, as those of `update`."""
    found = re.findall(r'\w+="[\w+]+"(?:, method="cv\+")?', words(fit.summary(0.9)))
    return [eval(f"dict({each})") for each in found]


@pytest.mark.parametrize(
    ("formula", "arguments"),
    [
        ("fanned ~ x0", {}),
        ("fanned ~ x0", {"method": "full"}),
        ("fanned ~ x0", {"method": "jackknife+"}),
        ("fanned ~ x0", {"score": "cqr", "method": "split"}),
        ("y ~ x0", {"family": "gaussian"}),
        ("y ~ x0", {"family": "poisson", "score": "residual"}),
        ("g ~ x0", {"family": "binomial"}),
        ("w ~ factor(many)", {}),
    ],
)
def test_what_a_summary_suggests_runs(formula, arguments):
    data = simulate("negative_binomial", 400, 5).assign(many=np.arange(400) % 100)
    data["fanned"] = np.exp(data["x0"] ** 2 / 2) * data["x1"]
    fit = cs.conformal(formula, data, seed=1, **arguments)
    advice = advice_of(fit)
    assert bool(advice) != (arguments.get("score") == "cqr")
    for changes in advice:
        assert np.isfinite(fit.update(**changes).predict(data[:3], 0.9)["upper"]).all()
