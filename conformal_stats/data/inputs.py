"""How a fit reads each of its columns, so that new data is read the same way."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.data.columns import Values, holds_dates, normalise, to_levels, to_numbers
from conformal_stats.data.frames import column_values
from conformal_stats.data.levels import Levels
from conformal_stats.errors import ConformalError


@dataclass(frozen=True)
class Input:
    """One column, and what it held at fit time: "numbers", "dates", "booleans" or "labels"."""

    name: Hashable
    kind: str
    # The levels of ordered categories, which comparisons need, and the time zone of dates.
    order: tuple[Any, ...] | None = None
    zone: Any = None

    @classmethod
    def learn(cls, frame: pd.DataFrame, name: Hashable) -> tuple["Input", Values]:
        raw = column_values(frame, name)
        values = normalise(raw, name)
        if isinstance(values, Levels):
            kind = "booleans" if values.is_boolean else "labels"
            return cls(name, kind, tuple(values.labels) if values.ordered else None), values
        if holds_dates(raw):
            zone = pd.DatetimeIndex(raw[:0]).tz
            return cls(name, "dates", zone=zone), values
        return cls(name, "numbers"), values

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("numbers", "dates")

    def read(self, frame: pd.DataFrame) -> Values:
        raw = column_values(frame, self.name)
        if self.kind == "labels":
            return to_levels(raw, self.name)
        if self.kind == "booleans":
            return to_levels(raw, self.name).matched([False, True], str(self.name))
        if self.kind == "numbers" and holds_dates(raw):
            raise ConformalError(
                f"{self.name!r} holds dates, but held numbers when fitted. Convert it to match."
            )
        values = normalise(raw, self.name)
        if self.kind == "dates" and isinstance(values, Levels) and values.used().labels:
            raise ConformalError(
                f"{self.name!r} held dates when fitted, but now has {values.used().labels[0]!r}. "
                "Convert it with pandas.to_datetime."
            )
        return to_numbers(values, self.name)

    def series(self, values: Values) -> pd.Series:
        """Return the values as an expression sees them, which is a copy."""
        if not isinstance(values, Levels):
            shown: Any = values
            if self.kind == "dates":
                shown = pd.DatetimeIndex(np.round(values * 86_400e6).astype("datetime64[us]"))
                if self.zone is not None:
                    shown = shown.tz_localize("UTC").tz_convert(self.zone)
        elif self.order is not None:
            codes = values.matched(self.order, str(self.name)).codes
            shown = Levels(codes, list(self.order), ordered=True).categorical()
        elif self.kind == "booleans" and values.codes.min() >= 0:
            shown = values.spread(values.labels, False, bool)
        else:
            shown = values.spread(values.labels, None, object)
        return pd.Series(shown, name=self.name, dtype=shown.dtype, copy=True)
