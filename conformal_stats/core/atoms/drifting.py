"""Moving atoms whose drift from their scores is nearly linear, which gives fast averages."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, row_products
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms.crps import closed
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.moving import CROWDED, MovingAtoms
from conformal_stats.core.atoms.pool import Window, by_magnitude, rank_among, running_total
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import LocationScale
from conformal_stats.core.ranks import Side, Sign

# Atoms that differ by less than this share of their size differ by rounding alone.
_SAME_ATOM = 1e-13
# The most by which atoms that pass each other may change a CRPS, in mean absolute scores.
_REORDERING = 1e-5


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
            if (spans <= _SAME_ATOM * np.abs(self.centre[rows])).all():
                return self.values(rows[:, None], window.picks[:1], side, sign)[:, 0]
        return super().select(rows, window, masses, side, sign)

    @property
    def has_closed_average(self) -> bool:
        return self.is_linear

    def average(self) -> Floats:
        if not self.is_linear and len(self.centre) * self.count <= closed.EXACT_CELLS // 10:
            return self.listed_average()
        of_atoms, of_rows = self.drift()
        mean_score = self.pool.mean(self.pool.scores) + of_rows @ self.pool.mean(of_atoms.T)
        return self.map.response(mean_score)

    def quick_crps(self, y: Floats, support: Support) -> Floats:
        """With the atoms left in their scores' order, the CRPS is linear in their drift."""
        if len(y) * self.count <= closed.EXACT_CELLS:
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
        order = self.pool.order()
        mid_ranks = shares.cumsum() - shares / 2

        def sum_below(weights: Floats, limits: Floats | None) -> Floats:
            """For each row, Σ weight · drift over the scores under its limit, or over all."""
            if limits is None:
                by_pick = np.empty(self.count)
                by_pick[order] = weights
                return (of_rows @ (by_pick @ of_atoms))[rows]
            ranks = rank_among(self.pool.ordered(), limits)
            sums = np.zeros(len(rows))
            for asked, totals in _partial_sums(of_atoms, order, weights, ranks):
                sums[asked] = row_products(totals, of_rows.take(rows[asked], axis=0))
            return sums

        change = sum_below(shares * (1 - mid_ranks), ceiling) - sum_below(shares, t)
        if floor is not None:
            change += sum_below(shares * mid_ranks, floor)
        return 2 * change

    def _keeps_its_order(self, reach: Floats, shares: Floats, points: list[Floats]) -> Mask:
        """Mark the rows whose CRPS hardly changes as atoms pass each other, or one of `points`."""
        is_sure = np.zeros(len(reach), dtype=bool)
        if not np.isfinite(self.pool.slack).all():
            return is_sure
        allowed = _REORDERING * np.abs(self.pool.scores - np.median(self.pool.scores)).mean()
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


def _partial_sums(
    terms: Floats, order: Ints, weights: Floats, counts: Ints
) -> Iterator[tuple[Ints, Floats]]:
    """For each count k, add up the first k weighted rows of `terms`, taken in `order`.

    It yields some positions in `counts` with their sums, a block at a time, so that the sums stay
    in the cache. Counts of 0 are left out.
    """
    by_count = np.argsort(counts, kind="stable")
    ordered = counts[by_count]
    carried = np.zeros(terms.shape[1])
    for block in blocks(*terms.shape):
        totals = terms.take(order[block], axis=0) * weights[block, None]
        totals[0] += carried
        np.cumsum(totals, axis=0, out=totals)
        carried = totals[-1]
        first, last = ordered.searchsorted([block.start, block.stop], "right")
        yield by_count[first:last], totals.take(ordered[first:last] - block.start - 1, axis=0)
