"""Plots of the tables about fits: diagnostics, importance, comparisons and studies."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE, plain
from conformal_stats.display.summary import percent

# --------------------------------------------------------------------------------------------------
# The plots of a fit's diagnostics.

_NAMED_ROWS = 3
# The height of a name, as a share of its panel's.
_LINE = 0.06
_MOST_POINTS = 5000
# This many of the most extreme rows are always drawn, by each measure.
_EXTREME_ROWS = 200


@canvas.plots_table("diagnostics")
def draw_diagnostics(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw the studentised residuals against the fit, the normal law and leverage; and Cook's."""
    from scipy.special import ndtri

    axes = canvas.panels(ax, 4)
    along_fit, against_normal, along_leverage, by_row = axes
    names = table.index
    fit, leverage, cook = (table[name].to_numpy() for name in ("fit", "leverage", "cook"))
    residual = table["studentised"].to_numpy()
    ranks = table["studentised"].rank(method="first")
    normal = ndtri((ranks.to_numpy() - 0.5) / ranks.max())
    size = np.abs(residual)

    _draw_rows(along_fit, fit, residual, names, size)
    _draw_rows(against_normal, normal, residual, names, size)
    _draw_rows(along_leverage, leverage, residual, names, cook, leverage)
    _draw_rows(by_row, np.arange(len(table)), cook, names, cook)
    for each in (along_fit, along_leverage, by_row):
        each.axhline(0, color=GREY, linewidth=1)
    against_normal.axline((0, 0), slope=1, color=GREY, linewidth=1)
    canvas.label(along_fit, "fitted value", "studentised residual")
    canvas.label(against_normal, "normal quantile", "studentised residual")
    canvas.label(along_leverage, "leverage", "studentised residual")
    canvas.label(by_row, "row number", "Cook's distance")
    canvas.whole_ticks(by_row.xaxis)
    return axes


def _draw_rows(ax: Any, x: Floats, y: Floats, names: pd.Index, *measures: Floats) -> None:
    """Draw a point for each row, and name those that lead by any of the measures."""
    ranked = [np.argsort(-measure, kind="stable") for measure in (*measures, np.abs(x))]
    sample = np.arange(len(x))[thinned(len(x), _MOST_POINTS)]
    drawn = np.unique(np.concatenate([sample, *(order[:_EXTREME_ROWS] for order in ranked)]))
    canvas.scatter(ax, x[drawn], y[drawn])
    ax.margins(0.08)
    named = np.unique([order[:_NAMED_ROWS] for order in ranked[:-1]])
    named = named[np.isfinite(x[named] + y[named])]
    ax.scatter(x[named], y[named], s=16, color=ORANGE, zorder=4)
    middle = np.mean(ax.get_xlim())
    named = named[np.argsort(-y[named], kind="stable")]
    places = ax.transLimits.transform(np.column_stack([x[named], y[named]]))
    for row, place in zip(named, _kept_apart(places), strict=True):
        is_right = x[row] > middle
        ax.annotate(
            plain(names[row]),
            (x[row], y[row]),
            (place[0] + (-0.015 if is_right else 0.015), place[1]),
            textcoords="axes fraction",
            ha="right" if is_right else "left",
            va="center",
            fontsize="small",
            bbox={"facecolor": ax.get_facecolor(), "alpha": 0.8, "linewidth": 0, "pad": 0.5},
        )


def _kept_apart(places: Floats) -> Floats:
    """Move names, given from the top down, a line clear of near ones and of the panel's foot."""
    x, y = places.T.copy()
    is_near = np.abs(x[:, None] - x) < 0.25
    for name in range(len(y)):
        y[name] = np.min(y[:name][is_near[name, :name]] - _LINE, initial=y[name])
    for name in reversed(range(len(y))):
        below = y[name + 1 :][is_near[name, name + 1 :]]
        y[name] = np.max(below + _LINE, initial=max(y[name], _LINE * 0.6))
    return np.column_stack([x, y])


# --------------------------------------------------------------------------------------------------
# The plot of the importance of a fit's terms.

_MOST_TERMS = 30


@canvas.plots_table("importance")
def draw_importance(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw the first terms' `increase` with its limits, and their `widening`."""
    table = table.iloc[:_MOST_TERMS]
    axes = canvas.panels(ax, 2, height=1.4 + 0.3 * len(table), sharey=True)
    left, right = axes
    heights = np.arange(len(table))
    left.axvline(0, color=GREY, linewidth=1)
    left.hlines(heights, table["lower"], table["upper"], color=BLUE)
    left.plot(table["increase"].to_numpy(), heights, "o", color=BLUE)
    canvas.name_rows(axes, list(table.index))
    canvas.label(left, f"rise in absolute error without it, with {percent(level)} limits")
    look = {"color": canvas.tint(right), "edgecolor": BLUE}
    canvas.labelled_bars(right, heights, table["widening"].to_numpy(), 0.6, **look)
    canvas.label(right, f"widening of {percent(level)} intervals")
    return axes


# --------------------------------------------------------------------------------------------------
# Plots with one line per model: a comparison of fits, and a coverage study.


def draw_comparison(score: str, table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw each fit's coverage with its limits, its width, and the score that ranks it."""
    axes = canvas.panels(ax, 3, height=1.4 + 0.45 * len(table), sharey=True)
    left, middle, right = axes
    heights = np.arange(len(table))
    coverage = table["coverage"].to_numpy()
    below = coverage - table["coverage_lower"].to_numpy()
    above = table["coverage_upper"].to_numpy() - coverage
    left.errorbar(coverage, heights, xerr=[below, above], fmt="o", color=BLUE)
    canvas.mark_level(left.axvline, level)
    canvas.label(left, f"coverage (dashed: {percent(level)})")
    canvas.name_rows(axes, list(table.index))

    look = {"color": canvas.tint(left), "edgecolor": BLUE}
    canvas.labelled_bars(middle, heights, table["width"].to_numpy(), 0.6, **look)
    canvas.label(middle, "mean width")
    canvas.labelled_bars(right, heights, table[score].to_numpy(), 0.6, **look)
    canvas.label(right, score.replace("_", " "))
    return axes


canvas.plots_table("comparison")(partial(draw_comparison, "interval_score"))
canvas.plots_table("comparison of labels")(partial(draw_comparison, "crps"))


def draw_study(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw each model's coverage and width, with one marker and one bar per scenario."""
    models = list(dict.fromkeys(table["model"]))
    scenarios = list(dict.fromkeys(table["scenario"]))
    height = 1.8 + 0.25 * len(models) * (1 + len(scenarios))
    axes = canvas.panels(ax, 2, height=height, sharey=True)
    left, right = axes
    thickness = 0.7 / len(scenarios)
    for number, scenario in enumerate(scenarios):
        part = table[table["scenario"] == scenario]
        offset = (number - (len(scenarios) - 1) / 2) * thickness
        heights = np.array([models.index(model) for model in part["model"]]) + offset
        left.errorbar(
            part["coverage"],
            heights,
            xerr=2 * part["se"].fillna(0),
            linestyle="",
            label=plain(scenario),
            **canvas.marker(number),
        )
        widths = part["width"].to_numpy()
        canvas.labelled_bars(right, heights, widths, 0.9 * thickness, **canvas.bars(number))
    canvas.mark_level(left.axvline, level)
    canvas.name_rows(axes, models)
    canvas.label(left, "coverage, ± 2 standard errors")
    canvas.label(right, "mean width")
    canvas.legend(left, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, columnspacing=1)
    return axes
