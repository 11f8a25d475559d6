"""From variables to the terms and columns of the design matrix, dense or sparse."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy

from conformal_stats.arrays import Floats, Ints
from conformal_stats.data.columns import Values
from conformal_stats.data.levels import Levels
from conformal_stats.errors import ConformalError
from conformal_stats.formula.expressions import Expression, columns_of
from conformal_stats.formula.limits import MOST_COLUMNS, MOST_FACTORS, MOST_SLOPES, check_size
from conformal_stats.formula.parsing import Parsed, RandomTerm
from conformal_stats.formula.smooths import SmoothPenalty
from conformal_stats.matrices import SparseMatrix, column_products

# --------------------------------------------------------------------------------------------------
# Which factors of a term lose a level, and how their levels are coded. Both are as in patsy.

# Some factors that are crossed, and for each whether it keeps a column for every level.
Crossing = dict[int, bool]


def new_parts(factors: Sequence[int], spanned: set[frozenset[int]]) -> list[Crossing]:
    """Return the crossings that add a term's cells to what is `spanned`, which then grows.

    The cells of `a:b` are spanned by 1, a, b and a:b, where each factor has lost a level. Those
    that earlier terms lack are merged where they can be: 1 and a make an a with every level.
    """
    parts = []
    for size in range(len(factors) + 1):
        for subset in itertools.combinations(factors, size):
            if frozenset(subset) not in spanned:
                spanned.add(frozenset(subset))
                parts.append(dict.fromkeys(subset, False))
    while _merge_first_pair(parts):
        pass
    return parts


def _merge_first_pair(parts: list[Crossing]) -> bool:
    """Merge a crossing into a later one that has one more factor, and tell if there was one."""
    for position, smaller in enumerate(parts):
        for larger in parts[position + 1 :]:
            if len(larger) == len(smaller) + 1 and smaller.items() <= larger.items():
                (extra,) = larger.keys() - smaller.keys()
                larger[extra] = True
                del parts[position]
                return True
    return False


def contrast_matrix(levels: list[Any], contrast: Any, *, keeps_all: bool) -> patsy.ContrastMatrix:
    """Return a factor's contrasts, from anything that patsy's C() takes."""
    if contrast is None:
        contrast = patsy.Treatment
    if callable(contrast):
        contrast = contrast()
    if isinstance(contrast, patsy.ContrastMatrix):
        return contrast
    if hasattr(contrast, "code_with_intercept"):
        if keeps_all:
            return contrast.code_with_intercept(levels)
        return contrast.code_without_intercept(levels)
    width = len(np.asarray(contrast, float).T)
    return patsy.ContrastMatrix(contrast, [f"[custom{column}]" for column in range(width)])


# --------------------------------------------------------------------------------------------------
# From variables to the columns of the design matrix.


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
class ColumnBlock:
    """Neighbouring columns of one term: all products of one column from each part."""

    term: int
    start: int
    stop: int
    parts: tuple[BlockPart, ...]


class Layout(NamedTuple):
    """The blocks of a design, and the names of its columns."""

    blocks: list[ColumnBlock]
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
    blocks: list[ColumnBlock] = []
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
        blocks.append(ColumnBlock(coding.term, start, len(names), tuple(parts)))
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


def fill(blocks: Sequence[ColumnBlock], values: Sequence[Values], rows: int) -> Floats:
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


# --------------------------------------------------------------------------------------------------
# The design matrix in sparse form, for large tables whose columns are mostly dummies.

# The sparse form pays for designs that are at least this large, and at most this full.
_FEW_CELLS = 10**6
_SPARSE_SHARE = 0.05


def is_mostly_zeros(blocks: Sequence[ColumnBlock], rows: int) -> bool:
    """Whether a design is large, and few of its cells can be other than 0."""
    columns = blocks[-1].stop if blocks else 0
    if rows * columns < _FEW_CELLS:
        return False
    entries = sum(math.prod(map(_most_entries, block.parts)) for block in blocks)
    return entries <= _SPARSE_SHARE * columns


def _most_entries(part: BlockPart) -> int:
    """The most columns of a part that are not 0 in one row."""
    if part.contrast is None:
        return len(part.suffixes)
    return int(np.count_nonzero(part.contrast, axis=0).max())


def fill_sparse(blocks: Sequence[ColumnBlock], values: Sequence[Any], rows: int) -> SparseMatrix:
    """Return the design matrix of rows that have no missing value."""
    from scipy import sparse

    filled = []
    for block in blocks:
        columns = sparse.csr_array(np.ones((rows, 1)))
        for part in block.parts:
            value = values[part.variable]
            if part.contrast is None:
                own = sparse.csr_array(value.reshape(rows, -1), dtype=float)
            else:
                own = sparse.csr_array(part.contrast.T)[value.codes]
            columns = column_products(columns, own)
        filled.append(columns)
    return SparseMatrix(sparse.csr_array(sparse.hstack(filled)))


# --------------------------------------------------------------------------------------------------
# The columns and terms of a design, which follow from the shapes of its variables alone.

# A plan holds each factor's contrasts, so only those of small factors are kept for the next fit.
_MOST_LEVELS_KEPT = 100


@dataclass(frozen=True, eq=False)
class Term:
    """One term of a formula, such as `a:b`, and its place in the design matrix."""

    name: str
    columns: slice
    # The labels of the variables that it multiplies. The intercept has none.
    variables: tuple[str, ...]
    # The columns of the data that it reads.
    predictors: tuple[Hashable, ...]
    # As formula text, so that ". ~ . - " + text drops it.
    text: str
    # A smooth has one, or one for each level of its `by`.
    penalties: tuple[SmoothPenalty, ...] = ()
    # For a random term, which has no columns in the design matrix, those that hold its groups.
    groups: tuple[Hashable, ...] = ()

    @property
    def is_random_effect(self) -> bool:
        return bool(self.groups)

    @property
    def is_penalised(self) -> bool:
        return bool(self.penalties or self.groups)


class DesignPlan(NamedTuple):
    """A design's layout, and its terms before they get their penalties."""

    layout: Layout
    terms: tuple[Term, ...]


def plan(parsed: Parsed, shapes: tuple[Shape, ...], rows: int) -> DesignPlan:
    """Plan a design. Small fits come in long runs of the same plan, so theirs is kept."""
    if all(shape.width <= _MOST_LEVELS_KEPT and shape.contrast is None for shape in shapes):
        return _kept_plan(parsed, shapes, rows)
    return _new_plan(parsed, shapes, rows)


def _new_plan(parsed: Parsed, shapes: tuple[Shape, ...], rows: int) -> DesignPlan:
    labels = [expression.label for expression in parsed.variables]
    layout = lay_out(parsed.terms, labels, shapes, rows)
    widths = dict.fromkeys(range(len(parsed.terms)), 0)
    for block in layout.blocks:
        widths[block.term] += block.stop - block.start
    terms = []
    start = 0
    for positions, width in zip(parsed.terms, widths.values(), strict=True):
        expressions = [parsed.variables[i] for i in positions]
        terms.append(_term(expressions, slice(start, start + width)))
        start += width
    terms += [_random_term(parsed, term, slice(start, start)) for term in parsed.random]
    return DesignPlan(layout, tuple(terms))


_kept_plan = functools.lru_cache(maxsize=16)(_new_plan)


def _term(expressions: Sequence[Expression], columns: slice) -> Term:
    labels = tuple(expression.label for expression in expressions)
    return Term(
        name=":".join(labels) or "Intercept",
        columns=columns,
        variables=labels,
        predictors=columns_of(*expressions),
        text=":".join(expression.text for expression in expressions) or "1",
    )


def _random_term(parsed: Parsed, term: RandomTerm, columns: slice) -> Term:
    slopes = [parsed.variables[i] for positions in term.slopes for i in positions]
    groups = [parsed.variables[i] for i in term.groups]
    return Term(
        name=term.name,
        columns=columns,
        variables=(term.name,),
        predictors=columns_of(*slopes, *groups),
        text=term.text,
        groups=columns_of(*groups),
    )


# --------------------------------------------------------------------------------------------------
# Random effects as codes of levels, with the columns that the effects multiply.


@dataclass(frozen=True, eq=False)
class GroupingCoder:
    """All random terms of one grouping, whose levels are the combinations of some `columns`."""

    columns: tuple[Hashable, ...]
    # The positions of those columns among the formula's variables, and the labels of each.
    variables: tuple[int, ...]
    labels: list[list[Any]]
    # For each level, its code in each column.
    cells: Ints
    # The slopes of each term, by its name.
    layouts: dict[str, Layout]

    @property
    def name(self) -> str:
        return ":".join(map(str, self.columns))

    @property
    def slope_names(self) -> list[str]:
        return [name for layout in self.layouts.values() for name in layout.names]

    @property
    def index(self) -> pd.Index:
        """The labels of the levels."""
        pairs = zip(self.labels, self.cells.T, strict=True)
        arrays = [pd.Index(labels, tupleize_cols=False)[codes] for labels, codes in pairs]
        index = pd.MultiIndex.from_arrays(arrays) if len(arrays) > 1 else arrays[0]
        return index.set_names(list(self.columns))

    @cached_property
    def _known(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_arrays(self.cells.T)

    def levels(self, values: Sequence[Any]) -> Ints:
        """Each row's level, or −1 for a new one."""
        codes = [values[variable].codes for variable in self.variables]
        if len(codes) == 1:
            return codes[0]
        return self._known.get_indexer(pd.MultiIndex.from_arrays(codes))


def learn_groupings(parsed: Parsed, values: Sequence[Any], rows: int) -> list[GroupingCoder]:
    """Gather the random terms by their groupings."""
    gathered: dict[frozenset[int], list[RandomTerm]] = {}
    for term in parsed.random:
        gathered.setdefault(frozenset(term.groups), []).append(term)
    labels = [expression.label for expression in parsed.variables]
    shapes = [shape_of(value) for value in values] if gathered else []
    groupings = []
    for terms in gathered.values():
        factors: list[Levels] = [values[variable] for variable in terms[0].groups]
        cells = np.arange(len(factors[0].labels))[:, None]
        if len(factors) > 1:
            combinations = pd.MultiIndex.from_arrays([factor.codes for factor in factors])
            cells = combinations.unique().sort_values().to_frame().to_numpy()
        grouping = GroupingCoder(
            columns=tuple(parsed.variables[i].column_names[0] for i in terms[0].groups),
            variables=terms[0].groups,
            labels=[factor.labels for factor in factors],
            cells=cells,
            layouts={term.name: lay_out(term.slopes, labels, shapes, rows) for term in terms},
        )
        if len(grouping.slope_names) > MOST_SLOPES:
            raise ConformalError(
                f"Each level of {grouping.name!r} has {len(grouping.slope_names)} random effects, "
                f"and the limit is {MOST_SLOPES}. For a factor f, write (1 | g/f) for (f | g)."
            )
        groupings.append(grouping)
    return groupings


def random_roles(
    groupings: Sequence[GroupingCoder], values: Sequence[Any], rows: int
) -> dict[str, Floats]:
    """A column of levels for each grouping, and the slopes of all."""
    if not groupings:
        return {}
    layouts = [layout for grouping in groupings for layout in grouping.layouts.values()]
    levels = [grouping.levels(values) for grouping in groupings]
    slopes = [fill(layout.blocks, values, rows).T for layout in layouts]
    return {"levels": np.array(levels, dtype=np.intp).T, "slopes": np.vstack(slopes).T}


def among_fitted(found: Levels, labels: list[Any], column: Hashable) -> Levels:
    """Code a column of groups by the fitted labels, with −1 for a new one."""
    codes = found.positions_in(labels, unseen=-1)
    new = [found.labels[code] for code in pd.unique(found.codes[codes < 0])]
    for is_text in {isinstance(label, str) for label in new}:
        others = {_converted(each): each for each in labels if isinstance(each, str) != is_text}
        for label in new if others else ():
            if isinstance(label, str) == is_text and _converted(label) in others:
                raise ConformalError(
                    f"{column!r} has {label!r} where the fitted rows had "
                    f"{others[_converted(label)]!r}, so it would count as a new level. Convert the "
                    "column to the type that it had when fitted."
                )
    return Levels(codes, labels)


def _converted(label: Any) -> Any:
    """What a label has in common with its spelling as text, or as a number or a date."""
    text = str(label).strip().removesuffix(" 00:00:00").casefold()
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text
