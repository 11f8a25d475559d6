"""A variable of a fit: an expression on a table's columns, with what it has learned from them."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, Picks
from conformal_stats.data.columns import Input, Values, is_clean, missing_in, normalise, to_levels
from conformal_stats.data.frames import column_at, column_values, name_rows
from conformal_stats.data.levels import Levels, UnseenLevelError
from conformal_stats.errors import ConformalError, held_warnings, listing, warn
from conformal_stats.formula.expressions import Expression
from conformal_stats.formula.known import KNOWN
from conformal_stats.formula.scope import (
    ACCEPTED_KEY,
    CLOCK_KEY,
    ORDER_KEY,
    SAMPLE_KEY,
    Memory,
    Scope,
    holds_callers_code,
    not_computable,
    scatter,
)
from conformal_stats.formula.seasons import Lagged
from conformal_stats.formula.smooths import SmoothBasis

# --------------------------------------------------------------------------------------------------
# The columns of one table, as a formula reads them.


class InputTable:
    """Reads each column once. One that is not among the `inputs` is learned, and added."""

    def __init__(self, frame: pd.DataFrame, inputs: dict[Hashable, Input]) -> None:
        self.frame = frame
        self.inputs = inputs
        self.count = len(frame)
        self._read: dict[Hashable, Values] = {}
        # pandas takes longer to index a new table's names than a small fit takes to read it.
        self._positions = {name: place for place, name in enumerate(frame.columns.tolist())}

    def values(self, name: Hashable) -> Values:
        """Return a column as numbers or as a factor."""
        if name not in self._read:
            self._check_is_there(name)
            if name in self.inputs:
                self._read[name] = self.inputs[name].read(self._column(name))
            else:
                self.inputs[name], self._read[name] = Input.learn(self._column(name), name)
        return self._read[name]

    def levels(self, name: Hashable) -> Levels:
        """Return a column as a factor, whatever it holds."""
        return to_levels(self._column(name), name)

    def _column(self, name: Hashable) -> Any:
        if name in self._positions and len(self._positions) == len(self.frame.columns):
            return column_at(self.frame, self._positions[name])
        return column_values(self.frame, name)

    def _check_is_there(self, name: Hashable) -> None:
        if isinstance(name, Lagged) and name not in self.frame.columns:
            raise ConformalError(
                f"lag({name.column}) needs `time`, the column that puts the rows in order."
            )

    def assume(self, name: Hashable, values: Values) -> None:
        """Take these values for a column, whether or not the table has it."""
        self._read[name] = values


@dataclass(frozen=True, eq=False)
class InputBatch:
    """Some rows of the columns that one expression uses, by their identifiers in its code."""

    values: dict[str, Values]
    # The columns that go straight into factor().
    labels: dict[str, Levels]

    @property
    def columns(self) -> dict[str, Values]:
        return {**self.labels, **self.values}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: Picks) -> "InputBatch":
        values = {identifier: column[rows] for identifier, column in self.values.items()}
        labels = {identifier: column[rows] for identifier, column in self.labels.items()}
        return InputBatch(values, labels)


# --------------------------------------------------------------------------------------------------
# Checks that a term gives a row one value, whatever rows come with it and whenever it is asked.

Compute = Callable[[InputBatch], Values]
# A term's values as plain state: numbers, or each row's label as text.
Outcome = Floats

_SAMPLE_SIZE = 64
# Multiples of the golden ratio spread evenly, and fall in step with no period of the data.
_SAMPLE_PLACES = np.arange(_SAMPLE_SIZE) * (np.sqrt(5) - 1) / 2 % 1


def _outcome(values: Values) -> Outcome:
    if not isinstance(values, Levels):
        return values
    labels = [str(values.labels[code]) if code >= 0 else "<missing>" for code in values.codes]
    return np.array(labels)


def _agree(found: Values, expected: Outcome, size: float) -> bool:
    """Compare values with an earlier outcome, allowing for the rounding of numbers of a `size`."""
    if expected.dtype.kind == "U":
        # A batch that is all missing has no labels by which to be known as a factor.
        if missing_in(found).all():
            return bool((expected == "<missing>").all())
        return np.array_equal(_outcome(found), expected)
    if isinstance(found, Levels) or found.shape != expected.shape:
        return bool(missing_in(found).all() and np.isnan(expected).all())
    if (found == expected).all():
        return True
    return np.allclose(found, expected, rtol=1e-9, atol=1e-12 * size, equal_nan=True)


def _size(values: Values) -> float:
    if isinstance(values, Levels):
        return 0.0
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _extreme_rows(columns: Collection[Values]) -> set[int]:
    rows = set()
    for values in columns:
        numbers = values.codes if isinstance(values, Levels) else values
        if numbers.ndim > 1:
            numbers = numbers[:, 0]
        rows |= {int(numbers.argmin()), int(numbers.argmax())}
    return rows


def _spread_rows(batch: InputBatch) -> Ints:
    """Choose rows from all over the batch, the same ones every time."""
    return np.unique((_SAMPLE_PLACES * len(batch)).astype(int))


def _attempt(compute: Compute, batch: InputBatch) -> Values | None:
    try:
        with held_warnings():
            return compute(batch)
    except ConformalError:
        return None


def is_row_wise(compute: Compute, batch: InputBatch, whole: Values) -> bool:
    """Tell whether some fitted rows, each on its own, get the values that they have in `whole`."""
    size = _size(whole)
    rows = {len(batch) - 1} | _extreme_rows([whole])
    for row in rows:
        one = slice(row, row + 1)
        alone = _attempt(compute, batch[one])
        if alone is None or not _agree(alone, _outcome(whole[one]), size):
            return False
    return True


def is_row_wise_when_strained(
    compute: Compute, batch: InputBatch, numeric: Collection[str], may_be_missing: Collection[str]
) -> bool:
    """Tell whether rows unlike the fitted ones get one value, alone or among others.

    Filling gaps from the neighbours, or clipping at five standard deviations, may change no
    fitted row at all.
    """
    sample = batch[_spread_rows(batch)]
    rows = [len(sample) // 3, 2 * len(sample) // 3]
    if numeric and not _is_alike_alone(compute, _with_far_rows(sample, numeric, rows), rows):
        return False
    return all(
        _is_alike_alone(compute, _with_gap(sample, identifier, rows[0]), rows[:1])
        for identifier in may_be_missing
    )


def _is_alike_alone(compute: Compute, batch: InputBatch, rows: list[int]) -> bool:
    """Compare made-up rows alone and in their batch. A term is free to refuse them."""
    together = _attempt(compute, batch)
    if together is None:
        return True
    for row in rows:
        one = slice(row, row + 1)
        alone = _attempt(compute, batch[one])
        if alone is not None and not _agree(alone, _outcome(together[one]), _size(together)):
            return False
    return True


def _with_far_rows(sample: InputBatch, numeric: Collection[str], rows: list[int]) -> InputBatch:
    """Move one row far below the others, and one far above."""
    far = {}
    for identifier in numeric:
        values = np.array(sample.values[identifier])
        values[rows] += np.array([-10, 10]) * _size(values)
        far[identifier] = values
    return replace(sample, values=sample.values | far)


def _with_gap(sample: InputBatch, identifier: str, row: int) -> InputBatch:
    column = sample.values[identifier]
    is_gap = np.arange(len(sample)) == row
    gappy: Values
    if isinstance(column, Levels):
        gappy = replace(column, codes=np.where(is_gap, -1, column.codes))
    else:
        gappy = np.where(is_gap, np.nan, column)
    return replace(sample, values=sample.values | {identifier: gappy})


@dataclass(frozen=True, eq=False)
class ProbedRows:
    """A few fitted rows, and what a term that calls the user's code gave for them."""

    batch: InputBatch
    outcome: Outcome
    size: float
    # Tells these rows of this table from any others.
    fingerprint: str

    @classmethod
    def take(cls, batch: InputBatch, whole: Values) -> "ProbedRows":
        """Remember some rows of the fitted batch, whose values are `whole`."""
        numeric = [values for values in batch.values.values() if not isinstance(values, Levels)]
        rows = np.array(sorted({*_spread_rows(batch), *_extreme_rows(numeric)}))
        sample = batch[rows]
        contents = [len(batch)] + [_outcome(column).tolist() for column in sample.columns.values()]
        fingerprint = hashlib.sha256(ascii(contents).encode()).hexdigest()[:16]
        return cls(sample, _outcome(whole[rows]), _size(whole[rows]), fingerprint)

    def holds(self, compute: Compute) -> bool:
        """Tell whether the term still gives the same values."""
        found = _attempt(compute, self.batch)
        return found is not None and _agree(found, self.outcome, self.size)


# --------------------------------------------------------------------------------------------------
# A variable of a fit: an expression, with what it has learned from the fitted rows.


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
        self._memory = Memory(
            is_stored=ACCEPTED_KEY in scope.caller, clock=scope.caller.get(CLOCK_KEY)
        )
        self._bound = scope.bind(expression)
        self._inputs: dict[str, Input] = {}
        self._sample: ProbedRows | None = None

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
        row_wise = is_row_wise(self._compute, batch, result)
        if row_wise and not self._is_plain and ACCEPTED_KEY not in scope.caller:
            numeric = [key for key, each in self._inputs.items() if each.kind == "numbers"]
            row_wise = is_row_wise_when_strained(
                self._compute, batch, numeric, self.expression.uses.sees_missing
            )
        if not row_wise:
            raise ConformalError(
                f"The term {self.label!r} depends on the other rows, so it would change with "
                "each batch of new data. Use center(), scale(), poly(), ns() or cut(), which "
                "remember the fitted rows, or compute it as a column."
            )

    def _remember_sample(self, batch: InputBatch, result: Values, scope: Scope) -> None:
        """Keep what some rows gave. A fit that is being loaded must agree with what it stored."""
        self._sample = ProbedRows.take(batch, result)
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


# --------------------------------------------------------------------------------------------------
# The rows of a table in which every variable has a value.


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
