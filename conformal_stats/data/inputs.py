"""How a fit reads each of its columns, so that new data is read the same way."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.data.columns import Values, read_array, read_numbers, to_levels
from conformal_stats.data.days import TimeKind
from conformal_stats.data.levels import Levels
from conformal_stats.errors import ConformalError

_CONVERSIONS = {
    "dates": "pandas.to_datetime",
    "periods": "pandas.PeriodIndex",
    "durations": "pandas.to_timedelta",
    "times of day": "datetime.time",
}


@dataclass(frozen=True)
class Input:
    """One column, and what it held at fit time."""

    name: Hashable
    # "numbers", "booleans", "labels", or its kind of time, such as "dates".
    kind: str
    # The levels of ordered categories, which comparisons need.
    order: tuple[Any, ...] | None = None
    time_kind: TimeKind | None = None

    @classmethod
    def learn(cls, raw: Any, name: Hashable) -> tuple["Input", Values]:
        """Return how a column of the fitted table is read, and its values."""
        values, time_kind = read_array(raw, name)
        if time_kind is not None:
            return cls(name, time_kind.name, time_kind=time_kind), values
        if not isinstance(values, Levels):
            return cls(name, "numbers"), values
        kind = "booleans" if values.is_boolean else "labels"
        order = tuple(values.labels) if values.ordered else None
        return cls(name, kind, order), values

    @property
    def is_numeric(self) -> bool:
        return self.kind not in ("labels", "booleans")

    def read(self, raw: Any) -> Values:
        """Read the column of another table, which must hold the same kind of thing."""
        # The commonest case by far, and much of the time of predicting a few rows.
        if self.kind == "numbers" and isinstance(raw, np.ndarray) and raw.dtype == np.float64:
            return raw
        if self.kind == "labels":
            return to_levels(raw, self.name)
        if self.kind == "booleans":
            return to_levels(raw, self.name).matched([False, True], str(self.name))
        values, time_kind = read_array(raw, self.name)
        if isinstance(values, Levels):
            self._refuse_text_for_times(values)
            values, time_kind = read_numbers(values, self.name)
        if time_kind != self.time_kind:
            self._check_time(values, time_kind)
        return values

    def _refuse_text_for_times(self, values: Levels) -> None:
        texts = [label for label in values.used().labels if isinstance(label, str)]
        if texts and self.time_kind is not None:
            raise ConformalError(
                f"{self.name!r} held {self.kind} when fitted, but now has {texts[0]!r}. "
                f"Convert it with {_CONVERSIONS[self.kind]}."
            )

    def _check_time(self, values: Floats, time_kind: TimeKind | None) -> None:
        present = values[~np.isnan(values)]
        if not len(present):
            return
        if time_kind is None:
            raise ConformalError(
                f"{self.name!r} held {self.kind} when fitted, but now has the number "
                f"{present[0]:g}, which has no unit. Convert it with {_CONVERSIONS[self.kind]}."
            )
        if self.time_kind is None:
            raise ConformalError(
                f"{self.name!r} holds {time_kind.name}, but held numbers when fitted. "
                "Convert it to match."
            )
        self.time_kind.check_matches(time_kind, self.name)

    def series(self, values: Values) -> pd.Series:
        """Return the values as an expression sees them, which is a copy."""
        shown: Any
        if not isinstance(values, Levels):
            shown = values if self.time_kind is None else self.time_kind.show(values)
        elif self.order is not None:
            codes = values.matched(self.order, str(self.name)).codes
            shown = Levels(codes, list(self.order), ordered=True).categorical()
        elif self.kind == "booleans" and values.codes.min() >= 0:
            shown = values.spread(values.labels, missing=False, dtype=bool)
        else:
            shown = values.spread(values.labels, missing=None, dtype=object)
        return pd.Series(shown, name=self.name, dtype=shown.dtype, copy=True)
