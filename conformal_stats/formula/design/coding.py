"""From variables to the columns of the design matrix."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.data.columns import Values
from conformal_stats.data.levels import Levels
from conformal_stats.errors import ConformalError
from conformal_stats.formula.design.contrasts import contrast_matrix, new_parts
from conformal_stats.formula.limits import MOST_COLUMNS, MOST_FACTORS, check_size


class Shape(NamedTuple):
    """All that the layout needs to know of a variable."""

    width: int
    # A factor's levels, and what C() was given to code them.
    levels: tuple[Any, ...] | None = None
    contrast: Any = None
    # The levels as text, since 1 and True are equal but name their columns differently.
    spelling: tuple[str, ...] = ()


_ONE_NUMBER = Shape(width=1)


def shape_of(values: Values) -> Shape:
    """Return the shape of a variable's values."""
    if not isinstance(values, Levels):
        return _ONE_NUMBER if values.ndim == 1 else Shape(values.shape[1])
    levels = tuple(values.labels)
    spelling = tuple(map(str, levels[:MOST_COLUMNS]))
    return Shape(len(levels), levels, values.contrast, spelling)


class BlockPart(NamedTuple):
    """The columns that one variable brings to a block."""

    variable: int
    # For a factor, a row for each column and an entry for each level. None for numbers.
    contrast: Floats | None
    suffixes: list[str]


@dataclass(frozen=True)
class Block:
    """Neighbouring columns of one term: all products of one column from each part."""

    term: int
    start: int
    stop: int
    parts: tuple[BlockPart, ...]


class Layout(NamedTuple):
    """The blocks of a design, and the names of its columns."""

    blocks: list[Block]
    names: list[str]


class _Coding(NamedTuple):
    """A block's term, and for each of its variables whether all its columns are kept."""

    term: int
    keeps_all: dict[int, bool]


def lay_out(
    terms: Sequence[tuple[int, ...]],
    labels: Sequence[str],
    shapes: Sequence[Shape],
    rows: int,
) -> Layout:
    """Choose the columns. A term lists the positions of its variables."""
    blocks: list[Block] = []
    names: list[str] = []
    known_parts: dict[tuple[int, bool], BlockPart] = {}
    for coding in _codings(terms, labels, shapes, rows):
        parts = []
        for i, keeps_all in coding.keeps_all.items():
            if (i, keeps_all) not in known_parts:
                known_parts[i, keeps_all] = _part(i, shapes[i], labels[i], keeps_all=keeps_all)
            parts.append(known_parts[i, keeps_all])
        start = len(names)
        names += _column_names(parts, labels)
        blocks.append(Block(coding.term, start, len(names), tuple(parts)))
    return Layout(blocks, _distinct(names))


def _codings(
    terms: Sequence[tuple[int, ...]],
    labels: Sequence[str],
    shapes: Sequence[Shape],
    rows: int,
) -> list[_Coding]:
    """Choose which factors lose a level, so that no column repeats what earlier ones span."""
    numeric = {i for i, shape in enumerate(shapes) if shape.levels is None}
    widths = [shape.width for shape in shapes]
    cause = _check_terms(terms, labels, widths, numeric, rows)
    spanned: dict[frozenset[int], set[Any]] = defaultdict(set)
    codings = []
    total = 0
    for position, term in enumerate(terms):
        shared = spanned[frozenset(numeric.intersection(term))]
        factors = [i for i in term if i not in numeric]
        for picked in new_parts(factors, shared):
            keeps_all = {i: picked.get(i, True) for i in term if i in numeric or i in picked}
            total += math.prod(widths[i] if keeps_all[i] else widths[i] - 1 for i in keeps_all)
            check_size(rows, total, cause)
            codings.append(_Coding(position, keeps_all))
    return codings


def _check_terms(
    terms: Sequence[tuple[int, ...]],
    labels: Sequence[str],
    widths: Sequence[int],
    numeric: set[int],
    rows: int,
) -> str:
    """Refuse a term that is too large alone, and return advice that names the widest."""
    if not terms:
        return ""
    sizes = [math.prod(widths[i] for i in term) for term in terms]
    widest = ":".join(labels[i] for i in terms[sizes.index(max(sizes))])
    advice = (
        f"The widest term is {widest!r}, with {max(sizes):,}. Leave out an id column, as in "
        "'y ~ . - id', merge rare levels, or use fewer interactions."
    )
    # The design spans each term in full.
    check_size(rows, max(sizes), advice)
    for term in terms:
        if len(set(term) - numeric) > MOST_FACTORS:
            raise ConformalError(
                f"{':'.join(labels[i] for i in term)!r} crosses more factors than the limit of "
                f"{MOST_FACTORS}. Use interactions of a lower order, or join them in one column."
            )
    return advice


def _part(variable: int, shape: Shape, label: str, *, keeps_all: bool) -> BlockPart:
    width = shape.width
    if shape.levels is None:
        suffixes = [f"[{j}]" for j in range(width)] if width > 1 else [""]
        return BlockPart(variable, None, suffixes)
    try:
        coded = contrast_matrix(list(shape.levels), shape.contrast, keeps_all=keeps_all)
        contrast = np.ascontiguousarray(coded.matrix.T, float)
        if contrast.shape[1] != width or not np.isfinite(contrast).all():
            raise ValueError(f"they need one finite row for each of {width} levels")
    except Exception as error:
        raise ConformalError(f"The contrasts of {label!r} cannot be used: {error}.") from error
    return BlockPart(variable, contrast, coded.column_suffixes)


def _column_names(parts: Sequence[BlockPart], labels: Sequence[str]) -> list[str]:
    if not parts:
        return ["Intercept"]
    choices = [[labels[part.variable] + suffix for suffix in part.suffixes] for part in parts]
    # The first variable changes fastest, in R and in patsy.
    return [":".join(reversed(product)) for product in itertools.product(*reversed(choices))]


def _distinct(names: list[str]) -> list[str]:
    """Number the repeats, as of a column that is itself called Intercept."""
    taken = set(names)
    if len(taken) == len(names):
        return names
    seen = Counter[str]()
    for position, name in enumerate(list(names)):
        seen[name] += 1
        if seen[name] > 1:
            options = (f"{name}.{count}" for count in itertools.count(1))
            names[position] = next(option for option in options if option not in taken)
            taken.add(names[position])
    return names


def fill(blocks: Sequence[Block], values: Sequence[Values], rows: int) -> Floats:
    """Return the design matrix, in Fortran order, of rows that have no missing value."""
    columns = np.empty((blocks[-1].stop if blocks else 0, rows))
    if rows:
        for block in blocks:
            _fill_block(block.parts, values, columns[block.start : block.stop])
    return columns.T


def _fill_block(parts: Sequence[BlockPart], values: Sequence[Any], out: Floats) -> None:
    """Write a block's columns into the rows of `out`."""
    if not parts:
        out[:] = 1
        return
    first = parts[0]
    filled = len(first.suffixes)
    if first.contrast is None:
        out[:filled] = values[first.variable].T
    else:
        first.contrast.take(values[first.variable].codes, axis=1, out=out[:filled], mode="clip")
    for part in parts[1:]:
        value = values[part.variable]
        width = len(part.suffixes)
        # Backwards, since the first columns are needed until the last product.
        for j in reversed(range(width)):
            if part.contrast is None:
                column = value.reshape(len(value), -1)[:, j]
            else:
                column = part.contrast[j][value.codes]
            np.multiply(out[:filled], column, out=out[j * filled : (j + 1) * filled])
        filled *= width
