"""A method's outcome on some rows: its models, their held-out scores, and the way to atoms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import HeldOutAtoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.atoms.pool import Pool, Weights
from conformal_stats.core.atoms.weighted import HeldOutWeightedAtoms
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.distribution.rank_rule import Rule
from conformal_stats.core.families.family import Family
from conformal_stats.core.families.support import Support
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.methods.masses import Masses
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model, Score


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
