"""A formula learned from one table, which then codes any other."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.data.columns import Values, is_clean, to_numbers
from conformal_stats.data.inputs import Input
from conformal_stats.data.levels import Levels, UnseenLevelError, as_levels
from conformal_stats.errors import ConformalError, check_choice
from conformal_stats.formula.design.back_transform import (
    BackTransform,
    Extremes,
    find_back_transform,
)
from conformal_stats.formula.design.coding import Layout, fill
from conformal_stats.formula.design.complete import check_finite, evaluate_complete, one_column
from conformal_stats.formula.design.groupings import GroupingCoder, among_fitted, random_roles
from conformal_stats.formula.design.planning import Term
from conformal_stats.formula.design.responses import Response
from conformal_stats.formula.design.sparse_coding import fill_sparse, is_mostly_zeros
from conformal_stats.formula.design.table import InputTable
from conformal_stats.formula.design.variables import Variable
from conformal_stats.formula.limits import check_size
from conformal_stats.matrices import Matrix, as_array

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
