"""Lags: of predictors, of the response, and those that a user made by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from statsmodels.datasets import macrodata

import conformal_stats as cs
from conformal_stats.fitting import source

ENDS = ["fit", "lower", "upper"]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    x = rng.normal(size=70)
    y = np.zeros(70)
    for t in range(2, 70):
        y[t] = 0.6 * y[t - 1] + x[t - 2] + 0.3 * rng.normal()
    return pd.DataFrame({"t": range(70), "x": x, "y": y + 8, "k": rng.poisson(np.exp(1 + y / 2))})


def test_a_lag_is_the_value_so_many_steps_before(data):
    shifted = data.assign(before=data["x"].shift(2), other=np.abs(data["x"].shift(3)))
    gappy = data[:60].drop(index=30).sample(frac=1, random_state=1)
    fit = cs.conformal("y ~ lag(x, 2) + lag(abs(lag(x, k=2)))", gappy, time="t")
    by_hand = cs.conformal("y ~ before + other", shifted[:60].drop(index=[30, 32, 33]), time="t")
    np.testing.assert_allclose(fit.params, by_hand.params)
    np.testing.assert_allclose(fit.model.params, by_hand.params)
    expected = by_hand.predict(shifted[60:])[ENDS]
    np.testing.assert_allclose(fit.predict(data[60:])[ENDS], expected)
    np.testing.assert_allclose(fit.forecast(2)[ENDS], expected[:2])
    with pytest.raises(cs.ConformalError, match="also reads 'x'"):
        fit.forecast(3)
    with pytest.raises(cs.ConformalError, match=r"lag\(x, 2\) lies in the future"):
        fit.predict(data[65:])


CALLS = [
    {"formula": "y ~ lag(y)"},
    {"formula": "log(y) ~ log(lag(y)) + lag(y, 3)"},
    {"formula": "y ~ offset(lag(y))"},
    {"formula": "k ~ log1p(lag(k))", "family": "poisson"},
    {"formula": "y ~ lag(y) + lag(y, 2)", "penalty": "ridge"},
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call["formula"])
def test_no_later_response_and_no_other_horizon_changes_a_forecast(data, call):
    fit = cs.conformal(data=data[:60], time="t", **call)
    before = fit.backtest(4)
    changed = data[:60].copy()
    changed.loc[50:, ["y", "k"]] = 30
    after = cs.conformal(data=changed, time="t", **call).backtest(4)
    pd.testing.assert_frame_equal(before.loc[:53, ENDS], after.loc[:53, ENDS], check_exact=True)
    assert not before.loc[54:, ENDS].equals(after.loc[54:, ENDS])

    together = fit.predict(data[60:])
    np.testing.assert_allclose(fit.forecast(10)[ENDS], together[ENDS])
    alone = pickle.loads(pickle.dumps(fit)).predict(data.loc[[67], ["t"]])
    pd.testing.assert_frame_equal(alone, together.loc[[67]])
    last = fit.distribution(data[60:])[7:8]
    assert last.median().item() == pytest.approx(fit.distribution(data.loc[[67]]).median().item())


def test_a_backtest_row_is_the_forecast_of_a_fit_to_its_past(data):
    past = cs.conformal("y ~ lag(y)", data, time="t").backtest(8)
    found = cs.conformal("y ~ lag(y)", data[:62], time="t").predict(data[69:])
    np.testing.assert_allclose(past.loc[[69], ENDS], found[ENDS], rtol=1e-6)


def test_a_stand_in_carries_its_error():
    walk = pd.DataFrame({"t": range(600), "y": np.random.default_rng(2).normal(size=600).cumsum()})
    fit = cs.conformal("y ~ offset(lag(y))", walk, time="t")
    assert fit.backtest(12, level=0.9)["covered"].mean() > 0.85
    found = fit.forecast(9)
    widths = (found["upper"] - found["lower"]).to_numpy()
    assert 2.7 < widths[8] / widths[0] < 4.2


def test_steps_between_are_needed_where_they_have_predictors(data):
    fit = cs.conformal("y ~ lag(y) + x", data[:60], time="t")
    with pytest.raises(cs.ConformalError, match="for every step up to the last"):
        fit.predict(data[61:])
    gappy = data[60:64].assign(x=[0, 0, np.nan, 0])
    assert fit.predict(gappy)["upper"].isna().tolist() == [False, False, True, True]
    with pytest.raises(cs.ConformalError, match="at most 2,000 steps"):
        fit.update("y ~ lag(y)").predict({"t": 10**9})


@pytest.mark.parametrize("made", [lambda y: y, np.log])
def test_a_lag_made_by_hand_serves_only_while_it_is_known(data, made):
    data = data.assign(before=made(data["y"].shift(2)))
    fit = cs.conformal("y ~ x + before", data[:60], time="t")
    assert np.isfinite(fit.predict(data[60:62])["upper"]).all()
    assert fit.summary().coverage.index.tolist() == [1, 2]
    for ask in (lambda: fit.predict(data[60:63]), lambda: fit.backtest(3)):
        with pytest.raises(cs.ConformalError, match=r"'before' follows 'y' by 2.*lag\(y, 2\)"):
            ask()


def test_a_trend_is_not_taken_for_a_lag_of_a_rising_response(data):
    data = data.assign(y=data["y"].cumsum(), year=data["t"] + 1950)
    assert len(cs.conformal("y ~ year", data[:60], time="t").predict(data[60:])) == 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"time": None}, "needs `time`"),
        ({"formula": "y ~ lag(x, 0)"}, "from 1 up"),
        ({"formula": "y ~ lag(x, -1)"}, "from 1 up"),
        ({"formula": "I(y / k) ~ lag(y)"}, "infinite|cannot stand in"),
        ({"formula": "I(y + k) ~ lag(y)"}, "cannot stand in"),
        ({"formula": "I(y - lag(y)) ~ x"}, "on the right"),
        ({"scale": "~ lag(y)"}, "on the right"),
        ({"time": "k"}, "share a time"),
    ],
)
def test_lags_that_have_no_meaning_are_refused(data, call, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal(**{"formula": "y ~ lag(x)", "data": data, "time": "t"} | call)


@pytest.mark.parametrize("formula", ["pop ~ cpi", "cpi ~ m1", "realcons ~ cpi", "cpi ~ realcons"])
def test_nor_is_one_real_trend_for_a_lag_of_another(formula):
    economy = macrodata.load_pandas().data.assign(t=range(203))
    assert len(cs.conformal(formula, economy[:195], time="t").predict(economy[195:])) == 8


def test_nor_is_a_rare_event_for_a_lag_of_a_rare_count():
    data = pd.DataFrame({"t": range(205), "y": 0, "strike": 0})
    data.loc[[50, 120], "y"] = [1, 2]
    data.loc[80, "strike"] = 1
    assert len(cs.conformal("y ~ strike", data[:200], time="t").predict(data[200:])) == 5


def test_a_copy_of_a_response_that_only_rises_is_found(data):
    data = data.assign(y=data["y"].cumsum(), before=lambda d: d["y"].shift())
    with pytest.raises(cs.ConformalError, match="'before' follows 'y' by 1 step"):
        cs.conformal("y ~ before", data[:60], time="t").predict(data[60:])


@pytest.mark.parametrize("formula", ["y ~ lag(y) + x", "y ~ lag(x)"])
def test_a_large_table_is_not_cut_within_a_chain_of_lags(monkeypatch, data, formula):
    fit = cs.conformal(formula, data[:30], time="t")
    whole = fit.predict(data[30:]), fit.evaluate(data[30:])
    monkeypatch.setattr(source, "MOST_CELLS", 10)
    pd.testing.assert_frame_equal(fit.predict(data[30:]), whole[0])
    pd.testing.assert_frame_equal(fit.evaluate(data[30:]), whole[1])
