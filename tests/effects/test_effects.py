"""Counterfactuals and individual treatment effects."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import ends
from sklearn.linear_model import LogisticRegression, Ridge

import conformal_stats as cs
from conformal_stats.designs import confounded

STUDY = confounded(1200, 1)


def propensity(rows):
    return 1 / (1 + np.exp(-rows["x"]))


def test_effects_are_covered_at_the_true_radius_only():
    coverage = {0: [], 0.1: []}
    for seed in range(8):
        study = confounded(3000, seed, rho=0.1)
        for rho, found in coverage.items():
            table = cs.treatment_effects("y ~ x", study, "t", rho=rho, seed=1).predict(level=0.7)
            found.append((study["y1"] - study["y0"]).between(*ends(table).T).mean())
    assert np.mean(coverage[0]) < 0.68
    assert np.mean(coverage[0.1]) >= 0.7


@pytest.mark.parametrize("population", ["treated", "control", "all"])
@pytest.mark.parametrize("outcome", [0, 1])
def test_counterfactuals_are_weighted_split_intervals(outcome, population):
    effects = cs.treatment_effects("y ~ x", STUDY, "t", propensity=propensity, rho=0.01, seed=1)
    arm, new = (STUDY["t"] == outcome).to_numpy(), confounded(20, 2)
    mask = effects._arms.halves[arm] == 0
    fit = cs.conformal("y ~ x", STUDY[arm], method="split", calibration=mask)

    def ratio(rows):
        e = propensity(rows)
        return {"treated": e, "control": 1 - e, "all": 1}[population] / (e if outcome else 1 - e)

    rho = 0 if population == ("control", "treated")[outcome] else 0.01
    expected = fit.under_shift(ratio=ratio, rho=rho).predict(new, 0.8, "symmetric")
    assert_allclose(effects.counterfactual(new, outcome, population, 0.8), expected)


def test_effects_combine_the_counterfactuals():
    effects, new = cs.treatment_effects("y ~ x", STUDY, "t", rho=0.01, seed=1), confounded(30, 3)
    y, treated = new[["y"]].to_numpy(), new[["t"]].to_numpy()
    without = ends(effects.counterfactual(new, 0, "treated", 0.8))[:, ::-1]
    given = ends(effects.counterfactual(new, 1, "control", 0.8))
    assert_allclose(ends(effects.predict(new, 0.8)), np.where(treated, y - without, given - y))
    without, given = (ends(effects.counterfactual(new, arm, "all", 0.9)) for arm in (0, 1))
    assert_allclose(ends(effects.predict(new[["x"]], 0.8)), given - without[:, ::-1])


@pytest.mark.parametrize(
    "arguments",
    [{}, {"propensity": "~ ns(x, 2)"}, {"propensity": LogisticRegression(), "learner": Ridge()}],
)
def test_own_rows_get_one_answer_in_any_batch(arguments):
    words = STUDY.assign(t=STUDY["t"].map({0: "placebo", 1: "tablet"}))
    effects = cs.treatment_effects("y ~ x", words, "t", seed=1, **arguments)
    table = effects.predict(level=0.8)
    assert_allclose(effects.predict(words[::50], 0.8), table[::50])
    assert table["fit"].mean() == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("columns", [["x"], ["x", "t", "y"]])
def test_sensitivity_is_where_zero_enters(columns):
    new = confounded(12, 4)[columns]
    radii = cs.treatment_effects("y ~ x", STUDY, "t", seed=1).sensitivity(new, 0.6)
    assert 0 < (radii > 0).sum() < len(new)
    for row, rho in radii.items():
        for factor in (0.999, 1.001):
            effects = cs.treatment_effects("y ~ x", STUDY, "t", rho=rho * factor, seed=1)
            with cs.errors.held_warnings():
                lower, upper = ends(effects.predict(new.loc[[row]], 0.6))[0]
            assert (lower > 0 or upper < 0) == (rho > 0 and factor < 1)


def test_a_dot_leaves_out_the_treatment_and_a_known_propensity():
    data = STUDY[["x", "t", "y"]].assign(e=propensity)
    dotted = cs.treatment_effects("y ~ .", data, "t", propensity="e", seed=1)
    plain = cs.treatment_effects("y ~ x", data, "t", propensity=propensity, seed=1)
    assert_allclose(dotted.predict(level=0.8), plain.predict(level=0.8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "y ~ x + t"}, "Leave it out"),
        ({"treatment": "x"}, "must be binary"),
        ({"data": STUDY.head(5)}, "Each arm"),
        ({"propensity": lambda rows: rows["t"]}, "strictly between"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.treatment_effects(**{"formula": "y ~ x", "data": STUDY, "treatment": "t"} | arguments)


@pytest.mark.parametrize("outcome", [2, "treated", np.array([0, 1])])
def test_a_counterfactual_is_of_one_arm(outcome):
    effects = cs.treatment_effects("y ~ x", confounded(100, seed=1), "t", seed=1)
    with pytest.raises(cs.ConformalError, match="Use 1 for treated"):
        effects.counterfactual(None, outcome, "all")
