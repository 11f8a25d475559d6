"""The propensity: each unit's chance of treatment, known or learned, held as odds."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.data.columns import read_column
from conformal_stats.data.frames import name_rows
from conformal_stats.data.values import as_numbers, function_values
from conformal_stats.errors import ConformalError
from conformal_stats.reading.cases import Cases
from conformal_stats.shift.features import Features
from conformal_stats.shift.odds import KnownOdds, LearnedOdds, Odds, is_function

HALVES = (0, 1)


def column_of(choice: Any) -> Hashable | None:
    """The column that `propensity` names, if it names one."""
    return choice if isinstance(choice, str) and "~" not in choice else None


def formula_of(choice: Any) -> str | None:
    """The formula that `propensity` gives, if it gives one."""
    return choice if isinstance(choice, str) and "~" in choice else None


class Propensity:
    """The odds of treatment. `choice` is the user's argument.

    Learned odds come in one version for each half of the study, from the other half's rows.
    """

    def __init__(self, choice: Any, features: Features) -> None:
        self.choice = choice
        self.features = features
        self.column = column_of(choice)
        self.is_known = self.column is not None or is_function(choice)
        self._odds: Odds
        if self.is_known:
            self._odds = KnownOdds(self._known_odds)
        else:
            self._odds = LearnedOdds(features, choice)

    @property
    def is_logistic(self) -> bool:
        """Whether it is the built-in logistic regression."""
        return self.choice is None or formula_of(self.choice) is not None

    def describe(self) -> str:
        if self.is_known:
            return "known"
        if self.choice is None:
            return "estimated by logistic regression"
        if self.is_logistic:
            return f"estimated by logistic regression on {self.choice}"
        return f"estimated by {self.choice}"

    def learn(self, treated: Mask, halves: Ints, seed: int, drawn: dict[str, Any]) -> None:
        """Learn the odds for each half, unless they are known."""
        if isinstance(self._odds, LearnedOdds):
            subsets = {half: halves != half for half in HALVES}
            classifiers = drawn.setdefault("classifiers", {})
            self._odds.learn(self.features.values, treated, subsets, seed, classifiers)

    def own_odds(
        self, data: pd.DataFrame, cases: Cases, halves: Ints, drawn: dict[str, Any]
    ) -> Floats:
        """The odds of the study's own rows."""
        if not self.is_known:
            return self._odds.by_key(halves, self.features.values)
        if "odds" not in drawn:
            drawn["odds"] = self._known_odds(data)[cases.complete]
        missing = np.isnan(drawn["odds"])
        if missing.any():
            raise ConformalError(
                f"`propensity` is missing in {name_rows(cases.labels, missing)}. "
                "Fill it in, or leave those rows out."
            )
        return drawn["odds"]

    def read(self, frame: pd.DataFrame, cases: Cases) -> tuple[Cases, Floats]:
        """The new cases that have odds, and the inputs from which those follow."""
        return self._odds.read(frame, cases)

    def odds(self, halves: Ints, inputs: Floats) -> Floats:
        return self._odds.by_key(halves, inputs)

    def _known_odds(self, frame: pd.DataFrame) -> Floats:
        if self.column is None:
            chances = function_values(self.choice(frame.copy()), frame, "propensity")
        else:
            chances = as_numbers(read_column(frame, self.column), "propensity")
        wrong = (chances <= 0) | (chances >= 1)
        if wrong.any():
            raise ConformalError(
                f"`propensity` must lie strictly between 0 and 1, but does not in "
                f"{name_rows(frame.index, wrong)}. Such rows have no counterpart: leave them out."
            )
        return chances / (1 - chances)
