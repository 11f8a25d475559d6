"""Whether each time is that of an event: the status in `Surv(time, status)`."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import pandas as pd

from conformal_stats.arrays import Mask
from conformal_stats.errors import ConformalError
from conformal_stats.formula import FormulaDesign
from conformal_stats.reading.roles import Reading, Role


@dataclass(frozen=True, eq=False)
class Events(Role):
    design: FormulaDesign

    name = "events"
    key = "events"
    is_in_new_rows = False
    is_in_responses = True
    refused_questions = ("`homeostasis`", "`under_shift`", "`monitor`", "`total`")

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

    @property
    def description(self) -> str:
        return "a survival family"
