"""Forecasts of past rows, each from what was known some steps before."""

from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Mask
from conformal_stats.core.ranks import rows_needed
from conformal_stats.core.sequential.rule import PastForecasts
from conformal_stats.display.numbers import percent
from conformal_stats.errors import ConformalError, warn
from conformal_stats.forecasting.timeline import Timeline
from conformal_stats.prediction.intervals import set_columns
from conformal_stats.prediction.tables import PlottedTable
from conformal_stats.prediction.units import Units


def check_horizon(horizon: Any) -> int:
    is_number = isinstance(horizon, Real) and not isinstance(horizon, bool)
    if not (is_number and 1 <= horizon < 2**53 and horizon == int(horizon)):
        raise ConformalError(
            f"horizon={horizon!r} is not valid. Give one whole number of steps, from 1 up."
        )
    return int(horizon)


def has_enough_scores(past: PastForecasts, alpha: Fraction) -> Mask:
    """Mark the forecasts that had enough earlier ones for a bounded interval."""
    return past.known >= rows_needed(alpha / 2)


def backtest(timeline: Timeline, horizon: int, alpha: Fraction, units: Units) -> PlottedTable:
    """Tabulate the forecasts of past rows at one horizon, with whether each covered."""
    fitted = timeline.fitted
    past = timeline.rule.backtest(horizon, alpha)
    if len(past.positions) == 0:
        raise ConformalError(
            f"No row lies {horizon:,} or more steps after the first origin, which needs "
            f"{timeline.origins.sizes[0]:,} rows up to it. Add rows, drop terms, "
            "or shorten the horizon."
        )
    shown = has_enough_scores(past, alpha)
    if not shown.any():
        shown = np.ones(len(shown), dtype=bool)
        warn(
            f"At level {percent(float(1 - alpha))}, a backtest needs {rows_needed(alpha / 2):,} "
            f"earlier forecasts at the same horizon, and there are at most {past.known.max():,}. "
            "The bounds are infinite. Add rows, or lower the level."
        )
    y = fitted.y[past.positions]
    columns = {
        "time": timeline.times[past.positions].array,
        "observed": units.shown(y),
        "fit": units.shown(past.fit),
        **set_columns(past.bounds, units),
        "covered": past.bounds.covers(y),
        "horizon": past.horizons,
    }
    table = pd.DataFrame(columns, fitted.cases.labels[past.positions])
    return PlottedTable.of("backtest", table[shown], float(1 - alpha))
