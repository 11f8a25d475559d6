"""The rows of a table in which every variable has a value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.data.columns import Values, is_clean
from conformal_stats.data.frames import name_rows
from conformal_stats.data.levels import Levels
from conformal_stats.errors import ConformalError, listing
from conformal_stats.formula.design.scope import Scope
from conformal_stats.formula.design.table import InputTable
from conformal_stats.formula.design.variables import Evaluated, Variable


class Complete(NamedTuple):
    """The complete rows, and each variable's values in them, which are finite."""

    rows: Mask
    values: list[Values]
    # A sentence for each unseen level that has made rows incomplete.
    unseen: list[str]


def learn_complete(
    variables: Sequence[Variable], table: InputTable, scope: Scope, usable: Mask | None
) -> Complete:
    """Learn the variables from the fitted table, which must have a complete row."""
    if not table.count:
        raise ConformalError("The data has no rows to fit.")
    evaluated = [variable.learn(table, scope) for variable in variables]
    complete = _keep_complete(variables, evaluated, table, usable)
    if not complete.rows.any():
        raise _no_rows(variables, evaluated)
    return complete


def evaluate_complete(
    variables: Sequence[Variable], table: InputTable, usable: Mask | None = None
) -> Complete:
    """Evaluate learned variables. Rows that are not `usable` count as incomplete."""
    evaluated = [variable.evaluate(table) for variable in variables]
    return _keep_complete(variables, evaluated, table, usable)


def _keep_complete(
    variables: Sequence[Variable],
    evaluated: list[Evaluated],
    table: InputTable,
    usable: Mask | None,
) -> Complete:
    rows = np.ones(table.count, bool) if usable is None else np.array(usable, bool)
    unseen: list[str] = []
    for found in evaluated:
        if found.missing is not None:
            rows &= ~found.missing
            unseen += found.unseen
    kept = None if rows.all() else np.flatnonzero(rows)
    values = []
    for variable, found in zip(variables, evaluated, strict=True):
        value = found.values if kept is None else found.values[kept]
        if found.missing is not None and not isinstance(value, Levels):
            check_finite(value, repr(variable.label), table.frame, rows)
        values.append(value)
    return Complete(rows, values, unseen)


def _no_rows(variables: Sequence[Variable], evaluated: list[Evaluated]) -> ConformalError:
    gaps = {}
    for variable, found in zip(variables, evaluated, strict=True):
        if found.missing is not None and found.missing.any():
            gaps[variable.label] = np.count_nonzero(found.missing)
    worst = sorted(gaps, key=lambda label: -gaps[label])
    hint = f" Most are in {listing(worst)}: fill them in, or leave that out." if worst else ""
    return ConformalError(f"No rows are left to fit, since each has a missing value.{hint}")


def check_finite(values: Floats, subject: str, frame: pd.DataFrame, complete: Mask) -> None:
    """Refuse values of the complete rows that are infinite or undefined."""
    if is_clean(values):
        return
    wrong = np.zeros(len(frame), bool)
    wrong[complete] = ~np.isfinite(values.reshape(len(values), -1)).all(axis=1)
    if wrong.any():
        raise ConformalError(
            f"{subject} is infinite or undefined in {name_rows(frame.index, wrong)}. Correct the "
            "values, leave out such rows, or use another transform, such as log1p() for zeros."
        )


def one_column(values: Values, label: str) -> Values:
    """Return values that must not be a matrix."""
    if isinstance(values, Levels) or values.ndim == 1:
        return values
    if values.shape[1] > 1:
        raise ConformalError(f"{label!r} must be one column, but has {values.shape[1]}.")
    return values[:, 0]
