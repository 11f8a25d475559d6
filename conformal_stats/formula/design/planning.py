"""The columns and terms of a design, which follow from the shapes of its variables alone."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from conformal_stats.formula.design.coding import Layout, Shape, lay_out
from conformal_stats.formula.functions.smooths import SmoothPenalty
from conformal_stats.formula.syntax.expressions import Expression, columns_of
from conformal_stats.formula.syntax.parsing import Parsed, RandomTerm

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
