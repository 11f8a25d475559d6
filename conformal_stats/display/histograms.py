"""Histograms of shares, for one sample or for two that are compared."""

from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, ORANGE


def _shares(values: Floats) -> Floats:
    return np.full(len(values), 1 / len(values))


def draw_filled(ax: Any, values: Floats, bins: Any, name: str | None = None) -> None:
    """One sample, as a shaded histogram."""
    look = {"color": canvas.tint(ax), "edgecolor": BLUE, "linewidth": 0.8}
    ax.hist(values, bins, weights=_shares(values), histtype="stepfilled", label=name, **look)


def draw_pair(ax: Any, samples: dict[str, Floats], least_span: float) -> None:
    """Two named samples on the same bins: the first shaded, and the second outlined."""
    (first_name, first), (second_name, second) = samples.items()
    bulk = [np.quantile(values, (0.002, 0.998)) for values in (first, second)]
    low, high = canvas.finite_range(*bulk)
    middle = (low + high) / 2
    reach = max(high - low, least_span) / 2
    count = int(np.clip(2.5 * np.sqrt(min(len(first), len(second))), 14, 40))
    # An odd number of bins puts the middle inside one.
    count += 1 - count % 2
    bins = np.linspace(middle - reach, middle + reach, count + 1)

    draw_filled(ax, first.clip(bins[0], bins[-1]), bins, first_name)
    outline = {"color": ORANGE, "histtype": "step", "linewidth": 2}
    second = second.clip(bins[0], bins[-1])
    ax.hist(second, bins, weights=_shares(second), label=second_name, **outline)
    # Leave room for the legend.
    ax.set_ylim(0, 1.25 * ax.get_ylim()[1])
    canvas.legend(ax, loc="upper left")
