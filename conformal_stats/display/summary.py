"""One printer for every summary, as text and as HTML."""

import html
import math
import textwrap
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import pandas as pd

from conformal_stats.storage import Stored
from conformal_stats.storage.packing import pack_frame, unpack_frame

_WIDTH = 88
_MOST_ROWS = 60
_SHARES = ("coverage", "above_0", "below_0", "unbounded")
# Inherited colours suit light and dark themes alike.
_RULE = "border:0;border-{}:1px solid rgba(128,128,128,.6);"
_CELL = "padding:.15em .7em;background:none;color:inherit;"
_TABLE = "border-collapse:collapse;border:0;margin:.3em 0;width:auto;font:inherit;box-shadow:none;"


@dataclass(frozen=True, eq=False)
class Table:
    """A table under a heading. `key` is its name in `Summary.tables`."""

    key: str
    heading: str
    frame: pd.DataFrame


# A block is a paragraph, some labelled lines, or a table.
Block = str | dict[str, str] | Table


def number(value: Any, digits: int = 4) -> str:
    """Show a value to some significant digits, and a whole number in full."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    real = float(value)
    if isinstance(value, Integral) or 10**digits <= abs(real) < 1e9:
        return f"{real:,.0f}"
    return "" if math.isnan(real) else f"{real + 0.0:.{digits}g}"


def percent(share: float, digits: int = 4) -> str:
    return f"{100 * float(share):.{digits}g}%"


def _column(values: pd.Series) -> list[str]:
    """Format a column with one number of decimals, as R does, where its sizes allow."""
    if values.name == "pvalue":
        return ["<0.0001" if p < 1e-4 else "" if p != p else f"{p:.4f}" for p in values]
    sizes = [abs(v) for v in values if isinstance(v, float) and math.isfinite(v) and v]
    if values.dtype.kind != "f" or not sizes or not 1e-4 <= max(sizes) < 1e9:
        return [number(value) for value in values]
    largest, least = (math.floor(math.log10(size)) for size in (max(sizes), min(sizes)))
    # Four digits of every coefficient; of other columns, four of the largest.
    decimals = max(3 - (least if values.name in ("estimate", "std_error") else largest), 0)
    decimals = 3 if str(values.name).startswith(_SHARES) else decimals
    if decimals + max(largest, 0) > 8:
        return [number(value) for value in values]
    return ["" if value != value else f"{value:z,.{decimals}f}" for value in values]


def _cells(frame: pd.DataFrame) -> list[list[str]]:
    """The header and rows of a table as text, with the index first."""
    shown = frame.iloc[:_MOST_ROWS]
    columns = [[str(name), *_column(values)] for name, values in shown.items()]
    index = [str(frame.index.name or ""), *map(str, shown.index)]
    rows = [list(row) for row in zip(index, *columns, strict=True)]
    if len(frame) > len(shown):
        rows.append([f"({len(frame) - len(shown):,} more)"] + [""] * len(columns))
    return rows


def _text(block: Block) -> str:
    if isinstance(block, str):
        return textwrap.fill(block, _WIDTH, break_on_hyphens=False)
    if isinstance(block, dict):
        pad = max(map(len, block)) + 2
        return "\n".join(
            textwrap.fill(
                f"{label + ':':{pad}}{value}",
                _WIDTH,
                subsequent_indent=" " * pad,
                break_on_hyphens=False,
            )
            for label, value in block.items()
        )
    rows = _cells(block.frame)
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], rest)]).rstrip()
        for row in rows
    ]
    return "\n".join([f"{block.heading}:", *lines])


def _html(block: Block) -> str:
    def row(cells: list[str], align: str, rule: str = "border:0;") -> str:
        style = f"{_CELL}{rule}vertical-align:top;"
        head = f'<th style="{style}text-align:left">{html.escape(cells[0])}</th>'
        rest = (f'<td style="{style}text-align:{align}">{html.escape(c)}</td>' for c in cells[1:])
        return f'<tr style="background:none">{head}{"".join(rest)}</tr>'

    if isinstance(block, str):
        return f'<p style="margin:.6em 0">{html.escape(block)}</p>'
    if isinstance(block, dict):
        rows = "".join(row([label, value], "left") for label, value in block.items())
        return f'<table style="{_TABLE}table-layout:auto">{rows}</table>'
    header, *body = _cells(block.frame)
    rows = row(header, "right", _RULE.format("bottom")) + "".join(row(r, "right") for r in body)
    return (
        f'<p style="margin:.9em 0 0"><b>{html.escape(block.heading)}</b></p>'
        f'<div style="overflow-x:auto"><table style="{_TABLE}">{rows}</table></div>'
    )


class Summary(Stored, kind="summary"):
    """A report that prints as text, and as HTML in a notebook.

    Attributes
    ----------
    tables : dict of DataFrame
        Its tables by name. Each is also an attribute, as in ``summary.coefficients``.

    Examples
    --------
    >>> data = cs.designs.linear.draw(200, seed=1)
    >>> list(cs.conformal("y ~ z + w", data).summary().tables)
    ['coefficients', 'scores', 'widths', 'coverage']
    """

    def __init__(self, title: str, blocks: list[Block]) -> None:
        self._title, self._blocks = title, [block for block in blocks if block]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {b.key: b.frame.copy() for b in self._blocks if isinstance(b, Table)}

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name.startswith("_") or name not in self.tables:
            raise AttributeError(f"The summary has no table {name!r}.")
        return self.tables[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tables]

    def __repr__(self) -> str:
        heading = f"{self._title}\n{'=' * min(len(self._title), _WIDTH)}"
        return heading + "\n" + "\n\n".join(map(_text, self._blocks))

    def _repr_html_(self) -> str:
        # The classes keep MathJax from reading a user's dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="max-width:52em">'
            f'<p style="margin:.3em 0;font-size:1.15em"><b>{html.escape(self._title)}</b></p>'
            f"{''.join(map(_html, self._blocks))}</div>"
        )

    def _state(self) -> dict[str, Any]:
        blocks = [
            (b.key, b.heading, pack_frame(b.frame)) if isinstance(b, Table) else b
            for b in self._blocks
        ]
        return {"title": self._title, "blocks": blocks}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "Summary":
        blocks = [
            Table(b[0], b[1], unpack_frame(b[2])) if isinstance(b, tuple) else b
            for b in state["blocks"]
        ]
        return cls(state["title"], blocks)
