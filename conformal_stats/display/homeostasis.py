"""The plot of homeostasis: whether shifts cancel the bias, and what that does to coverage."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.display import canvas, histograms
from conformal_stats.display.canvas import BLUE, ORANGE
from conformal_stats.display.numbers import percent

_POINTS = 2000


def draw_cancellation(
    table: pd.DataFrame, shifts: Floats, *, response: str, level: float, noise: float, ax: Any
) -> Any:
    """Draw the `bias` and `coverage` of new rows. Differences under `noise` look small."""
    axes = canvas.panels(ax, 2)
    left, right = axes
    samples = {
        "shifts of the calibration rows": shifts,
        "−bias at the new rows": -table["bias"].to_numpy(),
    }
    histograms.draw_pair(left, samples, least_span=noise)
    canvas.label(left, f"units of {response}", "share of rows", "Bias cancels if the two are alike")

    shown = table.iloc[thinned(len(table), _POINTS)]
    right.scatter(-shown["bias"], shown["coverage"], s=10, color=BLUE, alpha=0.5, linewidths=0)
    _mark_coverage(right.axhline, table["coverage"].mean(), level)
    right.set(xlim=left.get_xlim(), ylim=(-0.03, 1.03))
    canvas.label(right, "−bias at a new row", "chance of coverage", "What that does to coverage")
    canvas.legend(right, loc="lower left")
    return axes


def draw_chances(chances: Floats, level: float, ax: Any) -> Any:
    """Draw how the chance of coverage varies over the new rows."""
    axes = canvas.panels(ax)
    (panel,) = axes
    bins = np.linspace(min(chances.min(), level) - 0.02, 1, 31)
    histograms.draw_filled(panel, np.minimum(chances, 1), bins)
    _mark_coverage(panel.axvline, chances.mean(), level)
    canvas.label(panel, "chance of coverage", "share of new rows")
    canvas.legend(panel, loc="upper left")
    return axes


def _mark_coverage(draw_line: Any, expected: float, level: float) -> None:
    canvas.mark_level(draw_line, level)
    draw_line(expected, color=ORANGE, linewidth=2, label=f"expected, {percent(expected, 3)}")
