"""The working model of a fit with `time`: it forecasts any later rows from any origin."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import CELLS, blocks, members, progress
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import PerRow
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.candidates import candidates_for
from conformal_stats.core.sequential.cells import TimeCells, ranges
from conformal_stats.core.sequential.coordinates import Coordinates
from conformal_stats.core.sequential.filter import Filter, State, Step, diffuse_threshold
from conformal_stats.core.sequential.lags import Lags, step_by_step
from conformal_stats.core.sequential.laws import Forecasts, least_spread
from conformal_stats.core.sequential.observing import observe, resolutions
from conformal_stats.core.sequential.scales import Linked, Observations, PlainAndRoot, Scales
from conformal_stats.core.sequential.stages import ColumnSplit, Stage, refitted_stages
from conformal_stats.core.sequential.wild_starts import whole_tracks
from conformal_stats.matrices import as_array, columns_at
from conformal_stats.workers import in_parallel


class Questions(NamedTuple):
    """Rows of `targets` to forecast, at `positions`, each from its origin. Both are in order."""

    targets: TimeCells
    lags: Lags | None
    origins: Ints
    positions: Ints


@dataclass(frozen=True, eq=False)
class Origins(PerRow):
    """Some `cells`, with the state after each, and the mean variance `within` a cell so far."""

    cells: Ints
    state: State
    within: Floats

    def where(self, is_kept: Mask) -> "Origins":
        return self if is_kept.all() else self[is_kept]


class FinalStates(NamedTuple):
    """The last cells of some tracks, under a stage's refit."""

    stage: Stage
    origins: Origins


class Filtered(NamedTuple):
    """A run of the filter over all tracks: the `forecasts` on the way, and where it ended."""

    forecasts: Forecasts
    final_states: list[FinalStates]


# The numbers of some questions, and their forecasts.
Answers = tuple[Ints, Forecasts]


class Forecaster:
    """Filters the tracks of some `cells`, whose responses are `y`."""

    def __init__(self, cells: TimeCells, y: Floats, learner: Learner, lags: Lags | None) -> None:
        self.cells = cells
        self.lags = lags
        self.family = family = learner.family
        self.n_jobs = learner.request.get("n_jobs", 1)
        self.split = split = ColumnSplit.of(cells, learner)
        scales: Scales = Linked(family)
        if family.is_least_squares:
            is_additive = lags or split.needs_refits or cells.rows.offset is not None
            scales = PlainAndRoot(family, tries_root=not is_additive)
        self.filter = Filter(candidates_for(len(split.own)), scales)
        self._numbers_per_state = len(self.filter.candidates) * (3 + len(split.own)) ** 2

        self._y = y
        self._is_last = np.diff(cells.tracks, append=-1) != 0
        self._resolutions = resolutions(cells, y, family)
        self._x = self._own_columns(cells.rows)[cells.starts]
        is_lag = np.isin(split.own, lags.columns if lags else [])
        self.coordinates = Coordinates.learn(np.split(self._x, cells.track_edges[1:-1]), is_lag)

        stages = self._stages(learner)
        self.fits: dict[int, Fit] = dict(pair for stage in stages for pair in stage.fits)
        self.stages = [batch for stage in stages for batch in self._batches(stage)]

    def _stages(self, learner: Learner) -> list[Stage]:
        cells = self.cells
        if not self.split.needs_refits:
            edges = cells.track_edges
            seen, _ = self._observe(Stage(edges[:-1], edges[:-1], edges[1:]), np.arange(len(cells)))
            return whole_tracks(cells, self._x, self.coordinates, seen, self.family)
        series = cells.rows.roles["series"][cells.edges[cells.track_edges[:-1]]]
        jobs = [(cells, self._y, learner, self.split, tracks) for _, tracks in members(series)]
        refitted = progress(in_parallel(refitted_stages, jobs, self.n_jobs), len(jobs), "Refitting")
        return [stage for stages in refitted for stage in stages]

    def _observe(self, stage: Stage, chosen: Ints) -> tuple[Observations, Floats]:
        offsets = partial(self._offsets, stage)
        scales = self.filter.scales
        return observe(
            self.cells, chosen, self._y, self._resolutions, offsets, scales, stage.repairs
        )

    def _batches(self, stage: Stage) -> Iterator[Stage]:
        """Cut a stage into batches of tracks, each with its longest first."""
        order = np.argsort(stage.first - stage.stop, kind="stable")
        size = max(CELLS // self._numbers_per_state, 1)
        for start in range(0, len(order), size):
            yield stage.part(order[start : start + size])

    def _own_columns(self, rows: Rows) -> Floats:
        return as_array(columns_at(rows.matrix, self.split.own))

    def past(self, origins: Ints, positions: Ints) -> Filtered:
        """Forecast the fitted rows at some positions, each from its origin. Both are in order."""
        questions = Questions(self.cells, self.lags, origins, positions)
        jobs = [(stage, questions) for stage in self.stages]
        forecasts = Forecasts.empty(len(origins))
        final_states = []
        results = in_parallel(self._run, jobs, self.n_jobs)
        for answers, finals in progress(results, len(jobs), "Filtering"):
            final_states += finals
            for numbers, found in answers:
                forecasts.put(numbers, found)
        return Filtered(forecasts, final_states)

    def future(self, final_states: list[FinalStates], new: Rows, lags: Lags | None) -> Forecasts:
        """Forecast new rows, each from the last cell of its track."""
        targets = TimeCells.sort(new)
        origins = self.cells.last_of(targets.rows.roles["tracks"])
        questions = Questions(targets, lags, origins, np.arange(len(new)))
        forecasts = Forecasts.empty(len(new))
        for final in final_states:
            for numbers, found in self._answer(*final, questions):
                forecasts.put(targets.order[numbers], found)
        return forecasts

    def _run(self, stage: Stage, questions: Questions) -> tuple[list[Answers], list[FinalStates]]:
        """Filter a batch of tracks, and answer the questions put to the origins that it serves."""
        answers: list[Answers] = []
        final_states = []
        for origins in self._states(stage):
            answers += self._answer(stage, origins, questions)
            is_last = self._is_last[origins.cells]
            if is_last.any():
                final_states.append(FinalStates(stage, origins[is_last]))
        return answers, final_states

    def _states(self, stage: Stage) -> Iterator[Origins]:
        """Yield a few of a batch's cells at a time, with the state after each."""
        cells = self.cells
        tracks, chosen = ranges(stage.first, stage.stop)
        track_starts = np.flatnonzero(np.diff(tracks)) + 1
        coordinates = self.coordinates[cells.track_numbers[stage.first]]
        designs = np.split(self._x[chosen], track_starts)
        z = np.vstack([coordinates[[track]].of(x[None])[0] for track, x in enumerate(designs)])
        seen, within = self._observe(stage, chosen)
        ages = chosen - stage.first[tracks]
        within = np.concatenate([*map(np.cumsum, np.split(within, track_starts))]) / (ages + 1)
        gaps = np.where(ages > 0, cells.steps[chosen] - cells.steps[chosen - 1], 0)
        steps = Step(
            regressors=np.column_stack([np.ones(len(z)), np.zeros(len(z)), z])[:, None],
            drift=(coordinates.drift[tracks] * gaps[:, None])[..., None],
            diffuse_threshold=diffuse_threshold(z[:, None]),
            seen=seen,
        )
        # By age, so that each turn of the filter takes the next cell of every track that has one.
        order = np.argsort(ages, kind="stable")
        steps = steps.take(order)
        gaps = gaps[order]
        edges = np.append(0, np.cumsum(np.bincount(ages))).tolist()

        state = self.filter.start(coordinates, steps.seen.values[: edges[1]])
        held: list[State] = []
        done = 0
        for age, (start, stop) in enumerate(pairwise(edges)):
            if stop - start < len(state.mean):
                state = state[: stop - start]
            evolution = self.filter.candidates.evolution(gaps[start:stop])
            state = self.filter.update(state, steps.take(slice(start, stop)), evolution, age + 1)
            held.append(state)
            if (stop - done) * self._numbers_per_state >= CELLS or stop == len(order):
                picks = order[done:stop]
                states = State.joined(held, [], np.concatenate) if len(held) > 1 else state
                is_served = chosen[picks] >= stage.serves[tracks[picks]]
                yield Origins(chosen[picks], states, within[picks]).where(
                    is_served | self._is_last[chosen[picks]]
                )
                held = []
                done = stop

    def _offsets(self, stage: Stage, rows: Rows, resolution: Floats) -> Floats:
        if stage.mean is None:
            return rows.plus_offset(np.zeros(len(rows)))
        return self.filter.scales.linked(stage.mean(rows), resolution)

    def _answer(self, stage: Stage, origins: Origins, questions: Questions) -> Iterator[Answers]:
        """Answer the questions put to some origins, with a line of rows for each."""
        targets, lags, positions = questions.targets, questions.lags, questions.positions
        first = questions.origins.searchsorted(origins.cells)
        stop = questions.origins.searchsorted(origins.cells, side="right")
        is_asked = first < stop
        if not is_asked.any():
            return
        origins, first, stop = origins.where(is_asked), first[is_asked], stop[is_asked]
        predict = partial(self._predict, stage, origins)
        if lags:
            # Every row on the way is forecast too. A short line repeats its last row.
            steps = self.cells.steps[origins.cells]
            start = targets.rows_before(self.cells.tracks[origins.cells], steps + 1)
            last = positions[stop - 1]
            slots = np.minimum(start[:, None] + np.arange((last - start).max() + 1), last[:, None])
            horizons = targets.rows.roles["steps"][slots] - steps[:, None]
            lines, numbers = ranges(first, stop)
            found = step_by_step(predict, targets, lags, slots, horizons)
            yield numbers, found[lines, positions[numbers] - start[lines]]
            return
        for block in blocks(int((stop - first).max()), origins.state.log_likelihood.size):
            wanted = first[:, None] + np.arange(block.start, block.stop)
            numbers = np.minimum(wanted, stop[:, None] - 1).ravel()
            yield numbers, predict(targets.rows.take(positions[numbers]))

    @np.errstate(over="ignore", invalid="ignore")
    def _predict(self, stage: Stage, origins: Origins, rows: Rows) -> Forecasts:
        """Forecast an equal number of rows from each origin."""
        cells = origins.cells
        shape = (len(cells), len(rows) // len(cells))
        coordinates = self.coordinates[self.cells.track_numbers[cells]]
        z = coordinates.of(self._own_columns(rows).reshape(*shape, len(self.split.own)))
        horizons = rows.roles["steps"].reshape(shape) - self.cells.steps[cells, None]
        parts, is_unknown = self.filter.forecast(origins.state, z, coordinates.drift, horizons)

        weights = self.family.as_glm(rows, np.zeros(len(rows)))[0].weighted(np.ones(len(rows)))
        weights = np.where(weights > 0, weights, 1.0).reshape(shape)
        offsets = self._offsets(stage, rows, np.repeat(self._resolutions[cells], shape[1]))
        centre, variance, skewed = self.filter.scales.mix(parts, offsets.reshape(shape), weights)
        variance += origins.within[:, None] * self.family.variance(centre) / weights
        spread = np.maximum(np.sqrt(variance), least_spread(centre))
        spread[is_unknown] = np.nan
        centre[np.isnan(self._resolutions[cells])] = 0.0
        found = (centre, spread, origins.state.freedom[:, 0], skewed)
        return Forecasts(*(np.broadcast_to(each, shape).ravel() for each in found))
