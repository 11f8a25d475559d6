"""Clusters: each has mass 1, which its rows share, and none is ranked among its own rows."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.crps.closed import Integrals
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.pool import Pool, rank_among, running_total
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Side, Sign


def cluster_masses(clusters: Ints, groups: Ints | None) -> Floats:
    """One over the number of rows in each row's cluster, or in its part of the row's group."""
    if groups is not None:
        clusters = clusters.astype(np.int64) * (groups.max() + 1) + groups
    _, codes, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    return 1 / sizes[codes]


class _OwnScores:
    """Where each cluster's own scores lie in the order of all of them."""

    def __init__(self, codes: Ints, order: Ints) -> None:
        self.sizes = np.bincount(codes)
        self.starts = self.sizes.cumsum() - self.sizes
        self._stride = len(codes) + 1
        # The ranks of the first cluster's scores in rising order, then the second's, and so on.
        self.ranks = np.argsort(codes[order], kind="stable")
        self._keys = codes[order][self.ranks] * self._stride + self.ranks

    def count(self, clusters: Ints, ranks: Ints) -> Ints:
        """How many of the `ranks` least scores belong to each of these clusters."""
        return rank_among(self._keys, clusters * self._stride + ranks) - self.starts[clusters]

    def mass(self, clusters: Ints, ranks: Ints) -> Floats:
        return self.count(clusters, ranks) / self.sizes[clusters]


class HeldOutClusterAtoms(FixedAtoms):
    """The atoms of some `members` of the pool itself: each sees all clusters but its own."""

    has_closed_average = False

    def __init__(self, score_map: ScoreMap, pool: Pool, members: Ints) -> None:
        super().__init__(score_map, pool)
        assert pool.clusters is not None
        assert pool.masses is not None
        self.masses = pool.masses
        self.codes = np.unique(pool.clusters, return_inverse=True)[1]
        self.own_codes = self.codes[members]
        self.total = self.independent = pool.independent - 1

    @cached_property
    def _own(self) -> _OwnScores:
        return _OwnScores(self.codes, self.pool.order())

    def first_past(self, mass: int | Floats, side: Side, sign: Sign) -> Floats:
        """Halve a range of ranks for each cluster, since the others' mass rises with the rank."""
        own = self._own if sign is Sign.KEPT else _OwnScores(self.codes, self.pool.order(sign))
        cumulative = self.pool.cumulative(sign)
        clusters = np.arange(len(own.sizes))
        too_few = np.zeros(len(clusters), dtype=np.intp)
        enough = np.full(len(clusters), len(self.pool))
        while (enough - too_few > 1).any():
            middle = (too_few + enough) // 2
            is_enough = cumulative[middle] - own.mass(clusters, middle) > mass
            enough = np.where(is_enough, middle, enough)
            too_few = np.where(is_enough, too_few, middle)
        return self.map.response(self.pool.ordered(sign)[too_few][self.own_codes])

    def below(self, rows: Ints, y: Floats, side: Side = Side.MIDDLE) -> Floats:
        ranks = rank_among(self.pool.ordered(), self.map[rows].threshold(y))
        return self.pool.cumulative()[ranks] - self._own.mass(self.own_codes[rows], ranks)

    def masses_of(self, rows: Ints) -> Floats:
        return np.where(self.codes == self.own_codes[rows, None], 0.0, self.masses)

    def drawn(self, rows: Ints, uniforms: Floats) -> Floats:
        cumulative = self.masses_of(rows).cumsum(axis=1)
        picks = [
            line.searchsorted(each * line[-1], "right")
            for line, each in zip(cumulative, uniforms, strict=True)
        ]
        return self.at(rows, np.array(picks))

    def average(self) -> Floats:
        return self.listed_average()

    def quick_crps(self, y: Floats, support: Support) -> Floats:
        """In linear time for rows whose atoms all lie inside the support."""
        values = super().quick_crps(y, replace(support, lowest=-np.inf, highest=np.inf))
        least, most = self.pool.ordered()[[0, -1]]
        is_inside = self.map.response(least) >= support.lowest
        is_inside &= self.map.response(most) <= support.highest
        return np.where(is_inside, values, np.nan)

    def distances(
        self, t: Floats, floor: Floats | None, ceiling: Floats | None
    ) -> tuple[Floats, Floats]:
        # Without a support, all rows share their floor and ceiling.
        least = -np.inf if floor is None else floor[0]
        most = np.inf if ceiling is None else ceiling[0]
        scores = self.pool.scores.clip(least, most)
        ordered = self.pool.ordered().clip(least, most)
        integrals = Integrals(self.pool)
        # Each pair within a cluster is met from both of its ends, and must leave only once.
        to_all = integrals.distance(
            scores, *(None if np.isinf(end) else np.array([end]) for end in (least, most))
        )
        to_own = self._distance_to_own(scores, self.codes, ordered)
        pairs_with_own = np.bincount(self.codes, (to_all - to_own / 2) * self.masses)
        distance = integrals.distance(t, floor, ceiling) - self._distance_to_own(
            t, self.own_codes, ordered
        )
        return distance, integrals.spread(floor, ceiling) - pairs_with_own[self.own_codes]

    def _distance_to_own(self, t: Floats, codes: Ints, ordered: Floats) -> Floats:
        """The mean distance of each row's t from its own cluster's part of the sorted scores."""
        own = self._own
        middle = ordered[len(ordered) // 2]
        sums = running_total(ordered[own.ranks] - middle)
        start = own.starts[codes]
        size = own.sizes[codes]
        under = own.count(codes, rank_among(ordered, t))
        sum_under = sums[start + under] - sums[start]
        sum_over = sums[start + size] - sums[start + under]
        return (sum_over - sum_under + (2 * under - size) * (t - middle)) / size
