"""The diagnostic, against the closed forms and simulations of Xie and Zheng (2022)."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import design, simulate

import conformal_stats as cs
from conformal_stats.designs import FORMULAS, linear, poisson

DATA, NEW = linear.draw(200, 1), linear.draw(30, 2, shifted=True)
REASSURING = ("no shift detected", "right model")


def text(result):
    return " ".join(repr(result.summary()).split())


@pytest.mark.parametrize("fitted_reference", [False, True])
@pytest.mark.parametrize("method", ["split", "jackknife+"])
def test_closed_forms(method, fitted_reference):
    held = np.arange(200) < 80
    fit = cs.conformal(
        "y ~ z", DATA, method=method, calibration=held if method == "split" else None
    )
    result = fit.homeostasis(NEW, "y ~ z + w" if fitted_reference else linear.mean)
    beta = np.linalg.lstsq(design(DATA, "zw"), DATA["y"], None)[0][2] if fitted_reference else 2
    z, w, new_z = design(DATA, "z"), DATA["w"].to_numpy(), design(NEW, "z")
    fitting = ~held if method == "split" else slice(None)
    inverse = np.linalg.inv(z[fitting].T @ z[fitting])
    slope = inverse @ z[fitting].T @ w[fitting]
    bias, orthogonal = (new_z @ slope - NEW["w"].to_numpy()) * beta, (w - z @ slope) * beta
    if method == "split":
        shifts = np.tile(orthogonal[held], (30, 1))
    else:
        shifts = (1 - new_z @ inverse @ z.T) / (1 - np.diag(z @ inverse @ z.T)) * orthogonal
    table = result.table
    assert_allclose(table["bias"], bias, 0, 1e-8)
    assert_allclose([result.shifts(i) for i in range(30)], shifts, 0, 1e-8)
    assert_allclose(table["shift"], shifts.mean(axis=1), 0, 1e-8)
    assert_allclose(table["net"], bias + shifts.mean(axis=1), 0, 1e-8)
    assert_allclose(table["percentile"], (shifts < -bias[:, None]).mean(axis=1))


def test_net_is_zero_at_the_mean_calibration_row():
    fit = cs.conformal("y ~ z", DATA, method="split", seed=1)
    average = DATA.loc[fit.scores.index].mean()
    assert fit.homeostasis(average, "y ~ z + w").table["net"].item() == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("method", ["split", "jackknife+", "cv+"])
@pytest.mark.parametrize(
    "family", ["gaussian", "poisson", "binomial", "gamma", "negative_binomial"]
)
def test_a_right_model_has_no_bias(family, method):
    fit = cs.conformal("y ~ x0 + x1", simulate(family, 200, 1), family, method=method, seed=1)
    result = fit.homeostasis(simulate(family, 50, 2), "y ~ x0 + x1")
    assert_allclose(result.table[["bias", "shift", "net"]], 0, atol=1e-7)
    assert (result.table["percentile"] == 0.5).all()
    assert result.widening == pytest.approx(1)
    assert "no bias" in text(result)


@pytest.mark.parametrize("method", ["split", "jackknife+", "cv+"])
@pytest.mark.parametrize(
    "family", ["gaussian", "poisson", "binomial", "gamma", "negative_binomial"]
)
def test_a_function_stands_for_the_formula_that_it_follows(family, method):
    data, new = simulate(family, 200, 1), simulate(family, 50, 2)
    fit, full = cs.conformal("y ~ x0", data, family, method=method, seed=1), "y ~ x0 + x1"
    reference = cs.conformal(full, data, family)
    by_function = fit.homeostasis(new, lambda rows: reference.predict(rows)["fit"])
    by_formula = fit.homeostasis(new, full)
    assert_allclose(by_function.table["net"], by_formula.table["net"], atol=1e-7)
    assert by_function.expected_coverage == pytest.approx(by_formula.expected_coverage, abs=0.02)


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_expected_coverage_and_verdict(family, formula):
    source, rng, reps = linear if family == "gaussian" else poisson, np.random.default_rng(3), 12
    gaps, right = np.zeros(2), np.zeros(2)
    under_shift = "right model" if (family, formula) == ("gaussian", FORMULAS[0]) else "unprotected"
    for _ in range(reps):
        data = source.draw(500, rng)
        fit = cs.conformal(formula, data, family, method="split", score="residual", seed=rng)
        for shifted, verdict in enumerate(("no shift detected", under_shift)):
            new = source.draw(600, rng, shifted)
            result, table = fit.homeostasis(new[["z", "w"]], "y ~ z + w"), fit.predict(new)
            law = source.oracle(new)
            real = law.cdf(table["upper"]) - law.cdf(table["lower"] - 1e-6)
            gaps[shifted] += abs(result.expected_coverage - real.mean()) / reps
            right[shifted] += result.verdict == verdict
        if formula != FORMULAS[0]:
            assert fit.homeostasis(new[["z", "w"]]).verdict not in REASSURING
    assert (gaps < 0.045).all()
    assert (right >= reps - 1).all()


def test_a_growing_spread_is_extrapolated():
    rng, gaps = np.random.default_rng(4), []

    def draw(n, low, high):
        x = rng.uniform(low, high, n)
        return pd.DataFrame({"x": x, "y": 1 + 2 * x + (0.3 + x) * rng.normal(size=n)})

    for _ in range(20):
        fit, new = cs.conformal("y ~ x", draw(500, 0, 2)), draw(2000, 1.5, 3)
        result = fit.homeostasis(new[["x"]], "y ~ x")
        assert result.verdict == "unprotected"
        gaps.append(abs(result.expected_coverage - fit.evaluate(new)["coverage"].item()))
    assert np.mean(gaps) < 0.05


@pytest.mark.parametrize("formula", FORMULAS[1:])
def test_a_shift_in_correlation_alone(formula):
    new = linear.draw(300, 6).eval("w = -w")[["z", "w"]]
    result = cs.conformal(formula, linear.draw(500, 5)).homeostasis(new)
    assert result.verdict not in REASSURING
    assert "the link of 'z' and 'w'" in text(result)


def test_the_covariate_check_keeps_its_size_on_small_skewed_samples():
    rng, alarms = np.random.default_rng(7), 0

    def draw(n):
        rows = pd.DataFrame(rng.lognormal(size=(n, 5)), columns=list("abcdy"))
        return rows.assign(g=rng.choice(list("pqr"), n, p=[0.8, 0.17, 0.03]))

    for _ in range(100):
        fit = cs.conformal("y ~ .", draw(300), method="split", seed=1)
        alarms += fit.homeostasis(draw(25), "y ~ a").verdict != "no shift detected"
    assert alarms <= 4


def test_undetermined():
    fit = cs.conformal("y ~ z + w", DATA)
    assert fit.homeostasis().verdict == "undetermined"
    assert fit.homeostasis(NEW.head(5), "y ~ z + w").verdict == "undetermined"
    assert fit.homeostasis(NEW).verdict == "undetermined"
    assert fit.homeostasis(NEW, "y ~ z + w").verdict == "right model"
    assert fit.update("y ~ 1").homeostasis(DATA[["y"]]).verdict == "undetermined"
    assert fit.homeostasis(NEW.head(0)).table.empty


def test_an_unrelated_column_may_move():
    data, new = linear.draw(500, 8), linear.draw(200, 9)
    data["id"], new["id"] = range(500), range(500, 700)
    data["notes"] = new["notes"] = None
    assert cs.conformal("y ~ z", data).homeostasis(new).verdict == "no shift detected"


def test_rows_that_miss_a_reference_variable_are_counted():
    data, new = DATA.copy(), NEW.copy()
    data.loc[:6, "w"], new.loc[:1, "w"] = np.nan, np.nan
    result = cs.conformal("y ~ z", data).homeostasis(new, ". ~ . + w")
    assert "7 fitted, 2 new" in text(result)
    assert result.table["bias"].isna().sum() == 2
    clean = cs.conformal("y ~ z", data.dropna()).homeostasis(new, ". ~ . + w")
    assert_allclose(result.table["net"], clean.table["net"])
    assert result.shifts(5).index.equals(data.dropna().index)


def test_the_summary_weighs_up_under_shift():
    data = linear.draw(1000, 10)
    fit, near = cs.conformal("y ~ z", data), linear.draw(400, 11).eval("w = w + 0.4")
    advice = "fit.under_shift(new, ratio='~ z + w', seed=1) reweights"
    assert advice in text(fit.homeostasis(near, "y ~ z + w"))
    far = fit.homeostasis(linear.draw(400, 12, shifted=True), "y ~ z + w")
    assert "too little overlap" in text(far)
    assert "observed in 400 rows" in text(far)
    assert far.widening == pytest.approx(np.sqrt(2.5), abs=0.1)


def test_a_learner_is_judged_by_its_held_out_errors():
    from sklearn.linear_model import Ridge

    data = linear.draw(300, 13)
    passed = [
        cs.conformal(formula, data, learner=Ridge(), seed=1).homeostasis(NEW, "y ~ z + w").checks
        for formula in FORMULAS[:2]
    ]
    assert [checks.loc["model", "passed"] for checks in passed] == [True, False]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("z ~ w", "must model"),
        (3, "must be a formula"),
        (lambda rows: [1, 2], "one value for each"),
    ],
)
def test_bad_references(reference, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal("y ~ z", DATA).homeostasis(NEW, reference)
