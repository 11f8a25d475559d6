"""The rule of rolling forecasts, which can also say what it would have answered in the past."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.core.distribution.numbers import Bounds, finished_bounds
from conformal_stats.core.methods.base import Method
from conformal_stats.core.ranks import BOTH_SIDES, Side, Sign
from conformal_stats.core.request import Request
from conformal_stats.core.rules.base import RULES, FitRule
from conformal_stats.core.scores.base import Score
from conformal_stats.core.sequential.calibration import Past, RollingCalibration, groups_of
from conformal_stats.core.sequential.record import Record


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
    precedence = 2
    calibration: RollingCalibration
    may_fall_back = False
    cause_of_unbounded = (
        "a series needs two more times than it has coefficients, and must have shown the effect "
        "of every predictor"
    )
    remedy_for_unbounded = "Add earlier rows, or drop terms"
    cause_of_vast = (
        "A forecast is vague far ahead, after a short past or a wild value, and at predictors "
        "unlike the past ones. Shorten the horizon, or look at fit.backtest().plot()."
    )

    @classmethod
    def claims(cls, request: Request, score: Score, named: Method | None) -> bool:
        return request.has("time")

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
