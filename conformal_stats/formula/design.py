"""A formula learned from one table, which then codes any other."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.data.columns import Input, Values, is_clean, to_numbers
from conformal_stats.data.levels import (
    Levels,
    UnseenLevelError,
    as_levels,
    check_not_numbers,
    warn_of_lookalikes,
    warn_of_text_among_numbers,
)
from conformal_stats.errors import ConformalError, check_choice, listing, warn
from conformal_stats.formula.coding import (
    GroupingCoder,
    Layout,
    Term,
    among_fitted,
    fill,
    fill_sparse,
    is_mostly_zeros,
    learn_groupings,
    plan,
    random_roles,
    shape_of,
)
from conformal_stats.formula.limits import check_size, check_smooth_columns
from conformal_stats.formula.parsing import Parsed, parse
from conformal_stats.formula.responses import BackTransform, Extremes, Response, find_back_transform
from conformal_stats.formula.scope import ACCEPTED_KEY, Scope
from conformal_stats.formula.tree import check_text
from conformal_stats.formula.variables import (
    Computed,
    InputTable,
    Variable,
    check_finite,
    evaluate_complete,
    learn_complete,
    make_variable,
    one_column,
)
from conformal_stats.matrices import Matrix, as_array

# --------------------------------------------------------------------------------------------------
# A formula learned from one table, which then codes any other.

# It names the calls that take `unseen`, since many others read new rows too.
UNSEEN_ADVICE = (
    'To pass over such rows, give unseen="nan" to a fit\'s predict, distribution or evaluate, '
    "or to compare."
)


@dataclass(frozen=True, eq=False)
class Coded:
    """The arrays of a table's complete rows, and which rows those are."""

    complete: Mask
    matrix: Matrix
    offset: Floats | None
    y: Floats | None
    # The levels and the slopes of any random effects.
    roles: dict[str, Floats]

    @property
    def x(self) -> Floats:
        """The design matrix as an array."""
        return as_array(self.matrix)


@dataclass(frozen=True, eq=False)
class Coder:
    """The right side of a learned formula, which makes the design matrix and the offset."""

    # The variables of the terms, and then the offsets.
    variables: list[Variable]
    offsets: int
    # The labels of each factor, by its position among the variables.
    levels: dict[int, list[Any]]
    layout: Layout
    groupings: list[GroupingCoder]

    def code(self, table: InputTable, unseen: str, usable: Mask | None = None) -> Coded:
        """Code the `usable` rows of a table."""
        complete = evaluate_complete(self.variables, table, usable)
        values = []
        errors = []
        for i, value in enumerate(complete.values):
            try:
                values.append(self._as_fitted(i, value))
            except UnseenLevelError as error:
                errors.append(error)
        faults = complete.unseen + [error.fault for error in errors]
        if faults and unseen == "error":
            raise ConformalError(" ".join([*faults, "Correct the values.", UNSEEN_ADVICE]))
        if not errors:
            return self.assemble(values, complete.rows, table.frame, y=None)
        known = complete.rows.copy()
        known[complete.rows] = ~np.any([error.rows for error in errors], axis=0)
        return self.code(table, unseen, known)

    def _as_fitted(self, position: int, value: Values) -> Values:
        """Return a variable's values as numbers, or as codes of the fitted levels."""
        label = self.variables[position].label
        if position not in self.levels:
            return to_numbers(value, label) if isinstance(value, Levels) else value
        labels = self.levels[position]
        if not len(value):
            return Levels(np.empty(0, np.intp), labels)
        found = as_levels(value)
        if self.variables[position].expression.is_random_effect:
            return among_fitted(found, labels, label)
        return found.matched(labels, label)

    def assemble(
        self, values: Sequence[Any], complete: Mask, frame: pd.DataFrame, y: Floats | None
    ) -> Coded:
        """Build the arrays from the variables' values in the complete rows."""
        count = int(np.count_nonzero(complete))
        matrix = self._matrix(values, complete, frame)
        offset = None
        if self.offsets:
            offset = np.zeros(count)
            for value in values[-self.offsets :]:
                offset += to_numbers(one_column(value, "offset()"), "offset()")
        return Coded(complete, matrix, offset, y, random_roles(self.groupings, values, count))

    def _matrix(self, values: Sequence[Any], complete: Mask, frame: pd.DataFrame) -> Matrix:
        count = int(np.count_nonzero(complete))
        blocks = self.layout.blocks
        if is_mostly_zeros(blocks, count):
            matrix = fill_sparse(blocks, values, count)
            # Only an interaction can overflow, and its rows are named below.
            if is_clean(matrix.columns.data):
                return matrix
        x = fill(blocks, values, count)
        for block in blocks:
            if len(block.parts) > 1:
                check_finite(x[:, block.start : block.stop], "An interaction", frame, complete)
        return x


@dataclass(frozen=True, eq=False)
class FormulaDesign:
    """A formula with its levels, knots, centres and constants fixed."""

    formula: str
    # The formula with `.` and all products written out.
    expanded: str
    names: list[str]
    terms: tuple[Term, ...]
    has_intercept: bool
    predictors: tuple[Any, ...]
    # The predictors that enter some term other than through factor().
    outside_factors: tuple[Any, ...]
    # The scope in which the expanded formula gives this design again.
    constants: dict[str, Any]
    inputs: dict[Hashable, Input] = field(repr=False)
    outcome: Response | None = field(repr=False)
    coder: Coder = field(repr=False)
    extremes: Extremes | None = field(repr=False)

    @cached_property
    def back_transform(self) -> BackTransform | None:
        """The way back to the response's column, if the response is a monotone function of one."""
        return None if self.extremes is None else find_back_transform(self.extremes)

    @property
    def groupings(self) -> list[GroupingCoder]:
        return self.coder.groupings

    @property
    def numeric_predictors(self) -> tuple[Any, ...]:
        """The columns that enter some term as numbers or times."""
        return tuple(name for name in self.outside_factors if self.inputs[name].is_numeric)

    @property
    def response_name(self) -> str | None:
        return self.outcome.side.label if self.outcome else None

    @property
    def response_columns(self) -> tuple[Any, ...]:
        return self.outcome.side.columns if self.outcome else ()

    @property
    def response_is_column(self) -> bool:
        if self.outcome is None or self.has_trials:
            return False
        return self.outcome.side.parts[0].code is None

    @property
    def labels(self) -> Any:
        """What the response's codes 0, 1, ... stand for: a tuple, or None for numbers."""
        return self.outcome.labels if self.outcome else None

    @property
    def has_trials(self) -> bool:
        """Whether the response is `cbind(successes, failures)`."""
        return self.outcome is not None and self.outcome.side.has_trials

    @property
    def status_name(self) -> str | None:
        """The second argument of `Surv`, if there is one."""
        if self.outcome is None or self.has_trials:
            return None
        return next((part.label for part in self.outcome.side.parts[1:]), None)

    @property
    def trial_columns(self) -> tuple[Any, ...]:
        """The columns that `trials` reads."""
        return self.outcome.trial_columns if self.outcome else ()

    def code(self, frame: pd.DataFrame, unseen: str = "error") -> Coded:
        """Code new rows, which need not have the response.

        A level that was not fitted is an error, or with `unseen="nan"` makes its row incomplete.
        """
        check_choice("unseen", unseen, ("error", "nan"))
        table = InputTable(frame, self.inputs)
        check_size(table.count, len(self.names), "")
        with np.errstate(all="ignore"):
            return self.coder.code(table, unseen)

    def response(self, frame: pd.DataFrame, new_labels: bool = False) -> Floats:
        """Return the response of every row, with NaN where it is missing."""
        assert self.outcome is not None
        with np.errstate(all="ignore"):
            return self.outcome.read(InputTable(frame, self.inputs), new_labels)

    def events(self, frame: pd.DataFrame) -> Floats:
        """Return whether each row's time is that of an event, with NaN where that is missing."""
        assert self.outcome is not None
        with np.errstate(all="ignore"):
            return self.outcome.events(InputTable(frame, self.inputs))

    def trials(self, frame: pd.DataFrame) -> Floats:
        """Return the trials of a `cbind` response for every row, with NaN where unknown."""
        assert self.outcome is not None
        with np.errstate(all="ignore"):
            return self.outcome.trials(InputTable(frame, self.inputs))


# --------------------------------------------------------------------------------------------------
# Learning a formula from the fitted table.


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

    `response` is a family's `response_kind`, or None for a one-sided formula.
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
    if response == "hazards" and () not in parsed.terms[:1]:
        # As in R, Cox's baseline hazard stands for an intercept, whatever the formula says.
        parsed = replace(parsed, terms=((), *parsed.terms))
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
    check_not_numbers(values, variable.label, variable.expression.text)
    warn_of_lookalikes(used, variable.label, variable.expression.text)
    warn_of_text_among_numbers(values, variable.label, variable.expression.text)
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
