"""Survival curves."""

from typing import Any

from conformal_stats.arrays import Floats
from conformal_stats.display import canvas
from conformal_stats.display.canvas import GREY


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
