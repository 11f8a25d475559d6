"""Moving atoms whose drift from their scores is nearly linear, which gives fast averages."""

from abc import abstractmethod

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, row_products
from conformal_stats.core.atoms import crps
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.moving import CROWDED, MovingAtoms
from conformal_stats.core.atoms.pool import Window, by_magnitude, rank_among, running_total
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import LocationScale
from conformal_stats.core.ranks import Side, Sign

# Atoms that differ by less than this share of their size differ by rounding alone.
_ROUNDING = 1e-13


class DriftingAtoms(MovingAtoms):
    """Moving atoms under a location-scale score. `is_linear` says that `drift` is exact."""

    map: LocationScale
    is_linear = False

    @abstractmethod
    def drift(self) -> tuple[Floats, Floats]:
        """U and V such that, to first order, atom i of row j is at score i + U[i] · V[j]."""

    def select(self, rows: Ints, window: Window, masses: Floats, side: Side, sign: Sign) -> Floats:
        """Under a perfect fit every atom is in the window, and any one of them will do."""
        if len(window.picks) > CROWDED:
            with np.errstate(over="ignore", invalid="ignore"):
                lower, upper = self.pool.limits(self.reach[rows].max(), window.picks, sign)
                spans = self.map.unit[rows] * (upper.max() - lower.min())
            if (spans <= _ROUNDING * np.abs(self.centre[rows])).all():
                return self.values(rows[:, None], window.picks[:1], side, sign)[:, 0]
        return super().select(rows, window, masses, side, sign)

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
        # In the order of their scores, the rows' searches stay in the cache.
        rows = np.argsort(self.map.threshold(y))
        unmoved = FixedAtoms(self.map.rows(rows), self.pool)
        floor, ceiling = unmoved.edges(support[rows])
        t = unmoved.map.threshold(y[rows])
        shares = np.diff(self.pool.cumulative()) / self.total
        change = self._change_by_drift(rows, shares, t, floor, ceiling)
        found = unmoved.quick_crps(y[rows], support[rows]) + self.map.unit[rows] * change
        points = [point for point in (t, floor, ceiling) if point is not None]
        values = np.empty(len(y))
        values[rows] = np.where(
            self._keeps_its_order(self.reach[rows], shares, points), found, np.nan
        )
        return values

    def _change_by_drift(
        self, rows: Ints, shares: Floats, t: Floats, floor: Floats | None, ceiling: Floats | None
    ) -> Floats:
        """Twice Σ share · drift · (1{score > t} − mid-rank), over scores inside the support."""
        of_atoms, of_rows = self.drift()
        of_rows = of_rows.take(rows, axis=0)
        weighted = of_atoms.take(self.pool.order(), axis=0)
        weighted *= shares[:, None]
        mid_ranks = shares.cumsum() - shares / 2
        ordered = self.pool.ordered()

        def sum_between(terms: Floats, low: Floats | None, high: Floats | None) -> Floats:
            sums = np.zeros((self.count + 1, terms.shape[1]))
            np.cumsum(terms, axis=0, out=sums[1:])
            upper = sums[-1] if high is None else sums.take(rank_among(ordered, high), axis=0)
            lower = sums[0] if low is None else sums.take(rank_among(ordered, low), axis=0)
            return row_products(upper - lower, of_rows)

        if floor is None and ceiling is None:
            ranked = of_rows @ (mid_ranks @ weighted)
        else:
            ranked = sum_between(weighted * mid_ranks[:, None], floor, ceiling)
        return 2 * (sum_between(weighted, t, ceiling) - ranked)

    def _keeps_its_order(self, reach: Floats, shares: Floats, points: list[Floats]) -> Mask:
        """Mark the rows whose CRPS hardly changes as atoms pass each other, or one of `points`."""
        is_sure = np.zeros(len(reach), dtype=bool)
        if not np.isfinite(self.pool.slack).all():
            return is_sure
        allowed = crps.shortcut_allowance(self.pool.scores)
        for bound, _ in by_magnitude(reach):
            # What holds at one reach holds at every shorter one.
            rows = np.flatnonzero((reach < bound) & ~is_sure)
            if len(rows) >= 20:
                error = self._reordering_error(bound, shares, [point[rows] for point in points])
                is_sure[rows] = error <= allowed
        return is_sure

    def _reordering_error(self, reach: float, shares: Floats, points: list[Floats]) -> Floats:
        lower, upper = self.pool.limits(reach, self.pool.order())
        by_lower = np.argsort(lower)
        by_upper = np.argsort(upper)
        starts = lower[by_lower]
        stops = upper[by_upper]
        share_begun = running_total(shares[by_lower])[starts.searchsorted(upper, "right")]
        share_ended = running_total(shares[by_upper])[stops.searchsorted(lower)]
        movement = shares * (upper - lower) / 2
        error = movement @ (share_begun - share_ended - shares)
        begun = running_total(movement[by_lower])
        ended = running_total(movement[by_upper])
        for t in points:
            error = error + 2 * (begun[rank_among(starts, t)] - ended[rank_among(stops, t)])
        return error
