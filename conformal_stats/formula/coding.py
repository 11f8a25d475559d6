"""From variables to the columns of the design matrix. patsy decides the contrasts."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from patsy import Term, Treatment
from patsy.contrasts import code_contrast_matrix
from patsy.redundancy import pick_contrasts_for_term

from conformal_stats.arrays import Floats
from conformal_stats.data.columns import Values
from conformal_stats.data.levels import Levels
from conformal_stats.data.limits import MOST_FACTORS, check_size
from conformal_stats.errors import ConformalError


@dataclass(frozen=True)
class Block:
    """Neighbouring columns: all products of one column from each part."""

    start: int
    stop: int
    # A variable's position, and for a factor its contrasts, with a row per column.
    parts: tuple[tuple[int, Floats | None], ...]


def lay_out(
    terms: Sequence[tuple[int, ...]], labels: Sequence[str], values: Sequence[Values], rows: int
) -> tuple[list[Block], list[str]]:
    """Return the blocks and the column names. A term lists variables; the intercept has none."""
    blocks: list[Block] = []
    names: list[str] = []
    contrasts: dict[tuple[int, bool], Any] = {}
    for coding in _codings(terms, labels, values, rows):
        parts, suffixes = [], []
        for i, full in coding.items():
            value = values[i]
            if isinstance(value, Levels):
                if (i, full) not in contrasts:
                    contrasts[i, full] = _contrast(value, full, labels[i])
                matrix, endings = contrasts[i, full]
            else:
                matrix = None
                endings = [f"[{j}]" for j in range(_width(value))] if _width(value) > 1 else [""]
            parts.append((i, matrix))
            suffixes.append([labels[i] + ending for ending in endings])
        start = len(names)
        # The first variable changes fastest, in R and in patsy.
        for product in itertools.product(*reversed(suffixes)):
            names.append(":".join(reversed(product)) if product else "Intercept")
        blocks.append(Block(start, len(names), tuple(parts)))
    return blocks, _distinct(names)


def _width(value: Values) -> int:
    return len(value.labels) if isinstance(value, Levels) else math.prod(value.shape[1:])


def _codings(
    terms: Sequence[tuple[int, ...]], labels: Sequence[str], values: Sequence[Values], rows: int
) -> list[dict[int, bool]]:
    """For each block, its variables and whether each keeps all its columns."""
    numeric = {i for i, value in enumerate(values) if not isinstance(value, Levels)}
    widths = [_width(value) for value in values]
    sizes = [math.prod(widths[i] for i in term) for term in terms]
    cause = ""
    if terms:
        widest = ":".join(labels[i] for i in terms[sizes.index(max(sizes))])
        cause = (
            f"The widest term is {widest!r}, with {max(sizes):,}. Leave out an id column, as in "
            "'y ~ . - id', merge rare levels, or use fewer interactions."
        )
        # The design spans each term in full.
        check_size(rows, max(sizes), cause)
    for term in terms:
        if len(set(term) - numeric) > MOST_FACTORS:
            raise ConformalError(
                f"{':'.join(labels[i] for i in term)!r} crosses more factors than the limit of "
                f"{MOST_FACTORS}. Use interactions of a lower order, or join them in one column."
            )
    spanned: dict[frozenset[int], set[Any]] = defaultdict(set)
    codings, total = [], 0
    for term in terms:
        shared = spanned[frozenset(numeric.intersection(term))]
        for picked in pick_contrasts_for_term(Term(term), numeric, shared):
            coding = {i: picked.get(i, True) for i in term if i in numeric or i in picked}
            total += math.prod(widths[i] - (not full) for i, full in coding.items())
            check_size(rows, total, cause)
            codings.append(coding)
    return codings


def _contrast(levels: Levels, full: bool, label: str) -> tuple[Floats, list[str]]:
    try:
        coded = code_contrast_matrix(full, levels.labels, levels.contrast, default=Treatment)
        matrix = np.ascontiguousarray(coded.matrix.T, float)
        if matrix.shape[1] != len(levels.labels) or not np.isfinite(matrix).all():
            raise ValueError(f"they need one finite row for each of {len(levels.labels)} levels")
    except Exception as error:
        raise ConformalError(f"The contrasts of {label!r} cannot be used: {error}.") from error
    return matrix, coded.column_suffixes


def _distinct(names: list[str]) -> list[str]:
    """Number the repeats, as of a column that is itself called Intercept."""
    taken, seen = set(names), Counter[str]()
    if len(taken) == len(names):
        return names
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
    for block in blocks if rows else ():
        out = columns[block.start : block.stop]
        if not block.parts:
            out[:] = 1
        done = 1
        for position, (i, contrast) in enumerate(block.parts):
            value: Any = values[i]
            width = _width(value) if contrast is None else len(contrast)
            if position:
                # Backwards, since the first columns are needed until the last product.
                for j in reversed(range(width)):
                    by = (
                        value.reshape(rows, -1)[:, j]
                        if contrast is None
                        else contrast[j][value.codes]
                    )
                    np.multiply(out[:done], by, out=out[j * done : (j + 1) * done])
            elif contrast is None:
                out[:width] = value.T
            else:
                contrast.take(value.codes, axis=1, out=out[:width], mode="clip")
            done *= width
    return columns.T
