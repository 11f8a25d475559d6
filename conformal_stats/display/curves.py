"""Plots of predictive distributions: curves, envelopes, sets and survival."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.display import canvas
from conformal_stats.display.canvas import BLUE, GREY, ORANGE, plain
from conformal_stats.display.summary import percent
from conformal_stats.errors import ConformalError

_PV = "predictive curve, PV"
# A discrete set of more values is drawn as a line alone.
_MOST_DOTS = 80


@dataclass(frozen=True, eq=False)
class MarkedSet:
    """A set at some level, and which values of a grid it `holds`. Its ends may be NaN."""

    lower: float
    upper: float
    holds: Mask
    name: str = "set"


@dataclass(frozen=True, eq=False)
class Curve:
    """One distribution on a grid `y`.

    `envelope` holds Q⁻, Q and Q⁺. `labels` name the responses 0, 1, … of a categorical family.
    """

    y: Floats
    pv: Floats
    discrete: bool
    centre: float
    marked: MarkedSet | None = None
    envelope: tuple[Floats, Floats, Floats] | None = None
    response: str | None = None
    labels: tuple[Any, ...] | None = None

    @property
    def set(self) -> MarkedSet:
        assert self.marked is not None
        return self.marked


def _label_response_axis(ax: Any, curves: list[Curve]) -> None:
    responses = [curve.response for curve in curves if curve.response]
    canvas.label(ax, x=responses[0] if responses else "value")
    if curves[0].labels:
        canvas.name_columns(ax, list(curves[0].labels))
    elif all(curve.discrete for curve in curves):
        canvas.whole_ticks(ax.xaxis)


def _bar_width(curve: Curve) -> float:
    step = float(np.diff(curve.y).min()) if len(curve.y) > 1 else 1.0
    return 0.8 * step


def _set_name(curve: Curve, level: float) -> str:
    return f"{percent(level)} {curve.set.name}"


def _draw_pv(ax: Any, curve: Curve, level: float) -> None:
    inside = curve.set.holds
    name = _set_name(curve, level)
    if curve.discrete:
        look = {"width": _bar_width(curve), "edgecolor": BLUE, "linewidth": 0.8}
        ax.bar(curve.y[inside], curve.pv[inside], color=BLUE, label=name, **look)
        ax.bar(curve.y[~inside], curve.pv[~inside], color="none", **look)
    else:
        shade = canvas.tint(ax)
        ax.fill_between(curve.y, curve.pv, where=inside, color=shade, linewidth=0, label=name)
        ax.plot(curve.y, curve.pv, color=BLUE)
    alpha = 1 - level
    ax.axhline(alpha, color=ORANGE, linestyle="--", linewidth=1.1, label=f"α = {alpha:.4g}")
    ax.set_ylim(0, 1.05)
    canvas.label(ax, y=_PV)


def _draw_envelope(ax: Any, curve: Curve, level: float) -> None:
    if curve.envelope is None:
        raise ConformalError('Labels without an order have no envelope. Use kind="pv".')
    q_minus, q, q_plus = curve.envelope
    overhang = 0.5 if curve.discrete else 0.0
    left = max(curve.set.lower - overhang, curve.y[0])
    right = min(curve.set.upper + overhang, curve.y[-1])
    ax.axvspan(left, right, color=canvas.tint(ax, 0.15), linewidth=0, label=_set_name(curve, level))
    look = {"drawstyle": "steps-mid" if curve.discrete else "default", "linewidth": 1.2}
    ax.plot(curve.y, q_minus, "--", color=ORANGE, label="Q⁻", **look)
    ax.plot(curve.y, q, "-", color=canvas.ink(ax), label="Q", **look)
    ax.plot(curve.y, q_plus, "-.", color=BLUE, label="Q⁺", **look)
    ax.set_ylim(-0.02, 1.02)
    canvas.label(ax, y="predictive distribution")


PLOTS = {"pv": _draw_pv, "envelope": _draw_envelope}


def draw_rows(curves: list[Curve], titles: list[Any], kind: str, level: float, ax: Any) -> Any:
    """Draw one panel for each row's distribution."""
    axes = canvas.panels(ax, len(curves), sharey=True)
    for panel, curve, title in zip(axes, curves, titles, strict=True):
        PLOTS[kind](panel, curve, level)
        _label_response_axis(panel, [curve])
        if len(curves) > 1:
            canvas.label(panel, title=title if isinstance(title, str) else f"row {title}")
        if ax is None and not panel.get_subplotspec().is_first_col():
            panel.set_ylabel("")
    canvas.legend(axes[0])
    return axes if len(curves) > 1 else axes[0]


def draw_overlay(curves: dict[Any, Curve], ax: Any) -> Any:
    """Draw several named predictive curves in one panel."""
    (ax,) = canvas.panels(ax)
    for number, (name, curve) in enumerate(curves.items()):
        if curve.discrete:
            width = _bar_width(curve) / len(curves)
            centres = curve.y + (number - (len(curves) - 1) / 2) * width
            look = canvas.bars(number)
            ax.bar(centres, curve.pv, width, label=plain(name), linewidth=0.7, **look)
        else:
            ax.plot(curve.y, curve.pv, label=plain(name), **canvas.style(number))
    ax.set_ylim(0, 1.05)
    _label_response_axis(ax, list(curves.values()))
    canvas.label(ax, y=_PV)
    canvas.legend(ax)
    return ax


def draw_sets(curves: dict[Any, Curve], level: float, ax: Any) -> Any:
    """Stack the sets of several named distributions, with their medians."""
    (ax,) = canvas.panels(ax, height=1.3 + 0.45 * len(curves))
    medians = [curve.centre for curve in curves.values()]
    ends = [(curve.set.lower, curve.set.upper) for curve in curves.values()]
    labels = next(iter(curves.values())).labels or ()
    limits = canvas.finite_range(ends, medians, range(len(labels)))
    for height, curve in enumerate(curves.values()):
        _draw_set(ax, curve, height, limits)
    ax.plot(medians, range(len(curves)), "D", color="white", markeredgecolor="black")
    ax.set_xlim(limits)
    ax.grid(axis="x", color=GREY, alpha=0.2)
    canvas.name_rows(ax, list(curves))
    _label_response_axis(ax, list(curves.values()))
    canvas.label(ax, title=f"{percent(level)} sets, with their medians")
    return ax


def _draw_set(ax: Any, curve: Curve, height: int, limits: tuple[float, float]) -> None:
    """A horizontal line, with a dot for each discrete value and an arrow for an infinite end."""
    if curve.labels:
        held = curve.y[curve.set.holds]
        ax.plot(held, np.full(len(held), height), "o", color=BLUE, markersize=11)
        return
    lower, upper = np.clip([curve.set.lower, curve.set.upper], *limits)
    ax.plot([lower, upper], [height, height], color=BLUE, linewidth=1 if curve.discrete else 3)
    if curve.discrete and upper - lower < _MOST_DOTS:
        members = np.arange(np.ceil(lower), upper + 0.5)
        ax.plot(members, np.full(len(members), height), "o", color=BLUE, markersize=4)
    arrow = {"color": BLUE, "markersize": 8, "clip_on": False}
    if np.isinf(curve.set.lower):
        ax.plot(lower, height, "<", **arrow)
    if np.isinf(curve.set.upper):
        ax.plot(upper, height, ">", **arrow)


# --------------------------------------------------------------------------------------------------
# Survival curves.


def draw_survival(
    times: Floats,
    curves: list[tuple[Any, Floats]],
    response: str,
    levels: list[float],
    caption: str | None,
    ax: Any,
) -> Any:
    """Draw named curves. Each crosses the line of a level at its lower bound for that level."""
    ax = canvas.panels(ax)[0]
    for level in levels:
        ax.axhline(level, color=GREY, linewidth=0.5, alpha=0.6)
    for number, (name, chances) in enumerate(curves):
        ax.plot(times, chances, label=canvas.plain(name), **canvas.style(number))
    ax.set(xlim=(0, times[-1]), ylim=(0, 1.02))
    canvas.label(ax, response, "chance of no event yet", caption)
    canvas.legend(ax)
    return ax


def draw_against_kaplan_meier(
    curves: dict[str, tuple[Floats, Floats, Floats]], response: str, ax: Any
) -> Any:
    """A panel for each group of rows, with its times, its mean prediction and what was seen."""
    axes = canvas.panels(ax, len(curves), sharey=True)
    for panel, (name, (times, predicted, observed)) in zip(axes, curves.items(), strict=True):
        panel.step(times, observed, where="post", color=canvas.ink(panel), label="Kaplan–Meier")
        panel.plot(times, predicted, label="held-out prediction", **canvas.style(1))
        panel.set(xlim=(0, times[-1]), ylim=(0, 1.02))
        canvas.label(panel, response, title=name)
    canvas.label(axes[0], y="chance of no event yet")
    canvas.legend(axes[0])
    return axes
