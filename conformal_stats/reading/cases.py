"""A user's rows, with their labels, as the core's arrays."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.rows import Rows, take
from conformal_stats.storage.packing import pack_frame, unpack_frame


@lru_cache(maxsize=64)
def _header(*names: str) -> pd.Index:
    """Making an index of text takes longer than predicting a row."""
    return pd.Index(names)


@dataclass(frozen=True, eq=False)
class Cases:
    """The `index` of all of a table's rows, and arrays for those that are `complete`.

    `extras` are further arrays over the complete rows, which a feature reads for its own use.
    """

    index: pd.Index
    complete: Mask
    rows: Rows
    extras: dict[str, Floats] = field(default_factory=dict)

    @cached_property
    def labels(self) -> pd.Index:
        """The index of the complete rows."""
        return self.index if len(self.rows) == len(self.index) else self.index[self.complete]

    def expand(self, values: Floats) -> Floats:
        """Give every row a value, with NaN where it is incomplete."""
        if len(values) == len(self.index):
            return values
        full = np.full(len(self.index), np.nan, dtype=np.result_type(values.dtype, float))
        full[self.complete] = values
        return full

    def series(self, values: Floats, name: str) -> pd.Series:
        # A view, so that naming the result's index leaves the user's alone.
        return pd.Series(self.expand(values), self.index.view(), name=name, copy=False)

    def table(self, columns: dict[str, Floats]) -> pd.DataFrame:
        full = {name: self.expand(values) for name, values in columns.items()}
        index = self.index.view()
        if any(values.dtype != float for values in full.values()):
            return pd.DataFrame(full, index)
        # One block of floats is built many times faster than a column at a time.
        return pd.DataFrame(
            np.array(list(full.values())).T, index, _header(*full).view(), copy=False
        )

    def _among_complete(self, index: pd.Index, complete: Mask, picks: Ints) -> "Cases":
        extras = {name: take(values, picks) for name, values in self.extras.items()}
        return Cases(index, complete, self.rows.take(picks), extras)

    def take(self, positions: Ints) -> "Cases":
        """Pick among all rows, by position."""
        complete = self.complete[positions]
        picks = positions[complete]
        if len(self.rows) < len(self.index):
            picks = np.cumsum(self.complete)[picks] - 1
        return self._among_complete(self.index[positions], complete, picks)

    def narrowed(self, usable: Mask) -> "Cases":
        """Count the rows that are not `usable` as incomplete too."""
        if usable[self.complete].all():
            return self
        picks = np.flatnonzero(usable[self.complete])
        return self._among_complete(self.index, self.complete & usable, picks)

    def keeping(self, kept: Mask) -> "Cases":
        """The same as `narrowed`, for a mask over the complete rows alone."""
        usable = np.ones(len(self.index), dtype=bool)
        usable[self.complete] = kept
        return self.narrowed(usable)

    def with_extras(self, **extras: Floats) -> "Cases":
        return replace(self, extras=self.extras | extras)

    def state(self) -> dict[str, Any]:
        rows = self.rows
        return {
            "index": pack_frame(pd.DataFrame(index=self.index)),
            "complete": self.complete,
            "rows": {"x": rows.x, "offset": rows.offset, "weights": rows.weights},
            "roles": dict(rows.roles),
            "extras": self.extras,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Cases":
        index = unpack_frame(state["index"]).index
        parts = state["rows"]
        rows = Rows(parts["x"], parts["offset"], parts["weights"], state["roles"])
        return cls(index, state["complete"], rows, state["extras"])
