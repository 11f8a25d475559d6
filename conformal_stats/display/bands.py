"""Plots of many intervals at once: bands along a predictor, and individual effects."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE, PALE, plain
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
    from matplotlib.colors import to_rgb
    from matplotlib.patheffects import withStroke

    (ax,) = canvas.panels(ax, height=4.2)
    x, y = points
    limits = canvas.finite_range(y, *(band[["lower", "upper"]] for band in bands.values()))
    depths = np.linspace(0.16, 0.55, len(bands))
    for depth, level in zip(depths, sorted(bands, reverse=True), strict=True):
        lower, upper = (bands[level][end].clip(*limits).to_numpy() for end in ("lower", "upper"))
        options = {"color": 1 - depth * (1 - np.array(to_rgb(BLUE))), "label": percent(level)}
        if levels is None:
            ax.fill_between(grid, lower, upper, linewidth=0, **options)
        else:
            ax.bar(grid, upper - lower, 0.7, lower, **options)
    fit = next(iter(bands.values()))["fit"].to_numpy()
    # In grey, the line would be as dark as the inner band.
    edge = [withStroke(linewidth=3.6, foreground="white")]
    line = {"color": ORANGE, "linewidth": 2, "label": "fit", "zorder": 4, "path_effects": edge}
    if levels is None:
        ax.plot(grid, fit, **line)
    else:
        ax.hlines(fit, grid - 0.35, grid + 0.35, **line)
        # The golden ratio spreads points evenly, and needs no random numbers.
        x = x + 0.5 * (np.arange(len(x)) * 0.618034 % 1 - 0.5)
        slant = {"rotation": 45, "ha": "right"} if sum(len(str(v)) for v in levels) > 60 else {}
        ax.set_xticks(grid, [plain(level) for level in levels], **slant)
    if not (y % 1).any():
        canvas.whole_ticks(ax.yaxis)
    ax.scatter(x, y, s=9, color="black", alpha=0.55 if len(y) < 600 else 0.2, lw=0, zorder=3)
    ax.set_ylim(limits)
    canvas.label(ax, *names)
    canvas.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def draw_effects(effects: pd.DataFrame, response: str, level: float, ax: Any) -> Any:
    (ax,) = canvas.panels(ax)
    ordered = effects.dropna().sort_values("fit")
    rank = np.arange(len(ordered))[:: max(len(ordered) // 300, 1)]
    fit, lower, upper = (ordered[name].to_numpy()[rank] for name in ("fit", "lower", "upper"))
    limits = canvas.finite_range(fit, lower, upper, [0])
    clear = (lower > 0) | (upper < 0)
    for chosen, colour, name in ((~clear, PALE, "holds 0"), (clear, BLUE, "excludes 0")):
        ends = (np.clip(end[chosen], *limits) for end in (lower, upper))
        ax.vlines(rank[chosen] + 1, *ends, color=colour, label=f"{percent(level)} interval {name}")
    ax.plot(rank + 1, fit, color=ORANGE, linewidth=2, label="estimate")
    ax.axhline(0, color=GREY, linewidth=1)
    ax.set_ylim(limits)
    canvas.label(ax, "units, in order of estimated effect", f"effect on {response}")
    canvas.legend(ax, loc="upper left")
    return ax
