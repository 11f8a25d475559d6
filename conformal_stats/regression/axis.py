"""A predictor as the horizontal axis of a plot."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.data.columns import read_column, read_labels, to_numbers

_GRID = 200
_MOST_NAMES = 40
_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


class Axis(NamedTuple):
    """Where each row lies, and a `grid` of places with the `values` of some predictors there.

    `levels` name the places 0, 1, … of a factor.
    """

    name: str
    places: Any
    grid: Any
    values: pd.DataFrame
    levels: list[Any] | None = None


def row_axis(rows: int) -> Axis:
    """The axis of a fit that has no predictor."""
    ends = np.array([0, rows - 1])
    return Axis("row", np.arange(rows), ends, pd.DataFrame(index=ends))


def factor_axis(frame: pd.DataFrame, name: Hashable) -> Axis:
    labels = read_labels(frame, name)
    firsts = np.unique(labels.codes, return_index=True)[1]
    grid = np.arange(len(firsts))
    values = frame[[name]].iloc[firsts]
    return Axis(str(name), labels.codes, grid, values, list(labels.categories))


def sorted_axis(
    name: str, codes: Ints, labels: pd.Index, values: pd.DataFrame, fit: Floats
) -> Axis:
    """Put some levels in the order of their fit. Too many to name are drawn as a curve."""
    order = np.argsort(fit, kind="stable")
    places = np.argsort(order)[codes]
    grid = np.arange(len(order))
    if len(order) > _MOST_NAMES:
        title = f"{name}: {len(order):,} levels, in the order of their fit"
        return Axis(title, places + 1, grid + 1, values.iloc[order])
    names = [":".join(map(str, each)) if labels.nlevels > 1 else each for each in labels[order]]
    return Axis(name, places, grid, values.iloc[order], names)


def numeric_axis(frame: pd.DataFrame, name: Hashable) -> Axis:
    """Numbers get an even grid. Times get some of those that occur, which keeps their type."""
    column = frame[name]
    times = _times(column)
    if times is None:
        places = to_numbers(read_column(frame, name), str(name))
        grid = np.linspace(places.min(), places.max(), _GRID)
        return Axis(str(name), places, grid, pd.DataFrame({name: grid}))
    places, unit = times
    firsts = np.unique(places, return_index=True)[1]
    picked = np.unique(np.append(firsts[thinned(len(firsts), _GRID)], firsts[-1]))
    picked = picked[np.argsort(places[picked])]
    label = f"{name} ({unit})" if unit else str(name)
    return Axis(label, places, places[picked], frame[[name]].iloc[picked])


def _times(column: pd.Series) -> tuple[Any, str] | None:
    """Times as matplotlib can draw them, with their unit. None for plain numbers."""
    if pd.api.types.is_numeric_dtype(column):
        return None
    items = column.astype(object)
    kind = pd.api.types.infer_dtype(items)
    if kind == "period":
        return pd.PeriodIndex(items).to_timestamp().to_numpy(), ""
    if kind in ("date", "datetime", "datetime64"):
        # Drawn by the clock of the column's zone.
        zone = getattr(items.iloc[0], "tzinfo", None)
        instants = pd.DatetimeIndex(pd.to_datetime(items, utc=True))
        return instants.tz_convert(zone).tz_localize(None).to_numpy(), ""
    if kind == "time":
        hours = [each.hour + each.minute / 60 + each.second / 3600 for each in items]
        return np.array(hours), "hour of the day"
    if kind in ("timedelta", "timedelta64"):
        seconds = pd.TimedeltaIndex(items).total_seconds().to_numpy()
        reach = np.abs(seconds).max()
        unit = next((unit for unit, size in _SECONDS.items() if reach >= 3 * size), "seconds")
        return seconds / _SECONDS[unit], unit
    return None


def middle_value(frame: pd.DataFrame, name: Hashable) -> Any:
    """The median of a numeric predictor, as a value that occurs."""
    places = numeric_axis(frame, name).places
    middle = (len(places) - 1) // 2
    return frame[name].iloc[np.argpartition(places, middle)[middle]]


def commonest_value(frame: pd.DataFrame, name: Hashable) -> Any:
    codes = read_labels(frame, name).codes
    return frame[name].iloc[np.argmax(codes == np.bincount(codes).argmax())]
