"""The response of a fit, and the way back from a transformed one."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.mixins import NDArrayOperatorsMixin

from conformal_stats.arrays import Floats, Mask
from conformal_stats.data.columns import Values, binary_labels, normalise, to_numbers
from conformal_stats.data.frames import column_values, name_rows
from conformal_stats.data.levels import (
    MOST_LEVELS,
    Levels,
    as_levels,
    looks_like_number,
    warn_of_lookalikes,
)
from conformal_stats.errors import ConformalError, did_you_mean, listing, warn
from conformal_stats.formula.expressions import Expression
from conformal_stats.formula.parsing import LeftSide
from conformal_stats.formula.variables import (
    Computed,
    InputTable,
    Variable,
    evaluate_complete,
    one_column,
)

# --------------------------------------------------------------------------------------------------
# The way from a transformed response, such as `log(price / 1000)`, back to its column.
#
# The response's code is run once on a stand-in for the column, which notes each operation that is
# applied to it. So the chain may be written with R's functions, numpy's, or the caller's own.

_Function = Callable[[Floats], Floats]


@dataclass(frozen=True)
class _Step:
    """A function that is strictly monotone from `low` to `high`, and its inverse."""

    function: _Function
    undo: _Function
    low: float = -np.inf
    high: float = np.inf
    increasing: bool = True

    def forward(self, values: Floats) -> Floats:
        beyond = np.inf if self.increasing else -np.inf
        # Adding zero turns −0 into 0, whose reciprocal has the right sign.
        result = np.where(values > self.high, beyond, self.function(values + 0.0))
        return np.where(values < self.low, -beyond, result)

    def inverse(self, values: Floats) -> Floats:
        least, most = np.sort(self.function(np.array([self.low, self.high])))
        return self.undo(np.clip(values, least, most) + 0.0)


@dataclass(frozen=True)
class BackTransform:
    """A response that is a monotone function of one column."""

    column: Hashable
    _steps: tuple[_Step, ...]

    @property
    def increasing(self) -> bool:
        """Whether larger responses mean larger values of the column. If not, bounds swap."""
        reversals = sum(not step.increasing for step in self._steps)
        return reversals % 2 == 0

    def forward(self, values: Any) -> Floats:
        """Map the column to the model's scale. Values outside the domain go to the ends."""
        result = np.asarray(values, float)
        with np.errstate(all="ignore"):
            for step in self._steps:
                result = step.forward(result)
        return result

    def inverse(self, values: Any) -> Floats:
        """Map the model's scale to the column. What no value gives goes to the domain's edge."""
        result = np.asarray(values, float)
        with np.errstate(all="ignore"):
            for step in reversed(self._steps):
                result = step.inverse(result)
        return result


class Extremes(NamedTuple):
    """The least and the largest fitted value of the response's column, and their responses."""

    variable: Computed
    column: Floats
    y: Floats


def find_back_transform(extremes: Extremes) -> BackTransform | None:
    """Return the chain by which the response is computed from its one column, if it is monotone."""
    variable = extremes.variable
    (identifier,) = variable.expression.columns
    try:
        with np.errstate(all="ignore"):
            chain = variable.run({identifier: _Chain((), extremes.column)})
    except Exception:
        # Whatever needs the real values, such as a comparison, is no monotone chain.
        return None
    if not isinstance(chain, _Chain) or not np.allclose(chain.ends, extremes.y):
        return None
    return BackTransform(variable.columns[0], chain.steps)


class _Chain(NDArrayOperatorsMixin):
    """Stands in for the column: the steps so far, and where they take its least and largest."""

    def __init__(self, steps: tuple[_Step, ...], ends: Floats) -> None:
        self.steps = steps
        self.ends = ends

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "_Chain":
        if method != "__call__" or options:
            raise TypeError("not a plain call")
        if len(operands) == 1:
            return self._apply(ufunc)
        left, right = operands
        if left is self and isinstance(right, Real):
            return self._with_number_after(ufunc, float(right))
        if right is self and isinstance(left, Real):
            return self._with_number_before(ufunc, float(left))
        raise TypeError("the column is used twice")

    def __array__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("the values are needed")

    def _then(self, step: _Step) -> "_Chain":
        if self.ends.min() < step.low or self.ends.max() > step.high:
            raise TypeError("not monotone over the fitted values")
        return _Chain((*self.steps, step), step.forward(self.ends))

    def _apply(self, ufunc: Any) -> "_Chain":
        name = ufunc.__name__
        if name in _POWERS:
            return self._power(_POWERS[name])
        if name == "negative":
            return self._times(-1.0)
        return self._then(_increasing_steps()[name])

    def _with_number_after(self, ufunc: Any, number: float) -> "_Chain":
        if ufunc is np.add:
            return self._plus(number)
        if ufunc is np.subtract:
            return self._plus(-number)
        if ufunc is np.multiply:
            return self._times(number)
        if ufunc is np.divide and number != 0:
            step = _Step(lambda x: x / number, lambda x: x * number, increasing=number > 0)
            return self._then(step)
        if ufunc in (np.power, np.float_power):
            return self._power(number)
        raise TypeError("not monotone")

    def _with_number_before(self, ufunc: Any, number: float) -> "_Chain":
        if ufunc is np.subtract:
            return self._times(-1.0)._plus(number)
        if ufunc is np.divide:
            return self._power(-1.0)._times(number)
        if ufunc in (np.power, np.float_power):
            return self._times(np.log(number))._apply(np.exp)
        return self._with_number_after(ufunc, number)

    def _plus(self, number: float) -> "_Chain":
        return self._then(_Step(lambda x: x + number, lambda x: x - number))

    def _times(self, number: float) -> "_Chain":
        if number == 0 or not np.isfinite(number):
            raise TypeError("not monotone")
        return self._then(_Step(lambda x: x * number, lambda x: x / number, increasing=number > 0))

    def _power(self, exponent: float) -> "_Chain":
        """Raise to a power, on the side of zero on which the fitted values lie."""
        is_odd = exponent % 2 == 1
        if is_odd and exponent > 0:
            return self._then(
                _Step(lambda x: x**exponent, lambda x: np.sign(x) * np.abs(x) ** (1 / exponent))
            )
        if self.ends.min() < 0 and self.ends.max() <= 0:
            mirrored = self._times(-1.0)._power(exponent)
            return mirrored._times(-1.0) if is_odd else mirrored
        root = 1 / exponent
        step = _Step(lambda x: x**exponent, lambda x: x**root, low=0, increasing=exponent > 0)
        return self._then(step)


_POWERS = {"positive": 1.0, "sqrt": 0.5, "square": 2.0, "reciprocal": -1.0}


@functools.cache
def _increasing_steps() -> dict[str, _Step]:
    """Return the increasing functions of numpy and scipy that can be undone, by their names."""
    from scipy import special

    steps = [
        _Step(np.log, np.exp, low=0),
        _Step(np.log2, np.exp2, low=0),
        _Step(np.log10, lambda x: np.power(10.0, x), low=0),
        _Step(np.log1p, np.expm1, low=-1),
        _Step(np.exp, np.log),
        _Step(np.exp2, np.log2),
        _Step(np.expm1, np.log1p),
        _Step(np.cbrt, lambda x: x**3),
        _Step(np.arcsin, np.sin, low=-1, high=1),
        _Step(np.arcsinh, np.sinh),
        _Step(np.arctanh, np.tanh, low=-1, high=1),
        _Step(np.tanh, np.arctanh),
        _Step(special.logit, special.expit, low=0, high=1),
        _Step(special.expit, special.logit),
        _Step(special.ndtri, special.ndtr, low=0, high=1),
        _Step(special.ndtr, special.ndtri),
    ]
    return {step.function.__name__: step for step in steps}


# --------------------------------------------------------------------------------------------------
# The response of a fit: numbers, labels, successes out of trials, or censored times.

# Where new rows give their trials, if they lack the columns of cbind().
_TRIALS = "trials"


@dataclass(frozen=True, eq=False)
class Response:
    """Reads the response of any table as the fitted one was read."""

    side: LeftSide
    variables: Sequence[Variable]
    # What the codes 0, 1, ... stand for, or None for numbers.
    labels: tuple[Any, ...] | None
    # The status of an event: 1, or 2 where 1 means censored.
    event_code: int = 1

    @classmethod
    def learn(
        cls, side: LeftSide, variables: Sequence[Variable], values: Sequence[Values], kind: str
    ) -> "Response":
        """Learn the labels from the `values` of the fitted rows."""
        if any(variable.has_learned_numbers for variable in variables):
            raise ConformalError(
                f"The response {side.label!r} would be learned from all rows, which breaks "
                "the coverage guarantee. Use the plain response, or fixed numbers inside I()."
            )
        if side.is_censored and kind not in ("times", "hazards"):
            raise ConformalError(
                f'{side.text} is a censored response. Use family="weibull", "lognormal" or "cox".'
            )
        if side.is_censored and len(values) == 2:
            is_one_and_two = _status(values[1], side).max(initial=0) == 2
            return cls(side, variables, labels=None, event_code=2 if is_one_and_two else 1)
        if not side.has_trials:
            observed = one_column(values[0], side.label)
            return cls(side, variables, _FIND_LABELS[kind](observed, side.label))
        if kind != "binary":
            raise ConformalError(
                f'{side.text} counts successes and failures, which needs family="binomial" and no '
                "`trials`. For several responses, make one fit for each."
            )
        return cls(side, variables, labels=None)

    def code(
        self, values: Sequence[Values], index: pd.Index, complete: Mask, new_labels: bool = False
    ) -> Floats:
        """Turn the values of the complete rows into numbers.

        A label that was not fitted is an error or, with `new_labels`, is coded −1.
        """
        if self.side.has_trials:
            successes, _ = self._counts(values, index, complete)
            return successes.copy()
        observed = one_column(values[0], self.side.label)
        if self.labels is None:
            return to_numbers(observed, self.side.label).copy()
        levels = as_levels(observed)
        unknown = [label for label in levels.used().labels if label not in self.labels]
        # With several labels, of which none is known, the column has been recoded.
        is_recoded = len(unknown) == len(levels.used().labels) > 1
        if not (new_labels and unknown) or is_recoded:
            return levels.matched(self.labels, self.side.label).codes.astype(float)
        warn(
            f"{self.side.label!r} has {listing(unknown)}, which no fitted row had. No set holds "
            f"such a label, so its rows count as misses.{did_you_mean(unknown[0], self.labels)}"
        )
        return levels.positions_in(self.labels, unseen=-1).astype(float)

    def read(self, table: InputTable, new_labels: bool = False) -> Floats:
        """Return the response of every row, with NaN where it is missing."""
        complete = evaluate_complete(self.variables, table)
        if complete.unseen:
            raise ConformalError(f"{complete.unseen[0]} Correct the value, or leave out such rows.")
        y = np.full(table.count, np.nan)
        y[complete.rows] = self.code(complete.values, table.frame.index, complete.rows, new_labels)
        return y

    def events(self, table: InputTable) -> Floats:
        """Return 1 for each row whose time is that of an event, 0 if it is censored, or NaN."""
        if not self.side.is_censored or len(self.variables) == 1:
            return np.ones(table.count)
        complete = evaluate_complete(self.variables, table)
        status = self._coded_status(complete.values[1], table.frame)
        events = np.full(table.count, np.nan)
        events[complete.rows] = status == self.event_code
        return events

    def _coded_status(self, values: Values, frame: pd.DataFrame) -> Floats:
        """Return a status, if it is coded as the fitted one was."""
        label = self.variables[1].label
        status = _status(values, self.side)
        found = set(np.unique(status).tolist())
        # True is an event, though it counts as the 1 of a censored row.
        is_misread = self.event_code == 2 and _holds_booleans(self.side.parts[1], frame)
        if found <= {self.event_code - 1, self.event_code} and not is_misread:
            return status
        shown = listing([bool(each) if is_misread else _plain(each) for each in sorted(found)])
        if found <= {0, 1} or found <= {1, 2}:
            raise ConformalError(
                f"The status {label!r} was fitted with {self.event_code - 1} for censored and "
                f"{self.event_code} for an event, and these rows have {shown}. Code them as the "
                "fitted rows were."
            )
        time, column = (part.text for part in self.side.parts)
        raise ConformalError(
            f"The status {label!r} has the values {shown}, and must be coded throughout as 0 and "
            "1, or as 1 and 2, for censored and event. Competing risks are not supported: name the "
            f"event, as in Surv({time}, {column} == {max(found):g})."
        )

    @property
    def trial_columns(self) -> tuple[Hashable, ...]:
        """The columns from which the trials are worked out."""
        if not self.side.has_trials:
            return ()
        return tuple(name for name in self.side.columns if name != self.side.cancelled)

    def trials(self, table: InputTable) -> Floats:
        """Return successes + failures for every row, with NaN where it is not known."""
        frame = table.frame
        has_parts = all(name in frame.columns for name in self.trial_columns)
        if not has_parts and _TRIALS not in frame.columns:
            raise ConformalError(
                f"For {self.side.text}, new rows need their number of trials. Give them "
                f"{listing(self.trial_columns)}, or a column called {_TRIALS!r}."
            )
        trials = np.full(table.count, np.nan)
        if has_parts:
            if self.side.cancelled is not None:
                table.assume(self.side.cancelled, np.zeros(table.count))
            complete = evaluate_complete(self.variables, table)
            successes, failures = self._counts(complete.values, frame.index, complete.rows)
            trials[complete.rows] = successes + failures
        unknown = np.isnan(trials)
        if unknown.any() and _TRIALS in frame.columns:
            given = to_numbers(normalise(column_values(frame, _TRIALS), _TRIALS), _TRIALS)
            wanted = unknown & ~np.isnan(given)
            trials[wanted] = _whole_counts(given[wanted], _TRIALS, frame.index, wanted)
        return trials

    def _counts(self, values: Sequence[Values], index: pd.Index, complete: Mask) -> list[Floats]:
        counts = []
        for variable, value in zip(self.variables, values, strict=True):
            numbers = to_numbers(one_column(value, variable.label), variable.label)
            counts.append(_whole_counts(numbers, variable.label, index, complete))
        return counts


def _holds_booleans(status: Expression, frame: pd.DataFrame) -> bool:
    """Whether it is a bare column of True and False, which new rows may give for numbers."""
    if status.code is not None:
        return False
    (name,) = status.column_names
    values = normalise(column_values(frame, name), name)
    return isinstance(values, Levels) and values.is_boolean


def _plain(number: float) -> float:
    return int(number) if number.is_integer() else number


def _status(values: Values, side: LeftSide) -> Floats:
    time, status = side.parts
    label = status.label
    values = one_column(values, label)
    labels = values.used().labels if isinstance(values, Levels) and not values.is_boolean else []
    if not all(map(looks_like_number, labels)):
        raise ConformalError(
            f"The status {label!r} has the labels {listing(labels)}. Name the event, as in "
            f"Surv({time.text}, {status.text} == {labels[-1]!r})."
        )
    return to_numbers(values, label)


def _whole_counts(numbers: Floats, label: str, index: pd.Index, complete: Mask) -> Floats:
    """Return counts of the complete rows, without the rounding that a share times n leaves."""
    counts = np.round(numbers)
    wrong = np.zeros(len(index), bool)
    wrong[complete] = (counts < 0) | ~np.isclose(numbers, counts, rtol=1e-12, atol=1e-9)
    if wrong.any():
        raise ConformalError(
            f"{label!r} counts trials, so it must be a whole number from 0 up, but is not in "
            f"{name_rows(index, wrong)}. Correct the values, or leave out such rows."
        )
    return counts


def _no_labels(values: Values, name: str) -> None:
    """Refuse labels where numbers are needed, and name the families that fit them."""
    if not isinstance(values, Levels) or values.is_boolean:
        return
    labels = values.used().labels
    sample = labels[:MOST_LEVELS]
    if not values.declared and 2 * sum(map(looks_like_number, sample)) > len(sample):
        # Numbers held as text, for which the advice is to convert them.
        to_numbers(values, name)
    if len(labels) == 2:
        families = 'For two labels, use family="binomial"'
    else:
        families = 'Use family="multinomial", or family="ordinal" if they have an order'
    raise ConformalError(
        f"The response {name!r} must hold numbers, but has the labels {listing(labels)}. "
        f"{families}. If they stand for numbers, convert the column, as with pandas.to_numeric."
    )


def _two_labels(values: Values, name: str) -> tuple[Any, ...]:
    try:
        return binary_labels(values, name, "The response")
    except ConformalError as error:
        if len(as_levels(values).used().labels) <= 2:
            raise
        raise ConformalError(
            f'{error} For more labels use family="multinomial", and for successes out of n trials '
            'give trials="n".'
        ) from None


def _any_labels(values: Values, name: str) -> tuple[Any, ...]:
    levels = as_levels(values).used()
    if not isinstance(values, Levels) and (values != np.round(values)).any():
        raise ConformalError(
            f"The response {name!r} must hold labels or whole numbers, but has fractions. Use a "
            f'family for numbers, such as "gaussian", or make classes with cut({name}, breaks, '
            "ordered_result=TRUE)."
        )
    if len(levels.labels) < 2:
        raise ConformalError(
            f"The response {name!r} has only the label {listing(levels.labels)} in the rows that "
            "are fitted, and needs at least two."
        )
    if len(levels.labels) > MOST_LEVELS:
        raise ConformalError(
            f"The response {name!r} has {len(levels.labels):,} labels, and the limit is "
            f"{MOST_LEVELS:,}. Merge rare labels, or use a family for numbers."
        )
    warn_of_lookalikes(levels, name, name)
    return tuple(levels.labels)


def _ordered_labels(values: Values, name: str) -> tuple[Any, ...]:
    if isinstance(values, Levels) and not (values.ordered or values.is_boolean):
        labels = values.used().labels
        are_integers = all(isinstance(label, int) for label in labels)
        if not (are_integers and labels == sorted(labels)):
            raise ConformalError(
                f"The response {name!r} has the labels {listing(labels)}, in no stated order. "
                "Give it with pandas.Categorical(values, categories=[...], ordered=True), lowest "
                'first, or code it as integers. Labels without an order take family="multinomial".'
            )
    return _any_labels(values, name)


_FIND_LABELS: dict[str, Callable[[Values, str], tuple[Any, ...] | None]] = {
    "numeric": _no_labels,
    "times": _no_labels,
    "hazards": _no_labels,
    "binary": _two_labels,
    "labels": _any_labels,
    "ordered": _ordered_labels,
}
