"""The speed goals of forecasts, backtests and the monitor, from data frame to answer."""

from functools import partial

import numpy as np
import pandas as pd
from crepes.martingales import EpsilonBettingFunction, SimpleJumper, semi_online_p_values
from mapie.regression import TimeSeriesRegressor
from sklearn.linear_model import LinearRegression

import conformal_stats as cs
from benchmarks import peers
from benchmarks.measure import formula, frames

FORMULA = formula()
# The rows on which MAPIE fits its one model, and those on which it starts its scores.
WARM_UP = 100


def series(n, family="gaussian"):
    return frames(n, family, new=1)[0].assign(step=np.arange(n))


def our_backtest(data, **arguments):
    return cs.conformal(FORMULA, data, time="step", **arguments).backtest()


def mapie_backtest(data):
    """One prediction and one change of level at each step, with no refit and no new score."""
    x, y, _ = peers.designs(FORMULA, data, data[:1])
    model = LinearRegression(fit_intercept=False).fit(x[:WARM_UP], y[:WARM_UP])
    peer = TimeSeriesRegressor(model, method="aci", cv="prefit")
    peer.fit(x[WARM_UP : 2 * WARM_UP], y[WARM_UP : 2 * WARM_UP])
    for step in range(2 * WARM_UP, len(y)):
        row = slice(step, step + 1)
        peer.predict(x[row], confidence_level=0.95, allow_infinite_bounds=True)
        peer.adapt_conformal_inference(x[row], y[row], gamma=0.005, confidence_level=0.95)


def aci_backtest(steps):
    data = series(steps + 2 * WARM_UP)
    return partial(our_backtest, data, method="aci"), [partial(mapie_backtest, data)]


def forecast(steps, columns, horizons):
    data = frames(steps + horizons, p=columns, new=1)[0].assign(step=np.arange(steps + horizons))
    return lambda: cs.conformal(formula(columns), data[:steps], time="step").predict(
        data[steps:]
    ), []


def many_series(count, months=60):
    walks = 100 + np.random.default_rng(count).normal(size=(count, months)).cumsum(axis=1)
    data = pd.DataFrame({"id": np.repeat(range(count), months), "t": np.tile(range(months), count)})
    data["y"] = walks.ravel()
    return lambda: cs.conformal("y ~ t + season(t, 12)", data, time="t", series="id").forecast(
        12
    ), []


def monitor(rows):
    """Both sides start from a fit and its scores. crepes bets in the same three ways as we do."""
    data, new = frames(200, new=rows)
    fit = cs.conformal(FORMULA, data)
    coefficients = fit.params.to_numpy()

    def crepes_monitor():
        x, y, _ = peers.designs(FORMULA, new, new[:1])
        pvalues = semi_online_p_values(np.abs(np.append(fit.scores, y - x @ coefficients)))
        return SimpleJumper(bf=EpsilonBettingFunction([-1, 0, 1])).apply(pvalues[len(data) :])

    return partial(fit.monitor, new), [crepes_monitor]


# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [
    (
        "ACI backtest of 2,000 steps",
        "MAPIE, with a prefit model",
        2,
        None,
        lambda: aci_backtest(2000),
    ),
    ("1,000 horizons after 100,000 steps", "", None, 1, lambda: forecast(100_000, 10, 1000)),
    ("a day after a year of hours, 200 columns", "", None, 1, lambda: forecast(8760, 200, 24)),
    ("1,000 monthly series of 5 years", "", None, 1, lambda: many_series(1000)),
    ("10,000 monthly series of 5 years", "", None, 2, lambda: many_series(10_000)),
    ("`monitor`, 10,000 rows", "crepes", 3, None, lambda: monitor(10_000)),
]
