"""Many series at once: named by `series`, told apart by the formula, or sharing a level."""

import pickle

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from sklearn.linear_model import Ridge

import conformal_stats as cs

ENDS = ["fit", "lower", "upper"]


def walks(count=8, size=40, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"g": np.repeat([f"u{i:02}" for i in range(count)], size), "t": np.tile(range(size), count)}
    )
    levels = rng.normal(size=(count, size)).cumsum(axis=1) + 10 * rng.normal(size=(count, 1))
    return data.assign(x=rng.normal(size=len(data)), y=levels.ravel())


def ragged():
    """Series that start and end at different times, one with a gap, in any order."""
    data = walks(3).query(
        "~(g == 'u00' & t < 9) & ~(g == 'u01' & t > 30) & ~(g == 'u02' & t == 20)"
    )
    return data.sample(frac=1, random_state=1)


@pytest.mark.parametrize("formula", ["y ~ t + season(t, 4)", "y ~ lag(y)"])
def test_a_series_among_others_is_forecast_as_it_is_alone(formula):
    data = ragged()
    apart = cs.conformal(formula, data, time="t", series="g", by="g").forecast(3)
    pooled = cs.conformal(formula, data, time="t", series="g").forecast(3)
    assert apart["t"].tolist() == [40, 41, 42, 31, 32, 33, 40, 41, 42]
    assert apart["horizon"].tolist() == [1, 2, 3] * 3
    for name, rows in data.groupby("g"):
        alone = cs.conformal(formula, rows, time="t").forecast(3)
        np.testing.assert_allclose(apart.loc[apart["g"] == name, ENDS], alone[ENDS], rtol=1e-5)
    np.testing.assert_allclose(pooled["fit"], apart["fit"])
    assert not np.allclose(pooled["upper"], apart["upper"])


def test_several_columns_workers_and_a_pickle_give_the_same():
    data = walks(6).assign(a=lambda d: d["g"] < "u03", b=lambda d: d["g"].str[-1].astype(int) % 3)
    usual = cs.conformal("y ~ t", data, time="t", series="g").forecast(2)
    fit = cs.conformal("y ~ .", data[["a", "b", "t", "y"]], time="t", series=["a", "b"])
    with parallel_config("threading"):
        found = pickle.loads(pickle.dumps(fit.update(n_jobs=2))).forecast(2)
    assert list(found.columns[:3]) == ["a", "b", "t"]
    np.testing.assert_allclose(found.sort_values("fit")[ENDS], usual.sort_values("fit")[ENDS])


def test_no_series_is_calibrated_by_what_others_did_later():
    data = walks(3)
    changed = data.assign(y=data["y"].mask((data["g"] == "u01") & (data["t"] == 30), 500))
    for call in ({"formula": "y ~ x", "series": "g"}, {"formula": "y ~ g + x"}):
        before, after = (cs.conformal(data=d, time="t", **call).backtest() for d in (data, changed))
        early = before["time"] <= 30
        pd.testing.assert_frame_equal(before[early][ENDS], after[early][ENDS], check_exact=True)


@pytest.mark.parametrize("formula", ["y ~ g", "y ~ t + (1 | g)", "y ~ g + x + I(x > 0)"])
def test_each_unit_has_its_own_level(formula):
    data = walks(size=41)
    past, new = data[data["t"] < 40], data[data["t"] == 40]
    found = cs.conformal(formula, past, time="t").predict(new, level=0.9)
    assert np.abs(found["fit"] - past.loc[past["t"] == 39, "y"].to_numpy()).max() < 1
    assert (found["upper"] - found["lower"]).between(2, 5.5).all()


def test_units_share_their_coefficients_and_series_do_not():
    data = walks(40, 8).assign(y=lambda d: d["y"] + 5 * d["x"])
    new = pd.DataFrame({"g": ["u00", "u00", "u01", "u01"], "t": 8, "x": [0, 1, 0, 1]})
    shared = cs.conformal("y ~ g + x", data, time="t").predict(new)["fit"].diff()[1::2]
    own = cs.conformal("y ~ x", data, time="t", series="g").predict(new)["fit"].diff()[1::2]
    np.testing.assert_allclose(shared, shared.iloc[0])
    assert shared.iloc[0] == pytest.approx(5, abs=0.15)
    assert abs(own.iloc[0] - own.iloc[1]) > 1e-3


def test_one_early_report_is_not_carried_to_the_others():
    data = walks(40, 22, seed=1)
    past = data[(data["t"] < 20) | ((data["t"] == 20) & (data["g"] == "u00"))].copy()
    past.loc[past["t"] == 20, "y"] += 30
    new = data[(data["t"] == 21) & (data["g"] != "u00")]
    fit = cs.conformal("y ~ g + t", past, time="t")
    assert fit.evaluate(new, level=0.9)["coverage"].item() >= 0.8
    assert set(fit.predict(new)["horizon"]) == {2}


@pytest.mark.parametrize("call", [{"formula": "y ~ g + t"}, {"formula": "y ~ t", "series": "g"}])
def test_a_large_series_is_covered_as_the_small_ones_are(call):
    data = walks(5, 150, seed=2).assign(y=lambda d: d["y"] * np.where(d["g"] == "u00", 50, 1))
    past = cs.conformal(data=data, time="t", **call).backtest(level=0.9)
    assert past.groupby("g")["covered"].mean().between(0.84, 0.96).all()


def shocked(times, rng, per_time=50):
    t = np.repeat(np.arange(times), per_time)
    x = rng.normal(size=len(t))
    return pd.DataFrame(
        {"t": t, "x": x, "y": x + 2 * rng.normal(size=times)[t] + rng.normal(size=len(t))}
    )


def test_rows_that_share_a_level_count_as_one_time():
    rng = np.random.default_rng(3)
    data = shocked(3, rng)
    with pytest.warns(cs.ConformalWarning, match="two more times than it has coefficients"):
        found = cs.conformal("y ~ x", data[:100], time="t").predict(data[100:])
    assert np.isinf(found["upper"]).all()

    data = pd.concat(shocked(4, rng).assign(id=number) for number in range(60))
    fit = cs.conformal("y ~ x", data[data["t"] < 3], time="t", series="id")
    assert fit.evaluate(data[data["t"] == 3], level=0.9)["coverage"].item() >= 0.8

    past = cs.conformal("y ~ x", shocked(120, rng, 10), time="t").backtest(level=0.9)
    assert past["covered"].mean() == pytest.approx(0.9, abs=0.04)
    # The best interval is 7.4 wide.
    assert (past["upper"] - past["lower"]).median() < 8.6


def test_groups_are_calibrated_apart():
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"t": range(1200), "loud": np.arange(1200) % 3 == 0})
    data["y"] = rng.normal(size=1200) * np.where(data["loud"], 3, 1)
    past = cs.conformal("y ~ 1", data, time="t", by="loud").backtest(level=0.9)
    assert past["covered"].groupby(data["loud"]).mean().between(0.8, 0.96).all()
    pooled = cs.conformal("y ~ 1", data, time="t").backtest(level=0.9)
    assert pooled["covered"].groupby(data["loud"]).mean()[True] < 0.76


def test_only_what_a_series_cannot_know_is_unbounded():
    data = walks(3).assign(sale=lambda d: (d["t"] % 9 == 0) & (d["g"] == "u00"))
    data = data[(data["g"] != "u02") | (data["t"] > 37)]
    fit = cs.conformal("y ~ sale", data, time="t", series="g")
    new = pd.DataFrame(
        {"g": ["u00", "u01", "u01", "u02"], "t": 40, "sale": [True, False, True, False]}
    )
    with pytest.warns(cs.ConformalWarning, match="2 of 4 intervals"):
        assert np.isinf(fit.predict(new)["upper"]).tolist() == [False, False, True, True]


def test_a_series_without_a_past_is_named():
    fit = cs.conformal("y ~ t", walks(2), time="t", series="g")
    new = pd.DataFrame({"g": ["u00", "other", None], "t": 40})
    with pytest.raises(cs.ConformalError, match="'g' of row 1"):
        fit.predict(new)
    assert fit.predict(new, unseen="nan")["fit"].isna().tolist() == [False, True, True]
    for ask in (lambda: fit.params, lambda: fit.model, lambda: fit.conf_int()):
        with pytest.raises(cs.ConformalError, match="each series has its own"):
            ask()


def test_each_series_gets_a_panel_up_to_twelve():
    fit = cs.conformal("y ~ t", walks(14, 12), time="t", series="g")
    axes = fit.plot()
    assert [ax.get_title() for ax in axes] == [f"u{i:02}" for i in range(12)]
    assert "12 of 14" in axes[0].figure.legends[0].get_title().get_text()
    assert fit.plot_forecast({"g": "u13", "t": [12, 13]}).get_title() == "u13"
    assert pickle.loads(pickle.dumps(fit.backtest())).plot()[-1].get_title() == "all 14 series"


def test_what_needs_one_fit_says_that_each_series_has_its_own():
    data = walks(2, 12).assign(h=lambda d: d["t"] % 3)
    fit = cs.conformal("y ~ t", data, time="t", series="g")
    mixed = fit.update("y ~ (1 | h)")
    for ask in (
        lambda: fit.predict({"g": "u00", "t": 12}, classical=True),
        lambda: fit.update(learner=Ridge()).model,
        lambda: mixed.variance_components,
        lambda: mixed.random_effects,
    ):
        with pytest.raises(cs.ConformalError, match="each series has its own"):
            ask()
