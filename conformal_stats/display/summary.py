"""One printer for every summary and its numbers: as text, HTML, LaTeX and Markdown."""

import html
import math
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import pandas as pd

from conformal_stats.errors import check_choice
from conformal_stats.storage import Stored
from conformal_stats.storage.packing import pack_frame, unpack_frame

# --------------------------------------------------------------------------------------------------
# Numbers as text: alone, as a percentage, and in a column.

# Columns whose names start like this hold shares, which get three decimals.
_SHARES = ("coverage", "above_0", "below_0", "unbounded")
# In these, the smallest value gets four digits. In the others, the largest does.
_COEFFICIENTS = ("estimate", "std_error")
# These get two decimals at least, which is all that matters of a small one.
_STATISTICS = ("t", "z")
# Only differences in these matter, so they get a decimal however large they are.
_CRITERIA = ("aic", "deviance", "null_deviance")
_MOST_DIGITS = 8


def number(value: Any, digits: int = 4) -> str:
    """A value to some significant digits, and a whole number in full."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    real = float(value)
    if math.isnan(real):
        return ""
    if isinstance(value, Integral) or 10**digits <= abs(real) < 1e9:
        return f"{real:,.0f}"
    return f"{real:z.{digits}g}"


def percent(share: float, digits: int = 4) -> str:
    """A share as a percentage, to some significant digits and never with an exponent."""
    rounded = float(f"{100 * float(share):.{digits}g}")
    return f"{rounded:.15g}%"


def column(values: pd.Series) -> list[str]:
    """A column with one number of decimals, as in R, where its sizes allow."""
    if values.name == "pvalue":
        return [_pvalue(value) for value in values]
    decimals = _common_decimals(values)
    if decimals is None:
        return [number(value) for value in values]
    least = _least_rounded(values, decimals)
    rounding_error = 1e-9 * 10.0**-decimals
    texts = []
    for value in values:
        if math.isnan(value) or rounding_error < abs(value) < least:
            texts.append(number(value, digits=3))
        else:
            texts.append(f"{value:z,.{decimals}f}")
    return texts


def _least_rounded(values: pd.Series, decimals: int) -> float:
    """The size under which an entry would lose its digits, and so is shown with its own."""
    if values.name in _STATISTICS or str(values.name).startswith(_SHARES):
        return 0.0
    digits = 3 if decimals < 2 else 2
    return 10.0 ** (digits - 1 - decimals)


def _pvalue(value: float) -> str:
    if math.isnan(value):
        return ""
    return "<0.0001" if value < 1e-4 else f"{value:.4f}"


def _common_decimals(values: pd.Series) -> int | None:
    """The decimals that suit a whole column, or None if no number does."""
    if values.dtype.kind != "f":
        return None
    sizes = [abs(value) for value in values if math.isfinite(value) and value != 0]
    if not sizes or not 1e-4 <= max(sizes) < 1e9:
        return None
    largest_exponent = math.floor(math.log10(max(sizes)))
    if str(values.name).startswith(_SHARES):
        decimals = 3
    elif values.name in _COEFFICIENTS:
        decimals = max(3 - math.floor(math.log10(min(sizes))), 0)
    elif values.name in _CRITERIA:
        decimals = max(3 - largest_exponent, 1)
    else:
        decimals = max(3 - largest_exponent, 2 if values.name in _STATISTICS else 0)
    return decimals if decimals + max(largest_exponent, 0) <= _MOST_DIGITS else None


# --------------------------------------------------------------------------------------------------
# One printer for every summary, as text and as HTML.

_WIDTH = 88
_MOST_ROWS = 60
# Text goes to files and consoles whose encoding may lack these signs.
_SIGNS = str.maketrans({"−": "-", "≤": "<=", "≥": ">=", "⁻": "-", "⁺": "+"})

# Inherited colours suit light and dark themes alike.
_CELL = "padding:.15em .7em;background:none;color:inherit;border:0;vertical-align:top;"
_UNDERLINE = "border-bottom:1px solid rgba(128,128,128,.6);"
_TABLE = "border-collapse:collapse;border:0;margin:.3em 0;width:auto;font:inherit;box-shadow:none;"


@dataclass(frozen=True, eq=False)
class Table:
    """A table under a heading. `key` is its name in `Summary.tables`, where it is whole.

    Only `most_rows` are printed. With 0, the table is not printed at all.
    """

    key: str
    heading: str
    frame: pd.DataFrame
    most_rows: int = _MOST_ROWS


# A block is a paragraph, some labelled lines, or a table.
Block = str | dict[str, str] | Table


def _cells(frame: pd.DataFrame, most_rows: int) -> list[list[str]]:
    """The header and rows of a table as text, with the index first."""
    shown = frame.iloc[:most_rows]
    index = [str(frame.index.name or ""), *map(row_name, shown.index)]
    columns = [[str(name), *column(values)] for name, values in shown.items()]
    rows = [list(row) for row in zip(index, *columns, strict=True)]
    if len(frame) > len(shown):
        blanks = [""] * len(columns)
        rows.append([f"({len(frame) - len(shown):,} more)", *blanks])
    return rows


def row_name(label: Any) -> str:
    return ": ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _wrap(text: str, indent: int = 0) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)


def _text(block: Block) -> str:
    if isinstance(block, str):
        return _wrap(block)
    if isinstance(block, dict):
        indent = max(map(len, block)) + 2
        lines = [f"{label}:".ljust(indent) + value for label, value in block.items()]
        return "\n".join(_wrap(line, indent) for line in lines)
    return _text_table(block)


def _text_table(table: Table) -> str:
    rows = _cells(table.frame, table.most_rows)
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = [f"{table.heading}:"]
    for row in rows:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        lines.append(("  " + "  ".join(cells)).rstrip())
    return "\n".join(lines)


def _html(block: Block) -> str:
    if isinstance(block, str):
        return f'<p style="margin:.6em 0">{html.escape(block)}</p>'
    if isinstance(block, dict):
        rows = "".join(_html_row([label, value], align="left") for label, value in block.items())
        return f'<table style="{_TABLE}table-layout:auto">{rows}</table>'
    header, *body = _cells(block.frame, block.most_rows)
    rows = _html_row(header, align="right", style=_CELL + _UNDERLINE)
    rows += "".join(_html_row(row, align="right") for row in body)
    return (
        f'<p style="margin:.9em 0 0"><b>{html.escape(block.heading)}</b></p>'
        f'<div style="overflow-x:auto"><table style="{_TABLE}">{rows}</table></div>'
    )


def _html_row(cells: list[str], align: str, style: str = _CELL) -> str:
    name, *values = map(html.escape, cells)
    row = f'<th style="{style}text-align:left">{name}</th>'
    row += "".join(f'<td style="{style}text-align:{align}">{value}</td>' for value in values)
    return f'<tr style="background:none">{row}</tr>'


# --------------------------------------------------------------------------------------------------
# LaTeX and Markdown, in which a user's text stays text, and no table is cut short.

_LATEX_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # In braces these cannot be read as options of the line break before them.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {sign: f"${sign}$" for sign in "<>|"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"$\sim$", "`": r"\`{}"}
    | {"−": "$-$", "≤": r"$\le$", "≥": r"$\ge$", "⁻": "$^-$", "⁺": "$^+$"}
)
_MINUS = re.compile(r"(?<![\w)-])-(?=\d)")
# An underscore inside a word means nothing to Markdown, and nor does the < of a p-value.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]>|$~^&#]|<(?!0\.)|(?<![^\W_])_|_(?![^\W_])")


def _for_latex(text: str) -> str:
    return _MINUS.sub("−", " ".join(text.split())).translate(_LATEX_ESCAPES)


def _for_markdown(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", " ".join(text.split()))


def _tabulated(frame: pd.DataFrame, escape: Callable[[str], str], style: str) -> str:
    from tabulate import tabulate

    header, *body = ([escape(cell) for cell in row] for row in _cells(frame, len(frame)))
    alignment = ["left"] + ["right"] * frame.shape[1]
    return tabulate(body, header, style, colalign=alignment, disable_numparse=True)


def latex_table(frame: pd.DataFrame) -> str:
    return _tabulated(frame, _for_latex, "latex_raw")


def markdown_table(frame: pd.DataFrame) -> str:
    return _tabulated(frame, _for_markdown, "pipe")


def _latex(block: Block) -> str:
    if isinstance(block, str):
        return rf"\noindent {_for_latex(block)}"
    if isinstance(block, dict):
        lines = [rf"\textbf{{{_for_latex(k)}:}} {_for_latex(v)}" for k, v in block.items()]
        return "\\noindent " + " \\\\\n".join(lines)
    table = latex_table(block.frame)
    return f"\\noindent \\textbf{{{_for_latex(block.heading)}}} \\\\[0.5ex]\n{table}"


def _markdown(block: Block) -> str:
    if isinstance(block, str):
        return _for_markdown(block)
    if isinstance(block, dict):
        return "\n".join(f"- **{_for_markdown(k)}:** {_for_markdown(v)}" for k, v in block.items())
    return f"**{_for_markdown(block.heading)}**\n\n{markdown_table(block.frame)}"


# --------------------------------------------------------------------------------------------------
# The summary that users hold.


def _pack(block: Block) -> Any:
    if isinstance(block, Table):
        return block.key, block.heading, pack_frame(block.frame), block.most_rows
    return block


def _unpack(packed: Any) -> Block:
    if isinstance(packed, tuple):
        key, heading, frame, *options = packed
        return Table(key, heading, unpack_frame(frame), *options)
    return packed


class Summary(Stored, kind="summary"):
    """A report that prints as text, and as HTML in a notebook.

    Attributes
    ----------
    tables : dict of DataFrame
        Its tables by name, printed or not. Each is also an attribute, as in
        ``summary.coefficients``.

    Examples
    --------
    >>> data = cs.designs.linear.draw(200, seed=1)
    >>> list(cs.conformal("y ~ z + w", data).summary().tables)
    ['coefficients', 'figures', 'scores', 'widths', 'coverage']
    """

    def __init__(self, title: str, blocks: list[Block]) -> None:
        self._title = title
        self._blocks = [block for block in blocks if block]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        tables = [block for block in self._blocks if isinstance(block, Table)]
        return {table.key: table.frame.copy() for table in tables}

    @property
    def _shown(self) -> list[Block]:
        return [
            block
            for block in self._blocks
            if not isinstance(block, Table) or (block.most_rows and not block.frame.empty)
        ]

    def to_latex(self, table: str | None = None) -> str:
        r"""Write the summary as LaTeX, which needs no package.

        Parameters
        ----------
        table : str, optional
            The name of one of `tables`. It is written alone, as a ``tabular``.

        Returns
        -------
        str

        Examples
        --------
        >>> summary = cs.conformal("y ~ z", cs.designs.linear.draw(200, seed=1)).summary()
        >>> print(summary.to_latex("coefficients"))
        \begin{tabular}{lrrrr}
        \hline
                   &   estimate &   std\_error &        t &    pvalue \\
        \hline
         Intercept &   $-$1.067 &      0.09514 & $-$11.21 & $<$0.0001 \\
         z         &      3.221 &      0.14507 &    22.20 & $<$0.0001 \\
        \hline
        \end{tabular}
        """
        if table is None:
            return "\n\n\\medskip\n".join(map(_latex, self._shown))
        return latex_table(self._named(table))

    def to_markdown(self, table: str | None = None) -> str:
        r"""Write the summary as Markdown.

        Parameters
        ----------
        table : str, optional
            The name of one of `tables`, to be written alone.

        Returns
        -------
        str

        Examples
        --------
        >>> summary = cs.conformal("y ~ z", cs.designs.linear.draw(200, seed=1)).summary()
        >>> print(summary.to_markdown("coefficients"))
        |           |   estimate |   std_error |      t |   pvalue |
        |:----------|-----------:|------------:|-------:|---------:|
        | Intercept |     -1.067 |     0.09514 | -11.21 |  <0.0001 |
        | z         |      3.221 |     0.14507 |  22.20 |  <0.0001 |
        """
        if table is None:
            return "\n\n".join(map(_markdown, self._shown))
        return markdown_table(self._named(table))

    def _named(self, table: str) -> pd.DataFrame:
        return self.tables[check_choice("table", table, self.tables)]

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name.startswith("_") or name not in self.tables:
            raise AttributeError(f"The summary has no table {name!r}.")
        return self.tables[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tables]

    def __repr__(self) -> str:
        underline = "=" * min(len(self._title), _WIDTH)
        body = "\n\n".join(map(_text, self._shown))
        return f"{self._title}\n{underline}\n{body}".translate(_SIGNS)

    def _repr_html_(self) -> str:
        # The classes keep MathJax from reading a user's dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="max-width:52em">'
            f'<p style="margin:.3em 0;font-size:1.15em"><b>{html.escape(self._title)}</b></p>'
            f"{''.join(map(_html, self._shown))}</div>"
        )

    def _state(self) -> dict[str, Any]:
        return {"title": self._title, "blocks": [_pack(block) for block in self._blocks]}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "Summary":
        return cls(state["title"], [_unpack(block) for block in state["blocks"]])
