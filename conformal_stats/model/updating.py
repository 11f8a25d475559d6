"""Fitting again with some arguments changed."""

from dataclasses import replace
from typing import Any

from conformal_stats.data.frames import as_frame
from conformal_stats.formula import update_formula
from conformal_stats.model.fitted import Fitted, carry_out
from conformal_stats.model.partition import carried_over
from conformal_stats.model.roles import ROLES, SIDE_FORMULAS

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
    call = fitted.call.updated(arguments)
    inherited = _OF_THE_METHOD - arguments.keys()
    data = fitted.data
    if new_data is not None:
        data = as_frame(new_data).copy()
        for name in inherited:
            value = carried_over(getattr(call, name), fitted.data.index, data.index, name)
            call = replace(call, **{name: value})
    return carry_out(call, data, names, lost=scope.lost, optional=inherited)
