"""What every method yields: for each new row, the responses that would tie with each score."""

import math
from abc import ABC, abstractmethod
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms import crps
from conformal_stats.core.families.support import Support
from conformal_stats.core.ranks import tail_rank

# A tail probability: exact, unless a shift has inflated the level, maybe row by row.
Tail = Fraction | float | Floats


class Atoms(ABC):
    """The atoms of some new rows. They are searched, and never all stored.

    `centre` is the learner's mean and `count` the number of atoms. They have mass `total`, and
    the new row has mass `own`. A `side` is −1 or +1 for the lower or upper end; it also says
    where an atom that ties at every y is put, and 0 puts it at the centre.
    """

    centre: Floats
    count: int | Ints
    own: float | Floats = 1.0
    masses: Floats | None = None

    @property
    def total(self) -> float | Floats:
        return self.count

    @abstractmethod
    def end(self, tail: Tail, side: int, symmetric: bool) -> Floats:
        """The bound that leaves `tail` outside on one side, or on both if symmetric."""

    def quantile(self, probability: Fraction) -> Floats:
        raise NotImplementedError

    def below(self, rows: Ints, y: Floats, side: int) -> Floats:
        """The mass of the atoms of each of `rows` that lie below its y."""
        raise NotImplementedError

    def straddle(self, rows: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The masses below two close values, with atoms that tie everywhere between them."""
        return self.below(rows, low, 1), self.below(rows, high, -1)

    def matrix(self, rows: Ints) -> Floats:
        """All atoms of a few rows, in the order of the calibration rows."""
        raise NotImplementedError

    def average(self) -> Floats:
        """The mean of each row's atoms."""
        rows = np.arange(len(self.centre))
        pieces = blocks(len(rows), int(self.count), "Averaging")
        return np.concatenate([self.matrix(rows[block]).mean(axis=1) for block in pieces] or [[]])

    def crps(self, y: Floats, support: Support) -> Floats:
        """The CRPS of the atoms, each moved to the nearest point of the support."""
        if self.count == 0:
            return np.full(len(y), np.nan)
        inside = np.maximum(y, support.lowest)
        if support.discrete:
            values = crps.on_integers(self, inside, support)
        else:
            values = self.quick_crps(inside, support.lowest)
        rest = np.flatnonzero(np.isnan(values))
        for block in blocks(len(rest), int(self.count), "CRPS"):
            rows = rest[block]
            atoms = support.nearest(self.matrix(rows), self.centre[rows, None])
            values[rows] = crps.of_matrix(atoms, self.masses, inside[rows])
        return values + (inside - y)

    def quick_crps(self, y: Floats, lowest: float) -> Floats:
        """A continuous CRPS without listing the atoms. NaN for rows that need the list."""
        return np.full(len(y), np.nan)


class EqualAtoms(Atoms):
    """Atoms of equal mass, whose bounds and quantiles are order statistics."""

    count: int

    @abstractmethod
    def kth(self, k: int, side: int, fold: int) -> Floats:
        """The k-th smallest atom, for k from 1 to `count`. `fold` is as in `Pool`."""

    def end(self, tail: Tail, side: int, symmetric: bool) -> Floats:
        assert isinstance(tail, Fraction)
        k = tail_rank(tail, self.count)
        if k == 0:
            return np.full(len(self.centre), side * np.inf)
        return self.kth(k if side < 0 else self.count + 1 - k, side, side * symmetric)

    def quantile(self, probability: Fraction) -> Floats:
        if self.count == 0:
            return np.full(len(self.centre), np.nan)
        return self.kth(max(math.ceil(probability * self.count), 1), 0, 0)
