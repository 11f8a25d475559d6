"""Atoms with mass w(xᵢ). With a ball for the level, they give CP, WCP, RCP and WRCP."""

from fractions import Fraction
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.atoms.base import Tail
from conformal_stats.core.atoms.crps import Integrals
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.pool import Pool

# Sums of weights that differ by less than this share are equal but for rounding.
ROUNDING = 1e-12


class WeightedPool:
    """A pool with a ratio for each row. `scale` is the factor that was taken out of them."""

    def __init__(self, pool: Pool, ratios: Floats) -> None:
        self.pool, self.scale = pool, float(ratios.max(initial=0)) or 1.0
        self.masses = ratios / self.scale
        self._tables: dict[tuple[int, bool], tuple[Floats, Floats]] = {}

    @cached_property
    def total(self) -> float:
        return float(self.inward(-1, False)[1][-1])

    @property
    def effective_size(self) -> float:
        return float(self.masses.sum() ** 2 / (self.masses @ self.masses or 1.0))

    def inward(self, side: int, symmetric: bool) -> tuple[Floats, Floats]:
        """The scores from one end inward, after an infinite one, and the running mass."""
        key = (1 if symmetric else side, symmetric)
        if key not in self._tables:
            scores = self.pool.folded(int(symmetric))
            order = (np.argsort(scores) if symmetric else self.pool.order)[:: -key[0]]
            running = np.append(0.0, self.masses[order].cumsum())
            self._tables[key] = np.append(key[0] * np.inf, scores[order]), running
        return self._tables[key]


class WeightedAtoms(FixedAtoms):
    def __init__(self, centre: Floats, unit: Floats, weighted: WeightedPool, own: Floats) -> None:
        super().__init__(centre, unit, weighted.pool)
        self.weighted, self.masses = weighted, weighted.masses
        with np.errstate(over="ignore"):
            self.own = np.minimum(own / weighted.scale, 1e300) if weighted.total else own + 1.0

    @property
    def total(self) -> float:
        return self.weighted.total

    def end(self, tail: Tail, side: int, symmetric: bool) -> Floats:
        share = tail if isinstance(tail, np.ndarray) else float(tail)
        scores, running = self.weighted.inward(side, symmetric)
        # The most mass that may lie beyond the bound, the new row's own set aside.
        spare = share * (1 + ROUNDING) * (self.total + self.own) - self.own
        cutoff = scores[np.minimum(running.searchsorted(spare, "right"), self.count)]
        return self.centre + self.unit * (side * cutoff if symmetric else cutoff)

    def quantile(self, probability: Fraction) -> Floats:
        scores, running = self.weighted.inward(-1, False)
        place = running.searchsorted(max(float(probability) * (1 - ROUNDING) * self.total, 1e-300))
        return self.centre + self.unit * (scores[place] if self.total else np.nan)

    def below(self, rows: Ints, y: Floats, side: int) -> Floats:
        return self.weighted.inward(-1, False)[1][super().below(rows, y, side)]

    def integrals(self) -> Integrals:
        return Integrals(self.pool.ordered(), self.weighted.inward(-1, False)[1])
