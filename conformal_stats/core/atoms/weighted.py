"""Held-out atoms of unequal masses. No row is ranked among itself, or its own cluster's rows."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints
from conformal_stats.core.atoms.crps.closed import Integrals
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.pool import Pool, rank_among, running_total
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Side, Sign


class _OwnScores:
    """Where each cluster's own scores lie in the order of all of them."""

    def __init__(self, codes: Ints, masses: Floats, order: Ints) -> None:
        self.sizes = np.bincount(codes)
        self.starts = self.sizes.cumsum() - self.sizes
        self._stride = len(codes) + 1
        # The ranks of the first cluster's scores in rising order, then the second's, and so on.
        self.ranks = np.argsort(codes[order], kind="stable")
        self._keys = codes[order][self.ranks] * self._stride + self.ranks
        self.masses = masses[order][self.ranks]
        self._cumulative = running_total(self.masses)

    def count(self, clusters: Ints, ranks: Ints) -> Ints:
        """How many of the `ranks` least scores belong to each of these clusters."""
        return rank_among(self._keys, clusters * self._stride + ranks) - self.starts[clusters]

    def mass(self, clusters: Ints, ranks: Ints) -> Floats:
        return self.sums(self._cumulative, clusters, self.count(clusters, ranks))

    def sums(self, cumulative: Floats, clusters: Ints, counts: Ints) -> Floats:
        """Add up some values over the least scores of each cluster, from their running total."""
        return cumulative[self.starts[clusters] + counts] - cumulative[self.starts[clusters]]


class HeldOutWeightedAtoms(FixedAtoms):
    """The atoms of some `members` of the pool itself: without clusters, each is its own."""

    has_closed_average = False

    def __init__(self, score_map: ScoreMap, pool: Pool, members: Ints, own: float | Floats) -> None:
        super().__init__(score_map, pool, own)
        assert pool.masses is not None
        self.masses = pool.masses
        self.codes = np.unique(
            pool.positions if pool.clusters is None else pool.clusters, return_inverse=True
        )[1]
        self.own_codes = self.codes[members]
        self.independent = pool.independent - 1
        others = pool.total - np.bincount(self.codes, self.masses)[self.own_codes]
        self.total = others if self.independent else 0.0

    @cached_property
    def _own(self) -> _OwnScores:
        return _OwnScores(self.codes, self.masses, self.pool.order())

    def first_past(self, mass: int | Floats, side: Side, sign: Sign) -> Floats:
        """Halve a range of ranks for each row, since the others' mass rises with the rank."""
        own = (
            self._own
            if sign is Sign.KEPT
            else _OwnScores(self.codes, self.masses, self.pool.order(sign))
        )
        cumulative = self.pool.cumulative(sign)
        # The rows of a cluster are asked about the same mass, unless their own masses differ.
        are_alike = not isinstance(self.own, np.ndarray)
        firsts = np.unique(self.own_codes, return_index=True)[1] if are_alike else EVERY_ROW
        clusters = self.own_codes[firsts]
        mass = np.broadcast_to(mass, len(self.own_codes))[firsts]
        too_few = np.zeros(len(clusters), dtype=np.intp)
        enough = np.full(len(clusters), len(self.pool))
        while (enough - too_few > 1).any():
            middle = (too_few + enough) // 2
            is_enough = cumulative[middle] - own.mass(clusters, middle) > mass
            enough = np.where(is_enough, middle, enough)
            too_few = np.where(is_enough, too_few, middle)
        if are_alike:
            too_few = too_few[clusters.searchsorted(self.own_codes)]
        return self.map.response(self.pool.ordered(sign)[too_few])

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
        """The distances of each row's t from its own cluster's scores, times their masses."""
        own = self._own
        middle = ordered[len(ordered) // 2]
        under = own.count(codes, rank_among(ordered, t))

        def over_less_under(values: Floats) -> Floats:
            cumulative = running_total(values)
            whole = own.sums(cumulative, codes, own.sizes[codes])
            return whole - 2 * own.sums(cumulative, codes, under)

        moments = over_less_under(own.masses * (ordered[own.ranks] - middle))
        return moments - over_less_under(own.masses) * (t - middle)
