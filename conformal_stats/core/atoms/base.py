"""What every method yields: for each new row, the responses that would tie with each score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.families.family import Support
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Side, Sign, Tail

# Sums of masses that differ by less than this share are equal but for rounding.
SAME_MASS = 1e-12


class Atoms(ABC):
    """The atoms of some new rows. They are searched, and never all stored.

    `centre` is each row's prediction, and `count` its number of atoms. These have mass `total`,
    and the row itself has mass `own`. An atom may tie with every y: a `side` says where to put it.
    """

    centre: Floats
    count: int | Ints
    total: float | Floats
    own: float | Floats
    # How many independent rows or clusters gave the atoms, which limits the level.
    independent: int | Ints

    @abstractmethod
    def bound(self, tail: Tail, side: Side, sign: Sign = Sign.KEPT) -> Floats:
        """The atom that leaves at most `tail` of all mass beyond it, the row's own included."""

    @abstractmethod
    def quantile(self, probability: Fraction) -> Floats:
        """The least atom at which the atoms' share of their own mass reaches `probability`."""

    @abstractmethod
    def below(self, rows: Ints, y: Floats, side: Side = Side.MIDDLE) -> Floats:
        """The mass of the atoms of each of `rows` that lie below its y."""

    def straddle(self, rows: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The masses below two close values, with atoms that tie everywhere between them."""
        return self.below(rows, low, Side.UPPER), self.below(rows, high, Side.LOWER)

    @abstractmethod
    def matrix(self, rows: Ints) -> Floats:
        """All atoms of a few rows, in the order of the calibration rows."""

    @abstractmethod
    def average(self) -> Floats:
        """The mean of each row's atoms."""

    @abstractmethod
    def by_pool(self, ask: Callable[["PooledAtoms", Picks], Floats | float]) -> Floats:
        """Put a question to each set of rows that share a pool, and gather the answers."""


class PooledAtoms(Atoms):
    """The atoms of rows that are all ranked in one pool.

    A subclass needs only `first_past`, `below` and `matrix`.
    """

    count: int
    # The map of a model that puts the atoms where they are, or near it.
    map: ScoreMap

    def __init__(self, score_map: ScoreMap, pool: Pool, own: float | Floats = 1.0) -> None:
        self.map = score_map
        self.centre = score_map.fit
        self.pool = pool
        self.own = own
        self.count = len(pool)
        self.total = pool.total
        self.independent = pool.independent

    @property
    def is_empty(self) -> bool:
        return not (self.total.any() if isinstance(self.total, np.ndarray) else self.total)

    @abstractmethod
    def first_past(self, mass: int | Floats, side: Side, sign: Sign) -> Floats:
        """Each row's least atom at which the cumulative mass exceeds `mass`.

        Where masses are equal, `mass` is a whole number: k − 1 gives the k-th smallest atom.
        """

    def bound(self, tail: Tail, side: Side, sign: Sign = Sign.KEPT) -> Floats:
        spare = self._spare_mass(tail)
        if not isinstance(spare, np.ndarray):
            if spare < 0 or self.is_empty:
                return np.full(len(self.centre), side * np.inf)
            return self.first_past(self._mass_before(spare, side), side, sign)
        is_finite = spare >= 0
        if self.is_empty or not is_finite.any():
            return np.full(len(self.centre), side * np.inf)
        # Unbounded rows ask what some other row asks anyway.
        spare = np.where(is_finite, spare, spare.max())
        found = self.first_past(self._mass_before(spare, side), side, sign)
        return np.where(is_finite, found, side * np.inf)

    def _spare_mass(self, tail: Tail) -> Any:
        """The most mass of atoms that may lie beyond a bound."""
        if self.pool.masses is None and isinstance(tail, Fraction):
            return math.floor(tail * (self.count + 1)) - 1
        share = tail if isinstance(tail, np.ndarray) else np.float64(tail)
        spare = share * (1 + SAME_MASS) * (self.total + self.own) - self.own
        return np.floor(spare).astype(np.intp) if self.pool.masses is None else spare

    def _mass_before(self, spare: Any, side: Side) -> Any:
        """The cumulative mass that a bound is the first to pass."""
        if self.pool.masses is None:
            spare = np.minimum(spare, self.count - 1)
            return spare if side is Side.LOWER else self.count - 1 - spare
        margin = SAME_MASS * self.total
        mass = spare + margin if side is Side.LOWER else self.total - spare - margin
        return np.clip(mass, 0.0, self.total - margin)

    def quantile(self, probability: Fraction) -> Floats:
        if self.is_empty:
            return np.full(len(self.centre), np.nan)
        mass: int | Floats
        if self.pool.masses is None:
            mass = max(math.ceil(probability * self.count) - 1, 0)
        else:
            mass = np.multiply(float(probability) * (1 - SAME_MASS), self.total)
        return self.first_past(mass, Side.MIDDLE, Sign.KEPT)

    def by_pool(self, ask: Callable[["PooledAtoms", Picks], Floats | float]) -> Floats:
        return np.broadcast_to(ask(self, EVERY_ROW), len(self.centre))

    @property
    def has_closed_average(self) -> bool:
        """Whether `average` is exact without listing the atoms."""
        return False

    def average(self) -> Floats:
        return self.listed_average()

    def listed_average(self) -> Floats:
        rows = np.arange(len(self.centre))
        means = np.empty(len(rows))
        for block in blocks(len(rows), self.count, "Averaging"):
            atoms = self.matrix(rows[block])
            means[block] = np.average(atoms, axis=1, weights=self.masses_of(rows[block]))
        return means

    def masses_of(self, rows: Ints) -> Floats | None:
        """The masses of the atoms in `matrix`, or None if they are equal."""
        return self.pool.masses

    def drawn(self, rows: Ints, uniforms: Floats) -> Floats:
        """Draw new rows' atoms by their masses, with a line of uniform numbers for each row."""
        if self.pool.masses is None:
            return self.at(rows, (uniforms * self.count).astype(np.intp))
        cumulative = self.pool.masses.cumsum()
        return self.at(rows, cumulative.searchsorted(uniforms * cumulative[-1], "right"))

    def at(self, rows: Ints, picks: Ints) -> Floats:
        """The entries of `matrix` at a line of `picks` for each row."""
        return np.take_along_axis(self.matrix(rows), picks, axis=1)

    def quick_crps(self, y: Floats, support: Support) -> Floats:
        """A continuous CRPS without listing the atoms. NaN for rows that need the list."""
        return np.full(len(y), np.nan)
