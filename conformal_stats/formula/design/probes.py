"""Checks that a term gives a row one value, whatever rows come with it and whenever it is asked."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.data.columns import Values, missing_in
from conformal_stats.data.levels import Levels
from conformal_stats.errors import ConformalError, held_warnings
from conformal_stats.formula.design.table import InputBatch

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
