"""A learned design in patsy's form, so that statsmodels knows its terms and can read new rows.

patsy does not evaluate the formula. Each term is one of its factors, which hands over the
columns that the design has coded.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import patsy

from conformal_stats.arrays import Floats, Ints
from conformal_stats.data.frames import as_frame
from conformal_stats.formula.design.learned import FormulaDesign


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
