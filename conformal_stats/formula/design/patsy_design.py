"""A learned design in patsy's form, so that statsmodels knows its terms and can read new rows.

patsy does not evaluate the formula. Each term is one numerical factor, which hands over the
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
    origin: None = None

    def name(self) -> str:
        return self.label

    def eval(self, state: Any, data: Any) -> Floats:
        return self.read(data)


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
        factors[term] = _Factor(label, len(own), source.reader(place))

    terms = [patsy.INTERCEPT] if design.has_intercept and 0 in kept else []
    for term, factor in factors.items():
        inside = [factors[other] for other in factors if set(other.variables) < set(term.variables)]
        terms.append(_Term(factor, inside))
    return _design_info([design.names[column] for column in kept], terms)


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
