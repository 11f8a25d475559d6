"""A learned design in two other forms: patsy's, and with a dummy for every level."""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy

from conformal_stats.arrays import Floats, Ints
from conformal_stats.data.frames import as_frame
from conformal_stats.data.levels import Levels
from conformal_stats.formula.coding import BlockPart, ColumnBlock, fill
from conformal_stats.formula.design import FormulaDesign

# --------------------------------------------------------------------------------------------------
# A learned design in patsy's form, so that statsmodels knows its terms and can read new rows.
#
# patsy does not evaluate the formula. Each term is one of its factors, which hands over the
# columns that the design has coded.


@dataclass(frozen=True, eq=False)
class _Factor:
    """Some columns, in patsy's protocol for factors."""

    label: str
    width: int
    read: Callable[[Any], Floats]
    # For a term that is one factor: its levels, and their lines of the design.
    levels: tuple[Any, ...] = ()
    contrast: Any = None
    origin: None = None

    def name(self) -> str:
        return self.label

    def eval(self, state: Any, data: Any) -> Floats:
        columns = self.read(data)
        if self.contrast is None:
            return columns
        # A row's level is the one whose line is nearest.
        codes = np.argmax(columns @ self.contrast.T - np.sum(self.contrast**2, axis=1) / 2, axis=1)
        codes[np.isnan(columns).any(axis=1)] = -1
        return pd.Categorical.from_codes(codes, pd.Index(self.levels, dtype=object))


class _Term(patsy.Term):
    """A term whose columns are those of one factor.

    It also lists the factors of the terms that it contains, which is how a type II analysis of
    variance sees that `a:b` contains `a`.
    """

    def __init__(self, own: _Factor, contained: Sequence[_Factor] = ()) -> None:
        super().__init__([own, *contained])
        self.own = own

    def name(self) -> str:
        return self.own.label


class _TermReader(threading.local):
    """Codes a table once, though patsy asks for one term at a time."""

    def __init__(self, design: FormulaDesign, columns: Sequence[Ints]) -> None:
        self._design = design
        self._columns = columns
        self._waiting: dict[int, Floats] = {}

    def reader(self, term: int) -> Callable[[Any], Floats]:
        def read(data: Any) -> Floats:
            if term == 0 or term not in self._waiting:
                coded = self._design.code(as_frame(data, "exog"))
                x = _with_gaps(coded.x, coded.complete)
                self._waiting = {place: x[:, own] for place, own in enumerate(self._columns)}
            return self._waiting.pop(term)

        return read


def _with_gaps(values: Floats, complete: Floats) -> Floats:
    """Give every row of a table its values, with NaN where it is incomplete."""
    if complete.all():
        return values
    full = np.full((len(complete), *values.shape[1:]), np.nan)
    full[complete] = values
    return full


def _design_info(names: Sequence[str], terms: Sequence[patsy.Term]) -> patsy.DesignInfo:
    factors = {}
    codings = OrderedDict()
    for term in terms:
        if term == patsy.INTERCEPT:
            codings[term] = [patsy.SubtermInfo([], {}, 1)]
        elif term.own.contrast is not None:
            own = term.own
            contrast = patsy.ContrastMatrix(own.contrast, [""] * own.width)
            factors[own] = patsy.FactorInfo(own, "categorical", {}, categories=own.levels)
            codings[term] = [patsy.SubtermInfo([own], {own: contrast}, own.width)]
        else:
            own = term.own
            factors[own] = patsy.FactorInfo(own, "numerical", {}, num_columns=own.width)
            codings[term] = [patsy.SubtermInfo([own], {}, own.width)]
    return patsy.DesignInfo(names, factors, codings)


def _right_side(design: FormulaDesign, kept: Ints) -> patsy.DesignInfo:
    """The `kept` columns of a design, by term. A term that has none is left out."""
    columns = {}
    for term in design.terms:
        own = kept[(kept >= term.columns.start) & (kept < term.columns.stop)]
        if term.variables and len(own):
            columns[term] = own
    source = _TermReader(design, list(columns.values()))
    factors = {}
    for place, (term, own) in enumerate(columns.items()):
        # A column of the data may itself be called Intercept.
        label = design.names[own[0]] if term.name == "Intercept" else term.name
        factors[term] = _Factor(label, len(own), source.reader(place), *_coding(design, own))

    terms = [patsy.INTERCEPT] if design.has_intercept and 0 in kept else []
    for term, factor in factors.items():
        inside = [factors[other] for other in factors if set(other.variables) < set(term.variables)]
        terms.append(_Term(factor, inside))
    return _design_info([design.names[column] for column in kept], terms)


def _coding(design: FormulaDesign, columns: Ints) -> tuple[Any, ...]:
    """The levels and the contrasts of some columns, if they are those of one factor alone."""
    for block in design.coder.layout.blocks:
        holds_them = block.start <= columns[0] and columns[-1] < block.stop
        if holds_them and len(block.parts) == 1:
            variable, contrast, _ = block.parts[0]
            if contrast is not None:
                return tuple(design.coder.levels[variable]), contrast.T[:, columns - block.start]
    return ()


def _left_side(response: pd.DataFrame) -> patsy.DesignInfo:
    values = response.to_numpy(float)
    factor = _Factor(", ".join(response.columns), values.shape[1], lambda data: values)
    return _design_info(list(response.columns), [_Term(factor)])


class PatsyFormula(tuple[patsy.DesignInfo, patsy.DesignInfo]):
    """What `from_formula` of a statsmodels model takes: patsy's pair of designs.

    Parameters
    ----------
    design : Design
    kept : array of int
        The columns of the design that the model gets.
    response : DataFrame
        The coded response of the rows that the model will be fitted to.
    recipe : callable
        Gives what `__reduce__` returns. A design holds compiled code, so a pickled result must
        have its formula made again.
    """

    design: FormulaDesign
    _recipe: Callable[[], tuple[Any, ...]]

    def __new__(
        cls,
        design: FormulaDesign,
        kept: Ints,
        response: pd.DataFrame,
        recipe: Callable[[], tuple[Any, ...]],
    ) -> "PatsyFormula":
        formula = super().__new__(cls, (_left_side(response), _right_side(design, kept)))
        formula.design = design
        formula._recipe = recipe
        return formula

    def columns(self, data: Any) -> pd.DataFrame:
        """The model's columns in each row of a table."""
        return patsy.dmatrix(
            self[1], data, NA_action=patsy.NAAction(NA_types=[]), return_type="dataframe"
        )

    def offset(self, data: Any) -> Floats | None:
        """The sum of the formula's `offset` terms in each row, if it has any."""
        if not self.design.coder.offsets:
            return None
        coded = self.design.code(as_frame(data, "exog"))
        assert coded.offset is not None
        return _with_gaps(coded.offset, coded.complete)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe()

    def __repr__(self) -> str:
        return self.design.formula

    # statsmodels looks at a formula as text, to see whether it has a left side.
    def __contains__(self, text: object) -> bool:
        return str(text) in self.design.formula

    def strip(self) -> str:
        return self.design.formula.strip()


# --------------------------------------------------------------------------------------------------
# A design's factors with a dummy for every level, which no choice of a baseline can change.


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
    families: dict[frozenset[int], list[ColumnBlock]] = {}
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


def _recoded(blocks: list[ColumnBlock]) -> tuple[Floats, Floats]:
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
        return np.hstack(
            [fill([ColumnBlock(0, 0, _width(p), p)], values, len(cells)) for p in products]
        )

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
