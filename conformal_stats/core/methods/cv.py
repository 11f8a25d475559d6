"""CV+: refit without each fold. With one row a fold, it is jackknife+ for any estimator."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members, progress
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.folds import fold_atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.model import MAIN, Model, Plan, fit_model
from conformal_stats.errors import held_warnings


class CrossValidation(Calibration):
    """`partition` holds each row's fold, numbered from 0. None gives each row its own."""

    def learn(self) -> None:
        plan, rows, y = self.plan, self.rows, self.y
        self.folds = np.arange(len(y)) if self.partition is None else self.partition
        self.models = {MAIN: fit_model(plan, rows, y)}
        learner, near = self.model.learner, None
        if isinstance(learner, LinearFit) and not plan.family.is_least_squares:
            near = learner.eta(rows)
            plan = replace(plan, family=replace(plan.family, excess=learner.family.excess))
        self.held_mean, self.held_unit = np.empty((2, len(y)))
        folds = list(members(self.folds))
        jobs = ((plan, rows, y, self.folds, fold, near) for fold, _ in folds)
        refits = progress(_run(_fit_without, jobs, plan.n_jobs), len(folds), "Refitting")
        for (fold, inside), model in zip(folds, refits, strict=True):
            self.models[fold] = model
            self.held_mean[inside], self.held_unit[inside] = model.locate(rows.take(inside))

    def slack(self) -> Floats:
        plan = self.plan
        moves = self.rows.spread_x is not None or (
            plan.score == "pearson" and plan.family.power > 0
        )
        return 1 + moves * np.abs(self.scores)

    def atoms_among(self, new: Rows, pool: Pool) -> Atoms:
        centre, unit = self.model.locate(new)
        return fold_atoms(
            centre, unit, pool, self.folds, lambda fold, rows: self.models[fold].locate(rows), new
        )


def _fit_without(
    plan: Plan, rows: Rows, y: Floats, folds: Ints, fold: int, near: Floats | None
) -> Model:
    others = np.flatnonzero(folds != fold)
    # The main fit has already said all there is to say.
    with held_warnings():
        start = None if near is None else near[others]
        return fit_model(plan, rows.take(others), y[others], fold, start)


def _run(task: Callable[..., Model], jobs: Iterable[tuple], n_jobs: int) -> Iterable[Model]:
    if n_jobs == 1:
        return (task(*job) for job in jobs)
    from joblib import Parallel, delayed

    return Parallel(n_jobs, return_as="generator")(delayed(task)(*job) for job in jobs)
