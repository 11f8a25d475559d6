"""Rows that stand for others: the frequencies of a table of counts, and a survey's weights."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.rows import Rows
from conformal_stats.data.columns import read_counts, read_positive
from conformal_stats.errors import ConformalError
from conformal_stats.reading.roles import ROLES, Reading, Role

MOST_COPIES = 5 * 10**6


@ROLES.register
class Frequencies(Role):
    """The table is written out before it is read, so that nothing else knows of frequencies."""

    name = "frequency"
    is_in_new_rows = False

    def read(self, frame: pd.DataFrame) -> Reading:
        return Reading.of_numbers(read_counts(frame, self.column, self.name))

    def attach(self, rows: Rows, values: Floats) -> Rows:
        return rows


def originals(counts: Floats, frequency: Hashable) -> Ints:
    """For each row that a table of counts stands for, the position of its line."""
    # A row without a frequency stays, to be counted among the incomplete ones.
    counts = np.nan_to_num(counts, nan=1)
    if counts.sum() > MOST_COPIES:
        raise ConformalError(
            f"frequency={frequency!r} stands for {counts.sum():,.0f} rows, and the limit is "
            f"{MOST_COPIES:,}. Draw a sample of them, or for two labels count them with `trials`."
        )
    if counts.sum() == 0:
        raise ConformalError(f"frequency={frequency!r} is 0 in every row, so there are no rows.")
    return np.repeat(np.arange(len(counts)), counts.astype(np.intp))


@ROLES.register
@dataclass(frozen=True, eq=False)
class SurveyWeights(Role):
    """How much of the population each row stands for, in units of the mean fitted weight.

    A new row need not have one, so `read_new` gives NaN where it is lacking.
    """

    unit: float = 1.0

    name = "sampling"
    key = "sampling"
    refused_questions = ("`homeostasis`", "`under_shift`", "`monitor`", "`total`")
    is_optional = True

    def settled(self, frame: pd.DataFrame, complete: Mask) -> Self:
        return replace(self, unit=float(self.read(frame).values[complete].mean()))

    def read(self, frame: pd.DataFrame) -> Reading:
        return Reading.of_numbers(read_positive(frame, self.column, self.name))

    def read_new(self, frame: pd.DataFrame) -> Reading:
        has_column = self.column in frame.columns
        weights = self.read(frame).values if has_column else np.full(len(frame), np.nan)
        return Reading(weights, np.ones(len(frame), dtype=bool))

    def attach(self, rows: Rows, values: Floats) -> Rows:
        return super().attach(rows, values / self.unit)
