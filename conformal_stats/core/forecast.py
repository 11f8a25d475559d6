"""Intervals, envelopes, p-values and quantiles, written once for all atoms."""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.atoms.base import Atoms, Tail
from conformal_stats.core.families.support import Support
from conformal_stats.core.ranks import INTERVALS, rows_needed

# Counting takes in slightly more than a bound does, so that a bound lies in its own set.
_COUNTING_MARGIN = 1.25


@dataclass(frozen=True, eq=False)
class Bounds:
    """`unbounded` marks rows with an infinite end, before the support was applied.

    `fell_back` marks those that took the symmetric interval for want of calibration rows.
    """

    lower: Floats
    upper: Floats
    unbounded: Mask
    fell_back: Mask

    def covers(self, y: Floats) -> Mask:
        return (self.lower <= y) & (y <= self.upper)


@dataclass(eq=False)
class Forecast:
    """The predictive distributions of some rows.

    If `about_fit`, intervals are symmetric by default and discrete sets hold the value
    nearest the fit. Otherwise they are equal-tailed and hold the median.
    """

    atoms: Atoms
    support: Support
    about_fit: bool = False
    held_out: bool = field(default=False, kw_only=True)

    @property
    def usual_kind(self) -> str:
        return "symmetric" if self.about_fit else "equal-tailed"

    def working_alpha(self, alpha: Fraction) -> Fraction | float:
        """The α at which to build an interval that must miss at most `alpha`."""
        return alpha

    def adjusted(self, pvalues: Floats) -> Floats:
        return pvalues

    def interval(self, alpha: Fraction, kind: str | None) -> Bounds:
        return self.interval_at(self.working_alpha(alpha), kind)

    def interval_at(self, alpha: Tail, kind: str | None) -> Bounds:
        """Build an interval at a working α."""
        count, size = self.atoms.count, len(self.atoms.centre)
        fell_back = np.zeros(size, dtype=bool)
        if kind is None and not self.about_fit and not isinstance(alpha, np.ndarray):
            fell_back |= (count < rows_needed(alpha / 2)) & (count >= rows_needed(alpha))
        kind = kind or self.usual_kind
        (tails, sides), centre = INTERVALS[kind], self.atoms.centre
        ends, unbounded = [], np.zeros(size, dtype=bool)
        for side in (-1, 1):
            end = np.full(size, side * np.inf)
            if side in sides:
                end = self.atoms.end(alpha / tails, side, kind == "symmetric")
                if fell_back.any():
                    end = np.where(fell_back, self.atoms.end(alpha, side, True), end)
                unbounded |= np.isinf(end)
            ends.append(self.support.outward(end, side, centre))
        return Bounds(*self._never_empty(*ends), unbounded, fell_back)

    def _never_empty(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        if self.support.discrete:
            lower, upper = np.minimum(lower, self.anchor), np.maximum(upper, self.anchor)
        elif (crossed := lower > upper).any():
            lower[crossed] = upper[crossed] = (lower[crossed] + upper[crossed]) / 2
        return self.support.clip(lower), self.support.clip(upper)

    @cached_property
    def anchor(self) -> Floats:
        """The value that every discrete set holds."""
        near_fit = self.support.nearest(self.atoms.centre, self.atoms.centre)
        if self.about_fit:
            return near_fit
        median = self.quantile(Fraction(1, 2))
        return np.where(np.isnan(median), near_fit, median)

    def quantile(self, probability: Fraction) -> Floats:
        return self.support.nearest(self.atoms.quantile(probability), self.atoms.centre)

    def ranks(self, rows: Ints, y: Floats) -> "Ranks":
        return Ranks(self, rows, y)

    def crps(self, y: Floats) -> Floats:
        known = np.isfinite(y)
        values = self.atoms.crps(np.where(known, y, self.atoms.centre), self.support)
        return np.where(known, values, np.abs(y))


class Ranks:
    """Where each y falls among the atoms of its row, and all that follows from that."""

    def __init__(self, forecast: Forecast, rows: Ints, y: Floats) -> None:
        self.forecast, self.rows, self.y = forecast, rows, y
        atoms = forecast.atoms
        self.total, self.own = (
            mass[rows] if isinstance(mass, np.ndarray) else mass
            for mass in (atoms.total, atoms.own)
        )

    def _margin(self, y: Floats) -> Floats:
        centre = self.forecast.atoms.centre[self.rows]
        return _COUNTING_MARGIN * self.forecast.support.tolerance(y, centre)

    def _share(self, mass: Floats) -> Floats:
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.true_divide(mass, self.total)

    @cached_property
    def _masses(self) -> tuple[Floats, Floats]:
        margin = self._margin(self.y)
        return self.forecast.atoms.straddle(self.rows, self.y - margin, self.y + margin)

    @property
    def under(self) -> Floats:
        return self._masses[0]

    @property
    def through(self) -> Floats:
        return self._masses[1]

    def _pvalue(self, mass: Floats) -> Floats:
        return (mass + self.own) / (self.total + self.own)

    def q_minus(self) -> Floats:
        return self.forecast.adjusted(self._pvalue(self.through))

    def less(self) -> Floats:
        return self.forecast.adjusted(self._pvalue(self.total - self.under))

    def q_plus(self) -> Floats:
        plain = self._pvalue(self.total - self.under)
        # Written as a correction, so that without one Q⁺ is an exact quotient.
        correction = self.forecast.adjusted(plain) - plain
        return np.maximum(self.under / (self.total + self.own) - correction, 0.0)

    def q(self) -> Floats:
        return self._share((self.under + self.through) / 2)

    def pv(self) -> Floats:
        smaller = self._pvalue(np.minimum(self.through, self.total - self.under))
        pv = self.forecast.adjusted(np.minimum(1.0, 2 * smaller))
        if not self.forecast.support.discrete:
            return pv
        return np.where(self.y == self.forecast.anchor[self.rows], 1.0, pv)

    def cdf(self) -> Floats:
        support, y = self.forecast.support, self.y
        edge = np.floor(y) + 0.5 if support.discrete else y
        edge = edge - self._margin(edge) if support.discrete else edge + self._margin(edge)
        share = self._share(self.forecast.atoms.below(self.rows, edge, 0))
        return np.where(y < support.lowest, 0.0, np.where(y >= support.highest, 1.0, share))
