"""Atoms for new rows that fall into parts, each with calibration rows or weights of its own."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints, Picks
from conformal_stats.blocks import members, progress
from conformal_stats.core.atoms.base import Atoms, PooledAtoms
from conformal_stats.core.ranks import Side, Sign, Tail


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
        under = np.empty(len(rows))
        through = np.empty(len(rows))
        for number, asked in members(self._part_of[rows]):
            places = self._place_in_part[rows[asked]]
            part = self._part(number)
            under[asked], through[asked] = part.straddle(places, low[asked], high[asked])
        return under, through

    def matrix(self, rows: Ints) -> Floats:
        """For rows of one part only, since parts differ in their number of atoms."""
        return self._part(int(self._part_of[rows[0]])).matrix(self._place_in_part[rows])
