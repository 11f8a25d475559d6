"""Moving atoms whose drift from their scores is nearly linear, which gives fast averages."""

from abc import abstractmethod

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.atoms import crps
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.moving import MovingAtoms
from conformal_stats.core.atoms.pool import by_magnitude, rank_among, running_total
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import LocationScale


class DriftingAtoms(MovingAtoms):
    """Moving atoms under a location-scale score. `is_linear` says that `drift` is exact."""

    map: LocationScale
    is_linear = False

    @abstractmethod
    def drift(self) -> tuple[Floats, Floats]:
        """U and V such that, to first order, atom i of row j is at score i + U[i] · V[j]."""

    def average(self) -> Floats:
        if not self.is_linear and len(self.centre) * self.count <= crps.EXACT_CELLS // 10:
            return self.listed_average()
        of_atoms, of_rows = self.drift()
        mean_score = self.pool.mean(self.pool.scores) + of_rows @ self.pool.mean(of_atoms.T)
        return self.map.response(mean_score)

    def quick_crps(self, y: Floats, support: Support) -> Floats:
        """With the atoms left in their scores' order, the CRPS is linear in their drift."""
        if len(y) * self.count <= crps.EXACT_CELLS:
            return super().quick_crps(y, support)
        unmoved = FixedAtoms(self.map, self.pool)
        floor, ceiling = unmoved.edges(support)
        t = self.map.threshold(y)
        shares = np.diff(self.pool.cumulative()) / self.total
        change = self._change_by_drift(shares, t, floor, ceiling)
        values = unmoved.quick_crps(y, support) + self.map.unit * change
        points = [point for point in (t, floor, ceiling) if point is not None]
        error = self._reordering_error(shares, points)
        return np.where(error <= crps.shortcut_allowance(self.pool.scores), values, np.nan)

    def _change_by_drift(
        self, shares: Floats, t: Floats, floor: Floats | None, ceiling: Floats | None
    ) -> Floats:
        """Twice Σ share · drift · (1{score > t} − mid-rank), over scores inside the support."""
        of_atoms, of_rows = self.drift()
        weighted = of_atoms[self.pool.order()]
        weighted *= shares[:, None]
        sums = np.zeros((self.count + 1, weighted.shape[1]))

        def sum_between(low: Floats | None, high: Floats | None) -> Floats:
            np.cumsum(weighted, axis=0, out=sums[1:])
            return (of_rows @ sums[-1] if high is None else sum_below(high)) - sum_below(low)

        def sum_below(scores: Floats | None) -> Floats:
            if scores is None:
                return np.zeros(len(t))
            return np.einsum("ij,ij->i", sums[rank_among(self.pool.ordered(), scores)], of_rows)

        above = sum_between(t, ceiling)
        weighted *= (shares.cumsum() - shares / 2)[:, None]
        return 2 * (above - sum_between(floor, ceiling))

    def _reordering_error(self, shares: Floats, points: list[Floats]) -> Floats:
        """Bound what atoms add to the CRPS by passing each other, or one of `points`."""
        error = np.full(len(self.centre), np.inf)
        if not np.isfinite(self.pool.slack).all():
            return error
        for reach, rows in by_magnitude(self.reach):
            if len(rows) < 20:
                continue
            lower, upper = self.pool.limits(reach, self.pool.order())
            by_lower = np.argsort(lower)
            by_upper = np.argsort(upper)
            starts = lower[by_lower]
            stops = upper[by_upper]
            share_begun = running_total(shares[by_lower])[starts.searchsorted(upper, "right")]
            share_ended = running_total(shares[by_upper])[stops.searchsorted(lower)]
            movement = shares * (upper - lower) / 2
            error[rows] = movement @ (share_begun - share_ended - shares)
            begun = running_total(movement[by_lower])
            ended = running_total(movement[by_upper])
            for point in points:
                t = point[rows]
                error[rows] += 2 * (begun[rank_among(starts, t)] - ended[rank_among(stops, t)])
        return error
