"""The fan plot: a series, with nested intervals for what follows it."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.core.ranks import rows_needed
from conformal_stats.data.times import read_times
from conformal_stats.display.forecasts import draw_fan
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.source import source_of
from conformal_stats.forecasting.timeline import Timeline
from conformal_stats.prediction.intervals import named_levels, set_columns
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.units import Units

# A fan that nobody gave rows for spans at most this many steps.
_LONGEST_FAN = 24
# The past is shown for this many times the length of the fan, and for no fewer steps than these.
_PAST_PER_STEP = 3
_FEWEST_PAST_STEPS = 48


def plot_fan(
    fit: CanPredict,
    newdata: pd.DataFrame | None,
    levels: Sequence[float],
    back_transform: bool,
    ax: Any,
) -> Any:
    """Draw the fan of `newdata`, or of the next steps if time is the only predictor.

    If other predictors leave the future unknown, draw the fan of the last fitted steps.
    """
    fitted = source_of(fit).fitted
    timeline = Timeline.of(fitted, "A fan plot")
    units = Units.of(fitted, back_transform)
    alphas = list(named_levels(levels).values())
    length = _usual_length(timeline, min(alphas))
    if newdata is None:
        if fitted.reader.predictors != [timeline.clock.name]:
            return _plot_last_steps(timeline, length, alphas, units, ax)
        newdata = _next_rows(timeline, length)

    times = timeline.clock.comparable(read_times(newdata, timeline.clock.name))
    bands = {}
    for alpha in alphas:
        level = float(1 - alpha)
        table = fit.predict(newdata, level, back_transform=back_transform)
        bands[level] = table.set_index(times).dropna(subset="fit").sort_index()
    observed = _recent_past(timeline, table["horizon"].max(), units)
    return _draw(observed, bands, title=None, ax=ax)


def _plot_last_steps(
    timeline: Timeline, length: int, alphas: list[Fraction], units: Units, ax: Any
) -> Any:
    """Draw the fan of the last fitted steps, as they were forecast before the first of them."""
    origins = timeline.origins
    (latest,) = origins.latest(origins.steps[-1:] - length)
    origin = max(int(latest), 0)
    bands = {float(1 - alpha): _past_band(timeline, origin, alpha, units) for alpha in alphas}
    last_row_seen = timeline.order[origins.sizes[origin] - 1]
    title = f"as forecast from {timeline.clock.show(timeline.times[last_row_seen])}"
    return _draw(_recent_past(timeline, length, units), bands, title, ax)


def _draw(observed: pd.Series, bands: dict[float, pd.DataFrame], title: str | None, ax: Any) -> Any:
    if any(band.empty for band in bands.values()):
        raise ConformalError("There is no complete row to forecast, and so no fan to draw.")
    return draw_fan(observed, bands, title, ax)


def _usual_length(timeline: Timeline, alpha: Fraction) -> int:
    """A length for the fan, at which there are past forecasts enough if that can be had."""
    count = len(timeline.origins)
    spare = (count - rows_needed(alpha / 2) - 1) // 2
    return int(np.clip(min(count // 4, spare), 1, _LONGEST_FAN))


def _next_rows(timeline: Timeline, count: int) -> pd.DataFrame:
    name = timeline.clock.name
    times = timeline.clock.future(count)
    dtype = timeline.fitted.frame[name].dtype
    if isinstance(dtype, pd.PeriodDtype):
        times = times.to_period(dtype.freq)
    return pd.DataFrame({name: times})


def _past_band(timeline: Timeline, origin: int, alpha: Fraction, units: Units) -> pd.DataFrame:
    """The forecasts of all later rows from one origin."""
    rows = np.arange(timeline.origins.sizes[origin], len(timeline.fitted.y))
    past = timeline.rule.forecasts(np.full(len(rows), origin), rows, alpha)
    columns = {"fit": units.shown(past.fit), **set_columns(past.bounds, units)}
    return pd.DataFrame(columns, timeline.times[past.positions])


def _recent_past(timeline: Timeline, length: float, units: Units) -> pd.Series:
    """The fitted responses that lead up to a fan of this length, by time."""
    steps = timeline.origins.row_steps
    is_recent = steps >= steps[-1] - max(_PAST_PER_STEP * length, _FEWEST_PAST_STEPS)
    positions = timeline.order[is_recent]
    values = units.shown(timeline.fitted.y[positions])
    return pd.Series(values, timeline.times[positions], name=units.name)
