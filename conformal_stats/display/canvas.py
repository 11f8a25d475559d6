"""Axes, colours and labels that all plots share. Global style is left alone."""

import math
from typing import Any

import numpy as np

from conformal_stats.errors import ConformalError

BLUE, ORANGE, GREY, PALE = "#1f5a96", "#d9791f", "#707070", "#c9daec"
_COLOURS = (BLUE, ORANGE, "#2f7f5f", "#8e4585", "#b03a3a", "#7a6a20")
_DASHES = ("-", "--", "-.", ":", (0, (7, 1.5, 1, 1.5, 1, 1.5)), (0, (1, 3)))
_MARKERS = "osD^vP"


def style(number: int) -> dict[str, Any]:
    """Styles that differ in dashes as well as colour, for greyscale."""
    return {"color": _COLOURS[number % 6], "linestyle": _DASHES[number % 6]}


def marker(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number % 6], "marker": _MARKERS[number % 6]}


def bars(number: int) -> dict[str, Any]:
    colour, hatch = _COLOURS[number % 6], ("", "////", "....", "xxxx")[number % 4]
    return {"color": "white" if hatch else colour, "edgecolor": colour, "hatch": hatch}


def plain(text: object) -> str:
    """A user's text, safe from mathtext and from the legend's rule on leading underscores."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def panels(ax: Any, count: int = 1, height: float = 3.8, **options: Any) -> Any:
    """Return a flat array of `count` Axes: the caller's, or those of a new figure."""
    if ax is not None:
        axes = np.atleast_1d(np.asarray(ax, dtype=object)).ravel()
        if len(axes) < count:
            raise ConformalError(f"This plot has {count} panels, so `ax` must hold {count} Axes.")
        return axes[:count]
    import matplotlib.pyplot as plt

    columns = count if count <= 3 else 2 if count == 4 else 3
    rows = math.ceil(count / columns)
    size = (6.4 if count == 1 else min(4.6 * columns, 10.5), height if rows == 1 else 2.8 * rows)
    grid = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **options)
    axes = grid[1].ravel()
    for spare in axes[count:]:
        spare.remove()
    for each in axes[:count]:
        each.spines[["top", "right"]].set_visible(False)
    return axes[:count]


def label(ax: Any, x: object = None, y: object = None, title: object = None) -> None:
    for setter, text in ((ax.set_xlabel, x), (ax.set_ylabel, y)):
        if text is not None:
            setter(plain(text))
    if title is not None:
        ax.set_title(plain(title), fontsize="medium")


def legend(ax: Any, **options: Any) -> None:
    ax.legend(**{"fontsize": "small", "framealpha": 0.85, "edgecolor": "none"} | options)


def whole_ticks(axis: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def name_rows(ax: Any, names: list[Any]) -> None:
    """Label one horizontal line per name, with the first on top."""
    ax.set_yticks(range(len(names)), [plain(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)


def finite_range(*arrays: Any, margin: float = 0.06) -> tuple[float, float]:
    """A range that holds all finite values, with room to spare."""
    values = np.concatenate([np.ravel(array) for array in arrays]).astype(float)
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    room = margin * (high - low) or 0.5
    return low - room, high + room
