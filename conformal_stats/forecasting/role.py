"""The column that `time` names."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from conformal_stats.arrays import Mask
from conformal_stats.data.frames import name_rows
from conformal_stats.data.times_before import Clock, read_times
from conformal_stats.errors import ConformalError
from conformal_stats.reading.roles import ROLES, Reading, Role


@ROLES.register
@dataclass(frozen=True, eq=False)
class Time(Role):
    """Times, as steps on a `clock` that is learned from the complete rows."""

    clock: Clock | None = None

    name = "time"
    key = "times"
    # A trend in time is an ordinary term.
    is_reserved = False

    def settled(self, frame: pd.DataFrame, complete: Mask) -> Self:
        times = read_times(frame, self.column)
        return replace(self, clock=Clock.learn(times[complete], self.column))

    def read(self, frame: pd.DataFrame) -> Reading:
        times = read_times(frame, self.column)
        if self.clock is None:
            return Reading(np.zeros(len(times)), ~times.isna())
        return Reading.of_numbers(self.clock.steps(times))

    def read_new(self, frame: pd.DataFrame) -> Reading:
        assert self.clock is not None
        reading = self.read(frame)
        is_past = reading.values <= self.clock.fitted_steps[-1]
        if is_past.any():
            raise ConformalError(
                f"A forecast needs a {self.column!r} at least a step after the last fitted one, "
                f"{self.clock.show(self.clock.last)}, and that fails in "
                f"{name_rows(frame.index, is_past)}. Give later rows, or see fit.backtest() for "
                "forecasts of past ones."
            )
        return reading
