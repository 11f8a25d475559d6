"""Full conformal prediction for least squares, exact and with no grid.

Add (x, y) to the data. If the new row's studentised residual is s, row i's is
(eᵢ − bᵢ s)/√(1 − hᵢ + bᵢ²), where bᵢ = hᵢₓ/√(1 + hₓ). The two meet at atom i.

References
----------
Vovk, Gammerman and Shafer (2005), Algorithmic Learning in a Random World, Springer.
Vovk, Shen, Manokhin and Xie (2019), "Nonparametric predictive distributions based on conformal
prediction", Machine Learning 108.
"""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints, row_lengths
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.moving import DriftingAtoms, products
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.learners.base import MAIN
from conformal_stats.core.maps import LocationScale
from conformal_stats.core.methods.base import METHODS, Calibration, Guarantee, Method
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.rows import Rows

# A row whose leverage is 1 but for this much is fitted exactly, whatever its response.
_EXACTLY_FITTED = 1e-11


class HatRows(NamedTuple):
    """Rows `z` whose dot products are entries of the hat matrix."""

    z: Floats
    leverage: Floats
    root_weight: Floats


class FullCalibration(Calibration):
    """One least squares fit to all rows, with their studentised residuals as scores.

    `pinned` marks the rows that are fitted exactly, and `residual_sd` is √(1 − leverage).
    """

    def learn(self, like: Self | None) -> None:
        learner = self.learner
        self.fits = {MAIN: learner.fit(self.rows, self.y)}
        self.models = {MAIN: self.model_of(self.fit)}
        self.z, leverage, root_weight = self.hat_rows(self.rows)
        self.pinned = leverage > 1 - _EXACTLY_FITTED
        self.residual_sd = np.sqrt(np.maximum(1 - leverage, _EXACTLY_FITTED))
        held_mean = learner.moves(self.fit, self.rows, self.y).eta
        self.held = LocationScale(held_mean, 1 / (self.residual_sd * root_weight))

    @cached_property
    def scores(self) -> Floats:
        return np.where(self.pinned, 0.0, self.held.score(self.y))

    def hat_rows(self, rows: Rows) -> HatRows:
        basis = self.fit.basis
        assert basis is not None
        root_weight = np.sqrt(rows.weighted(np.ones(len(rows))))
        z = basis.whiten(rows.x)
        leverages = basis.leverages(z, rows.weights)
        z *= (root_weight / np.sqrt(basis.total_weight))[:, None]
        return HatRows(z, leverages, root_weight)

    @cached_property
    def search_pool(self) -> Pool:
        slack = 2 * np.abs(self.scores) * row_lengths(self.z) / self.residual_sd
        return self.pool.with_slack(np.where(self.pinned, np.inf, slack))

    def atoms_among(self, new: Rows, pool: Pool, own: float | Floats) -> Atoms:
        return FullAtoms(self, new, pool, own)


class FullAtoms(DriftingAtoms):
    """The responses at which a new row's studentised residual meets each fitted row's."""

    def __init__(self, full: FullCalibration, new: Rows, pool: Pool, own: float | Floats) -> None:
        z, leverage, root_weight = full.hat_rows(new)
        inflation = np.sqrt(1 + leverage)
        super().__init__(LocationScale(full.fit.mean(new), inflation / root_weight), pool, own)
        self.full = full
        self.z = z / inflation[:, None]
        self.reach = np.sqrt(leverage) / inflation
        self.determinants = (self.centre, self.map.unit, self.z)

    def values(self, rows: Ints, picks: Ints, side: Side, sign: Sign) -> Floats:
        positions = self.pool.positions[picks]
        influence = products(self.z, rows, self.full.z, positions)
        # Mirroring a score mirrors its line, which gives the second crossing.
        mirror = np.where(self.pool.scores[picks] * sign < 0, -1.0, 1.0)
        tilt = np.arcsinh(influence * (mirror / self.full.residual_sd[positions]))
        scores = self.pool.signed(sign, picks) * np.exp(-tilt)
        pinned = self.full.pinned[positions]
        if side is not Side.MIDDLE and pinned.any():
            # A pinned row's score is −s, s or 0, by the sign of the new row's influence on it.
            towards = -influence if sign is Sign.KEPT else np.abs(influence)
            scores[pinned & (towards > 1e-9)] = side * np.inf
        return self.map[rows].response(scores)

    def straddle(self, rows: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        if self.full.pinned.any():
            return Atoms.straddle(self, rows, low, high)
        return super().straddle(rows, low, high)

    def drift(self) -> tuple[Floats, Floats]:
        positions = self.pool.positions
        rates = -self.pool.scores / self.full.residual_sd[positions]
        return self.full.z[positions] * rates[:, None], self.z


@METHODS.register
class Full(Method):
    """Full conformal prediction, which scores the new row together with all the others."""

    name = "full"

    def calibrate(self, rows: Rows, y: Floats, partition: Ints | None) -> Calibration:
        return FullCalibration(self.learner, self.score, rows, y, partition)

    def guarantee(self, alpha: float, independent: int) -> Guarantee:
        return Guarantee(1 - alpha)
