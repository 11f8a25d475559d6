"""Plots along time: a fan of forecasts, a backtest, and a monitor."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE
from conformal_stats.display.summary import percent

_MOST_POINTS = 5000
# The most series that a fan plot shows, and that a backtest's does.
MOST_PANELS = 12
_MOST_BACKTESTS = 5
# Recent coverage is the mean over this share of the rows, and over no fewer than these.
_RECENT_SHARE = 0.15
_FEWEST_RECENT = 20
# A martingale's plot ends at 10 to this power, in both directions.
_LARGEST_POWER = 100


class Fan(NamedTuple):
    """A series and its forecasts at each level. All are indexed by time, and in order of it."""

    observed: pd.Series
    bands: dict[float, pd.DataFrame]
    title: str


def name_series(labels: pd.Series) -> str:
    """Name a series by its value in each column that tells it from the others."""
    if len(labels) == 1 and isinstance(labels.iloc[0], str):
        return labels.iloc[0]
    return ", ".join(f"{column} {value}" for column, value in labels.items())


def draw_fans(fans: list[Fan], total: int, ax: Any) -> Any:
    """Draw a panel for each of the first few of `total` series. One alone gives bare Axes."""
    axes = canvas.panels(ax, len(fans), height=4.2 if len(fans) == 1 else 3.2)
    for each, fan in zip(axes, fans, strict=True):
        _draw_fan(each, fan)
    if len(fans) == 1:
        canvas.legend(axes[0], loc="upper left", bbox_to_anchor=(1, 1))
        return axes[0]
    _share_legend(axes[0], ax is None, len(fans), total)
    return axes


def _draw_fan(ax: Any, fan: Fan) -> None:
    observed, bands, title = fan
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
    canvas.label(ax, y=observed.name, title=title or None)


def _share_legend(ax: Any, owns_figure: bool, shown: int, total: int) -> None:
    """One legend for all panels, which also says if series were left out."""
    title = f"the first {shown} of {total:,} series" if shown < total else None
    if not owns_figure:
        canvas.legend(ax, title=title)
        return
    handles, names = ax.get_legend_handles_labels()
    options = {"ncols": len(names), "fontsize": "small", "frameon": False, "title": title}
    ax.figure.legend(handles, names, loc="outside upper center", **options)


@canvas.plots_table("backtest")
def draw_backtest(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw past intervals with their misses, for each of a few series, and the recent coverage."""
    keys = list(table.columns[: table.columns.get_loc("time")])
    horizon = f"horizon {table['horizon'].min():,}"
    table = pd.DataFrame(table).set_index("time")
    groups = table.groupby(keys, sort=False, observed=True) if keys else [((), table)]
    parts = [part for _, part in islice(groups, _MOST_BACKTESTS)]
    axes = canvas.panels(ax, len(parts) + 1, sharex=True)
    for series_ax, part in zip(axes, parts, strict=False):
        title = ", ".join(filter(None, [name_series(part[keys].iloc[0]), horizon]))
        _draw_misses(series_ax, part.iloc[thinned(len(part), _MOST_POINTS)], level, title)

    covered = table["covered"].sort_index(kind="stable")
    window = min(max(round(_RECENT_SHARE * len(covered)), _FEWEST_RECENT), len(covered))
    recent = covered.rolling(window).mean()
    recent = recent[~recent.index.duplicated(keep="last")]
    recent = recent.iloc[thinned(len(recent), _MOST_POINTS)]
    axes[-1].plot(_axis_values(recent.index), recent, color=BLUE)
    canvas.mark_level(axes[-1].axhline, level)
    axes[-1].set_ylim(top=1.01)
    of_all = f"all {len(groups):,} series" if keys else None
    canvas.label(axes[-1], y=f"coverage of the last {window:,} rows", title=of_all)
    for each in axes:
        _time_axis(each, table.index)
    canvas.legend(axes[0])
    canvas.legend(axes[-1])
    return axes


def _draw_misses(ax: Any, table: pd.DataFrame, level: float, title: str) -> None:
    # The first intervals rest on few rows, and must not flatten the others.
    settled = table.iloc[len(table) // 10 :]
    limits = canvas.finite_range(table["observed"], settled[["lower", "upper"]])
    _band(ax, table, limits, canvas.tint(ax, 0.35), f"{percent(level)} interval")
    _series(ax, table["observed"], color=canvas.ink(ax), linewidth=0.7, zorder=3)
    missed = table.loc[~table["covered"], "observed"]
    ax.scatter(_axis_values(missed.index), missed, s=16, c=ORANGE, label="missed", zorder=4)
    ax.set_ylim(limits)
    canvas.label(ax, y="observed", title=title)


@canvas.plots_table("monitor")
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
    elif times.dtype.kind == "f" and (times % 1 == 0).all():
        canvas.whole_ticks(ax.xaxis)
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
