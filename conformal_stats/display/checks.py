"""Plots of where intervals hold and fail: held-out scores, the audit, and homeostasis."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE, draw_filled, draw_pair
from conformal_stats.display.summary import percent

# --------------------------------------------------------------------------------------------------
# The plot of a fit's held-out scores.

_POINTS = 5000


def draw_scores(
    fits: Floats,
    scores: Floats,
    bins: pd.DataFrame,
    level: float,
    response: str,
    labels: tuple[Any, ...] | None,
    calibration: dict[Any, pd.DataFrame],
    ax: Any,
) -> Any:
    """Draw scores against `fits` and against the normal law, and the coverage in some `bins`.

    If there are `labels`, the fits are their codes. Any `calibration` takes the normal law's place.
    """
    axes = canvas.panels(ax, 3, height=3.4)
    left, middle, right = axes
    shown = thinned(len(scores), _POINTS)
    places = fits[shown]
    if labels is not None:
        places = places + canvas.jitter(len(places), 0.5)
    canvas.scatter(left, places, scores[shown])
    left.axhline(np.median(scores), color=ORANGE, linewidth=1.5, zorder=4)
    canvas.label(left, f"fitted {response}", "held-out score", "Is the spread even?")

    if calibration:
        _draw_calibration(middle, calibration)
    else:
        _draw_against_normal(middle, scores)

    coverage = bins["coverage"].to_numpy()
    reach = [coverage - bins["coverage_lower"], bins["coverage_upper"] - coverage]
    right.errorbar(bins["fit"].to_numpy(), coverage, yerr=np.array(reach), fmt="o", color=BLUE)
    canvas.mark_level(right.axhline, level)
    canvas.label(right, f"fitted {response}", "coverage", "Is coverage even?")
    canvas.legend(right)
    if labels is not None:
        canvas.name_columns(left, list(labels))
        canvas.name_columns(right, list(labels))
    return axes


def _draw_calibration(ax: Any, calibration: dict[Any, pd.DataFrame]) -> None:
    """For each label, the share of the rows that have it, in bins of its held-out probability."""
    for label, bins in calibration.items():
        shares = bins["coverage"].to_numpy()
        reach = np.array([shares - bins["coverage_lower"], bins["coverage_upper"] - shares])
        style = {"fmt": "o-", "markersize": 4, "elinewidth": 0.6, "label": canvas.plain(label)}
        ax.errorbar(bins["chance"].to_numpy(), shares, yerr=reach, **style)
    ax.axline((0, 0), (0.01, 0.01), linestyle="--", color=GREY, linewidth=1)
    canvas.label(ax, "held-out probability", "observed share", "Are the probabilities right?")
    canvas.legend(ax)


def _draw_against_normal(ax: Any, scores: Floats) -> None:
    from scipy.special import ndtri

    count = len(scores)
    # Every rank is kept in the tails, and fewer toward the middle.
    from_an_end = np.geomspace(1, (count + 1) / 2, _POINTS // 2).astype(np.intp) - 1
    ranks = np.union1d(from_an_end, count - 1 - from_an_end)
    normal = ndtri((ranks + 0.5) / count)
    canvas.scatter(ax, normal, np.sort(scores)[ranks])
    # The line goes through the quartiles, as R's qqline does.
    low, high = np.quantile(scores, [0.25, 0.75])
    ends = normal[[0, -1]]
    line = (low + high) / 2 + ends * (high - low) / (2 * ndtri(0.75))
    ax.plot(ends, line, "--", color=GREY, linewidth=1)
    canvas.label(ax, "normal quantile", "held-out score", "Are they normal?")


# --------------------------------------------------------------------------------------------------
# The plot of an audit.

_MOST_LINES = 15
_LONGEST_NAME = 44


@canvas.plots_table("audit")
def draw_audit(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw the least covered part of each variable, beside the evidence of its test."""
    shown = table.iloc[:_MOST_LINES]
    axes = canvas.panels(ax, 2, height=1.6 + 0.3 * len(shown), sharey=True)
    left, right = axes
    places = np.arange(len(shown))
    coverage = shown["coverage"].to_numpy(float)
    reach = np.array([coverage - shown["coverage_lower"], shown["coverage_upper"] - coverage])
    pvalues = shown["pvalue"].to_numpy(float).clip(1e-4)
    is_uneven = shown["uneven"].to_numpy(bool)
    for chosen, name, look in ((~is_uneven, None, 0), (is_uneven, "uneven", 1)):
        if chosen.any():
            style = canvas.marker(look) | {"linestyle": "none"}
            left.errorbar(coverage[chosen], places[chosen], xerr=reach[:, chosen], **style)
            right.plot(pvalues[chosen], places[chosen], label=name, **style)
    canvas.mark_level(left.axvline, level)
    left.locator_params(axis="x", nbins=5)
    canvas.label(left, "coverage, with 95% limits", title="The least covered part")
    right.axvline(0.05, color=GREY, linestyle=":", linewidth=1, label="5%")
    right.set(xscale="log", xlim=(4e-5, 2))
    right.set_xticks([1e-4, 0.001, 0.01, 0.1, 1], ["≤ 0.0001", "0.001", "0.01", "0.1", "1"])
    right.minorticks_off()
    canvas.label(right, "adjusted p-value", title="Do the scores depend on it?")
    names = [f"{name}: {where}" for name, where in shown["where"].items()]
    canvas.name_rows(axes, [_shortened(name) for name in names])
    canvas.legend(left, loc="lower left")
    canvas.legend(right, loc="lower left")
    return axes


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


# --------------------------------------------------------------------------------------------------
# The plot of homeostasis: whether shifts cancel the bias, and what that does to coverage.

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
    draw_pair(left, samples, least_span=noise)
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
    draw_filled(panel, np.minimum(chances, 1), bins)
    _mark_coverage(panel.axvline, chances.mean(), level)
    canvas.label(panel, "chance of coverage", "share of new rows")
    canvas.legend(panel, loc="upper left")
    return axes


def _mark_coverage(draw_line: Any, expected: float, level: float) -> None:
    canvas.mark_level(draw_line, level)
    draw_line(expected, color=ORANGE, linewidth=2, label=f"expected, {percent(expected, 3)}")
