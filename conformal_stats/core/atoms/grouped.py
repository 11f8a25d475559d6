"""Atoms for new rows that fall into parts, each with calibration rows or weights of its own."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members, progress
from conformal_stats.core.atoms.base import Atoms, Tail
from conformal_stats.core.families.support import Support


class GroupedAtoms(Atoms):
    """Hands each question to the parts. Unless `keep`, a part is made anew when it is asked."""

    def __init__(self, labels: Ints, make: Callable[[int, Ints], Atoms], keep: bool = True) -> None:
        self._make, self._groups = make, list(members(labels))
        self._kept = [make(*group) for group in self._groups] if keep else None
        self._part_of, self._place = np.empty((2, len(labels)), dtype=np.intp)
        self.centre, self.own, self._total = np.empty((3, len(labels)))
        self.count = np.empty(len(labels), dtype=np.intp)
        for number, (_, rows) in enumerate(self._groups):
            part = self._part(number)
            self._part_of[rows], self._place[rows] = number, np.arange(len(rows))
            self.centre[rows], self.count[rows] = part.centre, part.count
            self.own[rows], self._total[rows] = part.own, part.total

    @property
    def total(self) -> Floats:
        return self._total

    def _part(self, number: int) -> Atoms:
        return self._make(*self._groups[number]) if self._kept is None else self._kept[number]

    def _gather(self, ask: Callable[[Atoms, Ints], Floats | float]) -> Floats:
        answers = np.empty(len(self.centre))
        for number, (_, rows) in progress(enumerate(self._groups), len(self._groups), "Groups"):
            answers[rows] = ask(self._part(number), rows)
        return answers

    def end(self, tail: Tail, side: int, symmetric: bool) -> Floats:
        return self._gather(
            lambda part, rows: part.end(
                tail[rows] if isinstance(tail, np.ndarray) else tail, side, symmetric
            )
        )

    def quantile(self, probability: Fraction) -> Floats:
        return self._gather(lambda part, _: part.quantile(probability))

    def average(self) -> Floats:
        return self._gather(lambda part, _: part.average() if np.any(part.count) else np.nan)

    def crps(self, y: Floats, support: Support) -> Floats:
        return self._gather(lambda part, rows: part.crps(y[rows], support))

    def below(self, rows: Ints, y: Floats, side: int) -> Floats:
        masses = np.empty(len(rows))
        for number, asked in members(self._part_of[rows]):
            masses[asked] = self._part(number).below(self._place[rows[asked]], y[asked], side)
        return masses

    def straddle(self, rows: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        masses = np.empty((2, len(rows)))
        for number, asked in members(self._part_of[rows]):
            places = self._place[rows[asked]]
            masses[:, asked] = self._part(number).straddle(places, low[asked], high[asked])
        return masses[0], masses[1]

    def matrix(self, rows: Ints) -> Floats:
        """For rows of one part only, since parts differ in their number of atoms."""
        return self._part(int(self._part_of[rows[0]])).matrix(self._place[rows])
