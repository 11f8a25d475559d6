"""CV+: fit without each fold, and score the fold. With one row a fold, it is jackknife+.

References
----------
Barber, Candès, Ramdas and Tibshirani (2021), "Predictive inference with the jackknife+", Annals of
Statistics 49.
"""

from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members, progress
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.folds import fold_atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.base import MAIN
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import ScoreMap, interleaved
from conformal_stats.core.methods.base import (
    METHODS,
    Calibration,
    Guarantee,
    Method,
    check_whole_clusters,
    independent_units,
)
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.errors import ConformalError, held_warnings

_FOLDS = 10


class FoldCalibration(Calibration):
    """`partition` holds each row's fold, numbered from 0. None gives each row or cluster one."""

    def learn(self, like: Self | None) -> None:
        self.folds = independent_units(self.rows) if self.partition is None else self.partition
        folds = dict(members(self.folds))
        self.fits = like.fits if like else self._fit_without_each(list(folds))
        self.models = {MAIN: self.model_of(self.fit)}
        held = []
        with held_warnings():
            for fold, inside in progress(folds.items(), len(folds), "Scoring"):
                self.models[fold] = self.model_of(self.fits[fold], fold)
                held.append(self.locate(fold, self.rows.take(inside)))
        self.held = interleaved(held, list(folds.values()))

    def _fit_without_each(self, folds: list[int]) -> dict[int, Fit]:
        learner = self.learner
        main = learner.fit(self.rows, self.y)
        refits = learner.leave_out(main, self.rows, self.y, self.folds)
        return {MAIN: main} | dict(
            zip(folds, progress(refits, len(folds), "Refitting"), strict=True)
        )

    @property
    def scored_by(self) -> Ints:
        return self.folds

    def sample(self, key: int = MAIN) -> Sample:
        return Sample(self.rows, self.y, None if key == MAIN else self.folds != key)

    def locate(self, fold: int, rows: Rows) -> ScoreMap:
        return self.models[fold].locate(rows)

    @cached_property
    def search_pool(self) -> Pool:
        slack = np.ones(len(self.scores))
        if not self.model.has_fixed_unit:
            # A change in the unit moves an atom in proportion to its score.
            slack += np.abs(self.scores)
        return self.pool.with_slack(slack)

    def atoms_among(self, new: Rows, pool: Pool, own: float | Floats) -> Atoms:
        return fold_atoms(self.model.locate(new), pool, self.folds, self.locate, new, own)


@METHODS.register
class CrossValidation(Method):
    """`folds` is the number of folds, or each row's fold with −1 where it is missing."""

    name = "cv+"
    arguments = ("folds", "n_jobs", "cluster", "sampling")
    holds_under_weights = False

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return not isinstance(self.request.get("folds"), np.ndarray)

    def partition(self, rows: Rows) -> Ints:
        given = self.request.get("folds")
        if not self.is_random:
            return check_whole_clusters(_numbered(given), rows, "folds")
        units = independent_units(rows)
        count = int(units.max()) + 1
        if given is not None and given > count:
            what = "complete rows" if rows.clusters is None else "clusters"
            raise ConformalError(f"folds={given} is more than the {count} {what}. Use fewer folds.")
        shuffled = np.random.default_rng(self.request.seed).permutation(count)
        return shuffled[units] % (given or _FOLDS)

    def calibrate(self, rows: Rows, y: Floats, partition: Ints | None) -> Calibration:
        return FoldCalibration(self.learner, self.score, rows, y, partition)

    def guarantee(self, alpha: float, independent: int) -> Guarantee:
        least = round(1 - 2 * alpha - (2 / independent) ** 0.5, 3)
        premise = "The bound assumes that the given folds are random and of equal size."
        return Guarantee(least, is_tight=False, premise="" if self.is_random else premise)

    def details(self, calibration: Calibration) -> list[str]:
        return [f"{len(calibration.models) - 1} folds"]


def _numbered(labels: Ints) -> Ints:
    """Number the given folds from 0, in the order in which they first appear."""
    if (labels < 0).any():
        raise ConformalError("`folds` has missing labels. Give every row a fold.")
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    if len(firsts) < 2:
        raise ConformalError("`folds` puts all rows in one fold. Give at least two labels.")
    return np.argsort(np.argsort(firsts))[codes]
