"""Learning a formula from the fitted table."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.data.columns import Values
from conformal_stats.data.inputs import Input
from conformal_stats.data.levels import Levels, check_not_numbers, warn_of_lookalikes
from conformal_stats.errors import ConformalError, listing, warn
from conformal_stats.formula.coding import Layout, lay_out
from conformal_stats.formula.design import Coded, Coder, Design, Term
from conformal_stats.formula.expressions import columns_of
from conformal_stats.formula.parsing import Parsed, parse
from conformal_stats.formula.responses import Response
from conformal_stats.formula.terms import check_text
from conformal_stats.formula.variables import Table, Variable, bind_names, evaluate_complete


def _inverse(function: Callable[[Floats], Floats]) -> Callable[[Floats], Floats]:
    def inverse(values: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return function(values)

    return inverse


_INVERSES = {
    "log": _inverse(np.exp),
    "log1p": _inverse(np.expm1),
    "log2": _inverse(np.exp2),
    "log10": _inverse(lambda values: np.power(10.0, values)),
    "sqrt": _inverse(lambda values: np.maximum(values, 0) ** 2),
}


def learn_design(
    formula: str,
    frame: pd.DataFrame,
    scope: Mapping[str, Any],
    *,
    response: str | None = "numeric",
    reserved: Iterable[Hashable] = (),
    usable: Mask | None = None,
    argument: str = "formula",
    penalties: bool = False,
) -> tuple[Design, Coded]:
    """Learn a formula from a table, and code that table.

    `response` is "numeric", "binary", "labels", "ordered", or None for a one-sided formula.
    `.` leaves out the `reserved` columns. Rows that are not `usable` count as incomplete.
    `s(x)` and `(1 | g)` are refused unless the caller applies their `penalties`.
    """
    names = tuple(frame.columns.tolist())
    parsed = parse(check_text(formula, argument), names, tuple(reserved), bool(response), argument)
    side = parsed.response
    constants: dict[str, Any] = {}

    def bind(expression: Any) -> Variable:
        return Variable(expression, bind_names(expression, scope, constants, names))

    outcomes = [bind(part) for part in side.parts] if side else []
    variables = [bind(expression) for expression in parsed.variables]
    for expression in parsed.removed:
        bind(expression)
    for message in parsed.warnings:
        warn(message)

    table = Table(frame, {})
    with np.errstate(all="ignore"):
        values, complete = evaluate_complete(outcomes + variables, table, usable, learning=True)
        observed = values[: len(outcomes)]
        values = values[len(outcomes) :]
        outcome = None
        y = None
        if side and response:
            outcome = Response.learn(side, outcomes, observed, response)
            y = outcome.code(observed, frame.index, complete)
        coder = _learn_coder(parsed, variables, values, complete)
        coded = coder.assemble(values, complete, frame, y)
    terms = _terms(parsed, variables, coder.layout)
    if not penalties:
        _refuse_penalties(terms, argument)
    design = Design(
        formula=formula,
        expanded=parsed.expanded,
        names=coder.layout.names,
        terms=terms,
        has_intercept=() in parsed.terms[:1],
        predictors=columns_of(*parsed.variables),
        numeric_predictors=_numeric_predictors(parsed, table.inputs),
        back_transform=_back_transform(outcomes[0] if len(outcomes) == 1 else None, constants),
        constants=constants,
        inputs=table.inputs,
        outcome=outcome,
        coder=coder,
    )
    return design, coded


def _learn_coder(
    parsed: Parsed, variables: list[Variable], values: list[Values], complete: Mask
) -> Coder:
    """Choose the levels and the columns. Factors among the `values` lose their unused levels."""
    count = int(np.count_nonzero(complete))
    levels = {}
    for i in range(len(variables) - parsed.offsets):
        value = values[i]
        if isinstance(value, Levels):
            values[i] = value = _learn_levels(value, variables[i], dropped=len(complete) - count)
            levels[i] = value.labels
    groups = [i for i, variable in enumerate(variables) if variable.expression.is_random]
    labels = [variable.label for variable in variables]
    layout = lay_out(parsed.terms, labels, values, groups, count)
    return Coder(variables, parsed.offsets, levels, groups, layout)


def _learn_levels(values: Levels, variable: Variable, dropped: int) -> Levels:
    if values.is_boolean and len(values.labels) < 2:
        values = values.matched([False, True], variable.label)
    if values.is_boolean:
        return values
    used = values.used()
    if len(used.labels) < 2:
        advice = "Leave it out of the formula."
        if dropped and len(values.labels) > 1:
            advice = (
                f"Rows with missing values ({dropped:,} here) are dropped first, which can take "
                "away the other levels. Fill those values in, or leave out the term."
            )
        raise ConformalError(
            f"{variable.label!r} has only the level {listing(used.labels)} in the rows that are "
            f"fitted, and a factor needs two. {advice}"
        )
    check_not_numbers(used, variable.label, variable.expression.text)
    warn_of_lookalikes(used, variable.label, variable.expression.text)
    return used


def _terms(parsed: Parsed, variables: Sequence[Variable], layout: Layout) -> tuple[Term, ...]:
    widths = [0] * len(parsed.terms)
    for block in layout.blocks:
        widths[block.term] += block.stop - block.start
    terms = []
    start = 0
    for positions, width in zip(parsed.terms, widths, strict=True):
        terms.append(_term([variables[i] for i in positions], slice(start, start + width)))
        start += width
    return tuple(terms)


def _term(variables: Sequence[Variable], columns: slice) -> Term:
    labels = tuple(variable.label for variable in variables)
    name = ":".join(labels) or "Intercept"
    penalty = None
    group = None
    for variable in variables:
        if variable.expression.is_random:
            penalty = np.eye(columns.stop - columns.start)
            group = variable.columns[0]
        elif variable.penalty is not None:
            penalty = variable.penalty
    if penalty is not None and len(variables) > 1:
        raise ConformalError(
            f"{name!r} crosses a smooth with another variable, but s() must be a term of its own. "
            "For a curve in each group, use ns(), as in ns(x, df=4) * g."
        )
    return Term(
        name=name,
        columns=columns,
        variables=labels,
        predictors=columns_of(*(variable.expression for variable in variables)),
        text=":".join(variable.expression.text for variable in variables) or "1",
        penalty=penalty,
        group=group,
    )


def _refuse_penalties(terms: Sequence[Term], argument: str) -> None:
    for term in terms:
        if term.penalty is not None:
            raise ConformalError(
                f"`{argument}` cannot hold the penalised term {term.name!r}. Use ns(x, df=4) for a "
                "curve, and factor(g) for groups."
            )


def _numeric_predictors(parsed: Parsed, inputs: Mapping[Hashable, Input]) -> tuple[Any, ...]:
    """Return the columns that enter some term as numbers or dates."""
    found = []
    for expression in parsed.variables[: len(parsed.variables) - parsed.offsets]:
        for identifier, name in expression.columns.items():
            if identifier in expression.outside_factors and inputs[name].is_numeric:
                found.append(name)
    return tuple(dict.fromkeys(found))


def _back_transform(
    target: Variable | None, constants: Mapping[str, Any]
) -> Callable[[Floats], Floats] | None:
    name = (target and target.expression.function_of_column) or ""
    module, _, function = name.rpartition(".")
    ours = (
        target.names.get(module) is np if target and module else not callable(constants.get(name))
    )
    return _INVERSES.get(function) if ours else None
