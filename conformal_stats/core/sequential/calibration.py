"""The calibration of a fit with `time`: its forecaster, and the scores of its past forecasts."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks
from conformal_stats.blocks import members
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import MAIN
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import PerRow, ScoreMap
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.cells import TimeCells, ranges
from conformal_stats.core.sequential.forecaster import Forecaster
from conformal_stats.core.sequential.lags import Lags, LagStructure
from conformal_stats.core.sequential.laws import SETTLED, Forecasts, Stretched
from conformal_stats.core.sequential.record import HORIZONS_SCORED, Record, Scored, far_doublings
from conformal_stats.core.sequential.spreads import Spreads
from conformal_stats.errors import ConformalError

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
    """What stands for the fit of a call with `series`, where no one fit serves all rows."""

    family: Family
    lack_of_coefficients = "with `series` each series has its own. To see them, fit one alone"

    def mean(self, rows: Rows) -> Floats:
        raise ConformalError(f"A mean needs coefficients, and {self.lack_of_coefficients}.")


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
        return self.fits.get(MAIN) or FitOfEachSeries(self.family)

    def cautions(self, response: str) -> list[str]:
        return super().cautions(response) if MAIN in self.fits else []

    def _fit_to_all_rows(self) -> Fit:
        """The regression that a summary shows. An estimator may depend on the order of its rows."""
        order = self.cells.order[np.argsort(self.cells.rows.roles["times"], kind="stable")]
        return self.learner.fit(self.rows.take(order), self.y[order])

    @cached_property
    def _doublings(self) -> Ints:
        cells = self.cells
        return far_doublings(np.arange(len(cells)) - cells.track_edges[cells.track_numbers])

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

    def with_forecasts(self, new: Rows, lags: Lags | None = None) -> Rows:
        """New rows, each with its forecast. With `lags`, that rests on the rows before it."""
        forecasts = self.forecaster.future(self.final_states, new, lags)
        if self._spreads is not None:
            forecasts = self._spreads.scaled(forecasts, new, np.full(len(new), np.inf))
        return new.with_roles(forecast=np.column_stack(list(forecasts.arrays())))

    def forecasts_of(self, new: Rows) -> Forecasts:
        if "forecast" not in new.roles:
            new = self.with_forecasts(new)
        return Forecasts(*new.roles["forecast"].T)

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
        raise ConformalError(
            "A fit with `time` needs `newdata`, with rows that lie in the future. For the next "
            "steps, use fit.forecast(), and for its forecasts of past rows, fit.backtest()."
        )

    def extra_columns(self, rows: Rows | None) -> dict[str, Floats]:
        return {} if rows is None else {"horizon": self.horizons(rows)}


def groups_of(rows: Rows) -> Ints:
    return np.zeros(len(rows), dtype=np.intp) if rows.groups is None else rows.groups
