"""A formula learned from one table, which then codes any other."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.data.columns import Labels, Values, binary_labels, code_binary, to_numbers
from conformal_stats.data.frames import name_rows
from conformal_stats.data.inputs import Input
from conformal_stats.data.levels import Levels, as_levels, check_not_numbers, warn_of_lookalikes
from conformal_stats.data.limits import check_size
from conformal_stats.errors import ConformalError, listing, warn
from conformal_stats.formula.coding import Block, fill, lay_out
from conformal_stats.formula.parsing import Parsed, columns_of, parse
from conformal_stats.formula.terms import check_text
from conformal_stats.formula.variables import Rows, Variable, bind_names, is_clean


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


@dataclass(frozen=True, eq=False)
class Coded:
    """The arrays of a table's complete rows, and which rows those are."""

    complete: Mask
    x: Floats
    offset: Floats | None
    y: Floats | None


@dataclass(frozen=True, eq=False)
class Design:
    """A formula with its levels, knots, centres and constants fixed."""

    formula: str
    expanded: str
    names: list[str]
    has_intercept: bool
    response_name: str | None
    response_columns: tuple[Any, ...]
    response_is_column: bool
    predictors: tuple[Any, ...]
    numeric_predictors: tuple[Any, ...]
    labels: Labels | None
    back_transform: Callable[[Floats], Floats] | None
    constants: dict[str, Any]
    _inputs: dict[Hashable, Input] = field(repr=False)
    _response: Variable | None = field(repr=False)
    _variables: list[Variable] = field(repr=False)
    _offsets: int = field(repr=False)
    # Of each variable: a factor's labels, or None for numbers.
    _levels: list[list[Any] | None] = field(repr=False)
    _blocks: list[Block] = field(repr=False)

    def code(self, frame: pd.DataFrame) -> Coded:
        """Code new rows, which need not have the response."""
        rows = Rows(frame, self._inputs)
        check_size(rows.count, len(self.names), "")
        with np.errstate(all="ignore"):
            values, complete = _evaluate(self._variables, rows, None, learning=False)
            for i, labels in enumerate(self._levels):
                label = self._variables[i].label
                if labels is None:
                    values[i] = to_numbers(values[i], label)
                elif len(values[i]):
                    values[i] = as_levels(values[i]).matched(labels, label)
            return _assemble(self._blocks, values, self._offsets, complete, frame, None)

    def response(self, frame: pd.DataFrame) -> Floats:
        """Return the response of every row, with NaN where it is missing."""
        assert self._response is not None
        with np.errstate(all="ignore"):
            rows = Rows(frame, self._inputs)
            (values,), complete = _evaluate([self._response], rows, None, learning=False)
        y = np.full(len(frame), np.nan)
        y[complete] = _code_response(values, self.labels, self._response.label)
        return y


def learn_design(
    formula: str,
    frame: pd.DataFrame,
    scope: Mapping[str, Any],
    *,
    response: str | None = "numeric",
    reserved: Iterable[Hashable] = (),
    usable: Mask | None = None,
    argument: str = "formula",
) -> tuple[Design, Coded]:
    """Learn a formula from a table, and code that table.

    `response` is "numeric", "binary", or None for a one-sided formula. `.` leaves out the
    `reserved` columns. Rows that are not `usable` count as incomplete.
    """
    names = tuple(frame.columns.tolist())
    parsed = parse(check_text(formula, argument), names, tuple(reserved), bool(response), argument)
    constants: dict[str, Any] = {}
    outcome = [parsed.response] if parsed.response else []
    variables = [
        Variable(expression, bind_names(expression, scope, constants, names))
        for expression in [*outcome, *parsed.variables]
    ]
    for expression in parsed.removed:
        bind_names(expression, scope, constants, names)
    for message in parsed.warnings:
        warn(message)
    rows = Rows(frame, {})
    with np.errstate(all="ignore"):
        values, complete = _evaluate(variables, rows, usable, learning=True)
        target, y, labels = None, None, None
        if outcome:
            target, observed = variables.pop(0), values.pop(0)
            if target.transforms:
                raise ConformalError(
                    f"The response {target.label!r} would be learned from all rows, which breaks "
                    "the coverage guarantee. Use the plain response, or fixed numbers inside I()."
                )
            if response == "binary":
                labels = binary_labels(
                    _one_column(observed, target.label), target.label, "The response"
                )
            elif isinstance(observed, Levels) and _is_two_words(observed.used()):
                raise ConformalError(
                    f"The response {target.label!r} must hold numbers, but has the labels "
                    f'{listing(observed.used().labels)}. For two labels, use family="binomial".'
                )
            y = _code_response(observed, labels, target.label)
        in_terms = len(variables) - parsed.offsets
        for i, value in enumerate(values[:in_terms]):
            if isinstance(value, Levels):
                values[i] = _learn_levels(value, variables[i])
        labelled = [variable.label for variable in variables]
        blocks, columns = lay_out(parsed.terms, labelled, values, int(np.count_nonzero(complete)))
        coded = _assemble(blocks, values, parsed.offsets, complete, frame, y)
    design = Design(
        formula=formula,
        expanded=parsed.expanded,
        names=columns,
        has_intercept=() in parsed.terms[:1],
        response_name=target.label if target else None,
        response_columns=columns_of(*outcome),
        response_is_column=bool(target and target.expression.code is None),
        predictors=columns_of(*parsed.variables),
        numeric_predictors=_numeric_predictors(parsed, rows.inputs),
        labels=labels,
        back_transform=_back_transform(target, constants),
        constants=constants,
        _inputs=rows.inputs,
        _response=target,
        _variables=variables,
        _offsets=parsed.offsets,
        _levels=[value.labels if isinstance(value, Levels) else None for value in values],
        _blocks=blocks,
    )
    return design, coded


def _evaluate(
    variables: Sequence[Variable], rows: Rows, usable: Mask | None, *, learning: bool
) -> tuple[list[Values], Mask]:
    """Return each variable's values in the complete rows, which are checked to be finite."""
    complete = np.ones(rows.count, bool) if usable is None else np.array(usable, bool)
    found = [variable.evaluate(rows, learning=learning) for variable in variables]
    for _, missing in found:
        if missing is not None:
            complete &= ~missing
    if learning and not complete.any():
        raise _no_rows(variables, [missing for _, missing in found], rows.count)
    kept = None if complete.all() else np.flatnonzero(complete)
    values = [value if kept is None else value[kept] for value, _ in found]
    for variable, value, (_, missing) in zip(variables, values, found, strict=True):
        if missing is not None and not isinstance(value, Levels):
            _check_finite(value, f"{variable.label!r}", rows.frame, complete)
    return values, complete


def _no_rows(variables: Sequence[Variable], missing: list[Any], count: int) -> ConformalError:
    if not count:
        return ConformalError("The data has no rows to fit.")
    gaps = {v.label: m.sum() for v, m in zip(variables, missing, strict=True) if m is not None}
    worst = sorted((label for label in gaps if gaps[label]), key=lambda label: -gaps[label])
    hint = f" Most are in {listing(worst)}: fill them in, or leave that out." if worst else ""
    return ConformalError(f"No rows are left to fit, since each has a missing value.{hint}")


def _check_finite(values: Floats, subject: str, frame: pd.DataFrame, complete: Mask) -> None:
    if is_clean(values):
        return
    wrong = np.zeros(len(frame), bool)
    wrong[complete] = ~np.isfinite(values.reshape(len(values), -1)).all(axis=1)
    if wrong.any():
        raise ConformalError(
            f"{subject} is infinite or undefined in {name_rows(frame.index, wrong)}. Correct the "
            "values, leave out such rows, or use another transform, such as log1p() for zeros."
        )


def _is_two_words(levels: Levels) -> bool:
    return len(levels.labels) == 2 and all(isinstance(label, str) for label in levels.labels)


def _one_column(values: Values, label: str) -> Values:
    if isinstance(values, Levels) or values.ndim == 1:
        return values
    if values.shape[1] > 1:
        raise ConformalError(f"{label!r} must be one column, but has {values.shape[1]}.")
    return values[:, 0]


def _code_response(values: Values, labels: Labels | None, label: str) -> Floats:
    values = _one_column(values, label)
    return code_binary(values, labels, label) if labels else to_numbers(values, label).copy()


def _learn_levels(values: Levels, variable: Variable) -> Levels:
    if values.is_boolean and len(values.labels) < 2:
        values = values.matched([False, True], variable.label)
    if values.is_boolean:
        return values
    values = values.used()
    if len(values.labels) < 2:
        raise ConformalError(
            f"{variable.label!r} has only the level {listing(values.labels)} in the rows that are "
            "fitted, and a factor needs two. Leave it out of the formula."
        )
    check_not_numbers(values, variable.label, variable.expression.text)
    warn_of_lookalikes(values, variable.label, variable.expression.text)
    return values


def _assemble(
    blocks: Sequence[Block],
    values: Sequence[Values],
    offsets: int,
    complete: Mask,
    frame: pd.DataFrame,
    y: Floats | None,
) -> Coded:
    count = int(np.count_nonzero(complete))
    x = fill(blocks, values, count)
    for block in blocks:
        if len(block.parts) > 1:
            _check_finite(x[:, block.start : block.stop], "An interaction", frame, complete)
    offset = np.zeros(count) if offsets else None
    for value in values[len(values) - offsets :]:
        offset += to_numbers(_one_column(value, "offset()"), "offset()")
    return Coded(complete, x, offset, y)


def _numeric_predictors(parsed: Parsed, inputs: Mapping[Hashable, Input]) -> tuple[Any, ...]:
    found = {
        name: None
        for expression in parsed.variables[: len(parsed.variables) - parsed.offsets]
        for identifier, name in expression.columns.items()
        if identifier in expression.outside_factors and inputs[name].kind in ("numbers", "dates")
    }
    return tuple(found)


def _back_transform(
    target: Variable | None, constants: Mapping[str, Any]
) -> Callable[[Floats], Floats] | None:
    name = (target and target.expression.function_of_column) or ""
    module, _, function = name.rpartition(".")
    ours = (
        target.names.get(module) is np if target and module else not callable(constants.get(name))
    )
    return _INVERSES.get(function) if ours else None
