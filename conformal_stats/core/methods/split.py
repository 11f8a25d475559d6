"""Split conformal prediction: fit on some rows, and score the others."""

import numpy as np

from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.model import MAIN, fit_model


class Split(Calibration):
    """`partition` is 1 for the calibration rows, and 0 for the fitting rows."""

    def learn(self) -> None:
        self.fitting = np.flatnonzero(self.partition == 0)
        self.scored = np.flatnonzero(self.partition == 1)
        model = fit_model(self.plan, self.rows.take(self.fitting), self.y[self.fitting])
        self.models = {MAIN: model}
        self.held_mean, self.held_unit = model.locate(self.rows.take(self.scored))

    def atoms_among(self, new: Rows, pool: Pool) -> Atoms:
        return FixedAtoms(*self.model.locate(new), pool)
