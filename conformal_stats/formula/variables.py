"""A variable of a fit: an expression, with what it has learned from the fitted rows."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.data.columns import Values, normalise, to_levels
from conformal_stats.data.frames import column_values, name_rows, unknown_column
from conformal_stats.data.inputs import Input
from conformal_stats.data.levels import Levels, as_levels
from conformal_stats.errors import ConformalError, did_you_mean, held_warnings, listing, warn
from conformal_stats.formula import functions
from conformal_stats.formula.expressions import Expression
from conformal_stats.formula.transforms import LEARNERS, Smooth, Transform, from_patsy


class Table:
    """The columns of one table, each read once."""

    def __init__(self, frame: pd.DataFrame, inputs: dict[Hashable, Input]) -> None:
        self.frame, self.inputs, self.count = frame, inputs, len(frame)
        self._read: dict[Hashable, Values] = {}

    def values(self, name: Hashable) -> Values:
        if name not in self._read:
            if name in self.inputs:
                self._read[name] = self.inputs[name].read(self.frame)
            else:
                self.inputs[name], self._read[name] = Input.learn(self.frame, name)
        return self._read[name]

    def assume(self, name: Hashable, values: Values) -> None:
        """Take these values for a column, whether or not the table has it."""
        self._read[name] = values

    def levels(self, name: Hashable) -> Levels:
        return to_levels(column_values(self.frame, name), name)


def missing_in(values: Values) -> Mask:
    return values.codes < 0 if isinstance(values, Levels) else np.isnan(values)


def is_clean(values: Values) -> bool:
    """Tell in one cheap pass that no value is missing or infinite. False may be an overflow."""
    if isinstance(values, Levels):
        return not len(values) or bool(values.codes.min() >= 0)
    return math.isfinite(np.add.reduce(values, axis=None))


def bind_names(
    expression: Expression, scope: Mapping[str, Any], constants: dict[str, Any], columns: Any
) -> dict[str, Any]:
    """Look up the names that are not columns, and note the caller's among them in `constants`."""
    bound = {}
    for identifier, name in expression.names.items():
        called = identifier in expression.called
        if functions.is_callers(name, called, scope):
            if name not in constants:
                constants[name] = functions.freeze(name, scope[name])
            bound[identifier] = constants[name]
            continue
        try:
            bound[identifier] = functions.built_in(name, called)
        except KeyError:
            if not called:
                raise unknown_column(expression.spelling.get(name, name), columns) from None
            raise ConformalError(
                f"The function {name!r} in {expression.text!r} is not known."
                f"{did_you_mean(name, functions.KNOWN)} Define it, or compute the term as a column."
            ) from None
    if not expression.columns:
        raise ConformalError(
            f"The term {expression.text!r} uses no column of the data, so new rows could not "
            "supply it. Add its values to the data, and name that column."
        )
    return bound


class Variable:
    """Evaluates an expression. Its first evaluation learns the knots and centres for good."""

    def __init__(self, expression: Expression, names: dict[str, Any]) -> None:
        self.expression, self.label, self.names = expression, expression.label, names
        self.transforms: dict[int, Transform] = {}
        self._unlabelled: dict[int, list[Any]] = {}
        self.columns = tuple(expression.columns.values())

    def evaluate(self, rows: Table, *, learning: bool = False) -> tuple[Values, Mask | None]:
        """Return one value per row, and which rows are missing (None if none can be).

        The expression never sees a row in which one of its columns is missing.
        """
        if self.expression.is_random:
            groups = replace(rows.levels(self.columns[0]), declared=True)
            return groups, missing_in(groups)
        if self.expression.code is None:
            values = rows.values(self.columns[0])
            return values, None if is_clean(values) else missing_in(values)
        labels = {i: rows.levels(self.expression.columns[i]) for i in self.expression.as_labels}
        columns = {
            identifier: rows.values(name)
            for identifier, name in self.expression.columns.items()
            if identifier in self.expression.code.co_names or identifier not in labels
        }
        missing, handled = np.zeros((2, rows.count), bool)
        for identifier, values in (labels | columns).items():
            gaps = handled if identifier in self.expression.sees_missing else missing
            gaps |= missing_in(values)
        if missing.all():
            return np.full(rows.count, np.nan), missing
        present = np.flatnonzero(~missing) if missing.any() else slice(None)
        labels = {identifier: values[present] for identifier, values in labels.items()}
        columns = {identifier: values[present] for identifier, values in columns.items()}
        with held_warnings() as messages:
            result = self._run(rows, columns, labels)
        for message in messages:
            warn(f"In {self.label}, {message}")
        if learning and not self._surely_row_wise():
            self._check_row_wise(rows, columns, labels, result)
        if isinstance(result, Levels):
            codes = np.full(rows.count, -1)
            codes[present] = result.codes
            return replace(result, codes=codes), codes < 0
        result = _scatter(result, present, rows.count)
        if handled.any():
            missing |= handled & np.isnan(result.reshape(rows.count, -1)).any(axis=1)
        return result, missing

    @property
    def penalty(self) -> Floats | None:
        """The penalty on the columns, if the whole expression is a smooth."""
        smooths = [each for each in self.transforms.values() if isinstance(each, Smooth)]
        if not smooths:
            return None
        if len(smooths) > 1 or not self.expression.is_call_of("s"):
            raise ConformalError(f"In {self.label!r}, s() must be outermost, as in s(log(x)).")
        return smooths[0].penalty

    def _surely_row_wise(self) -> bool:
        ours = functions.KNOWN | functions.VALUES
        return self.expression.row_wise and all(
            name in ours and self.names[identifier] is ours[name]
            for identifier, name in self.expression.names.items()
        )

    def _run(self, rows: Table, columns: dict[str, Values], labels: dict[str, Levels]) -> Values:
        namespace = {**functions.OPERATORS, **self.names, "_call_": self._call, "_labels_": labels}
        for identifier, values in columns.items():
            namespace[identifier] = rows.inputs[self.expression.columns[identifier]].series(values)
        count = len(next(iter((columns | labels).values())))
        try:
            return _as_values(eval(self.expression.code, namespace), count, self.label)
        except Exception as error:
            raise ConformalError(
                f"The term {self.label!r} cannot be computed: {str(error).rstrip('.')}."
            ) from error

    def _call(self, site: int, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """Make one call of the expression. A transform learns at its first, from finite rows."""
        if function is functions.KNOWN["factor"] and "labels" in options and len(arguments) == 1:
            # Labels go with the levels of the fitted rows, whichever of them new rows hold.
            levels = as_levels(arguments[0]).used().labels
            options.setdefault("levels", self._unlabelled.setdefault(site, levels))
        kind = getattr(function, "__patsy_stateful_transform__", None)
        if kind is None and not any(function is learner for learner in LEARNERS.values()):
            return function(*arguments, **options)
        if not arguments:
            raise TypeError("its first argument must be the variable, without a name")
        # Only a tensor product takes several variables.
        several = len(arguments) if function is functions.KNOWN["te"] else 1
        arrays = [np.asarray(functions.number(value), float) for value in arguments[:several]]
        count = len(arrays[0])
        finite: Any = slice(None)
        if not all(map(is_clean, arrays)):
            finite = np.isfinite(np.column_stack(arrays)).all(axis=1)
            if not finite.any():
                return np.full(count, np.nan)
            arrays = [array[finite] for array in arrays]
        if site not in self.transforms:
            rest = list(arguments[several:])
            self.transforms[site] = (
                from_patsy(kind, arrays, rest, options)
                if kind
                else function(*arrays, *rest, **options)
            )
        result = _scatter(np.asarray(self.transforms[site](*arrays)), finite, count)
        # One column must not broadcast against a Series into a square.
        return pd.Series(result.ravel()) if result.size == count else result

    def _check_row_wise(
        self, rows: Table, columns: dict[str, Values], labels: dict[str, Levels], whole: Values
    ) -> None:
        """Refuse an expression that gives a row another value when it comes alone."""
        probes = {0, len(whole) // 2, len(whole) - 1}
        for values in [whole, *columns.values()]:
            numbers = values.codes if isinstance(values, Levels) else values.reshape(len(whole), -1)
            numbers = numbers if numbers.ndim == 1 else numbers[:, 0]
            probes |= {int(numbers.argmin()), int(numbers.argmax())}
        for row in probes:
            one = slice(row, row + 1)
            try:
                with held_warnings():
                    alone = self._run(
                        rows,
                        {identifier: values[one] for identifier, values in columns.items()},
                        {identifier: values[one] for identifier, values in labels.items()},
                    )
            except ConformalError:
                alone = None
            if alone is None or not _agree(alone, whole, row):
                raise ConformalError(
                    f"The term {self.label!r} depends on the other rows, so it would change with "
                    "each batch of new data. Use center(), scale(), poly() or ns(), which remember "
                    "the fitted rows, or compute it as a column."
                )


def evaluate_complete(
    variables: Sequence[Variable], table: Table, usable: Mask | None, *, learning: bool
) -> tuple[list[Values], Mask]:
    """Return each variable's values in the complete rows, which are checked to be finite."""
    complete = np.ones(table.count, bool) if usable is None else np.array(usable, bool)
    found = [variable.evaluate(table, learning=learning) for variable in variables]
    for _, missing in found:
        if missing is not None:
            complete &= ~missing
    if learning and not complete.any():
        raise _no_rows(variables, [missing for _, missing in found], table.count)
    kept = None if complete.all() else np.flatnonzero(complete)
    values = [value if kept is None else value[kept] for value, _ in found]
    for variable, value, (_, missing) in zip(variables, values, found, strict=True):
        if missing is not None and not isinstance(value, Levels):
            check_finite(value, f"{variable.label!r}", table.frame, complete)
    return values, complete


def _no_rows(variables: Sequence[Variable], missing: list[Any], count: int) -> ConformalError:
    if not count:
        return ConformalError("The data has no rows to fit.")
    gaps = {v.label: m.sum() for v, m in zip(variables, missing, strict=True) if m is not None}
    worst = sorted((label for label in gaps if gaps[label]), key=lambda label: -gaps[label])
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


def _scatter(values: Floats, rows: Any, count: int) -> Floats:
    """Put values in their rows, and NaN in the others."""
    if isinstance(rows, slice):
        return values
    spread = np.full((count, *values.shape[1:]), np.nan)
    spread[rows] = values
    return spread


def _as_values(result: Any, count: int, label: str) -> Values:
    if not isinstance(result, Levels | pd.Series | pd.Categorical):
        result = np.asarray(result)
    shape = (len(result),) if isinstance(result, Levels) else result.shape
    if shape[:1] != (count,) or len(shape) > 2 or 0 in shape:
        raise ValueError("it must give one value per row. Compute it as a column")
    if isinstance(result, Levels):
        return result
    return result.astype(float, copy=False) if len(shape) == 2 else normalise(result, label)


def _agree(alone: Values, whole: Values, row: int) -> bool:
    if missing_in(alone).all() and missing_in(whole[row : row + 1]).all():
        return True
    if isinstance(alone, Levels) or isinstance(whole, Levels):
        return (
            isinstance(alone, Levels)
            and isinstance(whole, Levels)
            and [*alone.labels, None][alone.codes[0]] == [*whole.labels, None][whole.codes[row]]
        )
    rounding = 1e-12 * np.abs(whole[np.isfinite(whole)]).max(initial=0)
    return alone.shape[1:] == whole.shape[1:] and np.allclose(
        alone[0], whole[row], rtol=1e-9, atol=rounding, equal_nan=True
    )
