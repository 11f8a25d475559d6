"""A design's factors with a dummy for every level, which no choice of a baseline can change."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.data.levels import Levels
from conformal_stats.formula.design.coding import Block, BlockPart, fill
from conformal_stats.formula.design.learned import FormulaDesign


class AllLevels(NamedTuple):
    """Some `columns` of a design, times a sparse `matrix`, give the features.

    A feature's `share` is what it has of a degree of freedom: 2/3 for one dummy of three.
    """

    columns: Ints
    matrix: Any
    shares: Floats


def with_all_levels(design: FormulaDesign) -> AllLevels:
    """The terms that have no penalty of their own, but for the intercept."""
    from scipy import sparse

    blocks = [
        block for block in design.coder.layout.blocks if not design.terms[block.term].is_penalised
    ]
    # Only blocks with the same numeric variables can stand in for each other.
    families: dict[frozenset[int], list[Block]] = {}
    for block in blocks:
        numeric = frozenset(part.variable for part in block.parts if part.contrast is None)
        families.setdefault(numeric, []).append(block)
    columns: list[int] = []
    shares: list[float] = []
    entries = [(np.empty(0), np.arange(0), np.arange(0))]
    for family in families.values():
        own = np.concatenate([np.arange(block.start, block.stop) for block in family])
        matrix, own_shares = _recoded(family)
        is_slope = own >= design.has_intercept
        matrix = matrix[is_slope]
        lines, features = matrix.nonzero()
        entries.append((matrix[lines, features], len(columns) + lines, len(shares) + features))
        columns.extend(own[is_slope])
        shares.extend(own_shares)
    values, *places = map(np.concatenate, zip(*entries, strict=True))
    matrix = sparse.csr_array((values, places), shape=(len(columns), len(shares)))
    return AllLevels(np.array(columns, dtype=int), matrix, np.array(shares))


def _recoded(blocks: list[Block]) -> tuple[Floats, Floats]:
    """Regress the full coding on the given one, in made-up rows that hold every cell."""
    if all(part.contrast is None for block in blocks for part in block.parts):
        width = sum(block.stop - block.start for block in blocks)
        return np.eye(width), np.ones(width)
    by_term: dict[int, dict[int, BlockPart]] = {}
    for block in blocks:
        by_term.setdefault(block.term, {}).update({p.variable: _full(p) for p in block.parts})
    full = [tuple(parts.values()) for parts in by_term.values()]

    sizes = {part.variable: len(part.suffixes) for parts in full for part in parts}
    cells = [
        dict.fromkeys(sizes, 0)
        | {part.variable: code for part, code in zip(parts, cell, strict=True)}
        for parts in full
        for cell in itertools.product(*(range(len(part.suffixes)) for part in parts))
    ]
    values: Any = {}
    for part in itertools.chain(*full):
        codes = np.array([cell[part.variable] for cell in cells])
        is_factor = part.contrast is not None
        values[part.variable] = (
            Levels(codes, []) if is_factor else np.eye(sizes[part.variable])[codes]
        )

    def filled(products: list[tuple[BlockPart, ...]]) -> Floats:
        return np.hstack([fill([Block(0, 0, _width(p), p)], values, len(cells)) for p in products])

    matrix = np.linalg.lstsq(filled([block.parts for block in blocks]), filled(full), rcond=None)[0]
    shares = [
        math.prod(1 - 1 / len(p.suffixes) for p in parts if p.contrast is not None)
        for parts in full
    ]
    return matrix.round(12), np.repeat(shares, list(map(_width, full)))


def _full(part: BlockPart) -> BlockPart:
    if part.contrast is None:
        return part
    count = part.contrast.shape[1]
    return BlockPart(part.variable, np.eye(count), [""] * count)


def _width(parts: tuple[BlockPart, ...]) -> int:
    return math.prod(len(part.suffixes) for part in parts)
