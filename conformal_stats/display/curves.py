"""Plots of predictive distributions: curves, envelopes and sets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE, PALE, plain
from conformal_stats.display.summary import percent

_PV = "predictive curve, PV"


@dataclass(frozen=True, eq=False)
class Curve:
    """One distribution on a grid, with its set at some level. `labels` name a binary 0 and 1."""

    y: Floats
    pv: Floats
    discrete: bool
    lower: float
    upper: float
    centre: float
    envelope: tuple[Floats, Floats, Floats] | None = None
    response: str | None = None
    labels: tuple[Any, Any] | None = None


def _response_axis(ax: Any, curves: list[Curve]) -> None:
    canvas.label(ax, x=next((curve.response for curve in curves if curve.response), "value"))
    if curves[0].labels:
        ax.set_xticks([0, 1], [plain(label) for label in curves[0].labels])
    elif all(curve.discrete for curve in curves):
        canvas.whole_ticks(ax.xaxis)


def _bar_width(curve: Curve) -> float:
    return 0.8 * float(np.diff(curve.y).min()) if len(curve.y) > 1 else 0.8


def _set_name(curve: Curve, level: float) -> str:
    """For two labels, `predict` gives another set by default."""
    return f"{percent(level)} {'equal-tailed set' if curve.labels else 'set'}"


def _draw_pv(ax: Any, curve: Curve, level: float) -> None:
    inside, name = (curve.y >= curve.lower) & (curve.y <= curve.upper), _set_name(curve, level)
    if curve.discrete:
        options = {"width": _bar_width(curve), "edgecolor": BLUE, "linewidth": 0.8}
        ax.bar(curve.y[inside], curve.pv[inside], color=BLUE, label=name, **options)
        ax.bar(curve.y[~inside], curve.pv[~inside], color="white", **options)
    else:
        ax.fill_between(curve.y, curve.pv, where=inside, color=PALE, linewidth=0, label=name)
        ax.plot(curve.y, curve.pv, color=BLUE)
    ax.axhline(1 - level, color=ORANGE, linestyle="--", linewidth=1.1, label=f"α = {1 - level:.4g}")
    ax.set_ylim(0, 1.05)
    canvas.label(ax, y=_PV)


def _draw_envelope(ax: Any, curve: Curve, level: float) -> None:
    assert curve.envelope is not None
    steps = "steps-mid" if curve.discrete else "default"
    half = 0.5 * curve.discrete
    ends = np.clip([curve.lower - half, curve.upper + half], curve.y[0], curve.y[-1])
    ax.axvspan(*ends, color=PALE, alpha=0.6, linewidth=0, label=_set_name(curve, level))
    styles = (("Q⁻", ORANGE, "--"), ("Q", "black", "-"), ("Q⁺", BLUE, "-."))
    for values, (name, colour, dashes) in zip(curve.envelope, styles, strict=True):
        ax.plot(curve.y, values, dashes, color=colour, drawstyle=steps, linewidth=1.2, label=name)
    ax.set_ylim(-0.02, 1.02)
    canvas.label(ax, y="predictive distribution")


KINDS = {"pv": _draw_pv, "envelope": _draw_envelope}


def draw_rows(curves: list[Curve], titles: list[Any], kind: str, level: float, ax: Any) -> Any:
    axes = canvas.panels(ax, len(curves), sharey=True)
    for each, curve, title in zip(axes, curves, titles, strict=True):
        KINDS[kind](each, curve, level)
        _response_axis(each, [curve])
        if len(curves) > 1:
            canvas.label(each, title=title if isinstance(title, str) else f"row {title}")
            if ax is None and not each.get_subplotspec().is_first_col():
                each.set_ylabel("")
    canvas.legend(axes[0])
    return axes if len(curves) > 1 else axes[0]


def draw_overlay(curves: dict[Any, Curve], ax: Any) -> Any:
    (ax,) = canvas.panels(ax)
    for number, (name, curve) in enumerate(curves.items()):
        if curve.discrete:
            width = _bar_width(curve) / len(curves)
            at = curve.y + (number - (len(curves) - 1) / 2) * width
            ax.bar(at, curve.pv, width, label=plain(name), linewidth=0.7, **canvas.bars(number))
        else:
            ax.plot(curve.y, curve.pv, label=plain(name), **canvas.style(number))
    ax.set_ylim(0, 1.05)
    _response_axis(ax, list(curves.values()))
    canvas.label(ax, y=_PV)
    canvas.legend(ax)
    return ax


def draw_sets(curves: dict[Any, Curve], level: float, ax: Any) -> Any:
    (ax,) = canvas.panels(ax, height=1.3 + 0.45 * len(curves))
    ends = np.array([(curve.lower, curve.upper, curve.centre) for curve in curves.values()])
    limits = canvas.finite_range(ends)
    for height, curve in enumerate(curves.values()):
        lower, upper = np.clip([curve.lower, curve.upper], *limits)
        ax.plot([lower, upper], [height] * 2, color=BLUE, linewidth=1 if curve.discrete else 3)
        if curve.discrete and upper - lower < 80:
            members = np.arange(np.ceil(lower), upper + 0.5)
            ax.plot(members, np.full(len(members), height), "o", color=BLUE, markersize=4)
        for end, shown, arrow in ((curve.lower, lower, "<"), (curve.upper, upper, ">")):
            if np.isinf(end):
                ax.plot(shown, height, arrow, color=BLUE, markersize=8, clip_on=False)
    ax.plot(ends[:, 2], range(len(ends)), "D", color="white", markeredgecolor="black")
    ax.set_xlim(limits)
    ax.grid(axis="x", color=GREY, alpha=0.2)
    canvas.name_rows(ax, list(curves))
    _response_axis(ax, list(curves.values()))
    canvas.label(ax, title=f"{percent(level)} sets, with their medians")
    return ax
