"""Slips that users make, and objects that they go on changing after a fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from oracle import simulate, words
from pandas.testing import assert_frame_equal, assert_index_equal
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import conformal_stats as cs

DATA, NEW = simulate("gaussian", 120, 1), simulate("gaussian", 30, 2)
COUNTS, BINARY = simulate("poisson", 120, 3), simulate("binomial", 120, 4)
FIT = cs.conformal("y ~ x0", DATA)
SPLIT = FIT.update(method="split", seed=1)
DATED = DATA.assign(day=pd.date_range("2020-01-01", periods=120))


@pytest.mark.parametrize("method", ["split", "cv+"])
def test_a_learner_that_works_in_place(method):
    def answers(copy):
        learner = make_pipeline(StandardScaler(copy=copy), LinearRegression(copy_X=copy))
        fit = cs.conformal("y ~ I(x0 + 5)", DATA, method=method, learner=learner, seed=1)
        return pd.concat([fit.predict(NEW), fit.predict(), fit.distribution(NEW).interval()])

    assert_frame_equal(answers(copy=False), answers(copy=True))


def test_changing_an_estimator_leaves_the_fit_alone():
    learner, classifier = Ridge(alpha=1), LogisticRegression()
    fit = SPLIT.update(learner=learner)
    shifted = fit.under_shift(NEW, ratio=classifier)
    before, stored = fit.predict(NEW), pickle.dumps(shifted)
    learner.set_params(alpha=1e6)
    classifier.set_params(C=1e-9)
    fit.model.fit(np.eye(2), [100, 200])
    assert_frame_equal(fit.predict(NEW), before)
    assert_frame_equal(fit.update().predict(NEW), before)
    assert pickle.dumps(shifted) == stored


def test_naming_a_results_index_leaves_others_alone():
    new, fit = NEW.copy(), FIT.update()
    for result in (fit.predict(new), fit.distribution(new).median(), fit.predict(), fit.scores):
        result.index.name = "changed"
    assert [each.index.name for each in (new, fit.predict(), fit.scores)] == [None] * 3


def test_a_mask_and_folds_follow_their_rows_into_new_data():
    shuffled = DATA.sample(100, random_state=1)
    split = FIT.update(method="split", calibration=DATA["x1"] > 0)
    assert_index_equal(split.update(data=shuffled).scores.index, shuffled.query("x1 > 0").index)
    folded = FIT.update(method="cv+", folds=DATA["g"])
    direct = FIT.update(data=shuffled, method="cv+", folds=shuffled["g"])
    assert_frame_equal(folded.update(data=shuffled).predict(NEW), direct.predict(NEW))
    with pytest.raises(cs.ConformalError, match="has other rows"):
        folded.update(data=DATA.set_axis(DATA.index + 1))


def test_a_dot_in_a_reference():
    fit = FIT.update(data=DATA[["y", "x0", "x1"]])
    full = fit.homeostasis(NEW, "y ~ x0 + x1").table
    assert_frame_equal(fit.homeostasis(NEW, "y ~ .").table, full)
    assert_frame_equal(fit.homeostasis(NEW, ". ~ . + x1").table, full)
    loaded = pickle.loads(pickle.dumps(fit))
    for call in (lambda: loaded.homeostasis(reference="y ~ ."), lambda: loaded.update(scale="~ .")):
        with pytest.raises(cs.ConformalError, match="loaded from a pickle"):
            call()


def test_a_rate_may_be_weighted_by_its_denominator():
    rates = COUNTS.assign(rate=COUNTS["y"] / COUNTS["t"])
    typed, plain = (cs.conformal(f"{y} ~ x0", rates, weights="t") for y in ("I(y / t)", "rate"))
    assert_frame_equal(typed.predict(NEW), plain.predict(NEW))


def test_separate_calibration_rows_may_share_a_design_and_labels():
    rare = pd.DataFrame({"x": np.arange(40) % 2, "y": 0})
    assert cs.conformal("y ~ x", rare, method="split", calibration=rare).nobs == 80
    assert SPLIT.update(calibration=DATA.assign(y=DATA["y"] + 1)).nobs == 240


@pytest.mark.parametrize("options", [{}, {"method": "split"}, {"learner": Ridge()}, {"by": "g"}])
def test_a_statsmodels_result_that_a_refit_does_not_give(options):
    model = smf.ols("y ~ x0 + x1", DATA)
    assert cs.conformal(model.fit(), **options).nobs == 120
    with pytest.warns(cs.ConformalWarning, match="a penalty"):
        cs.conformal(model.fit_regularized(alpha=0.3), **options)


def test_comparing_fits_of_different_rows_warns():
    fewer = cs.conformal("y ~ x0 + x1", DATA.assign(x1=DATA["x1"].where(DATA["x0"] < 1)))
    with pytest.warns(cs.ConformalWarning, match="different rows"):
        cs.compare({"all": FIT, "fewer": fewer})
    assert len(cs.compare({"all": FIT, "split": SPLIT})) == 2


def test_an_exact_fit_has_no_tests():
    summary = FIT.update(data=DATA.assign(y=3.3)).summary()
    assert summary.coefficients["pvalue"].isna().all()
    assert "exact but for rounding" in words(summary)
    assert FIT.update(data=DATA.eval("y = y + 1e9")).summary().coefficients["pvalue"].max() < 0.01


def test_summaries_of_few_rows_claim_little():
    assert "only a large shift would show" in words(FIT.homeostasis(NEW).summary())
    assert "Not tested, and so not passed: covariates" in words(FIT.homeostasis(NEW[:5]).summary())
    empty = FIT.homeostasis(NEW[:0])
    assert "nan" not in words(empty) + words(empty.summary())
    with pytest.warns(cs.ConformalWarning, match="14 besides the row held out.*rule out no label"):
        cs.conformal("y ~ 1", BINARY[:15], "binomial").predict()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SPLIT.update(calibration=DATA), "repeats rows"),
        (lambda: SPLIT.update(calibration=DATA.sample(30, random_state=1)), "repeats rows"),
        (lambda: FIT.update(data=COUNTS, by="y"), "`by` uses the response"),
        (lambda: FIT.update("w ~ x0", weights="w"), "`weights` uses the response"),
        (lambda: FIT.update("t ~ x0", family="gamma", exposure="t"), "uses the response"),
        (lambda: FIT.update("I(y - x1) ~ x1", scale="~ y"), "`scale` uses the response"),
        (lambda: FIT.update(data=COUNTS, learner=LogisticRegression()), "is a classifier"),
        (lambda: FIT.update(data=BINARY, family="binomial", learner=SVC()), "no probabilities"),
        (lambda: FIT.update(learner=Ridge(alpha=-1)), "Ridge could not be fitted.*'alpha'"),
        (lambda: FIT.update(learner=KNeighborsRegressor(500)), "could not predict"),
        (lambda: FIT.update("g ~ x0"), 'family="binomial"'),
        (lambda: FIT.evaluate(NEW, by=NEW["g"]), "name of one column"),
        (lambda: SPLIT.under_shift(ratio=DATA["w"]), "function of the rows"),
        (lambda: cs.treatment_effects("y ~ x0", DATA, DATA["g"]), "name of one column"),
        (lambda: cs.treatment_effects("y ~ x0", DATA, "g", propensity=0.5), "function of the rows"),
        (lambda: cs.conformal(smf.ols("y ~ x0", DATA)), "not fitted yet"),
        (lambda: cs.conformal("y ~ day", DATED).predict({"day": "2020-02-01"}), "held dates"),
    ],
)
def test_refused_with_the_cause(call, message):
    with pytest.raises(cs.ConformalError, match=message):
        call()
