"""Intervals, envelopes, p-values and quantiles, read off the atoms by the rank rule."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Mask, Picks
from conformal_stats.core.atoms.base import Atoms, PooledAtoms
from conformal_stats.core.atoms.crps import Convert, crps_of_atoms, mean_of_atoms
from conformal_stats.core.atoms.fixed import GroupedAtoms
from conformal_stats.core.families.family import COUNTING_MARGIN, Support
from conformal_stats.core.ranks import BOTH_SIDES, INTERVALS, Side, Sign, Tail, rows_needed
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError

# --------------------------------------------------------------------------------------------------
# The rank rule, which every other way from atoms to cutoffs refines.


class Rule:
    """Turns atoms and α into the ends of intervals. This one takes the atom of α's rank."""

    # The kinds of interval that it gives, or None for all.
    kinds: tuple[str, ...] | None = None
    # Whether its intervals are symmetric, and its discrete sets hold the value nearest the fit.
    about_fit = False
    # Whether, with too few rows for two tails, its default intervals are symmetric instead.
    may_fall_back = True
    # If it gives intervals only: a sentence that says so, with {asked} for what was asked.
    intervals_only: str | None = None
    # Why some intervals are unbounded although there are enough calibration rows in all.
    cause_of_unbounded: str = (
        "they share a level with a single fitted row, or the model has too many terms"
    )
    remedy_for_unbounded: str = "Lower the level, or get data like those rows"
    # Why some intervals dwarf the fitted responses, if held-out rows have nothing to do with it.
    cause_of_vast: str | None = None
    # Where the ends of its intervals can cross, if users should be warned when they do.
    cause_of_crossing: str | None = None

    @property
    def has_distribution(self) -> bool:
        return self.intervals_only is None

    def require_distribution(self, asked: str) -> None:
        if self.intervals_only is not None:
            raise ConformalError(self.intervals_only.format(asked=asked))

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        """One end of each row's interval. `rows` is None for the calibration rows themselves."""
        return atoms.bound(tail, side, sign)

    def working_alpha(self, alpha: Fraction) -> Tail:
        """The α at which to build an interval that must miss at most `alpha`."""
        return alpha

    def rows_needed(self, alpha: Fraction, tails: int) -> float:
        """The fewest calibration rows that bound an interval whose misses lie in so many tails."""
        tail = self.working_alpha(alpha) / tails
        return rows_needed(tail.min() if isinstance(tail, np.ndarray) else tail)

    def describe_level(self, alpha: Fraction) -> str:
        """What to say after a level that it does not take as it is."""
        return ""

    def adjusted(self, pvalues: Floats) -> Floats:
        """The p-values that go with `working_alpha`."""
        return pvalues

    def uncrossed(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Let the ends of continuous intervals meet in the middle where they cross."""
        crossed = lower > upper
        if crossed.any():
            lower[crossed] = upper[crossed] = (lower[crossed] + upper[crossed]) / 2
        return lower, upper


# --------------------------------------------------------------------------------------------------
# Intervals, envelopes, p-values and quantiles, written once for all atoms.
#
# References
# ----------
# Vovk, Shen, Manokhin and Xie (2019), "Nonparametric predictive distributions based on conformal
# prediction", Machine Learning 108.
# Xie and Zheng (2022), "Homeostasis phenomenon in conformal prediction and predictive distribution
# functions", International Journal of Approximate Reasoning 141.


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
    def fit(self) -> Floats:
        """Each row's prediction, as users are given it."""
        return self.atoms.centre

    @property
    def usual_kind(self) -> str:
        return "symmetric" if self.about_fit else "equal-tailed"

    @property
    def curve_kind(self) -> str:
        """The kind of set that the predictive curve cuts off at α."""
        return "equal-tailed"

    def in_parts(self, labels: Ints, parts: Mapping[int, Self]) -> Self:
        """The same rows, of which those of each label take their distributions from its part."""
        return replace(self, atoms=GroupedAtoms(labels, lambda label, _: parts[label].atoms))

    def interval(self, alpha: Fraction, kind: str | None) -> Bounds:
        """Intervals that miss at most `alpha`, of a kind in `INTERVALS` or of the usual one."""
        if not self.rule.may_fall_back:
            kind = kind or self.usual_kind
        return self.interval_at(self.rule.working_alpha(alpha), kind)

    def interval_at(self, alpha: Tail, kind: str | None, only: Side | None = None) -> Bounds:
        """Intervals at a working α. If `only` one end is wanted, the other may be left open."""
        centre = self.atoms.centre
        fell_back = np.zeros(len(centre), dtype=bool)
        if kind is None and not self.about_fit and not isinstance(alpha, np.ndarray):
            count = self.atoms.independent
            fell_back |= (count < rows_needed(alpha / 2)) & (count >= rows_needed(alpha))
        shape = INTERVALS[kind or self.usual_kind]
        ends = {}
        for side in shape.sides if only is None else [only]:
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
            lambda atoms, rows: crps_of_atoms(atoms, self.support[rows], known[rows], convert)
        )
        return np.where(is_finite, values, np.abs(y))

    def mean(self, convert: Convert | None = None) -> Floats:
        return self._by_pool(lambda atoms, rows: mean_of_atoms(atoms, self.support[rows], convert))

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
    def mass_below(self) -> Floats:
        """The mass of the atoms below y."""
        return self._masses[0]

    @property
    def mass_at_or_below(self) -> Floats:
        """The mass of the atoms at or below y."""
        return self._masses[1]

    def _pvalue(self, mass: Floats) -> Floats:
        return (mass + self.own) / (self.total + self.own)

    def q_minus(self) -> Floats:
        """Q⁻ = (#{aᵢ ≤ y} + 1)/(m + 1), where the 1 is the row's `own` mass and m the `total`."""
        return self.distribution.rule.adjusted(self._pvalue(self.mass_at_or_below))

    def pvalue_less(self) -> Floats:
        """1 − Q⁺, the p-value against a smaller response."""
        return self.distribution.rule.adjusted(self._pvalue(self.total - self.mass_below))

    def q_plus(self) -> Floats:
        """Q⁺ = #{aᵢ < y}/(m + 1)."""
        plain = self._pvalue(self.total - self.mass_below)
        # Written as a correction, so that without one Q⁺ is an exact quotient.
        correction = self.distribution.rule.adjusted(plain) - plain
        return np.maximum(self.mass_below / (self.total + self.own) - correction, 0.0)

    def q(self) -> Floats:
        return self._share((self.mass_below + self.mass_at_or_below) / 2)

    def pv(self) -> Floats:
        """PV = 2 min(Q⁻, 1 − Q⁺), but at most 1."""
        smaller = self._pvalue(np.minimum(self.mass_at_or_below, self.total - self.mass_below))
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


# --------------------------------------------------------------------------------------------------
# Tolerance intervals: with some confidence, one holds at least a share of the population.
#
# References
# ----------
# Wilks (1941), "Determination of sample sizes for setting tolerance limits", Annals of Mathematical
# Statistics 12.
# Vovk (2012), "Conditional validity of inductive conformal predictors", Asian Conference on Machine
# Learning.


@dataclass(frozen=True, eq=False)
class ToleranceRule(Rule):
    """The rank rule of split, for rows that each have `counts` calibration rows.

    Leaving out r of the m + 1 gaps between the atoms gives a content that is Beta(m + 1 − r, r).
    """

    confidence: float
    counts: int | Ints
    about_fit: bool = False

    may_fall_back = False

    def _is_enough(self, count: int, gaps: int, alpha: Fraction) -> bool:
        from scipy.special import betainc

        return gaps <= count and betainc(gaps, count + 1 - gaps, float(alpha)) >= self.confidence

    def _tail(self, count: int, alpha: Fraction) -> Fraction:
        """The share of the gaps that can be left out."""
        choices = range(1, count + 1)
        # The choices that reach the confidence come first, and bisection counts them.
        gaps = bisect.bisect(choices, False, key=lambda r: not self._is_enough(count, r, alpha))
        return Fraction(gaps, count + 1)

    def working_alpha(self, alpha: Fraction) -> Tail:
        if not isinstance(self.counts, np.ndarray):
            return self._tail(self.counts, alpha)
        distinct, places = np.unique(self.counts, return_inverse=True)
        return np.array([float(self._tail(count, alpha)) for count in distinct.tolist()])[places]

    def rows_needed(self, alpha: Fraction, tails: int) -> float:
        counts = range(10**15)
        return bisect.bisect(counts, False, key=lambda count: self._is_enough(count, tails, alpha))

    def describe_level(self, alpha: Fraction) -> str:
        return f" with {100 * self.confidence:.12g}% confidence"
