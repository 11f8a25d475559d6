"""Plots that judge a fit: cancellation, weights, sensitivity, comparisons and studies."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE, PALE, plain
from conformal_stats.display.summary import percent

_FILLED = {"color": PALE, "edgecolor": BLUE, "histtype": "stepfilled", "linewidth": 0.8}
_OUTLINED = {"color": ORANGE, "histtype": "step", "linewidth": 2}


def _histograms(ax: Any, first: Floats, second: Floats, names: list[str], least: float) -> None:
    """Overlay two samples as shares, on bins that span at least `least`."""
    low, high = canvas.finite_range(*(np.quantile(v, (0.002, 0.998)) for v in (first, second)))
    middle, half = (low + high) / 2, max(high - low, least) / 2
    count = int(np.clip(2.5 * np.sqrt(min(len(first), len(second))), 14, 40)) | 1
    bins = np.linspace(middle - half, middle + half, count + 1)
    for values, name, look in zip((first, second), names, (_FILLED, _OUTLINED), strict=True):
        shares = np.full(len(values), 1 / len(values))
        ax.hist(values.clip(bins[0], bins[-1]), bins, weights=shares, label=name, **look)
    ax.set_ylim(0, ax.get_ylim()[1] * 1.25)
    canvas.legend(ax, loc="upper left")


def _mark_level(line: Any, level: float) -> None:
    line(level, color=GREY, linestyle="--", linewidth=1, label=f"level, {percent(level)}")


def draw_cancellation(
    table: pd.DataFrame, shifts: Floats, response: str, level: float, noise: float, ax: Any
) -> Any:
    left, right = axes = canvas.panels(ax, 2)
    names = ["shifts of the calibration rows", "−bias at the new rows"]
    _histograms(left, shifts, -table["bias"].to_numpy(), names, noise)
    canvas.label(left, f"units of {response}", "share of rows", "Bias cancels if the two are alike")
    shown = table.iloc[:: max(len(table) // 2000, 1)]
    right.scatter(-shown["bias"], shown["coverage"], s=10, color=BLUE, alpha=0.5, linewidths=0)
    _mark_level(right.axhline, level)
    mean = table["coverage"].mean()
    right.axhline(mean, color=ORANGE, linewidth=2, label=f"expected, {percent(mean, 3)}")
    right.set(xlim=left.get_xlim(), ylim=(-0.03, 1.03))
    canvas.label(right, "−bias at a new row", "chance of coverage", "What that does to coverage")
    canvas.legend(right, loc="lower left")
    return axes


def draw_weights(source: Floats, target: Floats | None, effective: float, ax: Any) -> Any:
    """The ratios have mean 1 in the source."""
    left, right = axes = canvas.panels(ax, 2)
    logs = [np.log10(np.maximum(w, 1e-8)) for w in (source, source if target is None else target)]
    names = ["calibration rows", "target rows"]
    if target is None:
        left.hist(logs[0], 30, weights=np.full(len(source), 1 / len(source)), **_FILLED)
    else:
        _histograms(left, logs[0], logs[1], names, 0.5)
    canvas.label(left, "log₁₀ of the ratio w(x)", "share of rows", "Overlap")
    held = np.append(0, np.sort(source)[::-1].cumsum() / (source.sum() or 1))
    at = np.unique(np.linspace(0, len(source), 500).astype(int))
    right.plot(at / len(source), held[at], color=BLUE, label="these weights")
    right.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1, label="equal weights")
    title = f"Effective size {effective:,.0f} of {len(source):,}"
    canvas.label(right, "share of calibration rows, heaviest first", "share of the weight", title)
    canvas.legend(right, loc="lower right")
    return axes


def draw_sensitivity(table: pd.DataFrame, ax: Any) -> Any:
    left, right = axes = canvas.panels(ax, 2, height=3.4, sharex=True)
    left.plot(table.index, table["width"].replace(np.inf, np.nan), "o-", color=BLUE)
    canvas.label(left, "radius ρ", "median width")
    right.plot(table.index, table["unbounded"], "s-", color=ORANGE)
    right.set_ylim(-0.03, 1.03)
    canvas.label(right, "radius ρ", "share of unbounded sets")
    return axes


def draw_comparison(table: pd.DataFrame, level: float, ax: Any) -> Any:
    axes = canvas.panels(ax, 3, height=1.4 + 0.45 * len(table), sharey=True)
    heights, coverage = np.arange(len(table)), table["coverage"]
    errors = np.array([coverage - table["coverage_lower"], table["coverage_upper"] - coverage])
    axes[0].errorbar(coverage.to_numpy(), heights, xerr=errors, fmt="o", color=BLUE)
    _mark_level(axes[0].axvline, level)
    canvas.label(axes[0], f"coverage (dashed: {percent(level)})")
    names = {"width": "mean width", "interval_score": "interval score"}
    for each, (column, name) in zip(axes[1:], names.items(), strict=True):
        _bars(each, heights, table[column].to_numpy(), 0.6, color=PALE, edgecolor=BLUE)
        canvas.label(each, name)
    canvas.name_rows(axes[0], list(table.index))
    return axes


def _bars(ax: Any, heights: Floats, values: Floats, thickness: float, **look: Any) -> None:
    bars = ax.barh(heights, np.where(np.isfinite(values), values, 0), thickness, **look)
    ax.bar_label(bars, [f"{value:.4g}" for value in values], padding=3, fontsize="small")
    ax.margins(x=0.18)


def draw_study(table: pd.DataFrame, level: float, ax: Any) -> Any:
    models, scenarios = (list(dict.fromkeys(table[name])) for name in ("model", "scenario"))
    height = 1.8 + 0.25 * len(models) * (1 + len(scenarios))
    left, right = axes = canvas.panels(ax, 2, height=height, sharey=True)
    thickness = 0.7 / len(scenarios)
    for number, scenario in enumerate(scenarios):
        part, look = table[table["scenario"] == scenario], canvas.marker(number)
        heights = np.array([models.index(model) for model in part["model"]], dtype=float)
        heights += (number - (len(scenarios) - 1) / 2) * thickness
        errors = 2 * part["se"].fillna(0)
        left.errorbar(part["coverage"], heights, xerr=errors, ls="", label=plain(scenario), **look)
        _bars(right, heights, part["width"].to_numpy(), 0.9 * thickness, **canvas.bars(number))
    _mark_level(left.axvline, level)
    canvas.name_rows(left, models)
    canvas.label(left, "coverage, ± 2 standard errors")
    canvas.label(right, "mean width")
    canvas.legend(left, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, columnspacing=1)
    return axes
