"""Plots of a fit along one predictor: nested bands, or sets of labels."""

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.display import canvas
from conformal_stats.display.canvas import ORANGE, plain
from conformal_stats.display.summary import percent

_BAR_WIDTH = 0.7


# Outlying points may stretch the axis to this many times the range of the rest.
_MOST_STRETCH = 3


@dataclass(frozen=True, eq=False)
class Scene:
    """The points `x` and `y`, and the `grid` along which a fit is drawn.

    `levels` name the places 0, 1, … of a factor, and are None for a numeric predictor.
    """

    x_name: str
    y_name: str
    grid: Any
    levels: list[Any] | None
    x: Any
    y: Floats
    caption: str | None = None


def draw_bands(scene: Scene, fit: Floats, ends: dict[float, tuple[Floats, Floats]], ax: Any) -> Any:
    """Draw the fit, the lower and upper `ends` of each level's band, and the points."""
    (ax,) = canvas.panels(ax, height=4.2)
    limits = canvas.finite_range(scene.y, fit, *ends.values())
    bulk = canvas.finite_range(np.quantile(scene.y, [0.02, 0.98]), fit, *ends.values())
    if np.ptp(limits) > _MOST_STRETCH * np.ptp(bulk):
        # A few huge responses would flatten the bands, so they are marked at the edge.
        limits = bulk
        is_beyond = (scene.y < bulk[0]) | (scene.y > bulk[1])
        beyond = int(is_beyond.sum())
        edge = np.clip(scene.y[is_beyond], *bulk)
        ax.plot(
            scene.x[is_beyond],
            edge,
            "x",
            color="C3",
            clip_on=False,
            label=f"{beyond:,} off the scale",
        )
    for level, colour in _shades(ax, list(ends)).items():
        lower, upper = np.clip(ends[level], *limits)
        _fill(ax, scene, lower, upper, colour, percent(level))
    _draw_line(ax, scene, fit, "fit")
    if np.array_equal(scene.y, np.round(scene.y)):
        canvas.whole_ticks(ax.yaxis)
    ax.set_ylim(limits)
    return _finish(ax, scene, scene.y)


def draw_label_sets(
    scene: Scene, labels: tuple[Any, ...], chances: Floats, members: dict[float, Floats], ax: Any
) -> Any:
    """Give each label a lane, which is shaded where the set of each level holds it.

    `chances` and `members` go by place on the grid and by label.
    """
    is_pair = len(labels) == 2
    (ax,) = canvas.panels(ax, height=max(4.2, 0.5 * len(labels)))
    lane = 0.16 if is_pair else 0.8
    for level, colour in _shades(ax, list(members)).items():
        for code in range(len(labels)):
            bottom = np.where(members[level][:, code] == 1, code - lane / 2, np.nan)
            name = f"in {percent(level)} set" if code == 0 else None
            _fill(ax, scene, bottom, bottom + lane, colour, name)
    if is_pair:
        _draw_line(ax, scene, chances[:, 1], "probability")
        ticks = [plain(labels[0]), "0.25", "0.5", "0.75", plain(labels[1])]
        ax.set_yticks(np.linspace(0, 1, len(ticks)), ticks)
    else:
        # Each lane runs from probability 0 at its bottom to 1 at its top.
        for code in range(len(labels)):
            name = "probability" if code == 0 else None
            _draw_line(ax, scene, code + lane * (chances[:, code] - 0.5), name)
        ax.set_yticks(range(len(labels)), [plain(label) for label in labels])
    ax.set_ylim(-0.6 * lane, len(labels) - 1 + 0.6 * lane)
    # Along a factor, points are spread sideways too, and the two must not form a line.
    offsets = canvas.jitter(len(scene.y), 0.8 * lane, step=np.sqrt(2))
    return _finish(ax, scene, scene.y + offsets)


def _shades(ax: Any, levels: list[float]) -> dict[float, Floats]:
    """A colour for each level, from the widest and palest band inward."""
    depths = np.linspace(0.16, 0.55, len(levels))
    widest_first = sorted(levels, reverse=True)
    return {
        level: canvas.tint(ax, depth) for level, depth in zip(widest_first, depths, strict=True)
    }


def _fill(ax: Any, scene: Scene, lower: Floats, upper: Floats, colour: Any, name: Any) -> None:
    if scene.levels is None:
        ax.fill_between(scene.grid, lower, upper, linewidth=0, color=colour, label=name)
    else:
        ax.bar(scene.grid, upper - lower, _BAR_WIDTH, lower, color=colour, label=name)


def _draw_line(ax: Any, scene: Scene, values: Floats, name: str | None) -> None:
    from matplotlib.patheffects import withStroke

    # In grey, a line without an edge would be as dark as the inner band.
    edge = withStroke(linewidth=3.6, foreground=canvas.paper(ax))
    look = {"color": ORANGE, "linewidth": 2, "label": name, "zorder": 4, "path_effects": [edge]}
    if scene.levels is None:
        ax.plot(scene.grid, values, **look)
    else:
        ax.hlines(values, scene.grid - _BAR_WIDTH / 2, scene.grid + _BAR_WIDTH / 2, **look)


def _finish(ax: Any, scene: Scene, heights: Floats) -> Any:
    """Add the points, the names, the caption and the legend."""
    places = scene.x
    if scene.levels is not None:
        places = places + canvas.jitter(len(places), 0.5)
        canvas.name_columns(ax, scene.levels)
    canvas.scatter(ax, places, heights)
    if np.asarray(places).dtype.kind == "M":
        canvas.date_ticks(ax.xaxis)
    canvas.label(ax, scene.x_name, scene.y_name)
    if scene.caption is not None:
        lines = textwrap.fill(scene.caption, 80, max_lines=4, placeholder=" and others")
        ax.set_title(plain(lines), fontsize="small")
    canvas.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
