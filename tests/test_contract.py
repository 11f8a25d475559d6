"""One contract for every family, method and score, alone and with many options at once."""

import itertools

import pytest
import statsmodels.api as sm
from combinations import build, choices, is_listed_as_refused, merged, rows_for
from contract import check_fit, check_reports
from oracle import simulate
from pandas.testing import assert_frame_equal
from sklearn.tree import DecisionTreeRegressor

import conformal_stats as cs
from conformal_stats.core.families.family import FAMILIES

CHOICES = choices()
OPTIONS = ("exposure", "weights", 'scale="~ x"', 'by="g"', "learner")


def named(argument):
    return [name for name in CHOICES if name.startswith(argument) and "needs" not in CHOICES[name]]


def combines(names):
    arguments = merged(*(CHOICES[name] for name in names))
    return arguments is None or not is_listed_as_refused(arguments)


def calls():
    """Each family, method and score that the manual allows, and the options that it allows too."""
    for names in itertools.product(named("family="), named("method="), named("score=")):
        # Pairs are tried under the Gaussian family, which has no quantile score.
        family, method, score = names
        suits_method = "quantile" in score or combines([method, score])
        if suits_method and combines([family, method]) and combines([family, score]):
            yield pytest.param(names, id=" ".join(names))


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
@pytest.mark.parametrize("names", list(calls()))
def test_every_family_method_and_score(names):
    family, method, score = names
    options = [each for each in OPTIONS if combines([family, each]) and combines([method, each])]
    if "binomial" in family and "quantile" in score:
        options = [each for each in options if "scale" not in each]
    for chosen in (names, (*names, *options)):
        arguments = merged(*(CHOICES[name] for name in chosen))
        fit = build(arguments)
        new = rows_for(arguments, 300, 3)
        check_fit(fit, new[:6])
        check_reports(fit, new)
        has_shift = not (FAMILIES[arguments["family"]].is_censored or "by" in arguments)
        if "split" in method and "cqr" not in score and has_shift:
            assert_frame_equal(fit.under_shift().predict(new, 0.7), fit.predict(new, 0.7))


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
@pytest.mark.parametrize("family", named("family="))
def test_every_family_draws_its_fit_and_its_curve(family):
    arguments = merged(CHOICES[family])
    fit = build(arguments)
    row = fit.distribution(rows_for(arguments, 300, 3))[0]
    for ax in (fit.plot(), row.plot(level=0.8), row.plot("pv", 0.8)):
        assert ax.has_data()


DATA = simulate("gaussian", 200, 5)
TREE = DecisionTreeRegressor(max_depth=2)
SPLIT = {"method": "split", "seed": 1}


@pytest.mark.parametrize(
    ("arguments", "question", "message"),
    [
        ({"score": "cqr", **SPLIT}, lambda fit: fit.distribution(DATA), "distribution"),
        ({"score": "cqr", **SPLIT}, lambda fit: fit.under_shift(), "under_shift"),
        (
            {"score": "cqr", **SPLIT},
            lambda fit: fit.predict(DATA, 0.9, "equal-tailed"),
            "symmetric",
        ),
        ({"by": "g", **SPLIT}, lambda fit: fit.under_shift(), r"update\(by=None\)"),
        ({}, lambda fit: fit.under_shift(DATA, debias=True), r'update\(method="split"'),
        (SPLIT, lambda fit: fit.under_shift(DATA, debias=True).distribution(), "debias"),
        ({"learner": TREE}, lambda fit: fit.predict(DATA, classical=True), "learner"),
        ({"learner": TREE}, lambda fit: fit.params, "learner"),
        ({"learner": TREE}, lambda fit: fit.confidence_distribution("x0"), "learner"),
        ({}, lambda fit: fit.update(calibration=0.3), "cannot use `calibration`"),
        (SPLIT, lambda fit: fit.update(folds=3), "cannot use `folds`"),
        (SPLIT, lambda fit: fit.update(n_jobs=2), "cannot use `n_jobs`"),
        (
            {"method": "full"},
            lambda fit: fit.update(family=sm.families.Gaussian(sm.families.links.Log())),
            "Log link",
        ),
    ],
)
def test_forbidden_questions(arguments, question, message):
    fit = cs.conformal("y ~ x0", DATA, **arguments)
    with pytest.raises(cs.ConformalError, match=message):
        question(fit)
