"""The rule of rolling forecasts, which can also say what it would have answered in the past."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members
from conformal_stats.core.distribution.numbers import Bounds
from conformal_stats.core.methods.base import Method
from conformal_stats.core.ranks import BOTH_SIDES, Side, Sign
from conformal_stats.core.request import Request
from conformal_stats.core.rules.base import RULES, FitRule
from conformal_stats.core.scores.base import Score
from conformal_stats.core.sequential.errors import TrackRecord
from conformal_stats.core.sequential.method import RollingCalibration
from conformal_stats.core.sequential.prefixes import kth_smallest


@dataclass(frozen=True, eq=False)
class PastForecasts:
    """Equal-tailed forecasts of fitted rows, whose `positions` are in order of time.

    Each was made `horizons` steps before, when `known` scores at that horizon had come in.
    """

    positions: Ints
    horizons: Ints
    known: Ints
    fit: Floats
    bounds: Bounds


def outward_scores(record: TrackRecord, side: Side, sign: Sign) -> Floats:
    """The scores, turned so that the least lie furthest out on one side."""
    scores = record.scores if sign is Sign.KEPT else sign * np.abs(record.scores)
    return -side * scores


@RULES.register
class RollingRule(FitRule):
    """The rank rule among the past forecasts at each horizon."""

    name = "rolling rank"
    precedence = 2
    calibration: RollingCalibration

    @classmethod
    def claims(cls, request: Request, score: Score, named: Method | None) -> bool:
        return request.has("time")

    def past_ranks(self, record: TrackRecord, tail: Fraction, side: Side) -> Ints:
        """The rank, from the outside, of each past forecast's bound. At 0 it is infinite."""
        # Python's integers cannot overflow, whatever the level's denominator.
        counts = (record.known + 1).astype(object if tail.numerator > 2**20 else np.int64)
        return (counts * tail.numerator // tail.denominator).astype(np.intp)

    def backtest(self, horizon: int, alpha: Fraction) -> PastForecasts:
        """Forecast each row from the last origin at least `horizon` steps before it."""
        origins = self.calibration.origins
        made_at = origins.latest(origins.row_steps - horizon)
        rows = np.flatnonzero(made_at >= 0)
        return self.forecasts(made_at[rows], rows, alpha)

    def forecasts(self, made_at: Ints, rows: Ints, alpha: Fraction) -> PastForecasts:
        """Forecast some rows, counted in order of time, each from an earlier origin."""
        calibration = self.calibration
        origins = calibration.origins
        horizons = (origins.row_steps[rows] - origins.steps[made_at]).astype(np.int64)
        known = np.empty(len(rows), dtype=np.intp)
        fit = np.empty(len(rows))
        ends = {side: np.empty(len(rows)) for side in Side}
        for horizon, some in members(horizons):
            record = calibration.record(horizon)
            picks = record.rows.searchsorted(rows[some])
            maps = calibration.past_maps(horizon, picks)
            known[some] = record.known[picks]
            fit[some] = maps.fit
            for side in BOTH_SIDES:
                ranks = self.past_ranks(record, alpha / 2, side)[picks]
                scores = -side * _kth(outward_scores(record, side, Sign.KEPT), known[some], ranks)
                ends[side][some] = np.where(ranks > 0, maps.response(scores), side * np.inf)
            if calibration.family.discrete:
                medians = _kth(record.scores, known[some], (known[some] + 1) // 2)
                ends[Side.MIDDLE][some] = maps.response(medians)
        bounds = self._bounds(rows, fit, ends)
        return PastForecasts(calibration.order[rows], horizons, known, fit, bounds)

    def _bounds(self, rows: Ints, fit: Floats, ends: dict[Side, Floats]) -> Bounds:
        """Move ends into the support. A discrete set also holds the median."""
        ordered = self.calibration.ordered
        # The first rows set the rounding, so that no later response changes a digit.
        first_rows = self.calibration.origins.sizes[0]
        magnitude = float(np.abs(ordered.y[:first_rows]).mean())
        support = self.calibration.family.support(magnitude, ordered.rows)[rows]
        lower = support.outward(ends[Side.LOWER], Side.LOWER, fit)
        upper = support.outward(ends[Side.UPPER], Side.UPPER, fit)
        if support.discrete:
            median = support.nearest(ends[Side.MIDDLE], fit)
            lower = np.minimum(lower, median)
            upper = np.maximum(upper, median)
        else:
            lower, upper = self.uncrossed(lower, upper)
        return Bounds(
            lower=support.clip(lower),
            upper=support.clip(upper),
            discrete=support.discrete,
            unbounded=np.isinf(ends[Side.LOWER]) | np.isinf(ends[Side.UPPER]),
            fell_back=np.zeros(len(rows), dtype=bool),
        )


def _kth(scores: Floats, known: Ints, ranks: Ints) -> Floats:
    """The score of each rank among the first `known`, or 0 where the rank is 0."""
    values = np.zeros(len(ranks))
    values[ranks > 0] = kth_smallest(scores, known[ranks > 0], ranks[ranks > 0])
    return values
