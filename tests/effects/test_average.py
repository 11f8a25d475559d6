"""Mean effects, and the balance of the arms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import conformal_stats as cs


def draw(n, rng):
    """The propensity and both outcomes depend on x and z, and the effect is 1 + x."""
    x, z = rng.uniform(-1.5, 1.5, (2, n))
    t = rng.binomial(1, expit(0.7 * x + 0.7 * z))
    return pd.DataFrame({"x": x, "z": z, "t": t, "y": x + z + t * (1 + x) + rng.normal(size=n)})


def true_effects():
    x, z = np.meshgrid(*[np.linspace(-1.5, 1.5, 601)] * 2)
    chance = expit(0.7 * x + 0.7 * z)
    return np.array([np.average(1 + x, weights=w) for w in (1 + 0 * x, chance, 1 - chance)])


def test_the_estimates_follow_their_definition():
    data = draw(300, np.random.default_rng(1)).eval("e = 1 / (1 + exp(-0.7 * x - 0.7 * z))")
    effects = cs.treatment_effects("y ~ x", data, "t", propensity="e", seed=1)
    halves = effects._arms.halves
    t, e = data["t"], data["e"]

    def mean_outcome(arm, members, density):
        predicted = np.empty(len(data))
        for half in (0, 1):
            model = smf.ols("y ~ x", data[(t == arm) & (halves != half)]).fit()
            predicted[halves == half] = model.predict(data[halves == half])
        weights = (t == arm) * density / (e if arm else 1 - e)
        return predicted[members].mean() + np.average(data["y"] - predicted, weights=weights)

    populations = {"all": (t >= 0, 1), "treated": (t == 1, e), "control": (t == 0, 1 - e)}
    expected = [mean_outcome(1, *each) - mean_outcome(0, *each) for each in populations.values()]
    table = effects.average(level=0.9)
    assert list(table.index) == list(populations)
    assert_allclose(table["estimate"], expected)
    assert_allclose(table["upper"] - table["lower"], 2 * 1.644854 * table["std_error"], 1e-6)


@pytest.mark.parametrize(
    ("formula", "propensity"),
    [("y ~ x + z", None), ("y ~ x", "~ x + z"), ("y ~ x + z", "~ x")],
    ids=["both right", "outcome wrong", "propensity wrong"],
)
def test_the_limits_cover_if_one_model_is_right(formula, propensity):
    rng = np.random.default_rng(2)
    tables = [
        cs.treatment_effects(formula, draw(800, rng), "t", propensity=propensity, seed=1).average(
            0.9
        )
        for _ in range(120)
    ]
    estimate, std_error, lower, upper = np.transpose(tables, (2, 0, 1))
    covered = (lower <= true_effects()) & (true_effects() <= upper)
    assert_allclose(covered.mean(axis=0), 0.9, atol=0.06)
    assert_allclose(std_error.mean(axis=0), estimate.std(axis=0), rtol=0.15)


def test_the_summary_shows_the_mean_effects_and_the_balance():
    data = draw(4000, np.random.default_rng(3))
    effects = cs.treatment_effects("y ~ x + z", data, "t", seed=1)
    summary = effects.summary(0.8)
    assert_allclose(summary.average, effects.average(0.8))
    arms = data.groupby("t")["z"]
    difference = arms.mean().diff()[1] / np.sqrt(arms.var(ddof=0).mean())
    assert summary.balance.loc["z", "difference"] == pytest.approx(difference)
    assert summary.balance["weighted_difference"].abs().max() < 0.05
    assert "still differ" not in repr(summary)
    partly = cs.treatment_effects("y ~ x + z", data, "t", propensity="~ x", seed=1)
    assert "still differ clearly in 'z'" in repr(partly.summary(0.8))
