"""Plots of what terms and models are worth: importance, comparisons and studies."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, plain
from conformal_stats.display.summary import percent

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


@canvas.plots_table("comparison")
def draw_comparison(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw each fit's coverage with its limits, its width and its interval score."""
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
    canvas.labelled_bars(right, heights, table["interval_score"].to_numpy(), 0.6, **look)
    canvas.label(right, "interval score")
    return axes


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
