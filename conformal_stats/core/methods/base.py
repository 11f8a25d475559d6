"""What a method is, and what it leaves: its models and their held-out scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks
from conformal_stats.choices import Registry
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import GroupedAtoms, HeldOutAtoms, HeldOutWeightedAtoms
from conformal_stats.core.atoms.pool import Pool, Weights
from conformal_stats.core.distribution import Distribution, Rule
from conformal_stats.core.families.family import Family, Support
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.request import Part, Request
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model, Score
from conformal_stats.errors import ConformalError

# --------------------------------------------------------------------------------------------------
# How much each row counts among the scores: 1, its share of a cluster, or its survey weight.
#
# References
# ----------
# Lee, Barber and Willett (2023), "Distribution-free inference with hierarchical data", arXiv
# 2306.06342.
# Wieczorek (2023), "Design-based conformal prediction", Survey Methodology 49.


class Masses:
    """Those of the `scored` rows, which are None if all are 1, and those of new rows."""

    of_calibration_rows: Floats | None = None

    def __init__(self, rows: Rows, scored: Ints) -> None:
        clusters = None if rows.clusters is None else rows.clusters[scored]
        if "sampling" in rows.roles:
            weights = self.of_calibration_rows = rows.roles["sampling"][scored]
            units = np.arange(len(scored)) if clusters is None else clusters
            # A new row stands for its whole cluster, which is taken to be of the typical size.
            self._size = float(np.average(np.bincount(units)[units], weights=weights))
            self._largest = float(np.bincount(units, weights).max())
        elif clusters is not None:
            groups = None if rows.groups is None else rows.groups[scored]
            self.of_calibration_rows = cluster_masses(clusters, groups)

    def of_new_rows(self, new: Rows) -> float | Floats:
        """A row without a survey weight gets the largest."""
        if "sampling" not in new.roles:
            return 1.0
        return np.nan_to_num(new.roles["sampling"] * self._size, nan=self._largest)


def cluster_masses(clusters: Ints, groups: Ints | None) -> Floats:
    """One over the number of rows in each row's cluster, or in its part of the row's group."""
    if groups is not None:
        clusters = clusters.astype(np.int64) * (groups.max() + 1) + groups
    _, codes, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    return 1 / sizes[codes]


# --------------------------------------------------------------------------------------------------
# A method's outcome on some rows: its models, their held-out scores, and the way to atoms.


class Calibration(ABC):
    """A method, run on some rows.

    `fitting` and `scored` are positions among those rows. `held` is the map of each scored row
    under a model that did not see it. `like` is a calibration whose fits need no repeating.
    """

    fits: dict[int, Fit]
    models: dict[int, Model]
    held: ScoreMap

    def __init__(
        self,
        learner: Learner,
        score: Score,
        rows: Rows,
        y: Floats,
        partition: Ints | None,
        like: Self | None = None,
    ) -> None:
        self.learner = learner
        self.score = score
        self.rows = rows
        self.y = y
        self.partition = partition
        self.fitting = self.scored = np.arange(len(y))
        self.stored_draws: Floats | None = like.stored_draws if like else None
        self.learn(like)

    @abstractmethod
    def learn(self, like: Self | None) -> None:
        """Set `fits`, `models` and `held`."""

    @abstractmethod
    def atoms_among(self, new: Rows, pool: Pool, own: float | Floats) -> Atoms:
        """The atoms that some calibration rows give at new rows of mass `own`."""

    def model_of(self, fit: Fit, key: int = MAIN) -> Model:
        """Let the score learn from the rows that a fit saw."""
        return self.score.learn(self.learner, fit, self.sample(key), key)

    def rescored(self, score: Score) -> Self:
        """The same fits under another score."""
        return type(self)(self.learner, score, self.rows, self.y, self.partition, like=self)

    @property
    def family(self) -> Family:
        """The family that was asked for. That of `fit` also holds what was learned of it."""
        return self.learner.family

    @property
    def model(self) -> Model:
        """The model that saw all fitting rows."""
        return self.models[MAIN]

    @property
    def fit(self) -> Fit:
        return self.fits[MAIN]

    def cautions(self, response: str) -> list[str]:
        """What the user should be warned of in `fit`."""
        return self.learner.cautions(self.fit, response)

    @property
    def scored_by(self) -> Ints:
        """The key of the model that scored each calibration row, where it is in `models`."""
        return np.full(len(self.scored), MAIN)

    def sample(self, key: int = MAIN) -> Sample:
        """The rows that a model saw."""
        return Sample(self.rows, self.y)

    @property
    def trained(self) -> dict[int, Any]:
        """What the learner needs stored of its fits, by key."""
        saved = {key: self.learner.saved(fit) for key, fit in self.fits.items()}
        return {key: value for key, value in saved.items() if value is not None}

    @cached_property
    def draws(self) -> Floats | None:
        """The uniform draws that place each discrete response within its step."""
        if self.stored_draws is not None:
            return self.stored_draws
        return self.score.draws(self.rows, self.y)

    @cached_property
    def scores(self) -> Floats:
        draws = self.draws
        return self.held.score(self.y[self.scored], None if draws is None else draws[self.scored])

    @cached_property
    def magnitude(self) -> float:
        """The size of the numbers that were added to get a residual, which sets its rounding."""
        return self.fit.magnitude + float(np.abs(self.y[self.fitting]).mean())

    def support(self, rows: Rows | None) -> Support:
        """Where the responses of new rows can lie, or else those of the calibration rows."""
        if rows is None:
            return self.family.support(self.magnitude, self.rows)[self.scored]
        return self.family.support(self.magnitude, rows)

    def pool_of(self, scores: Floats, sizes: Floats | None = None) -> Pool:
        clusters = None if self.rows.clusters is None else self.rows.clusters[self.scored]
        masses = self._masses.of_calibration_rows
        return Pool(np.arange(len(scores)), scores, masses=masses, clusters=clusters, sizes=sizes)

    @cached_property
    def _masses(self) -> Masses:
        return Masses(self.rows, self.scored)

    @cached_property
    def pool(self) -> Pool:
        return self.score.pool(self)

    @cached_property
    def search_pool(self) -> Pool:
        """The pool as `atoms_among` searches it."""
        return self.pool

    @cached_property
    def groups(self) -> Ints | None:
        return None if self.rows.groups is None else self.rows.groups[self.scored]

    def within_groups(
        self, groups: Ints | None, pool: Pool, make: Callable[[Picks, Pool], Atoms]
    ) -> Atoms:
        """Give each row, by its group, only the calibration rows of that group."""
        if groups is None or self.groups is None:
            return make(EVERY_ROW, pool)
        pools = pool.parts(self.groups)
        nobody = pool.take(np.arange(0))
        return GroupedAtoms(groups, lambda group, rows: make(rows, pools.get(group, nobody)))

    def own_masses(self, new: Rows) -> float | Floats:
        return self._masses.of_new_rows(new)

    def atoms(self, new: Rows) -> Atoms:
        def make(picks: Picks, pool: Pool) -> Atoms:
            rows = new.take(picks)
            return self.atoms_among(rows, pool, self.own_masses(rows))

        return self.within_groups(new.groups, self.search_pool, make)

    def weighted_atoms(self, new: Rows, weights: Weights, ratios: Floats) -> Atoms:
        """The atoms with their masses reweighted, at new rows that have these density ratios."""
        own = weights.own_masses(ratios)

        def make(rows: Picks, pool: Pool) -> Atoms:
            return self.atoms_among(new.take(rows), pool, own[rows])

        return self.within_groups(new.groups, weights.applied_to(self.search_pool), make)

    def held_out(self, picks: Picks = EVERY_ROW) -> Atoms:
        """The atoms of the calibration rows themselves, or of some of them."""
        return self.held_out_around(self.held, self.pool, picks)

    def held_out_around(self, held: ScoreMap, pool: Pool, picks: Picks = EVERY_ROW) -> Atoms:
        held = held[picks]
        positions = pool.positions[picks]

        def make(rows: Picks, part: Pool) -> Atoms:
            members = positions if part is pool else part.positions.searchsorted(positions[rows])
            if part.masses is None:
                return HeldOutAtoms(held[rows], part, members)
            own = self.own_masses(self.rows.take(self.scored[positions[rows]]))
            return HeldOutWeightedAtoms(held[rows], part, members, own)

        return self.within_groups(None if self.groups is None else self.groups[picks], pool, make)

    @property
    def units_name(self) -> str:
        return "calibration rows" if self.rows.clusters is None else "calibration clusters"

    def distribution(
        self,
        new: Rows | None,
        rule: Rule,
        atoms_of: Callable[[Self], Atoms] | None = None,
        held_out: Picks = EVERY_ROW,
    ) -> Distribution:
        """The distributions at new rows, or else those of the `held_out` calibration rows.

        `atoms_of` gives a calibration's atoms at those rows, if they are not its plain ones.
        """

        def build(calibration: Self) -> Distribution:
            if atoms_of is not None:
                atoms = atoms_of(calibration)
            else:
                atoms = calibration.held_out(held_out) if new is None else calibration.atoms(new)
            return Distribution(
                atoms=atoms,
                support=calibration.support(new)[held_out],
                held_out=held_out,
                rows=new,
                rule=rule,
                about_fit=rule.about_fit or self.family.sets_about_fit,
                units_name=calibration.units_name,
            )

        return self.score.distribution(self, build)

    def extra_columns(self, rows: Rows | None) -> dict[str, Floats]:
        """What `predict` shows of some rows beside their intervals."""
        return {}


# --------------------------------------------------------------------------------------------------
# What a method is: a way to score each calibration row under a model that did not see it.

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
    # Whether its scores are those of rows that are left out, and are exchangeable with new ones.
    scores_held_out_rows: ClassVar[bool] = True

    @classmethod
    def claims(cls, request: Request) -> bool:
        """Whether it is the default for this call, whatever the learner and the score."""
        return cls.is_chosen(request)

    def check(self) -> None:
        """Raise if it does not combine with the rest of the call."""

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
