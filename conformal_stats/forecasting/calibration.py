"""Rolling forecasts: the scores of past forecasts calibrate the next ones."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks
from conformal_stats.blocks import members
from conformal_stats.choices import Choice
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms, GroupedAtoms
from conformal_stats.core.atoms.pool import Pool, first_past, mass_through, running_total
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import PerRow, ScoreMap
from conformal_stats.core.methods.base import METHODS, Calibration, Method
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.residual import fit_spread, spread_rows
from conformal_stats.errors import ConformalError
from conformal_stats.forecasting.forecaster import Forecaster, Lags, LagStructure
from conformal_stats.forecasting.scales import SETTLED, Forecasts, Stretched
from conformal_stats.forecasting.stages import TimeCells, ranges, refit_times

# --------------------------------------------------------------------------------------------------
# The scores of past forecasts, which calibrate the next ones.

# Each origin's forecasts of this many following times are scored, whatever is asked.
HORIZONS_SCORED = 6
# Each origin is also scored at one far horizon: twice that many steps, or four times, and so on.
# The spread of the horizon before counts as this many independent errors there.
PRIOR_FAR_ERRORS = 8.0
# A far forecast from a short past is vaguer than later ones. It needs this much for each step.
PAST_PER_STEP = 4
# In a spread, a score counts as at most this.
_LARGEST_SCORE = 4.0
# Beside the scores stands a standard normal law of this mass, which short series lean on.
# It is held at evenly spaced points.
PRIOR_MASS = 40.0
_POINTS = np.linspace(-4.5, 4.5, 601)
_DENSITY = np.exp(-(_POINTS**2) / 2)


@dataclass(frozen=True, eq=False)
class Scored(PerRow):
    """Past forecasts: when each was made, when its outcome came, and what that scored."""

    made: Floats
    due: Floats
    horizons: Ints
    scores: Floats
    # 0 for the following times, and k for the far horizon that is 2^k times as many steps.
    doublings: Ints


def far_doublings(ages: Ints) -> Ints:
    """The far horizon of each origin, or 0. One that is twice as far is scored half as often."""
    doublings = np.log2((ages + 1) & -(ages + 1)).astype(np.int64) + 1
    return doublings * (ages >= PAST_PER_STEP * HORIZONS_SCORED * 2**doublings)


class Record:
    """The scores of one group of rows, in the order in which they came in."""

    def __init__(self, scored: Scored) -> None:
        scored = scored[np.argsort(scored.due, kind="stable")]
        # Forecasts from one time to one time often err together. And errors h steps ahead overlap.
        _, shared, counts = np.unique(
            scored.made + 1j * scored.due, return_inverse=True, return_counts=True
        )
        masses = 1 / (HORIZONS_SCORED * np.sqrt(counts[shared]))
        is_near = scored.doublings == 0
        self.scored = scored[is_near]
        self.scores = np.append(_POINTS, _winsorised(self.scored))
        near_masses = masses[is_near] / self.scored.horizons
        self.masses = np.append(PRIOR_MASS * _DENSITY / _DENSITY.sum(), near_masses)
        self._totals = running_total(self.masses)
        self._far = scored[~is_near]
        self._far_masses = masses[~is_near]

    @cached_property
    def pool(self) -> Pool:
        return Pool(np.arange(len(self.scores)), self.scores, masses=self.masses)

    @property
    def prior_share(self) -> float:
        return PRIOR_MASS / self._totals[-1]

    def _known(self, times: Floats) -> Ints:
        return len(_POINTS) + self.scored.due.searchsorted(times, side="right")

    def stretches(self, horizons: Ints, times: Floats) -> Floats:
        """How much more widely than the near ones the scores at each horizon had spread by a time.

        A model that is chosen by single steps can misjudge how fast its errors grow.
        """
        doublings = np.log2(horizons / HORIZONS_SCORED)
        logs = np.zeros(len(times))
        if not (doublings > 0).any():
            return np.exp(logs)
        known = self._known(times)
        variance = (
            running_total(self.masses * _tamed_squares(self.scores))[known] / self._totals[known]
        )
        for doubling, picks in members(self._far.doublings):
            far, masses = self._far[picks], self._far_masses[picks]
            known = far.due.searchsorted(times, side="right")
            squares = running_total(masses * _tamed_squares(far.scores))[known]
            count = running_total(masses)[known]
            further = (PRIOR_FAR_ERRORS * variance + squares) / (PRIOR_FAR_ERRORS + count)
            # Between two scored horizons, the change is spread evenly over the log of the horizon.
            logs += np.clip(doublings - (doubling - 1), 0, 1) * np.log(further / variance) / 2
            variance = further
        return np.exp(logs)

    def quantiles(self, scores: Floats, times: Floats, shares: Floats | float) -> Floats:
        """The quantile at each share, among those of `scores` that were known at each time."""
        known = self._known(times)
        return first_past(scores, self.masses, known, shares * self._totals[known])

    def places(self, scores: Floats, times: Floats, own: Floats) -> Floats:
        """The share of those of `scores` that were known at each time, up to its `own` score."""
        known = self._known(times)
        return mass_through(scores, self.masses, known, own) / self._totals[known]


def _winsorised(scored: Scored) -> Floats:
    """Cut each score to the largest known when it was made, so that one shock sets no bound."""
    largest = np.maximum.accumulate(np.append(_POINTS[-1], np.abs(scored.scores)))
    limits = largest[scored.due.searchsorted(scored.made, side="right")]
    return np.clip(scored.scores, -limits, limits)


def _tamed_squares(scores: Floats) -> Floats:
    return np.square(np.clip(scores, -_LARGEST_SCORE, _LARGEST_SCORE))


# --------------------------------------------------------------------------------------------------
# `scale` in a series: how the errors one step ahead spread along some columns.

_FEWEST_ROWS = 20
_ROWS_PER_COLUMN = 5
# The mean absolute value of a standard normal variable.
_USUAL_SIZE = math.sqrt(2 / math.pi)
# An error counts as at most this many spreads.
_LARGEST_ERROR = 6.0


def _columns_of(rows: Rows) -> Rows:
    """The design of the `scale` formula or, for "auto", the model's own."""
    return spread_rows(rows) if "spread_x" in rows.roles else Rows(rows.x)


class Spreads:
    """Factors for the spread of forecasts, learned again as `errors`, in spreads, come in."""

    def __init__(self, rows: Rows, errors: Floats) -> None:
        due = rows.roles["times"]
        columns = _columns_of(rows)
        times, counts = np.unique(due, return_counts=True)
        fewest = _FEWEST_ROWS + _ROWS_PER_COLUMN * columns.width
        self._times = times[
            list(refit_times(counts.cumsum(), fewest)) if len(due) >= fewest else []
        ]
        errors = np.clip(errors, -_LARGEST_ERROR, _LARGEST_ERROR)
        self._spreads = [
            fit_spread(columns.take(due <= time), errors[due <= time], shrink=True)
            for time in self._times
        ]

    def scaled(self, forecasts: Forecasts, rows: Rows, made: Floats) -> Forecasts:
        """Multiply each spread by its row's factor, as known when the forecast was `made`."""
        columns = _columns_of(rows)
        factors = np.ones(len(rows))
        for known, some in members(self._times.searchsorted(made, side="right")):
            if known:
                factors[some] = self._spreads[known - 1].at(columns.take(some)) / _USUAL_SIZE
        return forecasts.with_spread(forecasts.spread * factors)


# --------------------------------------------------------------------------------------------------
# The calibration of a fit with `time`: its forecaster, and the scores of its past forecasts.

_UNSEEN_GROUP = -1
_UNKNOWN = -2


@dataclass(frozen=True, eq=False)
class Past(PerRow):
    """Forecasts of fitted rows, which are at `positions` in the sorted rows, from some origins."""

    origins: Ints
    positions: Ints
    horizons: Ints
    forecasts: Forecasts


@dataclass(frozen=True, eq=False)
class FitOfEachSeries(Fit):
    """The learner's fit to each series of some sorted `rows`, made when its mean is asked for."""

    family: Family
    learner: Learner
    rows: Rows
    y: Floats
    lack_of_coefficients = "with `series` each series has its own. To see them, fit one alone"

    def mean(self, rows: Rows) -> Floats:
        means = np.empty(len(rows))
        for series, some in members(rows.roles["series"]):
            is_own = self.rows.roles["series"] == series
            fit = self.learner.fit(self.rows.take(is_own), self.y[is_own])
            means[some] = fit.mean(rows.take(some))
        return means


@dataclass(frozen=True, eq=False, kw_only=True)
class ForecastRows(Rows):
    """Future rows with their `forecasts`, which with lags rest on rows that may be gone."""

    forecasts: Forecasts

    @classmethod
    def of(cls, rows: Rows, forecasts: Forecasts) -> Self:
        return cls(rows.matrix, rows.offset, rows.weights, rows.roles, forecasts=forecasts)

    def take(self, picks: Picks) -> Self:
        return self.of(super().take(picks), self.forecasts[picks])

    def with_roles(self, **changes: Floats | None) -> Self:
        return self.of(super().with_roles(**changes), self.forecasts)


NEED_OF_FUTURE_ROWS = (
    "A fit with `time` needs `newdata`, with rows that lie in the future. For the next steps, use "
    "fit.forecast(), and for its forecasts of past rows, fit.backtest()."
)


class RollingCalibration(Calibration):
    """The forecasts that were made from each past origin. The scored rows are the next ones."""

    def learn(self, like: Self | None) -> None:
        request = self.learner.request
        self.lag_structure: LagStructure = request.get("time")
        self.cells = cells = TimeCells.sort(self.rows, self.y)
        self.ordered_y = self.y[cells.order]
        self.fits = {} if request.has("series") else {MAIN: self._fit_to_all_rows()}
        self.forecaster = Forecaster(cells, self.ordered_y, self.learner, self.lag_structure.lags)
        self.fits |= self.forecaster.fits
        self.models = {}

        self._pairs = self._scored_pairs()
        self._kept, self.final_states = self.forecaster.past(*self._pairs)
        following = self._unscaled_past(*ranges(cells.stops, cells.following(1)))
        self._spreads = self._learn_spreads(following) if request.has("scale") else None
        following = self._scaled_past(following)
        self.scored = cells.order[following.positions]
        self.held = self.law(following.forecasts, self.without_design(following.positions))

    @property
    def fit(self) -> Fit:
        if MAIN in self.fits:
            return self.fits[MAIN]
        return FitOfEachSeries(self.family, self.learner, self.cells.rows, self.ordered_y)

    def cautions(self, response: str) -> list[str]:
        return super().cautions(response) if MAIN in self.fits else []

    def _fit_to_all_rows(self) -> Fit:
        """The regression that a summary shows. An estimator may depend on the order of its rows."""
        order = self.cells.order[np.argsort(self.cells.rows.roles["times"], kind="stable")]
        return self.learner.fit(self.rows.take(order), self.y[order])

    @cached_property
    def _doublings(self) -> Ints:
        return far_doublings(self.cells.ages)

    def _scored_pairs(self) -> tuple[Ints, Ints]:
        """Each origin with the rows of its following times, and with those at its far horizon."""
        cells = self.cells
        stops = cells.following(HORIZONS_SCORED)
        keys = [self._keys(*ranges(cells.stops, stops))]
        # With lags, a far forecast would need all those on the way.
        if self.lag_structure.lags is None:
            steps = cells.steps + (self._doublings > 0) * HORIZONS_SCORED * 2**self._doublings
            first, stop = (cells.rows_before(cells.tracks, steps + more) for more in (0, 1))
            keys.append(self._keys(*ranges(np.maximum(first, stops), np.maximum(stop, stops))))
        return np.divmod(np.sort(np.concatenate(keys)), len(self.y))

    def _keys(self, origins: Ints, positions: Ints) -> Ints:
        return origins * len(self.y) + positions

    def without_design(self, positions: Ints) -> Rows:
        """Some sorted rows without their design, which no law reads."""
        rows = self.cells.rows
        return Rows(np.empty((len(rows), 0)), rows.offset, rows.weights, rows.roles).take(positions)

    def law(self, forecasts: Forecasts, rows: Rows) -> ScoreMap:
        return forecasts.law(self.family, rows, in_family=self.score.uses_working_law)

    def past(self, origins: Ints, positions: Ints) -> Past:
        """Forecast fitted rows, each from its origin, and keep those that could be forecast."""
        return self._scaled_past(self._unscaled_past(origins, positions))

    def _unscaled_past(self, origins: Ints, positions: Ints) -> Past:
        cells = self.cells
        kept = np.append(self._keys(*self._pairs), -1)
        places = kept[:-1].searchsorted(self._keys(origins, positions))
        if np.array_equal(kept[places], self._keys(origins, positions)):
            forecasts = self._kept[places]
        else:
            forecasts = self.forecaster.past(origins, positions).forecasts
        horizons = cells.rows.roles["steps"][positions] - cells.steps[origins]
        past = Past(origins, positions, horizons, forecasts)
        return past[forecasts.is_known & (horizons <= self.lag_structure.reach)]

    def _learn_spreads(self, past: Past) -> Spreads:
        rows = self.cells.rows.take(past.positions)
        y = self.family.as_glm(rows, self.ordered_y[past.positions])[1]
        return Spreads(rows, (y - past.forecasts.centre) / past.forecasts.spread)

    def _scaled_past(self, past: Past) -> Past:
        if self._spreads is None:
            return past
        rows = self.cells.rows.take(past.positions)
        made = self.cells.times[past.origins]
        return replace(past, forecasts=self._spreads.scaled(past.forecasts, rows, made))

    @cached_property
    def records(self) -> dict[int, Record]:
        """The record of each group of `by`, or of all rows as group 0."""
        cells = self.cells
        past = self.past(*self._pairs)
        # After a run of equal responses there is no spread for a score to be measured in.
        is_scored = ~past.forecasts.is_exact
        if self.score.uses_working_law:
            # Those laws have light tails, which allow too little for a spread that is ill known.
            is_scored &= past.forecasts.freedom >= SETTLED
        past = past[is_scored]
        rows = self.without_design(past.positions)
        draws = None if self.draws is None else self.draws[cells.order[past.positions]]
        scores = self.law(past.forecasts, rows).score(self.ordered_y[past.positions], draws)
        is_far = past.positions >= cells.following(HORIZONS_SCORED)[past.origins]
        doublings = is_far * self._doublings[past.origins]
        scored = Scored(
            cells.times[past.origins], rows.roles["times"], past.horizons, scores, doublings
        )
        groups = dict(members(groups_of(rows))) | {_UNSEEN_GROUP: np.arange(0)}
        return {group: Record(scored[picks]) for group, picks in groups.items()}

    def record(self, group: int) -> Record:
        return self.records.get(group, self.records[_UNSEEN_GROUP])

    def stretched_law(
        self, forecasts: Forecasts, rows: Rows, horizons: Ints, made: Floats
    ) -> ScoreMap:
        """The law, corrected by the scores at far horizons that had come in when each was made."""
        factors = np.empty(len(rows))
        for group, some in members(groups_of(rows)):
            factors[some] = self.record(group).stretches(horizons[some], made[some])
        law = self.law(forecasts, rows)
        return Stretched(law.fit, law, factors)

    def with_forecasts(self, new: Rows, lags: Lags | None = None) -> ForecastRows:
        """New rows, each with its forecast. With `lags`, that rests on the rows before it."""
        forecasts = self.forecaster.future(self.final_states, new, lags)
        if self._spreads is not None:
            forecasts = self._spreads.scaled(forecasts, new, np.full(len(new), np.inf))
        return ForecastRows.of(new, forecasts)

    def forecasts_of(self, new: Rows) -> Forecasts:
        return (new if isinstance(new, ForecastRows) else self.with_forecasts(new)).forecasts

    def horizons(self, new: Rows) -> Ints:
        return new.roles["steps"] - self.cells.steps[self.cells.last_of(new.roles["tracks"])]

    def atoms(self, new: Rows) -> Atoms:
        forecasts = self.forecasts_of(new)
        law = self.stretched_law(forecasts, new, self.horizons(new), np.full(len(new), np.inf))

        def make(group: int, picks: Ints) -> Atoms:
            pool = self.record(group).pool
            if group == _UNKNOWN:
                return FixedAtoms(law[picks], pool.take(np.arange(0)))
            # A new row has no mass of its own, so that a bound is a plain quantile.
            return FixedAtoms(law[picks], pool, own=0.0)

        return GroupedAtoms(np.where(forecasts.is_known, groups_of(new), _UNKNOWN), make)

    def atoms_among(self, new: Rows, pool: Pool, own: float | Floats) -> Atoms:
        raise ConformalError("A fit with `time` ranks each forecast among the past ones.")

    def held_out(self, picks: Picks = EVERY_ROW) -> Atoms:
        raise ConformalError(NEED_OF_FUTURE_ROWS)

    def extra_columns(self, rows: Rows | None) -> dict[str, Floats]:
        return {} if rows is None else {"horizon": self.horizons(rows)}


def groups_of(rows: Rows) -> Ints:
    return np.zeros(len(rows), dtype=np.intp) if rows.groups is None else rows.groups


# --------------------------------------------------------------------------------------------------
# Rolling forecasts: follow each series as time passes, and rank a forecast among the past ones.
#
# References
# ----------
# West and Harrison (1997), Bayesian Forecasting and Dynamic Models, Springer.


@METHODS.register
class Rolling(Method):
    """Rolling forecasts. `time` names the column that puts the rows in order."""

    name = "rolling"
    arguments = ("time", "series", "n_jobs")
    chosen_by: ClassVar[tuple[Choice, ...]] = (Choice.TIME,)
    scores_held_out_rows = False

    def describe_score(self) -> str:
        """Every score is a place in the forecast's law, so `score` can only choose that law."""
        law = "the family's" if self.score.uses_working_law else "Student's"
        return f"scores by {law} law"

    def calibrate(self, rows: Rows, y: Floats, partition: Ints | None) -> Calibration:
        return RollingCalibration(self.learner, self.score, rows, y, partition)

    def guarantee(self, alpha: float, independent: int) -> str:
        return (
            "None, since the future need not be like the past. Each interval holds the share of "
            "the past errors that the level asks for. Judge it by the backtest."
        )


@METHODS.register
class Adaptive(Rolling):
    """Rolling forecasts, at a level that a rule adapts to the past misses."""

    name = "aci"
    chosen_by = ()

    def guarantee(self, alpha: float, independent: int) -> str:
        return (
            "None for any one forecast. Over the first T steps of the backtest, the "
            f"equal-tailed forecasts one step ahead miss at most {alpha / 2:.4g} T + 6 times on "
            "each side, whatever the series does, if each time has one row. The price is that a "
            "bound can be infinite."
        )
