"""Atoms that keep the order of the scores, because one model places them all."""

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.base import PooledAtoms
from conformal_stats.core.atoms.crps.closed import Integrals
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import Piece, ScoreMap
from conformal_stats.core.ranks import Side, Sign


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
