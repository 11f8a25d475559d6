"""Learning a formula from the fitted table."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Mask
from conformal_stats.data.columns import Values
from conformal_stats.data.levels import Levels
from conformal_stats.data.spelling import (
    check_not_numbers,
    warn_of_lookalikes,
    warn_of_missing_marks,
)
from conformal_stats.errors import ConformalError, listing, warn
from conformal_stats.formula.design.back_transform import Extremes
from conformal_stats.formula.design.coding import shape_of
from conformal_stats.formula.design.complete import learn_complete
from conformal_stats.formula.design.groupings import learn_groupings
from conformal_stats.formula.design.learned import Coded, Coder, FormulaDesign
from conformal_stats.formula.design.planning import Term, plan
from conformal_stats.formula.design.responses import Response
from conformal_stats.formula.design.scope import ACCEPTED_KEY, Scope
from conformal_stats.formula.design.table import InputTable
from conformal_stats.formula.design.variables import Computed, Variable, make_variable
from conformal_stats.formula.limits import check_smooth_columns
from conformal_stats.formula.syntax.parsing import Parsed, parse
from conformal_stats.formula.syntax.tokens import check_text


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
) -> tuple[FormulaDesign, Coded]:
    """Learn a formula from a table, and code that table.

    `response` is "numeric", "binary", "labels", "ordered", or None for a one-sided formula.
    `.` leaves out the `reserved` columns. Rows that are not `usable` count as incomplete.
    `s(x)` and `(x | g)` are refused unless the caller applies their `penalties`.
    """
    names = tuple(frame.columns.tolist())
    meanings = Scope(scope, names)
    parsed = parse(
        check_text(formula, argument),
        names,
        reserved=tuple(reserved),
        argument=argument,
        is_two_sided=response is not None,
    )
    side = parsed.response
    table = InputTable(frame, inputs={})
    with np.errstate(all="ignore"):
        outcomes = [make_variable(part, meanings) for part in side.parts] if side else []
        variables = [make_variable(expression, meanings) for expression in parsed.variables]
        for expression in parsed.removed:
            # In a scope of its own, since the fit keeps nothing of a term that it does not have.
            Scope(scope, names).bind(expression)
        for message in parsed.warnings:
            warn(message)

        complete = learn_complete(outcomes + variables, table, meanings, usable)
        observed = complete.values[: len(outcomes)]
        values = complete.values[len(outcomes) :]
        outcome = None
        y = None
        if side and response:
            outcome = Response.learn(side, outcomes, observed, response)
            y = outcome.code(observed, frame.index, complete.rows)
        count = int(np.count_nonzero(complete.rows))
        levels = _learn_factors(parsed, variables, values, dropped=table.count - count)
        layout, terms = plan(parsed, tuple(map(shape_of, values)), count)
        terms = _with_penalties(terms, parsed, variables, is_stored=ACCEPTED_KEY in scope)
        coder = Coder(
            variables, parsed.offsets, levels, layout, learn_groupings(parsed, values, count)
        )
        coded = coder.assemble(values, complete.rows, frame, y)
    if not penalties:
        _refuse_penalties(terms, argument)
    design = FormulaDesign(
        formula=formula,
        expanded=parsed.expanded,
        names=list(layout.names),
        terms=terms,
        has_intercept=() in parsed.terms[:1],
        predictors=parsed.predictors,
        outside_factors=parsed.outside_factors,
        extremes=_extremes(outcome, table, coded),
        constants=meanings.constants,
        inputs=table.inputs,
        outcome=outcome,
        coder=coder,
    )
    return design, coded


def _learn_factors(
    parsed: Parsed, variables: list[Variable], values: list[Values], dropped: int
) -> dict[int, list[Any]]:
    """Return each factor's levels by its position, and drop its unused ones from the `values`."""
    levels = {}
    for i, value in enumerate(values[: len(values) - parsed.offsets]):
        if isinstance(value, Levels):
            factor = _learn_levels(value, variables[i], dropped)
            values[i] = factor
            levels[i] = factor.labels
    return levels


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
    warn_of_missing_marks(used, variable.label, variable.expression.text)
    return used


def _with_penalties(
    terms: tuple[Term, ...], parsed: Parsed, variables: Sequence[Variable], *, is_stored: bool
) -> tuple[Term, ...]:
    """Give the smooths their penalties."""
    smooths = {i: smooth for i, each in enumerate(variables) if (smooth := each.smooth) is not None}
    if not smooths:
        return terms
    if not is_stored:
        check_smooth_columns(sum(smooth.width for smooth in smooths.values()))
    for random in parsed.random:
        if any(smooths.keys() & positions for positions in random.slopes):
            raise ConformalError(
                f"{random.name!r} has a smooth as a slope. Use ns(x, df=2) there, or s(x, by=g)."
            )
    penalised = list(terms)
    for place, positions in enumerate(parsed.terms):
        if smooths.keys() & positions:
            if len(positions) > 1:
                raise ConformalError(
                    f"{terms[place].name!r} crosses a smooth with another variable, but a smooth "
                    "must be a term of its own. For a curve in each group, write g + s(x, by=g)."
                )
            penalties = tuple(smooths[positions[0]].penalties())
            penalised[place] = replace(terms[place], penalties=penalties)
    return tuple(penalised)


def _refuse_penalties(terms: Sequence[Term], argument: str) -> None:
    for term in terms:
        if term.is_penalised:
            raise ConformalError(
                f"`{argument}` cannot hold the penalised term {term.name!r}. Use ns(x, df=4) for a "
                "curve, and factor(g) for groups."
            )


def _extremes(outcome: Response | None, table: InputTable, coded: Coded) -> Extremes | None:
    """Return the extremes of a response that is computed from one column of numbers."""
    if outcome is None or outcome.labels is not None or len(outcome.variables) > 1:
        return None
    (variable,) = outcome.variables
    if not isinstance(variable, Computed) or len(variable.columns) > 1:
        return None
    column = table.values(variable.columns[0])
    if isinstance(column, Levels) or table.inputs[variable.columns[0]].time_kind is not None:
        return None
    assert coded.y is not None
    fitted = column[coded.complete]
    rows = [fitted.argmin(), fitted.argmax()]
    return Extremes(variable, fitted[rows], coded.y[rows])
