"""The number of trials in each row: a column, or the sum of the two parts of `cbind`."""

from collections.abc import Hashable
from dataclasses import dataclass

import pandas as pd

from conformal_stats.data.columns import read_counts
from conformal_stats.formula import FormulaDesign
from conformal_stats.reading.roles import ROLES, Reading, Role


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
