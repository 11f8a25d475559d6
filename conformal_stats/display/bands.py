"""Plots of a fit along one predictor, and of its means, contrasts and slopes."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE, plain
from conformal_stats.display.summary import number, percent
from conformal_stats.errors import ConformalError

# --------------------------------------------------------------------------------------------------
# Plots of a fit along one predictor: nested bands, sets of labels, or the levels of a grouping.

_BAR_WIDTH = 0.7
# Outlying points may stretch the axis to this many times the range of the rest.
_MOST_STRETCH = 3
_MOST_NAMED_LEVELS = 6
# With more lanes, the 1 of each would run into the 0 of the next.
_MOST_ROOMY_LANES = 3


class MeanBand(NamedTuple):
    """Confidence limits along a grid, with a column for each label if there are labels."""

    level: float
    lower: Floats
    upper: Floats


class LevelCurves(NamedTuple):
    """For each point, the code of its level among the `names`, and that level's own fit there."""

    names: list[str]
    codes: Ints
    fit: Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class Scene:
    """One panel: the points `x` and `y`, and the `fit` along a `grid`.

    `levels` name the places 0, 1, … of a factor, and are None for a numeric predictor. `sets` has
    each level's lower and upper ends or, for labels, whether its set holds each label.
    """

    x_name: str
    y_name: str
    grid: Any
    levels: list[Any] | None
    x: Any
    y: Floats
    fit: Floats
    sets: dict[float, Any] = field(default_factory=dict)
    mean_band: MeanBand | None = None
    curves: LevelCurves | None = None
    title: str | None = None
    caption: str | None = None


def draw_bands(scenes: Sequence[Scene], ax: Any) -> Any:
    """Draw the fit, the bands and the points of each scene, all on one scale."""
    axes = canvas.panels(ax, len(scenes), height=4.2, sharex=True, sharey=True)
    drawn = [part for each in scenes for part in (each.fit, *each.sets.values())]
    drawn += [each.mean_band[1:] for each in scenes if each.mean_band]
    y = np.concatenate([each.y for each in scenes])
    limits = canvas.finite_range(y, *drawn)
    bulk = canvas.finite_range(np.quantile(y, [0.02, 0.98]), *drawn)
    if np.ptp(limits) > _MOST_STRETCH * np.ptp(bulk):
        # A few huge responses would flatten the bands, so they are marked at the edge.
        limits = bulk
    for scene, panel in zip(scenes, axes, strict=True):
        is_beyond = (scene.y < limits[0]) | (scene.y > limits[1])
        if is_beyond.any():
            count = int(np.sum((y < limits[0]) | (y > limits[1])))
            look = {"color": "C3", "clip_on": False, "label": f"{count:,} off the scale"}
            panel.plot(scene.x[is_beyond], np.clip(scene.y[is_beyond], *limits), "x", **look)
        for level, colour in _shades(panel, list(scene.sets)).items():
            lower, upper = np.clip(scene.sets[level], *limits)
            _fill(panel, scene, lower, upper, color=colour, label=percent(level))
        if scene.mean_band is not None:
            _fill_mean(panel, scene, scene.mean_band, is_named=True)
        if len(scenes) <= _MOST_NAMED_LEVELS and scene.levels is None:
            for other in (each for each in scenes if each is not scene):
                panel.plot(other.grid, other.fit, "--", color=GREY, lw=1, label="other panels")
        _draw_line(panel, scene, scene.fit, "fit" if scene.curves is None else "population")
        if np.array_equal(y, np.round(y)) and np.ptp(y) > 1:
            canvas.whole_ticks(panel.yaxis)
        panel.set_ylim(limits)
        _draw_points(panel, scene, scene.y)
    return _finish(axes, scenes)


def draw_label_sets(scenes: Sequence[Scene], labels: tuple[Any, ...], ax: Any) -> Any:
    """Give each label a lane, which is shaded where the set of each level holds it."""
    height = max(4.2, 0.5 * len(labels))
    axes = canvas.panels(ax, len(scenes), height=height, sharex=True, sharey=True)
    for scene, panel in zip(scenes, axes, strict=True):
        _draw_lanes(panel, scene, labels)
    if len(labels) > 2:
        scenes = [replace(each, y_name=f"probability of each {each.y_name}") for each in scenes]
    return _finish(axes, scenes)


def _draw_lanes(ax: Any, scene: Scene, labels: tuple[Any, ...]) -> None:
    is_pair = len(labels) == 2
    lane = 0.16 if is_pair else 0.8
    for level, colour in _shades(ax, list(scene.sets)).items():
        for code in range(len(labels)):
            bottom = np.where(scene.sets[level][:, code] == 1, code - lane / 2, np.nan)
            name = f"in {percent(level)} set" if code == 0 else None
            _fill(ax, scene, bottom, bottom + lane, color=colour, label=name)

    def height(chances: Floats, code: int) -> Floats:
        # Among several, each lane runs from probability 0 at its bottom to 1 at its top.
        return chances[:, code] if is_pair else code + lane * (chances[:, code] - 0.5)

    for code in [-1] if is_pair else range(len(labels)):
        if scene.mean_band is not None:
            level, lower, upper = scene.mean_band
            band = MeanBand(level, height(lower, code), height(upper, code))
            _fill_mean(ax, scene, band, is_named=code <= 0)
        _draw_line(ax, scene, height(scene.fit, code), "probability" if code <= 0 else None)
    if is_pair:
        ticks = [plain(labels[0]), "0.25", "0.5", "0.75", plain(labels[1])]
        ax.set_yticks(np.linspace(0, 1, len(ticks)), ticks)
    else:
        _scale_lanes(ax, labels, lane)
    ax.set_ylim(-0.6 * lane, len(labels) - 1 + 0.6 * lane)
    # Along a factor, points are spread sideways too, and the two must not form a line.
    _draw_points(ax, scene, scene.y + canvas.jitter(len(scene.y), 0.8 * lane, step=np.sqrt(2)))


def _scale_lanes(ax: Any, labels: tuple[Any, ...], lane: float) -> None:
    """Give each lane its own scale of probabilities, with its label beside that."""
    codes = np.arange(len(labels))
    ax.set_yticks(codes, [plain(label) for label in labels])
    marks = ["0", "0.5", "1" if len(labels) <= _MOST_ROOMY_LANES else ""]
    heights = codes[:, None] + lane * np.array([-0.5, 0, 0.5])
    ax.yaxis.remove_overlapping_locs = False
    ax.set_yticks(heights.ravel(), marks * len(labels), minor=True)
    ax.tick_params(axis="y", which="major", length=0, pad=24)
    ax.tick_params(axis="y", which="minor", length=3, labelsize="x-small")


def _shades(ax: Any, levels: list[float]) -> dict[float, Floats]:
    """A colour for each level, from the widest and palest band inward."""
    depths = np.linspace(0.16, 0.55, len(levels))
    widest_first = sorted(levels, reverse=True)
    return {
        level: canvas.tint(ax, depth) for level, depth in zip(widest_first, depths, strict=True)
    }


def _fill(
    ax: Any, scene: Scene, lower: Floats, upper: Floats, width: float = _BAR_WIDTH, **look: Any
) -> None:
    if scene.levels is None:
        ax.fill_between(scene.grid, lower, upper, linewidth=0, **look)
    else:
        ax.bar(scene.grid, upper - lower, width, lower, **look)


def _fill_mean(ax: Any, scene: Scene, band: MeanBand, *, is_named: bool) -> None:
    name = f"{percent(band.level)} for the mean" if is_named else None
    look = {"color": ORANGE, "alpha": 0.5, "zorder": 2, "label": name}
    _fill(ax, scene, band.lower, band.upper, _BAR_WIDTH / 4, **look)


def _draw_line(ax: Any, scene: Scene, values: Floats, name: str | None) -> None:
    from matplotlib.patheffects import withStroke

    # In grey, a line without an edge would be as dark as the inner band.
    # A thick one would hide a narrow band for the mean.
    width = 2 if scene.mean_band is None else 1
    edge = withStroke(linewidth=1.8 * width, foreground=canvas.paper(ax))
    colour = ORANGE if scene.curves is None else canvas.ink(ax)
    look = {"color": colour, "linewidth": width, "label": name, "zorder": 4, "path_effects": [edge]}
    if scene.levels is None:
        ax.plot(scene.grid, values, **look)
    else:
        ax.hlines(values, scene.grid - _BAR_WIDTH / 2, scene.grid + _BAR_WIDTH / 2, **look)


def _draw_points(ax: Any, scene: Scene, heights: Floats) -> None:
    """Add the points, with the curves of their levels if they have those."""
    places = scene.x
    if scene.levels is not None:
        places = places + canvas.jitter(len(places), 0.5)
        canvas.name_columns(ax, scene.levels)
    if np.asarray(places).dtype.kind == "M":
        canvas.date_ticks(ax.xaxis)
    if scene.curves is None:
        canvas.scatter(ax, places, heights)
        return
    names, codes, fit = scene.curves
    opacity = 0.7 if len(heights) < 600 else 0.3
    # Many levels share the few colours, and each colour is drawn at once.
    for colour, own in members(codes % _MOST_NAMED_LEVELS):
        look = canvas.marker(colour) | {"alpha": opacity}
        name = plain(names[colour]) if len(names) <= _MOST_NAMED_LEVELS else None
        ax.scatter(places[own], heights[own], s=12, linewidths=0, zorder=3, label=name, **look)
        own = own[np.lexsort([scene.x[own], codes[own]])]
        starts = np.flatnonzero(np.diff(codes[own])) + 1
        x = np.insert(scene.x[own], starts, scene.x[own][starts])
        y = np.insert(fit[own], starts, np.nan)
        ax.plot(x, y, color=look["color"], linewidth=0.8, alpha=opacity)


def _finish(axes: Any, scenes: Sequence[Scene]) -> Any:
    """Add the names, the caption and one legend. Return the Axes, or an array if it has titles."""
    entries: dict[str, Any] = {}
    for scene, ax in zip(scenes, axes, strict=True):
        canvas.label(ax, scene.x_name, scene.y_name, scene.title)
        handles, names = ax.get_legend_handles_labels()
        entries |= dict(zip(names, handles, strict=True))
    first = scenes[0]
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    if first.title is None:
        if first.caption is not None:
            axes[0].set_title(_wrapped(first.caption, 80), fontsize="small")
        canvas.legend(axes[0], **place)
        return axes[0]
    corner = max(axes, key=lambda ax: (ax.get_position().x1, ax.get_position().y1))
    title = first.caption and _wrapped(first.caption, 22)
    contents = {"handles": list(entries.values()), "labels": list(entries)}
    canvas.legend(corner, title=title, title_fontsize="small", **contents, **place)
    return axes


def _wrapped(text: str, width: int) -> str:
    return plain(textwrap.fill(text, width, max_lines=4 + 80 // width, placeholder=" and others"))


# --------------------------------------------------------------------------------------------------
# Plots of the tables of means, contrasts and slopes.

# With this many values of a number, means are a curve with a band.
_VALUES_OF_A_CURVE = 13
_MOST_CURVES = 12
_MOST_CONTRASTS = 100


def _named(key: Any, names: Sequence[Any]) -> str:
    """A line of an index as text, such as "wool=A, M - L"."""
    parts = []
    for name, value in zip(names, key if len(names) > 1 else [key], strict=True):
        text = number(value) if isinstance(value, float) else str(value)
        parts.append(text if name in (None, "contrast", "variable", "label") else f"{name}={text}")
    return ", ".join(parts)


@canvas.plots_table("means")
def draw_means(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw means along the first variable, with a line for each value of the others."""
    index = table.index
    along = index.get_level_values(0)
    codes, keys = (np.zeros(len(index), np.intp), [None])
    if index.nlevels > 1:
        codes, keys = index.droplevel(0).factorize()
    if len(keys) > _MOST_CURVES:
        raise ConformalError(
            f"The plot would have {len(keys):,} lines, and the limit is {_MOST_CURVES}. "
            "Name the variable with the most values first."
        )
    (ax,) = canvas.panels(ax, height=4.2)
    places, values = along.factorize()
    is_number = along.dtype.kind in "iufM" and len(values) > 2
    if is_number:
        places = along.to_numpy()
    else:
        canvas.name_columns(ax, [_named(value, [None]) for value in values])
    if along.dtype.kind == "M" and is_number:
        canvas.date_ticks(ax.xaxis)
    # Rows that were predicted one by one have no order, and are not joined.
    is_joined = "fit" not in table and (is_number or len(keys) > 1)
    gap = np.diff(np.unique(places)).min() if len(values) > 1 else 1.0
    for code, own in members(codes):
        own = own[np.argsort(places[own], kind="stable")]
        estimate, lower, upper = table[["estimate", "lower", "upper"]].to_numpy()[own].T
        look = canvas.style(code)
        name = plain(_named(keys[code], index.names[1:])) if index.nlevels > 1 else None
        if is_joined and is_number and len(values) >= _VALUES_OF_A_CURVE:
            ax.fill_between(places[own], lower, upper, color=look["color"], alpha=0.2, linewidth=0)
            ax.plot(places[own], estimate, label=name, **look)
            continue
        x = places[own] + gap * ((code - (len(keys) - 1) / 2) * min(0.08, 0.5 / len(keys)))
        ax.vlines(x, lower, upper, color=look["color"])
        look |= canvas.marker(code) | ({} if is_joined else {"linestyle": ""})
        ax.plot(x, estimate, label=name, **look)
    ax.margins(x=0.03 if is_number else 0.5 / len(values))
    canvas.label(ax, along.name, table.attrs["quantity"], f"With {percent(level)} limits")
    if index.nlevels > 1:
        canvas.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


@canvas.plots_table("contrasts")
def draw_contrasts(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """Draw each line's estimate and limits, against the value that means no effect."""
    if len(table) > _MOST_CONTRASTS:
        raise ConformalError(
            f"The plot would have {len(table):,} lines, and the limit is {_MOST_CONTRASTS}. "
            "Name fewer values."
        )
    (ax,) = canvas.panels(ax, height=1.4 + 0.3 * len(table))
    heights = np.arange(len(table))
    ax.axvline(1 if table.attrs["kind"] == "ratios" else 0, color=GREY, linewidth=1)
    ax.hlines(heights, table["lower"], table["upper"], color=BLUE)
    ax.plot(table["estimate"].to_numpy(), heights, "o", color=BLUE)
    canvas.name_rows(ax, [_named(key, table.index.names) for key in table.index])
    canvas.label(ax, f"{table.attrs['quantity']}, with {percent(level)} limits")
    return ax


@canvas.plots_table("ratios")
def draw_ratios(table: pd.DataFrame, level: float, ax: Any) -> Any:
    """The same on a log scale, on which a ratio and its inverse lie equally far from 1."""
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

    ax = draw_contrasts(table, level, ax)
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    marks = (1, 2, 5) if high < 1000 * low else (1,)
    ax.xaxis.set_major_locator(MaxNLocator(6) if high < 6 * low else LogLocator(subs=marks))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.xaxis.set_minor_locator(NullLocator())
    return ax
