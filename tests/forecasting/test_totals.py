"""Totals of coming responses, by simulation against the interval that the truth would give."""

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs


def table(draws):
    count, size = draws.shape
    places = {"id": np.repeat(range(count), size), "t": np.tile(range(size), count)}
    return pd.DataFrame(places | {"y": draws.ravel()})


@pytest.mark.parametrize(
    ("draw", "call", "best_width"),
    [
        (lambda rng: rng.normal(size=(150, 92)), {}, 12),
        (lambda rng: rng.normal(size=(150, 92)).cumsum(axis=1), {}, 84),
        (lambda rng: rng.poisson(2, (150, 92)), {"family": "poisson"}, 17),
        (lambda rng: rng.lognormal(0, 0.7, (400, 92)), {"formula": "log(y) ~ 1"}, 12),
    ],
)
def test_a_years_total_is_covered_and_not_far_too_wide(draw, call, best_width):
    data = table(draw(np.random.default_rng(1)))
    past, new = data[data["t"] < 80], data[data["t"] >= 80]
    fit = cs.conformal(**{"formula": "y ~ 1", "data": past, "time": "t", "series": "id"} | call)
    found = fit.total(new, "id", 0.9, back_transform=True)
    true = new.groupby("id")["y"].sum()
    assert true.between(found["lower"], found["upper"]).mean() > 0.87
    assert (found["upper"] - found["lower"]).median() < 1.7 * best_width
    assert abs((found["fit"] - true).mean()) < 0.08 * best_width


def test_a_total_over_series_allows_for_the_shocks_that_they_share():
    rng = np.random.default_rng(2)
    data = table(rng.normal(size=(40, 101)) + rng.normal(size=101))
    fit = cs.conformal("y ~ 1", data[data["t"] < 100], time="t", series="id")
    found = fit.total(data[data["t"] == 100], level=0.9)
    # The truth is 133 wide, and independent series would give 29.
    assert 110 < (found["upper"] - found["lower"]).item() < 170


def test_a_total_with_an_unbounded_part_is_unbounded():
    data = table(np.random.default_rng(3).normal(size=(2, 23))).query("id == 0 or t > 17")
    fit = cs.conformal("y ~ 1", data[data["t"] < 20], time="t", series="id")
    with pytest.warns(cs.ConformalWarning, match="1 of 2 totals are unbounded.*two more times"):
        found = fit.total(data[data["t"] >= 20], "id")
    assert np.isinf(found["upper"]).tolist() == [False, True]


def test_one_row_gets_its_own_interval_and_a_missing_one_is_an_error():
    data = table(np.random.default_rng(4).normal(size=(2, 32)))
    fit = cs.conformal("y ~ 1", data[data["t"] < 30], time="t", series="id")
    new = data[data["t"] >= 30][:3]
    found = fit.total(new, "id", 0.9, back_transform=True)
    assert found["n"].tolist() == [2, 1]
    np.testing.assert_allclose(found.iloc[1, 1:], fit.predict(new, 0.9).iloc[2, :3])
    with pytest.raises(cs.ConformalError, match="missing in row 31"):
        fit.total(new.assign(t=[30, np.nan, 30]))


def total_of_six(formula, y, family="gaussian"):
    fit = cs.conformal(formula, pd.DataFrame({"t": range(len(y)), "y": y}), family, time="t")
    return fit.total({"t": len(y) + np.arange(6)}, back_transform=True).iloc[0, 1:]


@pytest.mark.parametrize("response", ["I(y / 1000)", "I(-y)", "I(y - 5000)"])
@pytest.mark.parametrize("mean", [-1000, 1000])
def test_a_change_of_units_gives_a_total_no_skew(response, mean):
    y = np.random.default_rng(5).normal(mean, 1400, 200)
    np.testing.assert_allclose(total_of_six(f"{response} ~ 1", y), total_of_six("y ~ 1", y), 1e-4)


def test_a_total_leans_the_way_that_its_transform_bends():
    y = np.random.default_rng(6).lognormal(0, 0.7, 200)
    fit, lower, upper = total_of_six("log(y) ~ 1", y)
    assert upper - fit > 1.3 * (fit - lower)
    np.testing.assert_allclose(total_of_six("log(-y) ~ 1", -y), [-fit, -upper, -lower])
    shifted = total_of_six("log(y + 100) ~ 1", y - 100)
    np.testing.assert_allclose(shifted + 600, [fit, lower, upper], rtol=1e-6)


def test_past_totals_that_were_forecast_without_doubt_do_not_set_the_spread():
    y = np.append(np.zeros(12), np.random.default_rng(7).poisson(3, 40))
    assert total_of_six("y ~ 1", y, "poisson")["upper"] < 60
    y = np.append([1, 2, 3, 4, 5], np.random.default_rng(7).normal(5, 1, 40))
    assert total_of_six("y ~ t", y)["upper"] < 70
