"""Forecasts and backtests through users' calls, against plain refits at every origin."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

import conformal_stats as cs

ENDS = ["fit", "lower", "upper"]


def series(size, seed=0, family="gaussian", per_time=1):
    """A trend and a predictor, with errors that persist."""
    rng = np.random.default_rng(seed)
    level = np.zeros(size)
    for step in range(1, size):
        level[step] = 0.8 * level[step - 1] + 0.2 * rng.normal()
    t = np.repeat(np.arange(size), per_time)
    x = rng.normal(size=len(t))
    eta = 2 + t / size + 0.3 * x + level[t]
    draw = {
        "gaussian": lambda: rng.normal(eta, 0.1),
        "gamma": lambda: rng.gamma(30, np.exp(eta) / 30),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "tweedie": lambda: rng.gamma(rng.poisson(np.exp(eta - 2)), 1.0),
        "binomial": lambda: rng.binomial(40, 1 / (1 + np.exp(2.5 - eta))),
    }
    y = draw[family.replace("negative_binomial", "poisson")]()
    return pd.DataFrame({"t": t, "x": x, "y": y, "n": 40, "w": rng.uniform(0.5, 2, len(t))})


def plain_atoms(data, row, family, weighted):
    """The forecast of one row and its atoms, written out from the definition."""
    weights = data["w"] if weighted else pd.Series(1.0, data.index)
    horizon = row["t"] - data["t"].max()
    design = np.column_stack([np.ones(len(data)), data["t"], data["x"]])
    pairs = []
    for origin in np.unique(data["t"]):
        seen = data["t"] <= origin
        if seen.sum() < 6:
            continue
        model = sm.GLM(data["y"][seen], design[seen], family, var_weights=weights[seen])
        result = model.fit(tol=1e-13)
        mean = result.predict(design)
        scores = (data["y"] - mean) / np.sqrt(family.variance(mean) / weights)
        own = scores[data["t"] == origin].mean()
        known = np.array([(r, e) for due, r, e, _ in pairs if due <= origin]).reshape(-1, 2)
        slope = known[:, 0] @ known[:, 1] / (known[:, 0] @ known[:, 0]) if len(known) >= 10 else 0
        carried = np.clip(slope, 0, 1) * own
        for error in scores[data["t"] == origin + horizon]:
            pairs.append((origin + horizon, own, error, error - carried))
    mean = result.predict([[1, row["t"], row["x"]]])[0]
    unit = np.sqrt(family.variance(mean) / (row["w"] if weighted else 1)).item()
    left = np.sort([pair[3] for pair in pairs])
    return mean + unit * carried, mean + unit * (carried + left)


@pytest.mark.parametrize(
    ("name", "weighted", "per_time"),
    [("gaussian", False, 1), ("gaussian", True, 3), ("gamma", True, 1), ("gamma", False, 2)],
)
def test_forecasts_equal_plain_refits(name, weighted, per_time):
    data = series(64, family=name, per_time=per_time)
    past = data[(data["t"] < 60) & ~data["t"].isin([20, 33, 34])].sample(frac=1, random_state=1)
    new = data[data["t"].isin([60, 63])].drop_duplicates("t")
    family = sm.families.Gamma(sm.families.links.Log()) if name == "gamma" else None
    fit = cs.conformal("y ~ t + x", past, name, time="t", weights="w" if weighted else None)
    found = fit.predict(new, level=0.8)
    assert found["horizon"].tolist() == [1, 4]
    for label, row in new.iterrows():
        centre, atoms = plain_atoms(past, row, family or sm.families.Gaussian(), weighted)
        if name == "gamma":
            atoms = atoms.clip(0)
        rank = (len(atoms) + 1) // 10
        expected = [centre, atoms[rank - 1], atoms[-rank]]
        np.testing.assert_allclose(found.loc[label, ENDS], expected, rtol=1e-6)
        distribution = fit.distribution(new.loc[[label]])
        assert distribution.cdf(row["y"]).item() == pytest.approx((atoms <= row["y"]).mean())
        assert distribution.mean().item() == pytest.approx(atoms.mean())


CALLS = {
    "gaussian": {},
    "aci": {"method": "aci"},
    "poisson": {"family": "poisson"},
    "poisson, pearson": {"family": "poisson", "score": "pearson"},
    "negative binomial": {"family": "negative_binomial", "method": "aci"},
    "tweedie": {"family": "tweedie"},
    "trials": {"family": "binomial", "trials": "n"},
}
REFITTED_LESS_OFTEN = {
    "learner": {"learner": KNeighborsRegressor(), "seed": 1},
    "scale": {"scale": "~ x"},
    "auto": {"scale": "auto"},
    "ridge": {"penalty": "ridge"},
}


def fitted(data, call):
    return cs.conformal("y ~ t + x", data, time="t", **call)


@pytest.mark.parametrize("name", CALLS)
def test_a_backtest_row_is_the_forecast_of_a_fit_to_its_past(name):
    call = CALLS[name]
    data = series(70, 1, call.get("family", "gaussian")).drop(index=[40, 62])
    past = fitted(data, call).backtest(horizon=2, level=0.7)
    assert past.loc[[63, 64, 69], "horizon"].tolist() == [2, 3, 2]
    for label in (64, 69):
        earlier = fitted(data[data["t"] <= label - 2], call)
        distribution = earlier.predict(data.loc[[label]], level=0.7)
        np.testing.assert_allclose(past.loc[[label], ENDS], distribution[ENDS], rtol=1e-6)


@pytest.mark.parametrize("name", CALLS | REFITTED_LESS_OFTEN)
def test_no_later_response_no_batch_and_no_pickle_changes_an_answer(name):
    call = (CALLS | REFITTED_LESS_OFTEN)[name]
    data = series(75, 2, call.get("family", "gaussian"))
    old = data[:70]
    fit = fitted(old, call)
    before = fit.backtest(level=0.7)
    changed = old.assign(y=old["y"].where(old["t"] != 55, 39))
    after = fitted(changed.iloc[::-1], call).backtest(level=0.7)
    pd.testing.assert_frame_equal(before.loc[:55, ENDS], after.loc[:55, ENDS], check_exact=True)
    assert not before.loc[56:, ENDS].equals(after.loc[56:, ENDS])

    together = fit.predict(data[70:], level=0.7)
    alone = pickle.loads(pickle.dumps(fit)).predict(data[73:74], level=0.7)
    pd.testing.assert_frame_equal(alone, together[3:4])


def test_long_series_of_counts_are_refitted_less_often_and_still_covered():
    past = fitted(series(1200, 3, "poisson"), {"family": "poisson"}).backtest(40, level=0.8)
    assert 0.78 < past["covered"].mean() < 0.92


def test_carrying_over_lets_a_learner_follow_a_level_that_wanders():
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"t": range(400), "y": np.cumsum(rng.normal(size=400))})
    past = cs.conformal("y ~ t", data, time="t", learner=Ridge()).backtest(level=0.9)
    assert past["covered"].mean() == pytest.approx(0.9, abs=0.04)
    # The best 90% interval for a step of a random walk is 3.3 wide.
    assert (past["upper"] - past["lower"]).median() < 4


def test_aci_meets_its_bound_where_rolling_breaks_it():
    steps = np.arange(1000)
    y = np.random.default_rng(5).normal(size=1000) * np.exp(steps / 100)
    data = pd.DataFrame({"t": steps, "y": y})

    def excess(method):
        past = cs.conformal("y ~ 1", data, time="t", method=method).backtest(level=0.9)
        sides = [past["observed"] < past["lower"], past["observed"] > past["upper"]]
        return max((side.cumsum() - 0.05 * np.arange(1, len(past) + 1)).max() for side in sides)

    assert excess("aci") <= 6
    assert excess("rolling") > 50


@pytest.fixture(scope="module")
def monthly():
    data = series(120)
    data["date"] = pd.date_range("2000-01-31", periods=120, freq="ME")
    return data


def test_missing_times_are_dropped_and_missing_responses_can_be_forecast(monthly):
    data = monthly.assign(y=monthly["y"][:110], date=monthly["date"].drop([3, 119]))
    fit = cs.conformal("y ~ x", data, time="date")
    assert fit.nobs == 109
    np.testing.assert_array_equal(fit.predict(data[110:])["horizon"], [*range(1, 10), np.nan])


def test_too_few_origins_give_unbounded_intervals_and_the_number_needed(monthly):
    fit = cs.conformal("y ~ x", monthly[:15], time="date")
    with pytest.warns(cs.ConformalWarning, match="need 39 past forecasts .* 11"):
        assert fit.predict(monthly[15:16])["upper"].item() == np.inf
    with pytest.warns(cs.ConformalWarning, match="needs 39 earlier forecasts"):
        assert np.isinf(fit.backtest()["lower"]).all()
    assert "There is no backtest" in repr(fit.summary())
    with pytest.raises(cs.ConformalError, match="No row lies 30 or more steps"):
        fit.backtest(30)


def test_the_summary_shows_the_backtest_and_claims_nothing(monthly):
    fit = cs.conformal("y ~ x", monthly, time="date")
    summary = fit.summary(level=0.8)
    assert "None, since the future" in repr(summary)
    assert "A step is 1 month" in repr(summary)
    assert summary.coverage.loc[6, "coverage"] == fit.backtest(6, 0.8)["covered"].mean()


def test_back_transform_maps_a_backtest(monthly):
    fit = cs.conformal("log(y) ~ x", monthly, time="date")
    mapped = fit.backtest(back_transform=True)
    np.testing.assert_allclose(mapped[ENDS], np.exp(fit.backtest()[ENDS]))
    np.testing.assert_allclose(mapped["observed"], monthly["y"][mapped.index])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"by": "g"}, "`by`"),
        ({"by": "~ x"}, "`time` does not combine with `by`"),
        ({"cluster": "g"}, "`cluster`"),
        ({"score": "cqr"}, "cqr"),
        ({"method": "split"}, "`time`"),
        ({"folds": 3}, "`folds`"),
        ({"time": None, "method": "aci"}, "needs `time`"),
        ({"formula": "I(y > 2) ~ x", "family": "binomial"}, "labels"),
        ({"formula": "y ~ x + (1 | g)"}, "random intercept"),
    ],
)
def test_what_does_not_combine_is_refused_by_name(monthly, call, message):
    data = monthly.assign(g=monthly["t"] % 12)
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal(**{"formula": "y ~ x", "data": data, "time": "date"} | call)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit, new: fit.predict(new[95:]), "2008-04-30, and that fails in rows 95, 96"),
        (lambda fit, new: fit.predict(), "backtest"),
        (lambda fit, new: fit.under_shift(new[100:]), "`under_shift`"),
        (lambda fit, new: fit.homeostasis(new[100:]), "`homeostasis`"),
        (lambda fit, new: fit.monitor(new[100:]), "`monitor`"),
        (lambda fit, new: fit.plot("x"), "plot_forecast"),
        (lambda fit, new: fit.backtest(0.5), "whole number"),
        (lambda fit, new: fit.update(method="aci").distribution(new[100:]), "`distribution`"),
        (lambda fit, new: fit.update(time=None).backtest(), "needs a fit with `time`"),
    ],
)
def test_questions_that_have_no_answer_are_refused(monthly, ask, message):
    with pytest.raises(cs.ConformalError, match=message):
        ask(cs.conformal("y ~ x", monthly[:100], time="date"), monthly)


def test_the_fan_shows_the_next_steps_or_else_the_last_ones(monthly):
    def forecast_line(ax):
        return next(line for line in ax.lines if line.get_label() == "forecast")

    fit = cs.conformal("y ~ date", monthly[:100], time="date")
    line = forecast_line(fit.plot())
    np.testing.assert_array_equal(line.get_xdata()[:20], monthly["date"][100:])
    np.testing.assert_allclose(line.get_ydata()[:20], fit.predict(monthly[100:])["fit"])

    line = forecast_line(cs.conformal("y ~ x", monthly, time="date").plot())
    earlier = cs.conformal("y ~ x", monthly[:96], time="date")
    np.testing.assert_allclose(line.get_ydata(), earlier.predict(monthly[96:])["fit"])
    given = forecast_line(earlier.plot_forecast(monthly[96:].iloc[::-1]))
    np.testing.assert_allclose(given.get_ydata(), line.get_ydata())


def test_a_backtest_pickles_with_its_plot(monthly):
    past = cs.conformal("y ~ x", monthly, time="date").backtest(level=0.8)
    loaded = pickle.loads(pickle.dumps(past))
    pd.testing.assert_frame_equal(loaded, past)
    misses = loaded.plot()[0].collections[-1]
    assert len(misses.get_offsets()) == (~past["covered"]).sum()


@pytest.mark.parametrize("held_as", ["column", "index", "periods", "objects", "text"])
def test_a_plain_fit_to_a_series_says_so(monthly, held_as):
    data = {
        "column": monthly,
        "index": monthly.set_index("date"),
        "periods": monthly.assign(date=monthly["date"].dt.to_period("M")),
        "objects": monthly.assign(date=monthly["date"].dt.date),
        "text": monthly.assign(date=monthly["date"].astype(str)),
    }[held_as]
    fit = cs.conformal("y ~ t + x", data[:100].sample(frac=1, random_state=1))
    assert "The scores are correlated" in repr(fit.summary())
    with pytest.warns(cs.ConformalWarning, match="after the last fitted date.*time="):
        fit.predict(data[100:])
    with warnings.catch_warnings(action="error"):
        fit.predict(data[:50])


def test_dates_that_say_nothing_of_the_errors_pass_in_silence(monthly):
    data = monthly.assign(y=np.random.default_rng(6).normal(size=120))
    fit = cs.conformal("y ~ x", data[:100])
    with warnings.catch_warnings(action="error"):
        fit.predict(data[100:])
    assert "correlated" not in repr(fit.summary())
