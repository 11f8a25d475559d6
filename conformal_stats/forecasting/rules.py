"""The rules of rolling forecasts: at a fixed level, or at one that moves with the past misses."""

from fractions import Fraction
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.choices import Choice
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.distribution import Bounds, finished_bounds
from conformal_stats.core.ranks import BOTH_SIDES, Side, Sign, Tail
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.base import RULES, FitRule
from conformal_stats.forecasting.calibration import (
    HORIZONS_SCORED,
    Past,
    Record,
    RollingCalibration,
    groups_of,
)

# --------------------------------------------------------------------------------------------------
# The rule of rolling forecasts, which can also say what it would have answered in the past.


class PastIntervals(NamedTuple):
    """Equal-tailed intervals of the fitted rows at `positions`, as forecast some steps before."""

    positions: Ints
    horizons: Ints
    fit: Floats
    bounds: Bounds


def outward_scores(scores: Floats, side: Side, sign: Sign = Sign.KEPT) -> Floats:
    """The scores, turned so that the least lie furthest out on one side."""
    return -side * (scores if sign is Sign.KEPT else sign * np.abs(scores))


@RULES.register
class RollingRule(FitRule):
    """A bound is a quantile of the past scores."""

    name = "rolling rank"
    chosen_by: ClassVar[tuple[Choice, ...]] = (Choice.TIME,)
    precedence = 2
    calibration: RollingCalibration
    may_fall_back = False
    cause_of_unbounded = (
        "a series needs two more times than it has coefficients, and must have shown the effect "
        "of every predictor and, if it holds amounts, one above 0"
    )
    remedy_for_unbounded = "Add earlier rows, or drop terms"
    cause_of_vast = (
        "A forecast is vague far ahead, after a short past or a wild value, and at predictors "
        "unlike the past ones. Shorten the horizon, or look at fit.backtest().plot()."
    )

    def rows_needed(self, alpha: Fraction, tails: int) -> float:
        """No rows, since the normal law stands in for the scores that a record lacks."""
        return 0

    def shares(
        self, record: Record, horizons: Ints, times: Floats, tail: float, side: Side, sign: Sign
    ) -> Floats:
        """The share of the scores that a bound made at each time leaves beyond it."""
        return np.full(len(times), tail)

    def intervals(self, past: Past, alpha: Fraction) -> PastIntervals:
        """What past forecasts would have been given, from the scores known at their origins."""
        calibration = self.calibration
        rows = calibration.without_design(past.positions)
        made = calibration.cells.times[past.origins]
        law = calibration.stretched_law(past.forecasts, rows, past.horizons, made)
        # No magnitude, so that no later response changes a digit.
        support = calibration.family.support(0.0, rows)
        ends = {side: np.empty(len(rows)) for side in BOTH_SIDES}
        medians = np.zeros(len(rows))
        for group, some in members(groups_of(rows)):
            record = calibration.record(group)
            for side in BOTH_SIDES:
                shares = self.shares(
                    record, past.horizons[some], made[some], float(alpha) / 2, side, Sign.KEPT
                )
                scores = record.quantiles(outward_scores(record.scores, side), made[some], shares)
                responses = law[some].response(-side * scores)
                ends[side][some] = np.where(shares > 0, responses, side * np.inf)
            if support.discrete:
                medians[some] = law[some].response(record.quantiles(record.scores, made[some], 0.5))

        median = support.nearest(medians, law.fit)
        fell_back = np.zeros(len(rows), dtype=bool)
        bounds = finished_bounds(ends, support, law.fit, self, fell_back, lambda: median)
        return PastIntervals(
            calibration.cells.order[past.positions], past.horizons, law.fit, bounds
        )


# --------------------------------------------------------------------------------------------------
# Adaptive conformal inference: a level that moves with the past misses.
#
# Each tail at each horizon leaves out a share of the scores, which its misses move by steps of γ.
# In T steps at horizon 1, its misses then exceed T × tail by at most tail / γ + 1, which is 6.
#
# References
# ----------
# Gibbs, I. and Candès, E. (2021). Adaptive conformal inference under distribution shift. NeurIPS.

# The step γ at horizon 1, as a share of the tail. For an equal-tailed interval, that makes it α/10.
_STEP_SHARE = 1 / 5


@RULES.register
class AdaptiveRule(RollingRule):
    """Each tail at each scored horizon has its own share, which its misses lower."""

    name = "adaptive"
    chosen_by = (Choice.ACI,)
    precedence = 3
    intervals_only = (
        'method="aci" adapts one level at a time, and does not combine with {asked}. '
        'Use predict(), or method="rolling".'
    )
    cause_of_unbounded = (
        "the latest forecasts missed so often that the adapted level is too high, or else "
        + RollingRule.cause_of_unbounded
    )
    remedy_for_unbounded = 'Use method="rolling", or add earlier rows'

    def shares(
        self, record: Record, horizons: Ints, times: Floats, tail: float, side: Side, sign: Sign
    ) -> Floats:
        shares = np.empty(len(times))
        scores = outward_scores(record.scores, side, sign)
        for horizon, some in members(np.minimum(horizons, HORIZONS_SCORED)):
            scored = record.scored[record.scored.horizons == horizon]
            places = record.places(scores, scored.made, outward_scores(scored.scores, side, sign))
            # Forecasts that overlap miss together, so that one shock counts `horizon` times.
            step = _STEP_SHARE * tail / horizon
            path = adapted_shares(places, scored.made, scored.due, tail, step)
            shares[some] = path[np.unique(scored.due).searchsorted(times[some], side="right")]
        return shares

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        assert rows is not None
        horizons = self.calibration.horizons(rows)
        shares = np.empty(len(rows))
        for group, some in members(groups_of(rows)):
            now = np.full(len(some), np.inf)
            record = self.calibration.record(group)
            shares[some] = self.shares(record, horizons[some], now, float(tail), side, sign)
        return np.where(shares > 0, atoms.bound(shares, side, sign), side * np.inf)


def adapted_shares(places: Floats, made: Floats, due: Floats, tail: float, step: float) -> Floats:
    """The tail's share at first, and after each distinct time at which outcomes came `due`.

    A forecast misses if its score's place is at most the share when it was `made`. As each time's
    misses come in, the share moves by `step` × (`tail` − their mean).
    """
    times, starts = np.unique(due, return_index=True)
    times_known = times.searchsorted(made, side="right").tolist()
    edges = [*starts.tolist(), len(due)]
    found = places.tolist()
    shares = [tail]
    for start, stop in pairwise(edges):
        # The margin keeps a share that is 0 in theory from rounding to above it.
        misses = sum(1e-12 < shares[times_known[i]] >= found[i] for i in range(start, stop))
        shares.append(shares[-1] + step * (tail - misses / (stop - start)))
    path = np.array(shares)
    return np.where(path > 1e-12, path, 0.0)
