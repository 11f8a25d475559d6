"""What the methods share: held-out scores, groups, and the way from new rows to atoms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import HeldOutAtoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.families.support import Support
from conformal_stats.core.learners.estimators import EstimatorFit
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.model import MAIN, Model, Plan


class Calibration(ABC):
    """A method, run on some rows.

    `fitting` and `scored` are positions among those rows. `held_mean` and `held_unit` describe
    each scored row under a model that was fitted without it.
    """

    models: dict[int, Model]
    held_mean: Floats
    held_unit: Floats

    def __init__(self, plan: Plan, rows: Rows, y: Floats, partition: Ints | None) -> None:
        self.plan, self.rows, self.y, self.partition = plan, rows, y, partition
        self.fitting = self.scored = np.arange(len(y))
        self.learn()

    @abstractmethod
    def learn(self) -> None:
        """Fit `models`, and set the held-out means and units."""

    @abstractmethod
    def atoms_among(self, new: Rows, pool: Pool) -> Atoms:
        """The atoms that some calibration rows give at new rows."""

    def slack(self) -> Floats | None:
        return None

    @property
    def model(self) -> Model:
        return self.models[MAIN]

    @property
    def trained(self) -> dict[int, Any]:
        """The fitted estimators, by key. Only they cannot be relearned exactly."""
        learners = {key: model.learner for key, model in self.models.items()}
        return {
            key: fit.estimator for key, fit in learners.items() if isinstance(fit, EstimatorFit)
        }

    @cached_property
    def scores(self) -> Floats:
        return (self.y[self.scored] - self.held_mean) / self.held_unit

    @cached_property
    def support(self) -> Support:
        magnitude = self.model.learner.magnitude + float(np.abs(self.y[self.fitting]).mean())
        return Support.of(self.plan.family, magnitude)

    @cached_property
    def pool(self) -> Pool:
        return Pool(np.arange(len(self.scores)), self.scores, self.slack())

    @cached_property
    def groups(self) -> Ints | None:
        return None if self.rows.groups is None else self.rows.groups[self.scored]

    def within_groups(
        self, groups: Ints | None, pool: Pool, make: Callable[[Ints | slice, Pool], Atoms]
    ) -> Atoms:
        """Give each row, by its group, only the calibration rows of that group."""
        if groups is None or self.groups is None:
            return make(slice(None), pool)
        pools, nobody = pool.parts(self.groups), pool.take(np.arange(0))
        return GroupedAtoms(groups, lambda group, rows: make(rows, pools.get(group, nobody)))

    def atoms(self, new: Rows) -> Atoms:
        return self.within_groups(
            new.groups, self.pool, lambda rows, pool: self.atoms_among(new.take(rows), pool)
        )

    def held_out(self) -> Atoms:
        return self.held_out_around(self.held_mean, self.held_unit, self.pool)

    def held_out_around(self, centre: Floats, unit: Floats, pool: Pool) -> Atoms:
        return self.within_groups(
            self.groups, pool, lambda rows, pool: HeldOutAtoms(centre[rows], unit[rows], pool)
        )
