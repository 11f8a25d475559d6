"""The odds of one kind of row against another, known or learned.

They are the density ratio of a target to its source, or the odds of treatment.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import members, progress
from conformal_stats.core.learners.estimators.fit import own_estimator
from conformal_stats.errors import ConformalError
from conformal_stats.reading.cases import Cases
from conformal_stats.shift.classifier import OddsLearner
from conformal_stats.shift.features import Features


def own_choice(choice: Any, argument: str) -> Any:
    """Check what odds come from: None, text, a function, or a classifier, which is cloned."""
    if choice is None or isinstance(choice, str) or is_function(choice):
        return choice
    if not hasattr(choice, "fit"):
        raise ConformalError(
            f"`{argument}` cannot be of type {type(choice).__name__}, since new rows need values "
            'too. If they are known, give a function of the rows, such as lambda rows: rows["w"]. '
            "To estimate them, give a one-sided formula or a classifier."
        )
    if not hasattr(choice, "predict_proba"):
        raise ConformalError(f"A classifier given as `{argument}` needs a predict_proba method.")
    return own_estimator(choice, argument)


def is_function(choice: Any) -> bool:
    return callable(choice) and not hasattr(choice, "fit")


class Odds(ABC):
    """Odds at any rows, in two steps: `read` their inputs, and turn those into odds with `at`.

    Learned odds come in several versions, each known by a key, so that they can be cross-fitted.
    """

    is_known: bool

    @abstractmethod
    def read(
        self, frame: pd.DataFrame, cases: Cases, unseen: str = "error"
    ) -> tuple[Cases, Floats]:
        """The cases that have odds, and the inputs from which those follow."""

    @abstractmethod
    def at(self, key: int, inputs: Floats) -> Floats:
        """The odds in one version."""

    def by_key(self, keys: Ints, inputs: Floats) -> Floats:
        """The odds of each row in the version of its own key."""
        odds = np.empty(len(keys))
        for key, rows in members(keys):
            odds[rows] = self.at(key, inputs[rows])
        return odds


class KnownOdds(Odds):
    """Odds that a function gives for each row of a table, with NaN where they are missing."""

    is_known = True

    def __init__(self, of_frame: Callable[[pd.DataFrame], Floats]) -> None:
        self.of_frame = of_frame

    def read(
        self, frame: pd.DataFrame, cases: Cases, unseen: str = "error"
    ) -> tuple[Cases, Floats]:
        odds = self.of_frame(frame)
        cases = cases.narrowed(~np.isnan(odds))
        return cases, odds[cases.complete]

    def at(self, key: int, inputs: Floats) -> Floats:
        return inputs

    def by_key(self, keys: Ints, inputs: Floats) -> Floats:
        return inputs


class LearnedOdds(Odds):
    """The odds of a classifier on some features. `choice` is the classifier, if it is one."""

    is_known = False

    def __init__(self, features: Features, choice: Any) -> None:
        self.features = features
        self.classifier = choice if hasattr(choice, "fit") else None
        self._versions: dict[int, Callable[[Floats], Floats]] = {}

    def learn(
        self, x: Floats, labels: Mask, subsets: Mapping[int, Mask], seed: int, trained: dict
    ) -> None:
        """Learn a version from each subset of the rows. `trained` keeps the classifiers."""
        learner = OddsLearner(x, labels, self.classifier, seed, trained)
        for key in progress(subsets, len(subsets), "Learning odds"):
            self._versions[key] = learner.fit(key, subsets[key])

    def read(
        self, frame: pd.DataFrame, cases: Cases, unseen: str = "error"
    ) -> tuple[Cases, Floats]:
        return self.features.read(frame, cases, unseen)

    def at(self, key: int, inputs: Floats) -> Floats:
        return self._versions[key](inputs)


def truncated(ratios: Floats) -> Floats:
    """Estimated ratios of calibration rows, cut so that none holds over 1/√n of their mass.

    A new row's own ratio is never cut, so one that the source does not overlap stays unbounded.

    References
    ----------
    Ionides (2008), "Truncated importance sampling", Journal of Computational and Graphical
    Statistics 17.
    """
    share = 1 / np.sqrt(max(len(ratios), 1))
    if ratios.max(initial=0) <= share * ratios.sum():
        return ratios
    # With the k largest cut, the ceiling is that share of them and of the sum of the others.
    ordered = np.sort(ratios)[::-1]
    cut = np.arange(int(np.ceil(1 / share)))
    ceilings = share * ordered[::-1].cumsum()[::-1][cut] / (1 - share * cut)
    return np.minimum(ratios, ceilings[np.argmax(ordered[cut] <= ceilings * (1 + 1e-9))])
