"""The columns of one table, as a formula reads them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from conformal_stats.arrays import Picks
from conformal_stats.data.columns import Values, to_levels
from conformal_stats.data.frames import column_at, column_values
from conformal_stats.data.inputs import Input
from conformal_stats.data.levels import Levels
from conformal_stats.errors import ConformalError
from conformal_stats.formula.functions.time import Lagged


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
