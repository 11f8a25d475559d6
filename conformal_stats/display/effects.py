"""The plot of individual treatment effects."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import thinned
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE
from conformal_stats.display.numbers import percent

_UNITS = 400


def draw_effects(effects: pd.DataFrame, response: str, level: float, ax: Any) -> Any:
    """Draw intervals from `lower` to `upper` in order of `fit`, darker if they exclude 0."""
    (ax,) = canvas.panels(ax)
    ordered = effects[["fit", "lower", "upper"]].dropna().sort_values("fit")
    ordered.index = pd.RangeIndex(1, len(ordered) + 1)
    shown = ordered.iloc[thinned(len(ordered), _UNITS)]
    limits = canvas.finite_range(shown, [0])

    def draw_intervals(units: pd.DataFrame, colour: Any, name: str) -> None:
        lower = np.clip(units["lower"].to_numpy(), *limits)
        upper = np.clip(units["upper"].to_numpy(), *limits)
        label = f"{percent(level)} interval {name}"
        ax.vlines(units.index, lower, upper, color=colour, label=label)

    excludes_zero = (shown["lower"] > 0) | (shown["upper"] < 0)
    draw_intervals(shown[~excludes_zero], canvas.tint(ax), "holds 0")
    draw_intervals(shown[excludes_zero], BLUE, "excludes 0")
    ax.plot(shown.index, shown["fit"], color=ORANGE, linewidth=2, label="estimate")
    ax.axhline(0, color=GREY, linewidth=1)
    ax.set_ylim(limits)
    canvas.label(ax, "units, in order of estimated effect", f"effect on {response}")
    canvas.legend(ax, loc="upper left")
    return ax
