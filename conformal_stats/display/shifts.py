"""Plots of two populations: a shifted fit, and treatment effects."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE, draw_filled, draw_pair
from conformal_stats.display.summary import percent

# --------------------------------------------------------------------------------------------------
# Plots of a shifted fit: its weights, and the sensitivity of its intervals to the radius.


def draw_weights(source: Floats, target: Floats | None, effective: float, ax: Any) -> Any:
    """Draw density ratios, which have mean 1 in the source, and how few rows carry them."""
    axes = canvas.panels(ax, 2)
    left, right = axes
    if target is None:
        draw_filled(left, _log_ratio(source), bins=30)
    else:
        samples = {"calibration rows": _log_ratio(source), "target rows": _log_ratio(target)}
        draw_pair(left, samples, least_span=0.5)
    canvas.label(left, "log₁₀ of the ratio w(x)", "share of rows", "Overlap")

    heaviest_first = np.sort(source)[::-1]
    carried = np.append(0, heaviest_first.cumsum() / (source.sum() or 1))
    counts = np.unique(np.linspace(0, len(source), 500).astype(int))
    right.plot(counts / len(source), carried[counts], color=BLUE, label="these weights")
    right.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1, label="equal weights")
    title = f"Effective size {effective:,.0f} of {len(source):,}"
    canvas.label(right, "share of calibration rows, heaviest first", "share of the weight", title)
    canvas.legend(right, loc="lower right")
    return axes


def _log_ratio(ratios: Floats) -> Floats:
    return np.log10(np.maximum(ratios, 1e-8))


@canvas.plots_table("sensitivity")
def draw_sensitivity(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw `width` and `unbounded` against the radius, which is the index, at any level."""
    axes = canvas.panels(ax, 2, height=3.4, sharex=True)
    left, right = axes
    left.plot(table.index, table["width"].replace(np.inf, np.nan), "o-", color=BLUE)
    canvas.label(left, "radius ρ", "median width")
    right.plot(table.index, table["unbounded"], "s-", color=ORANGE)
    right.set_ylim(-0.03, 1.03)
    canvas.label(right, "radius ρ", "share of unbounded sets")
    return axes


# --------------------------------------------------------------------------------------------------
# The plot of individual treatment effects.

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
