"""The number of trials in each row: a column, or the sum of the two parts of `cbind`."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from conformal_stats.data.columns import read_column, to_numbers
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.formula import FormulaDesign
from conformal_stats.reading.roles import ROLES, Reading, Role


@ROLES.register
class TrialCounts(Role):
    name = "trials"
    key = "trials"

    def read(self, frame: pd.DataFrame) -> Reading:
        trials = to_numbers(read_column(frame, self.column), str(self.column))
        known = ~np.isnan(trials)
        wrong = known & ((trials < 0) | (trials != np.floor(trials)) | np.isinf(trials))
        if wrong.any():
            raise ConformalError(
                f"`trials` needs whole numbers that are not negative, but {self.column!r} has "
                f"others in {name_rows(frame.index, wrong)}. Correct them, or leave those rows out."
            )
        return Reading(trials, known)


@dataclass(frozen=True, eq=False)
class BoundTrials(TrialCounts):
    """The trials of a response `cbind(successes, failures)`."""

    design: FormulaDesign

    def read(self, frame: pd.DataFrame) -> Reading:
        return Reading.of_numbers(self.design.trials(frame))

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return self.design.trial_columns
