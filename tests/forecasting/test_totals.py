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
        (lambda rng: rng.lognormal(0, 0.7, (150, 92)), {"formula": "log(y) ~ 1"}, 12),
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
