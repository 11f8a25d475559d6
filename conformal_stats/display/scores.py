"""The plot of a fit's held-out scores."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE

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
