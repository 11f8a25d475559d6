"""Plots of many intervals at once: bands along a predictor, and individual effects."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.display import canvas
from conformal_stats.display.canvas import ORANGE
from conformal_stats.display.effects import draw_effects as draw_effects
from conformal_stats.display.summary import percent


def draw_bands(
    points: tuple[Any, Floats],
    grid: Any,
    bands: dict[float, pd.DataFrame],
    names: tuple[Any, Any],
    levels: list[Any] | None,
    ax: Any,
) -> Any:
    """`levels` names the positions 0, 1, … of a factor, and is None for a numeric predictor."""
    from matplotlib.patheffects import withStroke

    (ax,) = canvas.panels(ax, height=4.2)
    x, y = points
    limits = canvas.finite_range(y, *(band[["lower", "upper"]] for band in bands.values()))
    depths = np.linspace(0.16, 0.55, len(bands))
    for depth, level in zip(depths, sorted(bands, reverse=True), strict=True):
        lower, upper = (bands[level][end].clip(*limits).to_numpy() for end in ("lower", "upper"))
        options = {"color": canvas.tint(ax, depth), "label": percent(level)}
        if levels is None:
            ax.fill_between(grid, lower, upper, linewidth=0, **options)
        else:
            ax.bar(grid, upper - lower, 0.7, lower, **options)
    fit = next(iter(bands.values()))["fit"].to_numpy()
    # In grey, the line would be as dark as the inner band.
    edge = [withStroke(linewidth=3.6, foreground=canvas.paper(ax))]
    line = {"color": ORANGE, "linewidth": 2, "label": "fit", "zorder": 4, "path_effects": edge}
    if levels is None:
        ax.plot(grid, fit, **line)
    else:
        ax.hlines(fit, grid - 0.35, grid + 0.35, **line)
        x = x + canvas.jitter(len(x), 0.5)
        canvas.name_columns(ax, levels)
    if not (y % 1).any():
        canvas.whole_ticks(ax.yaxis)
    canvas.scatter(ax, x, y)
    ax.set_ylim(limits)
    canvas.label(ax, *names)
    canvas.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
