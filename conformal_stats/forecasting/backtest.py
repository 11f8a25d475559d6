"""Forecasts of past rows, each from what was known some steps before."""

from fractions import Fraction
from numbers import Real
from typing import Any

import pandas as pd

from conformal_stats.core.sequential.laws import SETTLED
from conformal_stats.core.sequential.rule import PastIntervals
from conformal_stats.errors import ConformalError
from conformal_stats.forecasting.timeline import Timeline
from conformal_stats.prediction.intervals import set_columns
from conformal_stats.prediction.tables import PlottedTable
from conformal_stats.prediction.units import Units


def check_steps(steps: Any, argument: str) -> int:
    is_number = isinstance(steps, Real) and not isinstance(steps, bool)
    if not (is_number and 1 <= steps < 2**53 and steps == int(steps)):
        raise ConformalError(
            f"{argument}={steps!r} is not valid. Give one whole number of steps, from 1 up."
        )
    return int(steps)


def past_intervals(timeline: Timeline, horizon: int, alpha: Fraction) -> PastIntervals:
    """Forecast each row from the last origin at least `horizon` steps before it.

    The first few are left out, unless there are no others.
    """
    calibration = timeline.calibration
    past = calibration.past(*calibration.cells.reached(horizon))
    is_settled = past.forecasts.freedom >= SETTLED
    return timeline.rule.intervals(past[is_settled] if is_settled.any() else past, alpha)


def backtest(timeline: Timeline, horizon: int, alpha: Fraction, units: Units) -> PlottedTable:
    """Tabulate the forecasts of past rows at one horizon, with whether each covered."""
    fitted = timeline.fitted
    timeline.check_reach(horizon)
    past = past_intervals(timeline, horizon, alpha)
    if len(past.positions) == 0:
        raise ConformalError(
            f"No row lies {horizon:,} or more steps after a time from which it could be forecast: "
            "a series needs two more times than it has coefficients. Add rows, drop terms, "
            "or shorten the horizon."
        )
    y = fitted.y[past.positions]
    columns = {
        "time": timeline.times_at(past.positions).array,
        "observed": units.shown(y),
        "fit": units.shown(past.fit),
        **set_columns(past.bounds, units),
        "covered": past.bounds.covers(y),
        "horizon": past.horizons,
    }
    labels = timeline.labels(fitted.cases.rows.roles["tracks"][past.positions])
    table = beside_keys(labels, pd.DataFrame(columns)).set_axis(fitted.cases.labels[past.positions])
    return PlottedTable.of("backtest", table, float(1 - alpha))


def beside_keys(keys: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Put the user's columns in front of ours. One that has a name of ours gets an underscore."""
    keys = keys.rename(columns={name: f"{name}_" for name in table.columns})
    return pd.concat([keys.set_axis(table.index), table], axis=1)
