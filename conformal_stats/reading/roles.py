"""What is read beside the formula: the columns that arguments name, trials, events and counts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.choices import Registry
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import SCALES
from conformal_stats.data.columns import read_counts, read_labels, read_positive
from conformal_stats.errors import ConformalError
from conformal_stats.formula import FormulaDesign

# --------------------------------------------------------------------------------------------------
# What is read beside the formula: columns that an argument names, and one-sided formulas.

ROLES: Registry[type["Role"]] = Registry("role")


def check_column_name(argument: str, name: Any) -> None:
    if not isinstance(name, str | Integral | None):
        raise ConformalError(
            f"`{argument}` must be the name of one column, and not a {type(name).__name__}. "
            "Put the values in a column of the data, and pass its name."
        )


class Reading(NamedTuple):
    """A value for every row of a table, and which of them are not missing."""

    values: Floats
    known: Mask

    @classmethod
    def of_numbers(cls, values: Floats) -> "Reading":
        return cls(values, ~np.isnan(values))


@dataclass(frozen=True, eq=False)
class Role(ABC):
    """A column that the argument `name` gives a part to play. A row that lacks it is incomplete."""

    column: Hashable

    name: ClassVar[str]
    # The key of its values in `Rows.roles`.
    key: ClassVar[str]
    is_numeric: ClassVar[bool] = True
    # Whether a dot in a formula leaves it out.
    is_reserved: ClassVar[bool] = True
    is_in_new_rows: ClassVar[bool] = True
    # Whether it belongs to the response, and so is read of new rows that have one.
    is_in_responses: ClassVar[bool] = False
    # Whether new rows may lack it.
    is_optional: ClassVar[bool] = False

    @classmethod
    def learn(cls, frame: pd.DataFrame, column: Hashable) -> Self:
        """Learn from the fitted table what is needed to read any other."""
        return cls(column)

    def for_call(self, call: Any, frame: pd.DataFrame, scope: Mapping[str, Any]) -> Self:
        """Learn what depends on the rest of the call, before any formula is learned."""
        return self

    def extended(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The fitted table, with any columns that it adds or converts for the formulas."""
        return frame

    def scoped(self, scope: Mapping[str, Any]) -> Mapping[str, Any]:
        """The scope of the formulas, with anything that it has learned for their terms."""
        return scope

    def arguments(self, design: FormulaDesign, complete: Mask) -> dict[str, Any]:
        """What the core is given in place of the column's name, if anything."""
        return {}

    def settled(self, frame: pd.DataFrame, complete: Mask) -> Self:
        """Learn what depends on which fitted rows are complete."""
        return self

    @abstractmethod
    def read(self, frame: pd.DataFrame) -> Reading:
        """Read the fitted table."""

    def read_new(self, frame: pd.DataFrame) -> Reading:
        return self.read(frame)

    def attach(self, rows: Rows, values: Floats) -> Rows:
        return rows.with_roles(**{self.key: values})

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return (self.column,)

    @property
    def reserved(self) -> tuple[Hashable, ...]:
        """The columns that a dot in a formula leaves out."""
        return (self.column,) if self.is_reserved else ()


@ROLES.register
class Exposure(Role):
    name = "exposure"

    def read(self, frame: pd.DataFrame) -> Reading:
        return Reading.of_numbers(read_positive(frame, self.column, self.name))

    def attach(self, rows: Rows, values: Floats) -> Rows:
        return replace(rows.with_roles(exposure=values), offset=rows.plus_offset(np.log(values)))


@ROLES.register
class PrecisionWeights(Role):
    name = "weights"

    def read(self, frame: pd.DataFrame) -> Reading:
        return Reading.of_numbers(read_positive(frame, self.column, self.name))

    def attach(self, rows: Rows, values: Floats) -> Rows:
        return replace(rows, weights=values)


@dataclass(frozen=True, eq=False)
class LabelRole(Role):
    """A column of labels, coded by their place among the fitted `levels`, or as −1."""

    levels: pd.Index

    is_numeric = False

    @classmethod
    def learn(cls, frame: pd.DataFrame, column: Hashable) -> Self:
        return cls(column, read_labels(frame, column).categories)

    def read(self, frame: pd.DataFrame) -> Reading:
        labels = read_labels(frame, self.column)
        codes = np.append(self.levels.get_indexer(labels.categories), -1)
        return Reading(codes[labels.codes], labels.codes >= 0)


@ROLES.register
class ByGroups(LabelRole):
    name = "by"
    key = "groups"
    is_reserved = False


@ROLES.register
class Clusters(LabelRole):
    name = "cluster"
    key = "clusters"
    is_in_new_rows = False

    def settled(self, frame: pd.DataFrame, complete: Mask) -> Self:
        if np.ptp(self.read(frame).values[complete]) == 0:
            raise ConformalError(
                f"cluster={self.column!r} has a single cluster, so none can be left out. "
                "Add clusters, or leave out `cluster` to predict more rows of this one."
            )
        return self


class SideFormula(NamedTuple):
    """An argument that can be a one-sided formula, and the roles that it fills."""

    name: str
    is_formula: Callable[[Any], bool]
    design_key: str
    offset_key: str | None = None


def _is_no_keyword(scale: Any) -> bool:
    return not (isinstance(scale, str) and scale in SCALES)


def _starts_with_tilde(by: Any) -> bool:
    return isinstance(by, str) and by.lstrip().startswith("~")


SIDE_FORMULAS: Registry[SideFormula] = Registry("formula")
SIDE_FORMULAS.register(SideFormula("scale", _is_no_keyword, "spread_x", "spread_offset"))
SIDE_FORMULAS.register(SideFormula("by", _starts_with_tilde, "by_x"))


# --------------------------------------------------------------------------------------------------
# The number of trials in each row: a column, or the sum of the two parts of `cbind`.


@ROLES.register
class TrialCounts(Role):
    name = "trials"
    key = "trials"

    def read(self, frame: pd.DataFrame) -> Reading:
        return Reading.of_numbers(read_counts(frame, self.column, self.name))


@dataclass(frozen=True, eq=False)
class BoundTrials(TrialCounts):
    """The trials of a response `cbind(successes, failures)`."""

    design: FormulaDesign

    def read(self, frame: pd.DataFrame) -> Reading:
        return Reading.of_numbers(self.design.trials(frame))

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return self.design.trial_columns


# --------------------------------------------------------------------------------------------------
# Whether each time is that of an event: the status in `Surv(time, status)`.


@dataclass(frozen=True, eq=False)
class Events(Role):
    design: FormulaDesign

    name = "events"
    key = "events"
    is_in_new_rows = False
    is_in_responses = True

    def settled(self, frame: pd.DataFrame, complete: Mask) -> Self:
        if not self.read(frame).values[complete].any():
            raise ConformalError(
                f"Every {self.column!r} is censored, so there is no event to learn from. "
                "Check the coding of the status: 1 or True is an event, or 2 where 1 is censored."
            )
        return self

    def read(self, frame: pd.DataFrame) -> Reading:
        return Reading.of_numbers(self.design.events(frame))

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return self.design.response_columns


# --------------------------------------------------------------------------------------------------
# Rows that stand for others: the frequencies of a table of counts, and a survey's weights.

MOST_COPIES = 5 * 10**6
# They take 2 GB, and a fit takes up to four times as much.
MOST_COPIED_CELLS = 25 * 10**7


@ROLES.register
class Frequencies(Role):
    """The table is written out before it is read, so that nothing else knows of frequencies."""

    name = "frequency"
    is_in_new_rows = False

    def read(self, frame: pd.DataFrame) -> Reading:
        return Reading.of_numbers(read_counts(frame, self.column, self.name))

    def attach(self, rows: Rows, values: Floats) -> Rows:
        return rows


def check_copies(data: pd.DataFrame, frequency: Hashable, columns: int) -> None:
    """Refuse a table of counts that would fill the memory, written out with so many `columns`."""
    rows = np.nansum(read_counts(data, frequency, "frequency"))
    if rows <= MOST_COPIES and rows * columns > MOST_COPIED_CELLS:
        raise ConformalError(
            f"frequency={frequency!r} stands for {rows:,.0f} rows by {columns:,} columns, and the "
            f"limit is {MOST_COPIED_CELLS:,} cells. Draw a sample of rows, or use fewer columns."
        )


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
