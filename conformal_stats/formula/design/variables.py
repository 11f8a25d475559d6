"""A variable of a fit: an expression, with what it has learned from the fitted rows."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Mask, Picks
from conformal_stats.data.columns import Values, is_clean, missing_in, normalise
from conformal_stats.data.inputs import Input
from conformal_stats.data.levels import Levels, UnseenLevelError
from conformal_stats.errors import ConformalError, held_warnings, warn
from conformal_stats.formula.design import probes
from conformal_stats.formula.design.scope import (
    ACCEPTED_KEY,
    ORDER_KEY,
    SAMPLE_KEY,
    Scope,
    holds_callers_code,
    not_computable,
)
from conformal_stats.formula.design.table import InputBatch, InputTable
from conformal_stats.formula.functions.known import KNOWN
from conformal_stats.formula.functions.memory import Memory, scatter
from conformal_stats.formula.functions.smooths import SmoothBasis
from conformal_stats.formula.syntax.expressions import Expression


class Evaluated(NamedTuple):
    """A variable's value in every row of a table."""

    values: Values
    # None if no row is missing and all are known to be finite.
    missing: Mask | None
    # A sentence for each unseen level that the expression met. Its rows count as missing.
    unseen: tuple[str, ...] = ()


class Variable:
    """A bare column, or the groups of a random term."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression
        self.label = expression.label
        self.columns = expression.column_names

    @property
    def has_learned_numbers(self) -> bool:
        """Whether its values depend on the fitted rows, as through a centre or a knot."""
        return False

    @property
    def smooth(self) -> SmoothBasis | None:
        """Its basis, if it is a smooth."""
        return None

    def learn(self, table: InputTable, scope: Scope) -> Evaluated:
        """Evaluate the fitted table."""
        return self.evaluate(table)

    def evaluate(self, table: InputTable) -> Evaluated:
        """Evaluate any table."""
        values: Values
        if self.expression.is_random_effect:
            if self.columns[0] not in table.frame.columns:
                raise ConformalError(
                    f"The data has no column {self.columns[0]!r}, which holds the groups of a "
                    "random term. To predict for a new level, add the column with a label that was "
                    'not fitted, such as "new".'
                )
            values = replace(table.levels(self.columns[0]), declared=True)
        else:
            values = table.values(self.columns[0])
        return Evaluated(values, None if is_clean(values) else missing_in(values))


def make_variable(expression: Expression, scope: Scope) -> Variable:
    """Return the variable that an expression stands for, with its names looked up."""
    return Variable(expression) if expression.code is None else Computed(expression, scope)


class Computed(Variable):
    """A variable that has code. `learn` comes first, and fixes its knots and centres for good."""

    def __init__(self, expression: Expression, scope: Scope) -> None:
        super().__init__(expression)
        self._memory = Memory(is_stored=ACCEPTED_KEY in scope.caller)
        self._bound = scope.bind(expression)
        self._inputs: dict[str, Input] = {}
        self._sample: probes.ProbedRows | None = None

    @property
    def _is_plain(self) -> bool:
        """Whether it is made of operators and row-wise functions, none hidden by the caller's."""
        uses = self.expression.uses
        functions = [name for name in uses.names if name.is_called or name.text == "np"]
        return uses.is_plain and all(
            self._bound[name.identifier] is KNOWN.get(name.text) for name in functions
        )

    @property
    def has_learned_numbers(self) -> bool:
        return self._memory.has_learned_numbers

    @property
    def smooth(self) -> SmoothBasis | None:
        smooths = [
            each for each in self._memory.transforms.values() if isinstance(each, SmoothBasis)
        ]
        if not smooths:
            return None
        if len(smooths) > 1 or not any(map(self.expression.piece.is_call_of, ("s", "te"))):
            raise ConformalError(
                f"In {self.label!r}, the smooth must be outermost, as in s(log(x))."
            )
        return smooths[0]

    def learn(self, table: InputTable, scope: Scope) -> Evaluated:
        """Evaluate the fitted table, and check that other rows can be treated alike."""
        batch = self._read(table)
        for identifier in batch.values:
            name = self.expression.columns[identifier]
            self._inputs[identifier] = self._learn_input(table, name, scope)
        missing = self._missing_inputs(batch)
        if missing.all():
            return Evaluated(np.full(table.count, np.nan), missing)
        present = _rows_not(missing)
        batch = batch[present]
        self._memory.fitted_rows = len(batch)
        try:
            result = self._compute_aloud(batch)
        except UnseenLevelError as error:
            raise not_computable(self.label, error) from None
        self._memory.fitted_rows = None
        self._check_row_wise(batch, result, scope)
        if holds_callers_code(self._bound):
            self._remember_sample(batch, result, scope)
        return self._spread(result, batch, missing, present)

    def evaluate(self, table: InputTable) -> Evaluated:
        """Evaluate any table. The expression never sees a row that lacks one of its columns."""
        self._check_sample()
        whole = self._read(table)
        missing = self._missing_inputs(whole)
        unseen: tuple[str, ...] = ()
        while not missing.all():
            present = _rows_not(missing)
            batch = whole[present]
            try:
                result = self._compute_aloud(batch)
            except UnseenLevelError as error:
                missing[present] = error.rows
                unseen += (f"In {self.label}, {error.fault}",)
            else:
                return self._spread(result, batch, missing, present)._replace(unseen=unseen)
        return Evaluated(np.full(table.count, np.nan), missing, unseen)

    def run(self, columns: dict[str, Any]) -> Any:
        """Run the expression's code, with these objects for its identifiers."""
        assert self.expression.code is not None
        return eval(self.expression.code, self._memory.namespace() | self._bound | columns)

    def _read(self, table: InputTable) -> InputBatch:
        uses = self.expression.uses
        values = {}
        labels = {}
        for identifier, name in self.expression.columns.items():
            if identifier in uses.as_labels:
                labels[identifier] = table.levels(name)
            if identifier in uses.as_values:
                values[identifier] = table.values(name)
        return InputBatch(values, labels)

    def _learn_input(self, table: InputTable, name: Hashable, scope: Scope) -> Input:
        """Return how the expression sees a column."""
        fitted = table.inputs[name]
        values = table.values(name)
        # Without a comparison or a method, neither an order nor a time zone can matter.
        if self._is_plain and not self.expression.uses.compares_order:
            return replace(fitted, order=None)
        if fitted.time_kind is not None and fitted.time_kind.has_several_zones:
            raise ConformalError(
                f"{fitted.name!r} is in several time zones, so {self.label!r} has no one meaning. "
                "Choose a zone, as with pandas.to_datetime(values, utc=True).dt.tz_convert(zone)."
            )
        if fitted.order is not None and isinstance(values, Levels):
            return replace(fitted, order=_whole_order(fitted.name, values, scope))
        return fitted

    def _missing_inputs(self, batch: InputBatch) -> Mask:
        """Mark the rows with a gap that the expression does not deal with itself."""
        missing = np.zeros(len(batch), bool)
        for identifier, values in batch.columns.items():
            if identifier not in self.expression.uses.sees_missing:
                missing |= missing_in(values)
        return missing

    def _compute(self, batch: InputBatch) -> Values:
        columns: dict[str, Any] = {"_labels_": batch.labels}
        for identifier, values in batch.values.items():
            columns[identifier] = self._inputs[identifier].series(values)
        try:
            return _as_values(self.run(columns), len(batch), self.label)
        except UnseenLevelError as error:
            if len(error.rows) == len(batch):
                raise
            raise not_computable(self.label, error) from error
        except Exception as error:
            raise not_computable(self.label, error) from error

    def _compute_aloud(self, batch: InputBatch) -> Values:
        """Compute, and put the term's name in front of its warnings."""
        with held_warnings() as messages:
            result = self._compute(batch)
        for message in messages:
            warn(f"In {self.label}, {message}")
        return result

    def _spread(
        self, result: Values, batch: InputBatch, missing: Mask, present: Picks
    ) -> Evaluated:
        """Give every row of the table a value, from the `result` of the `present` ones."""
        count = len(missing)
        if isinstance(result, Levels):
            codes = np.full(count, -1)
            codes[present] = result.codes
            return Evaluated(replace(result, codes=codes), codes < 0)
        # A gap that the expression saw and left is still a gap, and not an undefined number.
        for identifier in self.expression.uses.sees_missing:
            is_nan = np.isnan(result.reshape(len(batch), -1)).any(axis=1)
            missing[present] |= is_nan & missing_in(batch.values[identifier])
        return Evaluated(scatter(result, present, count), missing)

    def _check_row_wise(self, batch: InputBatch, result: Values, scope: Scope) -> None:
        """Refuse an expression that gives a row another value in another batch."""
        # A vector from outside could line up with the fitted rows, and with no others.
        has_vector = any(map(pd.api.types.is_list_like, self._bound.values()))
        if self._is_plain and not has_vector:
            return
        is_row_wise = probes.is_row_wise(self._compute, batch, result)
        if is_row_wise and not self._is_plain and ACCEPTED_KEY not in scope.caller:
            numeric = [key for key, each in self._inputs.items() if each.kind == "numbers"]
            is_row_wise = probes.is_row_wise_when_strained(
                self._compute, batch, numeric, self.expression.uses.sees_missing
            )
        if not is_row_wise:
            raise ConformalError(
                f"The term {self.label!r} depends on the other rows, so it would change with "
                "each batch of new data. Use center(), scale(), poly(), ns() or cut(), which "
                "remember the fitted rows, or compute it as a column."
            )

    def _remember_sample(self, batch: InputBatch, result: Values, scope: Scope) -> None:
        """Keep what some rows gave. A fit that is being loaded must agree with what it stored."""
        self._sample = probes.ProbedRows.take(batch, result)
        key = f"{SAMPLE_KEY}{self._sample.fingerprint} {self.expression.text}"
        if key in scope.caller:
            self._sample = replace(self._sample, outcome=scope.caller[key])
            self._check_sample()
        scope.constants[key] = self._sample.outcome

    def _check_sample(self) -> None:
        if self._sample is not None and not self._sample.holds(self._compute):
            raise ConformalError(
                f"The term {self.label!r} no longer gives the values that it gave when it was "
                "fitted, so a function of yours, or a global variable that it reads, has changed. "
                "Change it back, or fit again. A value that the formula passes to the function "
                "as an argument is kept with the fit."
            )


def _rows_not(missing: Mask) -> Picks:
    return np.flatnonzero(~missing) if missing.any() else slice(None)


def _whole_order(name: Hashable, values: Levels, scope: Scope) -> tuple[Any, ...]:
    """Return an ordered column's levels, with those that no row has, which a pickle leaves out."""
    key = f"{ORDER_KEY}{name}"
    order = values.labels
    stored = list(scope.caller.get(key, []))
    known = set(order)
    if [label for label in stored if label in known] == order:
        order = stored
    if len(values.used().labels) < len(order):
        scope.constants[key] = pd.Index(order, tupleize_cols=False)
    return tuple(order)


def _as_values(result: Any, count: int, label: str) -> Values:
    if not isinstance(result, Levels | pd.Series | pd.Categorical):
        result = np.asarray(result)
    shape = (len(result),) if isinstance(result, Levels) else result.shape
    if shape[:1] != (count,) or len(shape) > 2 or 0 in shape:
        raise ValueError("it must give one value per row. Compute it as a column")
    if isinstance(result, Levels):
        return result
    return result.astype(float, copy=False) if len(shape) == 2 else normalise(result, label)
