"""Reading future rows: their lags, the rows that lead up to them, and their forecasts."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints, thinned
from conformal_stats.data.clock import read_times
from conformal_stats.data.frames import name_rows, stack_frames
from conformal_stats.errors import ConformalError, listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.source import Source
from conformal_stats.forecasting.series import MISSING, find_steps, values_at, with_columns
from conformal_stats.forecasting.stages import ranges
from conformal_stats.forecasting.timeline import Timeline
from conformal_stats.formula.design import UNSEEN_ADVICE
from conformal_stats.reading.reader import Cases
from conformal_stats.storage import ANSWERED_ROWS, Answers

# With a lag of the response, each step takes a pass through the formula.
_MOST_STEPS_WITH_LAGS = 2000
_ANSWERED_HORIZONS = (1, 6, 48)


class ForecastSource(Source):
    """A fit with `time`. A row is forecast as it is read, while the rows before it are at hand."""

    has_held_out = False
    need_of_rows = (
        "A fit with `time` needs `newdata`, with rows that lie in the future. For the next "
        "steps, use fit.forecast(), and for its forecasts of past rows, fit.backtest()."
    )

    def __init__(self, fitted: FittedCall) -> None:
        super().__init__(fitted)
        self.timeline = Timeline.of(fitted, "A forecast")
        self.links_rows = bool(self.timeline.history.lags)

    def answers(self) -> Answers:
        """The intervals are those of some tracks' last rows, if they came again later."""
        cells = self.timeline.calibration.cells
        last = cells.edges[cells.track_edges[1:]] - 1
        last = last[thinned(len(last), ANSWERED_ROWS)]
        rows = cells.rows.take(np.repeat(last, len(_ANSWERED_HORIZONS)))
        steps = rows.roles["steps"] + np.tile(_ANSWERED_HORIZONS, len(last))
        return self.fitted.answers(rows.with_roles(steps=steps))

    def read(self, frame: pd.DataFrame, unseen: str = "error") -> Cases:
        timeline = self.timeline
        history = timeline.history
        name = history.clock.name
        if unseen == "error":
            self._check_series(frame)
        if history.parses_text or history.lags:
            times = history.clock.comparable(read_times(frame, name))
            frame = with_columns(frame, {name: times}) if history.parses_text else frame
        table = self._with_lags(self._with_rows_between(frame)) if history.lags else frame
        cases = self._without_broken_chains(self.fitted.read(table, unseen))
        timeline.check_reach(timeline.calibration.horizons(cases.rows).max(initial=0))
        lags = timeline.role.lags_in(self.fitted.design, table, cases.complete)
        cases = replace(cases, rows=timeline.calibration.with_forecasts(cases.rows, lags))
        if len(table) == len(frame):
            return cases
        return replace(cases.take(np.arange(len(frame))), index=frame.index)

    def _check_series(self, frame: pd.DataFrame) -> None:
        panel = self.timeline.history.panel
        tracks = panel.tracks(frame)
        is_unseen = (self.timeline.role.last_rows_of(tracks) < 0) & (tracks != MISSING)
        if is_unseen.any():
            raise ConformalError(
                f"No complete fitted row has the {listing(panel.columns)} of "
                f"{name_rows(frame.index, is_unseen)}, and a forecast needs a past. "
                f"{UNSEEN_ADVICE}"
            )

    def _without_broken_chains(self, cases: Cases) -> Cases:
        """Count a row as incomplete if one whose forecast would stand in for its lag is."""
        while len(cases.rows):
            tracks = cases.rows.roles["tracks"]
            horizons = self.timeline.calibration.horizons(cases.rows)
            is_whole = np.ones(len(tracks), dtype=bool)
            for lag in self.timeline.history.response_lags:
                sources = find_steps(tracks, horizons, tracks, horizons - lag.steps)
                is_whole &= (horizons <= lag.steps) | (sources >= 0)
            if is_whole.all():
                break
            cases = cases.keeping(is_whole)
        return cases

    def _places(self, frame: pd.DataFrame) -> tuple[Ints, Ints, Ints]:
        """The track, the step and the horizon of each row. A row without a track has horizon 0."""
        role = self.timeline.role
        steps, tracks = role.read_new(frame).values[:, 1:].T.astype(np.int64)
        horizons = steps - role.history.steps[role.last_rows_of(tracks)]
        return tracks, steps, np.where(tracks >= 0, horizons, 0)

    def _with_rows_between(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Add the steps whose forecasts stand in for lags, if they need no predictors."""
        timeline = self.timeline
        if not timeline.history.response_lags:
            return frame
        tracks, _, horizons = self._places(frame)
        if horizons.max(initial=0) > _MOST_STEPS_WITH_LAGS:
            raise ConformalError(
                f"With a lag of the response, a forecast reaches at most "
                f"{_MOST_STEPS_WITH_LAGS:,} steps. Shorten the horizon, or drop the lag."
            )
        farthest = np.zeros(len(timeline.history.panel.keys), dtype=np.int64)
        np.maximum.at(farthest, tracks[tracks >= 0], horizons[tracks >= 0])
        between = ranges(np.ones_like(farthest), np.maximum(farthest, 1))
        is_absent = find_steps(tracks, horizons, *between) < 0 if len(frame) else np.zeros(0, bool)
        if timeline.unknown_columns(farthest.max()) or not is_absent.any():
            return frame
        added = timeline.future_rows(between[0][is_absent], between[1][is_absent])
        name = timeline.history.clock.name
        # As dates, since periods and dates do not stack.
        if frame[name].dtype != added[name].dtype and not timeline.has_periods:
            frame = with_columns(frame, {name: read_times(frame, name)})
        return stack_frames(frame, added)

    def _with_lags(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Look up each lag among the new rows, and else among the fitted ones."""
        history = self.timeline.history
        tracks, steps, horizons = self._places(frame)
        all_tracks = np.append(tracks, history.tracks)
        all_steps = np.append(steps, history.steps)
        columns: dict[Hashable, object] = {}
        for lag in history.lags:
            fitted = history.table[lag.column]
            is_future = horizons > lag.steps
            sources = find_steps(all_tracks, all_steps, tracks, steps - lag.steps)
            if lag in history.response_lags:
                is_lacking = is_future & ((sources < 0) | (sources >= len(frame)))
                # Any fitted value holds the place of a forecast. A new row's response is not read.
                holder = np.flatnonzero(self.fitted.cases.complete)[-1]
                known = values_at(fitted, np.maximum(sources - len(frame), -1))
                columns[lag] = (
                    pd.Series(known).mask(is_future, history.table[lag].iloc[holder]).array
                )
            else:
                is_lacking = is_future & (sources < 0)
                given = frame.get(lag.column, pd.Series(values_at(fitted, np.full(len(frame), -1))))
                both = stack_frames(fitted.to_frame(), given.to_frame(lag.column))[lag.column]
                turned = np.where(sources < len(frame), sources + len(fitted), sources - len(frame))
                columns[lag] = values_at(both, np.where(sources < 0, -1, turned))
            if is_lacking.any():
                raise ConformalError(
                    f"For {name_rows(frame.index, is_lacking)}, {lag} lies in the future too. "
                    "Give a row, with its predictors, for every step up to the last one."
                )
        return with_columns(frame, columns)
