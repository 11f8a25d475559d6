"""The fan plot: each series, with nested intervals for what follows it."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints
from conformal_stats.core.sequential.cells import ranges
from conformal_stats.data.times import read_times, show_time
from conformal_stats.display.forecasts import MOST_PANELS, Fan, draw_fans, name_series
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.source import source_of
from conformal_stats.forecasting.timeline import Timeline
from conformal_stats.prediction.intervals import named_levels, set_columns
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.prediction.units import Units

# A fan that nobody gave rows for spans this share of a series, and at most this many steps.
_SHARE_OF_SERIES = 1 / 4
_LONGEST_FAN = 24
# The past is shown for this many times the length of the fan, and for no fewer steps than these.
_PAST_PER_STEP = 3
_FEWEST_PAST_STEPS = 48

# For each level, a table of `fit`, `lower`, `upper`, `horizon` and `track`, indexed by time.
Bands = dict[float, pd.DataFrame]


def plot_fan(
    fit: CanPredict,
    newdata: pd.DataFrame | None,
    levels: Sequence[float],
    back_transform: bool,
    ax: Any,
) -> Any:
    """Draw the fan of `newdata`, or of the next steps if they need no predictors.

    If other predictors leave the future unknown, draw the fan of the last fitted steps.
    """
    fitted = source_of(fit).fitted
    timeline = Timeline.of(fitted, "A fan plot")
    units = Units.of(fitted, back_transform)
    alphas = list(named_levels(levels).values())
    usual = _SHARE_OF_SERIES * np.median(np.diff(timeline.calibration.cells.track_edges))
    length = int(np.clip(usual, 1, min(_LONGEST_FAN, timeline.calibration.lag_structure.reach)))
    is_past = newdata is None and bool(timeline.unknown_columns(length))
    if is_past:
        bands = _past_bands(timeline, length, alphas, units)
    else:
        rows = timeline.next_rows(length) if newdata is None else newdata
        bands = _future_bands(fit, timeline, rows, alphas, back_transform)

    any_band = next(iter(bands.values()))
    tracks = np.unique(any_band["track"])
    if len(tracks) == 0:
        raise ConformalError("There is no complete row to forecast, and so no fan to draw.")
    fans = []
    for track in tracks[:MOST_PANELS]:
        own = {level: band[band["track"] == track].sort_index() for level, band in bands.items()}
        shown = any_band[any_band["track"] == track]
        observed = _recent_past(timeline, track, shown["horizon"].max(), units)
        title = name_series(timeline.labels(np.array([track])).iloc[0])
        if is_past:
            origin = observed.index[observed.index < shown.index.min()].max()
            title = f"{title}\nas forecast from {show_time(origin)}".strip()
        fans.append(Fan(observed, own, title))
    return draw_fans(fans, len(tracks), ax)


def _future_bands(
    fit: CanPredict,
    timeline: Timeline,
    rows: pd.DataFrame,
    alphas: list[Fraction],
    back_transform: bool,
) -> Bands:
    history = timeline.history
    times = history.clock.comparable(read_times(rows, history.clock.name))
    tracks = history.panel.tracks(rows)
    bands = {}
    for alpha in alphas:
        table = fit.predict(rows, float(1 - alpha), back_transform=back_transform)
        bands[float(1 - alpha)] = table.assign(track=tracks).set_index(times).dropna(subset="fit")
    return bands


def _past_bands(timeline: Timeline, length: int, alphas: list[Fraction], units: Units) -> Bands:
    """The fan of each track's last steps, as they were forecast before the first of them."""
    calibration = timeline.calibration
    cells = calibration.cells
    origins = np.maximum(cells.track_edges[1:] - 1 - length, cells.track_edges[:-1])
    stop = cells.stops.copy()
    stop[origins] = cells.edges[cells.track_edges[1:]]
    past = calibration.past(*ranges(cells.stops, stop))
    bands = {}
    for alpha in alphas:
        found = timeline.rule.intervals(past, alpha)
        columns = {"fit": units.shown(found.fit), **set_columns(found.bounds, units)}
        columns |= {"horizon": found.horizons, "track": cells.tracks[past.origins]}
        bands[float(1 - alpha)] = pd.DataFrame(columns, timeline.times_at(found.positions))
    return bands


def _recent_past(timeline: Timeline, track: int, length: float, units: Units) -> pd.Series:
    """A track's responses that lead up to a fan of this length, by time."""
    cells = timeline.calibration.cells
    rows: Ints = np.flatnonzero(cells.rows.roles["tracks"] == track)
    steps = cells.rows.roles["steps"][rows]
    is_recent = steps >= steps[-1] - max(_PAST_PER_STEP * length, _FEWEST_PAST_STEPS)
    positions = cells.order[rows[is_recent]]
    values = units.shown(timeline.fitted.y[positions])
    return pd.Series(values, timeline.times_at(positions), name=units.name)
