"""What all plots share: axes, colours, labels, histograms, and tables that draw themselves.

Global style is left alone.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.display.summary import latex_table, markdown_table, percent, row_name
from conformal_stats.errors import ConformalError
from conformal_stats.storage import FORMAT, KINDS, restore
from conformal_stats.storage.packing import pack_frame, unpack_frame

TablePlot = Callable[[pd.DataFrame, float, Any], Any]
# How each kind of `PlottedTable` is drawn, given the table, its level and `ax`.
TABLE_PLOTS: dict[str, TablePlot] = {}


def plots_table(kind: str) -> Callable[[TablePlot], TablePlot]:
    """Make a function the plot of one kind of `PlottedTable`."""
    return lambda draw: TABLE_PLOTS.setdefault(kind, draw)


# --------------------------------------------------------------------------------------------------
# Axes, colours and labels that all plots share. Global style is left alone.

BLUE = "#2a69ac"
ORANGE = "#d9791f"
GREY = "#808080"

_COLOURS = (BLUE, ORANGE, "#2f7f5f", "#8e4585", "#b03a3a", "#7a6a20")
_DASHES = ("-", "--", "-.", ":", (0, (7, 1.5, 1, 1.5, 1, 1.5)), (0, (1, 3)))
_MARKERS = "osD^vP"
_HATCHES = ("", "////", "....", "xxxx")
_GOLDEN_RATIO = 0.618034


def ink(ax: Any) -> Any:
    """The colour of the Axes' text, which shows on its background in any style."""
    return ax.xaxis.label.get_color()


def paper(ax: Any) -> str:
    """The opposite of `ink`: white in a light style, and black in a dark one."""
    from matplotlib.colors import to_rgb

    return "black" if np.mean(to_rgb(ink(ax))) > 0.5 else "white"


def tint(ax: Any, depth: float = 0.25) -> Floats:
    """A colour between the paper, at depth 0, and blue, at 1."""
    from matplotlib.colors import to_rgb

    background = np.array(to_rgb(paper(ax)))
    if not background.any():
        # A faint colour is harder to see on black than on white.
        depth = math.sqrt(depth)
    return (1 - depth) * background + depth * np.array(to_rgb(BLUE))


def _nth(choices: Any, number: int) -> Any:
    return choices[number % len(choices)]


def style(number: int) -> dict[str, Any]:
    """The look of the n-th line. Lines differ in dashes as well as colour, for greyscale."""
    return {"color": _nth(_COLOURS, number), "linestyle": _nth(_DASHES, number)}


def marker(number: int) -> dict[str, Any]:
    """The look of the n-th set of points."""
    return {"color": _nth(_COLOURS, number), "marker": _nth(_MARKERS, number)}


def bars(number: int) -> dict[str, Any]:
    """The look of the n-th set of bars."""
    colour = _nth(_COLOURS, number)
    hatch = _nth(_HATCHES, number)
    return {"color": "none" if hatch else colour, "edgecolor": colour, "hatch": hatch}


def plain(text: object) -> str:
    """A user's text, safe from mathtext and from the legend's rule on leading underscores."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def panels(ax: Any, count: int = 1, height: float = 3.8, **options: Any) -> Any:
    """A flat array of `count` Axes: the caller's, or those of a new figure."""
    if ax is None:
        return _new_panels(count, height, options)
    axes = np.atleast_1d(np.asarray(ax, dtype=object)).ravel()
    if len(axes) < count:
        raise ConformalError(f"This plot has {count} panels, so `ax` must hold {count} Axes.")
    return axes[:count]


def _new_panels(count: int, height: float, options: dict[str, Any]) -> Any:
    import matplotlib.pyplot as plt

    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    width = 6.4 if count == 1 else min(4.6 * columns, 10.5)
    if rows > 1:
        height = 2.8 * rows
    _, grid = plt.subplots(
        rows, columns, figsize=(width, height), layout="constrained", squeeze=False, **options
    )
    axes = grid.ravel()
    for spare in axes[count:]:
        spare.remove()
    for each in axes[:count]:
        each.spines[["top", "right"]].set_visible(False)
    return axes[:count]


def label(ax: Any, x: object = None, y: object = None, title: object = None) -> None:
    """Name the axes and the panel, where a text is given."""
    if x is not None:
        ax.set_xlabel(plain(x))
    if y is not None:
        ax.set_ylabel(plain(y))
    if title is not None:
        ax.set_title(plain(title), fontsize="medium")


def legend(ax: Any, **options: Any) -> None:
    ax.legend(fontsize="small", framealpha=0.85, edgecolor="none", **options)


def mark_level(draw_line: Any, level: float) -> None:
    """Mark the level, with `ax.axhline` or `ax.axvline`."""
    draw_line(level, color=GREY, linestyle="--", linewidth=1, label=f"level, {percent(level)}")


def scatter(ax: Any, x: Any, y: Floats) -> None:
    """Draw rows of data, more faintly where they are many."""
    opacity = 0.55 if len(y) < 600 else 0.2
    ax.scatter(x, y, s=9, color=ink(ax), alpha=opacity, linewidths=0, zorder=3)


def jitter(count: int, width: float, step: float = _GOLDEN_RATIO) -> Floats:
    """Offsets that spread points evenly over a width, with no random numbers."""
    return width * (np.arange(count) * step % 1 - 0.5)


def labelled_bars(ax: Any, heights: Floats, values: Floats, thickness: float, **look: Any) -> None:
    """Horizontal bars with their values. One that is not finite shows as text alone."""
    lengths = np.where(np.isfinite(values), values, 0)
    drawn = ax.barh(heights, lengths, thickness, **look)
    ax.bar_label(drawn, [f"{value:.4g}" for value in values], padding=3, fontsize="small")
    ax.margins(x=0.18)


def whole_ticks(axis: Any) -> None:
    """Put ticks at whole numbers only."""
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def date_ticks(axis: Any) -> None:
    """Label dates briefly, so that they do not run into each other."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    locator = AutoDateLocator(minticks=3, maxticks=8)
    axis.set_major_locator(locator)
    axis.set_major_formatter(ConciseDateFormatter(locator))


def name_rows(axes: Any, names: list[Any]) -> None:
    """Label one horizontal line per name, with the first on top, in one panel or in several."""
    for ax in np.ravel(axes):
        ax.set_yticks(range(len(names)), [plain(name) for name in names])
        ax.set_ylim(len(names) - 0.4, -0.6)


def name_columns(ax: Any, names: list[Any]) -> None:
    """Label the positions 0, 1, … of the horizontal axis, slanted if the names are long."""
    texts = [plain(name) for name in names]
    slant = {"rotation": 45, "ha": "right"} if sum(map(len, texts)) > 60 else {}
    ax.set_xticks(range(len(texts)), texts, **slant)


def finite_range(*arrays: Any, margin: float = 0.06) -> tuple[float, float]:
    """A range that holds all finite values, with room to spare."""
    values = np.concatenate([np.ravel(array) for array in arrays]).astype(float)
    values = values[np.isfinite(values)]
    if len(values) == 0:
        return -0.5, 0.5
    room = margin * np.ptp(values) or 0.5
    return values.min() - room, values.max() + room


# --------------------------------------------------------------------------------------------------
# Histograms of shares, for one sample or for two that are compared.


def _shares(values: Floats) -> Floats:
    return np.full(len(values), 1 / len(values))


def draw_filled(ax: Any, values: Floats, bins: Any, name: str | None = None) -> None:
    """One sample, as a shaded histogram."""
    look = {"color": tint(ax), "edgecolor": BLUE, "linewidth": 0.8}
    ax.hist(values, bins, weights=_shares(values), histtype="stepfilled", label=name, **look)


def draw_pair(ax: Any, samples: dict[str, Floats], least_span: float) -> None:
    """Two named samples on the same bins: the first shaded, and the second outlined."""
    (first_name, first), (second_name, second) = samples.items()
    bulk = [np.quantile(values, (0.002, 0.998)) for values in (first, second)]
    low, high = finite_range(*bulk)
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
    legend(ax, loc="upper left")


# --------------------------------------------------------------------------------------------------
# DataFrames that know how to draw themselves.


class PlottedTable(pd.DataFrame):
    """A DataFrame with a plot of its own. Whatever is derived from it is a plain one.

    Examples
    --------
    >>> data = cs.designs.linear.draw(200, seed=1)
    >>> len(cs.compare({"z": cs.conformal("y ~ z", data)}).plot())
    3
    """

    def plot(self, ax: Any = None) -> Any:
        """Draw the table.

        Parameters
        ----------
        ax : Axes or array of Axes, optional
            As many as the plot has panels: one for means, contrasts and slopes.

        Returns
        -------
        Axes or array of Axes

        Examples
        --------
        >>> data = cs.designs.linear.draw(500, seed=1)
        >>> shifted = cs.conformal("y ~ z", data, method="split", seed=1).under_shift()
        >>> shifted.sensitivity(data).plot()[0].get_ylabel()
        'median width'
        """
        try:
            return TABLE_PLOTS[self.attrs["kind"]](self, self.attrs["level"], ax)
        except KeyError as error:
            raise ConformalError(
                f"The table has lost a column that its plot needs, {error}. Make it again."
            ) from error

    def to_latex(self, *args: Any, **options: Any) -> Any:
        r"""Write a ``tabular``, as a summary does. With any argument, this is pandas' method.

        Returns
        -------
        str

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(200, seed=1))
        >>> r"std\_error" in fit.slopes().to_latex()
        True
        """
        if args or options:
            return super().to_latex(*args, **options)
        return latex_table(self._with_flat_index())

    def to_markdown(self, *args: Any, **options: Any) -> Any:
        """Write Markdown, as a summary does. With any argument, this is pandas' method.

        Returns
        -------
        str

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(200, seed=1))
        >>> print(fit.slopes().to_markdown())
        | variable   |   estimate |   std_error |   lower |   upper |   pvalue |
        |:-----------|-----------:|------------:|--------:|--------:|---------:|
        | z          |      3.221 |      0.1451 |   2.935 |   3.507 |  <0.0001 |
        """
        if args or options:
            return super().to_markdown(*args, **options)
        return markdown_table(self._with_flat_index())

    def _with_flat_index(self) -> pd.DataFrame:
        heading = row_name(tuple(name for name in self.index.names if name is not None))
        return self.set_axis(self.index.to_flat_index().rename(heading))

    @classmethod
    def of(cls, kind: str, frame: pd.DataFrame, level: float, quantity: str = "") -> "PlottedTable":
        """`quantity` says what the table's estimates are, where its kind does not."""
        table = cls(frame)
        table.attrs = {"kind": kind, "level": float(level), "quantity": quantity}
        return table

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (FORMAT, "table", {**self.attrs, "frame": pack_frame(self)})


def _table_from_state(state: dict[str, Any]) -> PlottedTable:
    frame = unpack_frame(state["frame"])
    return PlottedTable.of(state["kind"], frame, state["level"], state.get("quantity", ""))


KINDS["table"] = _table_from_state
