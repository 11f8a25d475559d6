"""The plot of the importance of a fit's terms."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY
from conformal_stats.display.numbers import percent

_MOST_TERMS = 30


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
