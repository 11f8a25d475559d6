"""The table that a call fits: its data, any separate calibration rows, and their copies."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints, Mask
from conformal_stats.data.columns import read_counts
from conformal_stats.data.frames import stack_frames
from conformal_stats.reading.call import Call
from conformal_stats.reading.counts import originals


class FittedTable(NamedTuple):
    """`lines` says where each row is among the `given` rows of `data`, or after them."""

    frame: pd.DataFrame
    lines: Ints
    given: int

    @classmethod
    def of(cls, call: Call, data: pd.DataFrame) -> Self:
        is_separate = isinstance(call.calibration, pd.DataFrame)
        frame = stack_frames(data, call.calibration) if is_separate else data
        if call.frequency is None:
            return cls(frame, np.arange(len(frame)), len(data))
        lines = originals(read_counts(frame, call.frequency, "frequency"), call.frequency)
        return cls(frame.take(lines), lines, len(data))

    @property
    def is_separate(self) -> Mask:
        """Mark the separate calibration rows."""
        return self.lines >= self.given

    def over_rows(self, value: Any, complete: Mask) -> Any:
        """An argument that was given row by row, for the complete rows. Others stay as they are."""
        if isinstance(value, pd.DataFrame):
            return self.is_separate[complete]
        is_per_row = isinstance(value, np.ndarray) and value.shape == (self.given,)
        return value[self.lines[complete]] if is_per_row else value
