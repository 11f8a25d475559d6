"""Intervals, envelopes, p-values and quantiles, written once for all atoms.

References
----------
Vovk, Shen, Manokhin and Xie (2019), "Nonparametric predictive distributions based on conformal
prediction", Machine Learning 108.
Xie and Zheng (2022), "Homeostasis phenomenon in conformal prediction and predictive distribution
functions", International Journal of Approximate Reasoning 141.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Mask, Picks
from conformal_stats.core.atoms.base import Atoms, PooledAtoms
from conformal_stats.core.atoms.crps import general
from conformal_stats.core.atoms.crps.general import Convert
from conformal_stats.core.distribution.rank_rule import Rule
from conformal_stats.core.families.support import COUNTING_MARGIN, Support
from conformal_stats.core.ranks import BOTH_SIDES, INTERVALS, Side, Sign, Tail, rows_needed
from conformal_stats.core.rows import Rows


@dataclass(frozen=True, eq=False)
class Bounds:
    """The intervals of some rows, or their sets of whole numbers if `discrete`."""

    lower: Floats
    upper: Floats
    discrete: bool
    # Rows with an infinite end, before the support was applied.
    unbounded: Mask
    # Rows that took the symmetric interval for want of calibration rows.
    fell_back: Mask
    # The number of rows whose ends crossed, and were made to meet.
    crossed: int = field(default=0, kw_only=True)

    def covers(self, y: Floats) -> Mask:
        return (self.lower <= y) & (y <= self.upper)

    @property
    def widths(self) -> Floats:
        """The lengths of intervals, or the sizes of sets."""
        return self.upper - self.lower + self.discrete


def finished_bounds(
    ends: dict[Side, Floats],
    support: Support,
    centre: Floats,
    rule: Rule,
    fell_back: Mask,
    anchor: Callable[[], Floats],
    ends_straddle: bool = False,
) -> Bounds:
    """Round raw ends outward, uncross them, and cut them to the support.

    A side without an end is open. A set of whole numbers is stretched to hold its `anchor`, which
    need not always be found if the `ends_straddle` it.
    """
    lower, upper = (
        support.outward(ends[side], side, centre)
        if side in ends
        else np.full(len(centre), side * np.inf)
        for side in BOTH_SIDES
    )
    crossed = 0
    if support.discrete:
        extremes = [support.nearest(end, centre) for end in ends.values()] if ends_straddle else []
        lower, upper = _holding(lower, upper, support, anchor, extremes)
    else:
        crossed = int(np.count_nonzero(lower > upper))
        lower, upper = rule.uncrossed(lower, upper)
    return Bounds(
        lower=support.clip(lower),
        upper=support.clip(upper),
        discrete=support.discrete,
        unbounded=np.logical_or.reduce([np.isinf(end) for end in ends.values()]),
        fell_back=fell_back,
        crossed=crossed,
    )


def _holding(
    lower: Floats,
    upper: Floats,
    support: Support,
    anchor: Callable[[], Floats],
    extremes: list[Floats],
) -> Floats:
    """The two ends of sets that hold an `anchor`, whose least and most may be known."""

    def stretched_to(value: Floats) -> Floats:
        return support.clip(np.array([np.minimum(lower, value), np.maximum(upper, value)]))

    sets = [stretched_to(value) for value in extremes]
    # If both extremes give the same sets, so does the anchor.
    return sets[0] if sets and np.array_equal(sets[0], sets[1]) else stretched_to(anchor())


class Observed(NamedTuple):
    """Responses, with any weights that they have in a mean. Nothing is seen past the `ceiling`."""

    y: Floats
    weights: Floats | None = None
    ceiling: float = np.inf

    def capped(self, values: Floats) -> Floats:
        return values if self.ceiling == np.inf else np.minimum(values, self.ceiling)

    def judged(self, bounds: Bounds) -> Bounds:
        """The part of each interval that lies within sight."""
        if self.ceiling == np.inf:
            return bounds
        return replace(bounds, lower=self.capped(bounds.lower), upper=self.capped(bounds.upper))


@dataclass(eq=False)
class Distribution:
    """The predictive distributions of some `rows`, or of the calibration rows if that is None.

    If `about_fit`, intervals are symmetric by default and discrete sets hold the value
    nearest the fit. Otherwise they are equal-tailed and hold the median.
    """

    atoms: Atoms
    support: Support
    rows: Rows | None
    rule: Rule = field(default_factory=Rule)
    about_fit: bool = False
    # What warnings call the things that are too few for a level.
    units_name: str = "calibration rows"
    # Which of the calibration rows it speaks of, if `rows` is None.
    held_out: Picks = field(default_factory=lambda: EVERY_ROW)
    # No response was seen past this, as with censored times.
    follow_up: float = np.inf

    @property
    def is_held_out(self) -> bool:
        return self.rows is None

    @property
    def usual_kind(self) -> str:
        return "symmetric" if self.about_fit else "equal-tailed"

    @property
    def curve_kind(self) -> str:
        """The kind of set that the predictive curve cuts off at α."""
        return "equal-tailed"

    def interval(self, alpha: Fraction, kind: str | None) -> Bounds:
        """Intervals that miss at most `alpha`, of a kind in `INTERVALS` or of the usual one."""
        if not self.rule.may_fall_back:
            kind = kind or self.usual_kind
        return self.interval_at(self.rule.working_alpha(alpha), kind)

    def interval_at(self, alpha: Tail, kind: str | None) -> Bounds:
        """Intervals at a working α."""
        centre = self.atoms.centre
        fell_back = np.zeros(len(centre), dtype=bool)
        if kind is None and not self.about_fit and not isinstance(alpha, np.ndarray):
            count = self.atoms.independent
            fell_back |= (count < rows_needed(alpha / 2)) & (count >= rows_needed(alpha))
        shape = INTERVALS[kind or self.usual_kind]
        ends = {}
        for side in shape.sides:
            ends[side] = self._end(alpha / shape.tails, side, shape.sign(side))
            if fell_back.any():
                ends[side] = np.where(fell_back, self._end(alpha, side, Sign(side)), ends[side])
        is_equal_tailed = shape.tails == 2 and not fell_back.any()
        anchor_is_median = self.rule.has_distribution and not self.about_fit
        ends_straddle = is_equal_tailed and anchor_is_median
        return finished_bounds(
            ends, self.support, centre, self.rule, fell_back, lambda: self.anchor, ends_straddle
        )

    def _end(self, tail: Tail, side: Side, sign: Sign) -> Floats:
        return self.rule.end(self.atoms, self.rows, tail, side, sign)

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

    def observed(self, rows: Rows, y: Floats) -> Observed:
        """How to judge it by the responses of its own rows."""
        return Observed(y, rows.roles.get("sampling"))

    def ranks(self, rows: Ints, y: Floats) -> "Ranks":
        return Ranks(self, rows, y)

    def crps(self, y: Floats, convert: Convert | None = None) -> Floats:
        """At y, of the response or of a monotone function of it."""
        is_finite = np.isfinite(y)
        known = np.where(is_finite, y, 0.0)
        values = self._by_pool(
            lambda atoms, rows: general.crps(atoms, self.support[rows], known[rows], convert)
        )
        return np.where(is_finite, values, np.abs(y))

    def mean(self, convert: Convert | None = None) -> Floats:
        return self._by_pool(lambda atoms, rows: general.mean(atoms, self.support[rows], convert))

    def _by_pool(self, ask: Callable[[PooledAtoms, Picks], Floats]) -> Floats:
        """Rows without atoms get NaN."""
        found = self.atoms.by_pool(
            lambda atoms, rows: np.nan if atoms.is_empty else ask(atoms, rows)
        )
        return np.array(found)


class Ranks:
    """Where each y falls among the atoms of its row, and all that follows from that."""

    def __init__(self, distribution: Distribution, rows: Ints, y: Floats) -> None:
        self.distribution = distribution
        self.rows = rows
        self.y = y
        self.total = self._of_rows(distribution.atoms.total)
        self.own = self._of_rows(distribution.atoms.own)

    def _of_rows(self, values: Floats | float) -> Floats | float:
        return values[self.rows] if isinstance(values, np.ndarray) else values

    def _margin(self, y: Floats) -> Floats:
        centre = self.distribution.atoms.centre[self.rows]
        return COUNTING_MARGIN * self.distribution.support.tolerance(y, centre)

    def _share(self, mass: Floats) -> Floats:
        with np.errstate(invalid="ignore", divide="ignore"):
            # Unequal masses add up to their total only to rounding.
            return np.minimum(np.true_divide(mass, self.total), 1.0)

    @cached_property
    def _masses(self) -> tuple[Floats, Floats]:
        margin = self._margin(self.y)
        return self.distribution.atoms.straddle(self.rows, self.y - margin, self.y + margin)

    @property
    def under(self) -> Floats:
        """The mass of the atoms below y."""
        return self._masses[0]

    @property
    def through(self) -> Floats:
        """The mass of the atoms at or below y."""
        return self._masses[1]

    def _pvalue(self, mass: Floats) -> Floats:
        return (mass + self.own) / (self.total + self.own)

    def q_minus(self) -> Floats:
        return self.distribution.rule.adjusted(self._pvalue(self.through))

    def less(self) -> Floats:
        """1 − Q⁺, the p-value against a smaller response."""
        return self.distribution.rule.adjusted(self._pvalue(self.total - self.under))

    def q_plus(self) -> Floats:
        plain = self._pvalue(self.total - self.under)
        # Written as a correction, so that without one Q⁺ is an exact quotient.
        correction = self.distribution.rule.adjusted(plain) - plain
        return np.maximum(self.under / (self.total + self.own) - correction, 0.0)

    def q(self) -> Floats:
        return self._share((self.under + self.through) / 2)

    def pv(self) -> Floats:
        smaller = self._pvalue(np.minimum(self.through, self.total - self.under))
        pv = self.distribution.rule.adjusted(np.minimum(1.0, 2 * smaller))
        if not self.distribution.support.discrete:
            return pv
        return np.where(self.y == self.distribution.anchor[self.rows], 1.0, pv)

    def cdf(self) -> Floats:
        support = self.distribution.support[self.rows]
        edge = support.just_past(self.y, self.distribution.atoms.centre[self.rows])
        share = self._share(self.distribution.atoms.below(self.rows, edge))
        share[self.y < support.lowest] = 0.0
        share[self.y >= support.highest] = 1.0
        return share
