"""What a method is: a way to score each calibration row under a model that did not see it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.request import Part, Request
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import Score
from conformal_stats.errors import ConformalError
from conformal_stats.registry import Registry

METHODS: Registry[type["Method"]] = Registry("method", ("jackknife+", "split", "cv+", "full"))


class Guarantee(NamedTuple):
    """The least coverage under exchangeability, and any further premise as a sentence.

    Unless it `is_tight`, coverage is about the level in practice.
    """

    least: float
    is_tight: bool = True
    premise: str = ""


@dataclass(frozen=True, eq=False)
class Method(Part, ABC):
    """A method for one call. A subclass needs only `calibrate` and `guarantee`."""

    request: Request
    learner: Learner
    score: Score

    # Whether a single model, which saw no calibration row, gives all scores and atoms.
    has_one_model: ClassVar[bool] = False
    # Whether its guarantee is proven for atoms weighted by the true density ratio.
    holds_under_weights: ClassVar[bool] = True

    @classmethod
    def claims(cls, request: Request) -> bool:
        """Whether it is the default for this call, whatever the learner and the score."""
        return False

    def check(self) -> None:
        """Raise if it does not combine with the rest of the call."""

    def check_question(self, asked: str) -> None:
        """Raise if its fits cannot answer a call such as "`homeostasis`"."""

    def refuse(self, what: str) -> ConformalError:
        return ConformalError(
            f'method="{self.name}" does not combine with {what}. Use method="cv+" or "split".'
        )

    def partition(self, rows: Rows) -> Ints | None:
        """Divide the rows, if it does. The division is stored with the fit."""
        return None

    @abstractmethod
    def calibrate(self, rows: Rows, y: Floats, partition: Ints | None) -> Calibration:
        """Fit the models, and score the calibration rows."""

    @abstractmethod
    def guarantee(self, alpha: float, independent: int) -> Guarantee | str:
        """What holds with this many independent calibration rows or clusters.

        A method that assumes no exchangeability says so in words.
        """

    def for_clusters(self, count: int) -> Self:
        """The same method for rows that come in `count` clusters, without what was given by row."""
        given = self.request.arguments
        arguments = {name: each for name, each in given.items() if not isinstance(each, np.ndarray)}
        if arguments.get("folds", 0) > count:
            arguments["folds"] = count
        return replace(self, request=replace(self.request, arguments=arguments))

    def details(self, calibration: Calibration) -> list[str]:
        """What a summary says of it beside its name."""
        return []

    def describe_score(self) -> str:
        return f"{self.score.name} score"

    def describe_rows(self, calibration: Calibration) -> str:
        return f"{len(calibration.y):,}"


def independent_units(rows: Rows) -> Ints:
    """Number the clusters from 0, or the rows where there are no clusters."""
    if rows.clusters is None:
        return np.arange(len(rows))
    return np.unique(rows.clusters, return_inverse=True)[1]


def check_whole_clusters(partition: Ints, rows: Rows, argument: str) -> Ints:
    """Return a partition that the user gave, unless it divides a cluster."""
    if rows.clusters is not None:
        units = independent_units(rows)
        part_of = np.empty(units.max() + 1, dtype=partition.dtype)
        part_of[units] = partition
        if (part_of[units] != partition).any():
            raise ConformalError(
                f"`{argument}` parts the rows of a cluster, which would then score rows like its "
                "own. Keep each cluster whole, or leave the division to chance."
            )
    return partition
