"""Atoms that keep the order of the scores: of one model, with weights, or group by group."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks
from conformal_stats.blocks import members, progress
from conformal_stats.core.atoms.base import Atoms, PooledAtoms
from conformal_stats.core.atoms.crps import Integrals
from conformal_stats.core.atoms.pool import Pool, rank_among, running_total
from conformal_stats.core.families.family import Support
from conformal_stats.core.maps import Piece, ScoreMap
from conformal_stats.core.ranks import Side, Sign, Tail

# --------------------------------------------------------------------------------------------------
# Atoms that keep the order of the scores, because one model places them all.


class FixedAtoms(PooledAtoms):
    """The atoms of split conformal prediction: sort once, then search."""

    def first_past(self, mass: int | Floats, side: Side, sign: Sign) -> Floats:
        return self.map.response(self.pool.score_past(mass, sign))

    def below(self, rows: Ints, y: Floats, side: Side = Side.MIDDLE) -> Floats:
        return self.pool.mass_below(self.map[rows].threshold(y))

    def matrix(self, rows: Ints) -> Floats:
        return self.map[rows, None].response(self.pool.scores)

    def at(self, rows: Ints, picks: Ints) -> Floats:
        return self.map[rows, None].response(self.pool.scores[picks])

    @property
    def has_closed_average(self) -> bool:
        return bool(self.map.pieces)

    def average(self) -> Floats:
        if not self.map.pieces:
            return self.listed_average()
        average = self.map.response(0.0)
        for piece in self.map.pieces:
            average += piece.unit * self.pool.mean(self.pool.scores.clip(piece.least, piece.most))
        return average

    def edges(self, support: Support) -> tuple[Floats | None, Floats | None]:
        """The scores of the support's lower and upper end, or None where it has none."""
        floor = self.map.threshold(support.lowest) if support.lowest > -np.inf else None
        ceiling = self.map.threshold(support.highest) if np.any(support.highest < np.inf) else None
        return floor, ceiling

    def quick_crps(self, y: Floats, support: Support) -> Floats:
        if not self.map.pieces:
            return super().quick_crps(y, support)
        to_y, among = self.mean_distances(y, support)
        return to_y - among / 2

    def mean_distances(self, y: Floats, support: Support) -> tuple[Floats, Floats]:
        """The mean distance of the atoms from y, and from each other, for a map of lines."""
        floor, ceiling = self.edges(support)
        scores = self.map.threshold(y)
        to_y = np.zeros(len(y))
        among = np.zeros(len(y))
        for piece in self.map.pieces:
            distance, spread = self.distances(
                scores.clip(piece.least, piece.most),
                _within(piece, floor, piece.least, len(y)),
                _within(piece, ceiling, piece.most, len(y)),
            )
            to_y += piece.unit * distance / self.total
            among += piece.unit * 2 * spread / self.total**2
        return to_y, among

    def distances(
        self, t: Floats, floor: Floats | None, ceiling: Floats | None
    ) -> tuple[Floats, Floats]:
        """The scores' total distance from t, and from each other."""
        integrals = Integrals(self.pool)
        return integrals.distance(t, floor, ceiling), integrals.spread(floor, ceiling)


def _within(piece: Piece, edge: Floats | None, end: float, rows: int) -> Floats | None:
    """An edge of the support, moved into a piece. Without an edge, the piece's own `end`."""
    if edge is not None:
        return edge.clip(piece.least, piece.most)
    return None if np.isinf(end) else np.full(rows, end)


class HeldOutAtoms(FixedAtoms):
    """The atoms of some `members` of the pool itself: each sees all scores but its own."""

    has_closed_average = False

    def __init__(self, score_map: ScoreMap, pool: Pool, members: Ints) -> None:
        super().__init__(score_map, pool)
        self.members = members
        self.total = self.count = self.independent = len(pool) - 1

    def first_past(self, mass: int | Floats, side: Side, sign: Sign) -> Floats:
        first = self.pool.score_past(mass, sign)
        second = self.pool.score_past(mass + 1, sign)
        own = self.pool.signed(sign, self.members)
        return self.map.response(np.where(own <= first, second, first))

    def below(self, rows: Ints, y: Floats, side: Side = Side.MIDDLE) -> Floats:
        thresholds = self.map[rows].threshold(y)
        own = self.pool.scores[self.members[rows]]
        return self.pool.mass_below(thresholds) - (own < thresholds)

    def matrix(self, rows: Ints) -> Floats:
        return self.at(rows, np.arange(self.count))

    def at(self, rows: Ints, picks: Ints) -> Floats:
        return super().at(rows, picks + (picks >= self.members[rows, None]))

    def distances(
        self, t: Floats, floor: Floats | None, ceiling: Floats | None
    ) -> tuple[Floats, Floats]:
        own = self.pool.scores[self.members]
        if floor is not None or ceiling is not None:
            own = np.clip(own, floor, ceiling)
        integrals = Integrals(self.pool)
        distance = integrals.distance(t, floor, ceiling) - np.abs(own - t)
        spread = integrals.spread(floor, ceiling) - integrals.distance(own, floor, ceiling)
        return distance, spread


# --------------------------------------------------------------------------------------------------
# Held-out atoms of unequal masses. No row is ranked among itself, or its own cluster's rows.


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
        mass_below = own.count(codes, rank_among(ordered, t))

        def over_less_under(values: Floats) -> Floats:
            cumulative = running_total(values)
            whole = own.sums(cumulative, codes, own.sizes[codes])
            return whole - 2 * own.sums(cumulative, codes, mass_below)

        moments = over_less_under(own.masses * (ordered[own.ranks] - middle))
        return moments - over_less_under(own.masses) * (t - middle)


# --------------------------------------------------------------------------------------------------
# Atoms for new rows that fall into parts, each with calibration rows or weights of its own.


class GroupedAtoms(Atoms):
    """Hands each question to the parts, which `make` builds from a label and its rows.

    Unless `keep`, a part is made anew each time it is asked, to save memory.
    """

    def __init__(
        self, labels: Ints, make: Callable[[int, Ints], Atoms], *, keep: bool = True
    ) -> None:
        size = len(labels)
        self._make = make
        self._groups = list(members(labels))
        self._kept = [make(label, rows) for label, rows in self._groups] if keep else None
        self._part_of = np.empty(size, dtype=np.intp)
        self._place_in_part = np.empty(size, dtype=np.intp)
        self.centre = np.empty(size)
        self.count = np.empty(size, dtype=np.intp)
        self.independent = np.empty(size, dtype=np.intp)
        self.total = np.empty(size)
        self.own = np.empty(size)
        for number, (_, rows) in enumerate(self._groups):
            part = self._part(number)
            self._part_of[rows] = number
            self._place_in_part[rows] = np.arange(len(rows))
            self.centre[rows] = part.centre
            self.count[rows] = part.count
            self.independent[rows] = part.independent
            self.total[rows] = part.total
            self.own[rows] = part.own

    def _part(self, number: int) -> Atoms:
        return self._make(*self._groups[number]) if self._kept is None else self._kept[number]

    def _gather(self, ask: Callable[[Atoms, Ints], Floats | float]) -> Floats:
        answers = np.empty(len(self.centre))
        for number, (_, rows) in progress(enumerate(self._groups), len(self._groups), "Groups"):
            answers[rows] = ask(self._part(number), rows)
        return answers

    def by_pool(self, ask: Callable[[PooledAtoms, Picks], Floats | float]) -> Floats:
        def ask_part(part: Atoms, rows: Ints) -> Floats:
            return part.by_pool(lambda pooled, within: ask(pooled, rows[within]))

        return self._gather(ask_part)

    def bound(self, tail: Tail, side: Side, sign: Sign = Sign.KEPT) -> Floats:
        def bound_of(part: Atoms, rows: Ints) -> Floats:
            return part.bound(tail[rows] if isinstance(tail, np.ndarray) else tail, side, sign)

        return self._gather(bound_of)

    def quantile(self, probability: Fraction) -> Floats:
        return self._gather(lambda part, _: part.quantile(probability))

    def average(self) -> Floats:
        return self.by_pool(lambda part, _: part.average() if np.any(part.total) else np.nan)

    def below(self, rows: Ints, y: Floats, side: Side = Side.MIDDLE) -> Floats:
        masses = np.empty(len(rows))
        for number, asked in members(self._part_of[rows]):
            places = self._place_in_part[rows[asked]]
            masses[asked] = self._part(number).below(places, y[asked], side)
        return masses

    def straddle(self, rows: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        mass_below = np.empty(len(rows))
        mass_at_or_below = np.empty(len(rows))
        for number, asked in members(self._part_of[rows]):
            places = self._place_in_part[rows[asked]]
            part = self._part(number)
            mass_below[asked], mass_at_or_below[asked] = part.straddle(
                places, low[asked], high[asked]
            )
        return mass_below, mass_at_or_below

    def matrix(self, rows: Ints) -> Floats:
        """For rows of one part only, since parts differ in their number of atoms."""
        return self._part(int(self._part_of[rows[0]])).matrix(self._place_in_part[rows])
