"""Split conformal prediction: fit on some rows, and score the others.

With μ̂ fitted on the first part, and m rows in the second, (6) of Xie and Zheng (2022) is

    Rᵢ = yᵢ − μ̂(xᵢ)  and  Rᵢ* = y* − μ̂(x).

So row i's atom is aᵢ = μ̂(x) + Rᵢ, and Q⁻ and Q⁺ count atoms as `jackknife` states.

References
----------
Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-free predictive inference for
regression", Journal of the American Statistical Association 113.
Xie and Zheng (2022), "Homeostasis phenomenon in conformal prediction and predictive distribution
functions", International Journal of Approximate Reasoning 141.
"""

from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.base import MAIN
from conformal_stats.core.methods.base import (
    METHODS,
    Calibration,
    Guarantee,
    Method,
    check_whole_clusters,
    independent_units,
)
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.errors import ConformalError


class SplitCalibration(Calibration):
    """One model, and the scores of the rows that it did not see.

    `partition` is 1 for the calibration rows, and 0 for the fitting rows.
    """

    def learn(self, like: Self | None) -> None:
        self.fitting = np.flatnonzero(self.partition == 0)
        self.scored = np.flatnonzero(self.partition == 1)
        sample = self.sample()
        self.fits = like.fits if like else {MAIN: self.learner.fit(sample.rows, sample.y)}
        self.models = {MAIN: self.model_of(self.fit)}
        # μ̂(xᵢ), from which `scores` takes Rᵢ.
        self.held = self.model.locate(self.rows.take(self.scored))

    def sample(self, key: int = MAIN) -> Sample:
        assert self.partition is not None
        return Sample(self.rows, self.y, self.partition == 0)

    def atoms_among(self, new: Rows, pool: Pool, own: float | Floats) -> Atoms:
        """aᵢ = μ̂(x) + Rᵢ, at each new x."""
        return FixedAtoms(self.model.locate(new), pool, own)


@METHODS.register
class Split(Method):
    """Split conformal prediction. `calibration` is the share to calibrate on, or a mask."""

    name = "split"
    arguments = ("calibration", "cluster", "sampling")
    has_one_model = True

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return not isinstance(self.request.get("calibration"), np.ndarray)

    def partition(self, rows: Rows) -> Ints:
        given = self.request.get("calibration", 0.5)
        if not self.is_random:
            if given.all() or not given.any():
                lacking = "fit" if given.all() else "calibrate"
                raise ConformalError(
                    f"`calibration` leaves no complete rows to {lacking} on. "
                    "Split needs some of each."
                )
            return check_whole_clusters(given.astype(np.int8), rows, "calibration")
        units = independent_units(rows)
        count = int(units.max()) + 1
        calibrating = min(max(round(count * given), 1), count - 1)
        rng = np.random.default_rng(self.request.seed)
        marks = np.zeros(count, dtype=np.int8)
        marks[rng.choice(count, calibrating, replace=False, shuffle=False)] = 1
        return marks[units]

    def calibrate(self, rows: Rows, y: Floats, partition: Ints | None) -> Calibration:
        return SplitCalibration(self.learner, self.score, rows, y, partition)

    def guarantee(self, alpha: float, independent: int) -> Guarantee:
        """Xie and Zheng's Proposition 1."""
        return Guarantee(1 - alpha)

    def describe_rows(self, calibration: Calibration) -> str:
        return (
            f"{len(calibration.y):,}: {len(calibration.fitting):,} to fit, "
            f"{len(calibration.scored):,} to calibrate"
        )
