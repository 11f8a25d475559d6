"""Fitting again with some arguments changed."""

from dataclasses import replace
from typing import Any

from conformal_stats.data.frames import as_frame
from conformal_stats.fitting.fitted import Fitted, carry_out
from conformal_stats.formula import means_all_columns, quote, update_formula
from conformal_stats.reading.call import Call
from conformal_stats.reading.partition import carried_over
from conformal_stats.reading.roles import ROLES, SIDE_FORMULAS

# These belong to a method, so an inherited one is dropped where the new method has no use for it.
_OF_THE_METHOD = {"calibration", "folds", "n_jobs"}


def update(fitted: Fitted, formula: str | None, arguments: dict[str, Any]) -> Fitted:
    """Carry out the fit's call again. `arguments` are those of `conformal`, `data` included."""
    arguments = dict(arguments)
    new_data = arguments.pop("data", None)
    scope = fitted.scope if new_data is None else replace(fitted.scope, lost=())
    scope.check_columns(arguments.get(role) for role in ROLES)
    names = scope.for_formulas(*(arguments.get(side) for side in SIDE_FORMULAS), update=formula)
    if formula is not None:
        arguments["formula"] = update_formula(fitted.design.expanded, formula)
    call = _with_dots_fixed(fitted, arguments).updated(arguments)
    inherited = _OF_THE_METHOD - arguments.keys()
    data = fitted.data
    if new_data is not None:
        data = as_frame(new_data).copy()
        for name in inherited:
            value = carried_over(getattr(call, name), fitted.data.index, data.index, name)
            call = replace(call, **{name: value})
    return carry_out(call, data, names, lost=scope.lost, optional=inherited)


def _with_dots_fixed(fitted: Fitted, arguments: dict[str, Any]) -> Call:
    """The fit's call, in which a dot keeps to the columns that it stood for at first."""
    call = fitted.reader.expanded_call()
    if not means_all_columns(fitted.formula):
        return replace(call, formula=fitted.formula)
    # A dot would have left out a column that is now given such a role.
    for name, role in ROLES.items():
        column = arguments.get(name)
        if role.is_reserved and isinstance(column, str) and column in fitted.design.predictors:
            call = replace(call, formula=update_formula(call.formula, f". ~ . - {quote(column)}"))
    return call
