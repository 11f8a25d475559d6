"""Plots along time: a fan of forecasts, a backtest, and a monitor."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE
from conformal_stats.display.numbers import percent

_MOST_POINTS = 5000
# Recent coverage is the mean over this share of the rows, and over no fewer than these.
_RECENT_SHARE = 0.15
_FEWEST_RECENT = 20
# A martingale's plot ends at 10 to this power, in both directions.
_LARGEST_POWER = 100


def draw_fan(
    observed: pd.Series, bands: dict[float, pd.DataFrame], title: str | None, ax: Any
) -> Any:
    """Draw a series and its forecasts. All are indexed by time, and in order of it."""
    (ax,) = canvas.panels(ax, height=4.2)
    ends = [band[["lower", "upper"]] for band in bands.values()]
    limits = canvas.finite_range(observed, *ends)
    depths = np.linspace(0.2, 0.55, len(bands))
    for depth, level in zip(depths, sorted(bands, reverse=True), strict=True):
        _band(ax, bands[level], limits, canvas.tint(ax, depth), percent(level))
    fit = next(iter(bands.values()))["fit"]
    _series(ax, fit, color=ORANGE, linewidth=1.8, label="forecast", zorder=4)
    _series(ax, observed, color=canvas.ink(ax), linewidth=1, label="observed", zorder=3)
    ax.set_ylim(limits)
    _time_axis(ax, observed.index)
    canvas.label(ax, y=observed.name, title=title)
    canvas.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def draw_backtest(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw past intervals with their misses, and the recent coverage."""
    title = f"horizon {table['horizon'].min():,}"
    table = table.set_index("time")
    series_ax, coverage_ax = canvas.panels(ax, 2, sharex=True)
    window = max(round(_RECENT_SHARE * len(table)), _FEWEST_RECENT)
    recent = table["covered"].rolling(window, min_periods=min(window, len(table))).mean()
    shown = thinned(len(table), _MOST_POINTS)
    table = table.iloc[shown]
    limits = canvas.finite_range(table[["observed", "lower", "upper"]])
    _band(series_ax, table, limits, canvas.tint(series_ax, 0.35), f"{percent(level)} interval")
    _series(series_ax, table["observed"], color=canvas.ink(series_ax), linewidth=0.7, zorder=3)
    missed = table.loc[~table["covered"], "observed"]
    series_ax.scatter(_axis_values(missed.index), missed, s=16, c=ORANGE, label="missed", zorder=4)
    series_ax.set_ylim(limits)
    canvas.label(series_ax, y="observed", title=title)

    coverage_ax.plot(_axis_values(table.index), recent.iloc[shown], color=BLUE)
    canvas.mark_level(coverage_ax.axhline, level)
    coverage_ax.set_ylim(top=1.01)
    canvas.label(coverage_ax, y=f"coverage of the last {min(window, len(recent)):,} rows")
    for each in (series_ax, coverage_ax):
        _time_axis(each, table.index)
        canvas.legend(each)
    return np.array([series_ax, coverage_ax])


def draw_monitor(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw the p-values of arriving rows, and the martingale with its alarm."""
    pvalue_ax, martingale_ax = canvas.panels(ax, 2, sharex=True)
    arrival = np.arange(1, len(table) + 1)
    shown = thinned(len(table), _MOST_POINTS)
    canvas.scatter(pvalue_ax, arrival[shown], table["pvalue"].to_numpy()[shown])
    pvalue_ax.set_ylim(-0.02, 1.02)
    canvas.label(pvalue_ax, "rows, in order of arrival", "p-value")

    threshold = 1 / (1 - level)
    capital = table["martingale"].clip(10.0**-_LARGEST_POWER, 10.0**_LARGEST_POWER)
    martingale_ax.set_yscale("log")
    martingale_ax.plot(arrival, capital, color=BLUE)
    martingale_ax.axhline(
        threshold, color=GREY, linestyle="--", linewidth=1, label=f"threshold, {threshold:,.4g}"
    )
    if table["alarm"].any():
        first = arrival[table["alarm"].to_numpy()][0]
        martingale_ax.axvline(first, color=ORANGE, label=f"alarm, at row {first:,}")
    canvas.whole_ticks(martingale_ax.xaxis)
    canvas.label(martingale_ax, "rows, in order of arrival", "martingale")
    canvas.legend(martingale_ax)
    return np.array([pvalue_ax, martingale_ax])


def _axis_values(times: pd.Index) -> Floats:
    """Times as matplotlib draws them: dates on the local clock, and durations in days."""
    if isinstance(times, pd.DatetimeIndex):
        return times.tz_localize(None).to_numpy()
    if isinstance(times, pd.TimedeltaIndex):
        return times.to_numpy() / np.timedelta64(1, "D")
    return times.to_numpy()


def _time_axis(ax: Any, times: pd.Index) -> None:
    if isinstance(times, pd.DatetimeIndex):
        canvas.date_ticks(ax.xaxis)
    unit = ", in days" if isinstance(times, pd.TimedeltaIndex) else ""
    canvas.label(ax, x=f"{times.name}{unit}")


def _is_one_series(times: pd.Index) -> bool:
    """Rows that share a time cannot be joined by a line, nor can a single row."""
    return times.is_unique and len(times) > 1


def _series(ax: Any, values: pd.Series, **look: Any) -> None:
    if not _is_one_series(values.index):
        look |= {"linestyle": "none", "marker": "o", "markersize": 2.5}
    ax.plot(_axis_values(values.index), values.to_numpy(), **look)


def _band(ax: Any, band: pd.DataFrame, limits: tuple[float, float], colour: Any, name: str) -> None:
    times = _axis_values(band.index)
    lower = band["lower"].clip(*limits).to_numpy()
    upper = band["upper"].clip(*limits).to_numpy()
    if _is_one_series(band.index):
        ax.fill_between(times, lower, upper, color=colour, linewidth=0, label=name)
    else:
        ax.vlines(times, lower, upper, color=colour, linewidth=4, label=name)
