"""Full conformal prediction for least squares, exact and with no grid.

Add (x, y) to the data. If the new row's studentised residual is s, row i's is
(eᵢ − bᵢ s)/√(1 − hᵢ + bᵢ²), where bᵢ = hᵢₓ/√(1 + hₓ). The two meet at atom i.
"""

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.moving import MovingAtoms, products
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.leave_one_out import leave_one_out
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.model import MAIN, fit_model

# A row whose leverage is 1 but for this much is fitted exactly, whatever its response.
_EXACTLY_FITTED = 1e-11


class Full(Calibration):
    def learn(self) -> None:
        self.models = {MAIN: fit_model(self.plan, self.rows, self.y)}
        assert isinstance(self.model.learner, LinearFit)
        self.fit = self.model.learner
        self.z, leverage, weight = self.whiten(self.rows)
        self.pinned = leverage > 1 - _EXACTLY_FITTED
        self.freedom = np.sqrt(np.maximum(1 - leverage, _EXACTLY_FITTED))
        self.held_mean = leave_one_out(self.fit, self.rows, self.y, self.plan.family).eta
        self.held_unit = 1 / (self.freedom * weight)
        self.scores[self.pinned] = 0.0

    def whiten(self, rows: Rows) -> tuple[Floats, Floats, Floats]:
        """Rows whose dot products are entries of the hat matrix; leverages; root weights."""
        weight = np.sqrt(rows.weighted(np.ones(len(rows))))
        z = self.fit.basis.whiten(rows.x)
        z *= (weight / np.sqrt(self.fit.basis.total_weight))[:, None]
        return z, np.einsum("ij,ij->i", z, z), weight

    def slack(self) -> Floats:
        odds = np.sqrt(np.einsum("ij,ij->i", self.z, self.z)) / self.freedom
        return np.where(self.pinned, np.inf, 2 * np.abs(self.scores) * odds)

    def atoms_among(self, new: Rows, pool: Pool) -> Atoms:
        return FullAtoms(self, new, pool)


class FullAtoms(MovingAtoms):
    def __init__(self, method: Full, new: Rows, pool: Pool) -> None:
        z, leverage, weight = method.whiten(new)
        inflation = np.sqrt(1 + leverage)
        super().__init__(method.fit.mean(new), inflation / weight, pool)
        self.method, self.z = method, z / inflation[:, None]
        self.reach, self.traits = np.sqrt(leverage) / inflation, (self.z,)

    def values(self, rows: Ints, picks: Ints, side: int, fold: int) -> Floats:
        method, positions = self.method, self.pool.positions[picks]
        pull = products(self.z, rows, method.z, positions)
        # Mirroring a score mirrors its line, which gives the second crossing.
        mirror = np.where(self.pool.scores[picks] * fold < 0, -1.0, 1.0)
        tilt = np.arcsinh(pull * (mirror / method.freedom[positions]))
        scores = self.pool.folded(fold, picks) * np.exp(-tilt)
        if side and method.pinned[positions].any():
            # A pinned row's score is −s, s or 0, by the sign of its pull.
            coincides = method.pinned[positions] & ((np.abs(pull) if fold else -pull) > 1e-9)
            scores[coincides] = side * np.inf
        return self.centre[rows] + self.unit[rows] * scores

    def straddle(self, rows: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        straddle = Atoms.straddle if self.method.pinned.any() else MovingAtoms.straddle
        return straddle(self, rows, low, high)

    def drift(self) -> tuple[Floats, Floats]:
        positions = self.pool.positions
        rates = -self.pool.scores / self.method.freedom[positions]
        return self.method.z[positions] * rates[:, None], self.z
