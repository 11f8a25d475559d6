"""The working model of a fit with `time`: it forecasts any later rows from the earlier ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import CELLS, blocks, in_parallel, members, progress
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import PerRow
from conformal_stats.core.rows import Rows
from conformal_stats.errors import warn
from conformal_stats.forecasting.filter import (
    Coordinates,
    Filter,
    FilterState,
    Step,
    candidates_for,
    diffuse_threshold,
)
from conformal_stats.forecasting.scales import (
    Forecasts,
    Linked,
    Observations,
    PlainAndRoot,
    Scales,
    least_spread,
)
from conformal_stats.forecasting.stages import (
    ColumnSplit,
    Stage,
    TimeCells,
    observe,
    place_of,
    ranges,
    refitted_stages,
    sparsity_of,
    whole_tracks,
)
from conformal_stats.matrices import as_array, columns_at

# --------------------------------------------------------------------------------------------------
# Lags of the response, for which a forecast stands in where the response is not yet known.

# A recursion explodes if a change in its first step grows to this many times the horizon.
# Under a wandering slope, which is the most that a stable one allows, it grows as the horizon does.
_EXPLOSIVE = 2.0


class Lags(Protocol):
    """The lags of the response in the design of some rows."""

    @property
    def steps(self) -> tuple[int, ...]:
        """By how many steps each lags."""

    @property
    def columns(self) -> Ints:
        """The columns of the design that hold them."""

    def recoded(self, rows: Rows, positions: Ints, responses: Floats) -> tuple[Rows, Mask]:
        """The rows at some positions, with a line of `responses` as their lags.

        NaN leaves a lag as it is. The mask marks the rows for which the formula is still defined.
        """


class LagStructure(NamedTuple):
    """What a formula knows of earlier responses."""

    lags: Lags | None = None
    # Past this horizon, a column that the user made from an earlier response is not yet known.
    reach: float = np.inf


@np.errstate(over="ignore", invalid="ignore")
def step_by_step(
    forecast: Callable[[Rows], Forecasts],
    scales: Scales,
    targets: TimeCells,
    lags: Lags,
    slots: Ints,
    horizons: Ints,
) -> tuple[Forecasts, Mask]:
    """Forecast a line of consecutive rows from each origin, each from the forecasts before it.

    Errors are taken to be sums of independent shocks, with weights ψ. Those of the filter's own
    error follow from its growing variance, and each stand-in adds its own, times its coefficient.
    The mask marks the forecasts at which the recursion has exploded.
    """
    origins = np.arange(len(slots))
    found = Forecasts.empty(slots.shape)
    own_variance = np.zeros(len(slots))
    total_variance = np.zeros(len(slots))
    psi = np.zeros(slots.shape)
    # By how much each forecast would move with the first.
    impulse = np.zeros(slots.shape)
    impulse[:, 0] = 1.0
    for place in range(slots.shape[1]):
        positions = slots[:, place]
        rows = targets.rows.take(positions)
        is_unknown = horizons[:, place, None] > np.array(lags.steps)
        sought = place_of(rows.roles["tracks"][:, None], rows.roles["steps"][:, None] - lags.steps)
        sources = targets.row_places.searchsorted(sought)
        earlier = origins[:, None], np.clip(sources - slots[:, :1], 0, place)
        is_missing = (targets.row_places[sources] != sought) | np.isnan(found.spread[earlier])
        stands_in = is_unknown & ~is_missing
        stand_ins = np.where(stands_in, found.centre[earlier], np.nan)

        trials = targets.rows.roles["trials"][sources] if "trials" in rows.roles else 1.0

        def forecast_with(responses: Floats) -> Forecasts:
            recoded, is_defined = lags.recoded(rows, targets.order[positions], responses * trials)  # noqa: B023
            return forecast(recoded).changed(lambda array: np.where(is_defined, array, np.nan))

        own = forecast_with(stand_ins)
        shock = np.sqrt(np.fmax(own.spread**2 - own_variance, 0.0))
        psi[:, place] = shock
        for lag in np.flatnonzero(stands_in.any(axis=0)):
            nudge = np.where(stands_in[:, lag], found.spread[earlier][:, lag], np.nan)
            nudged = stand_ins.copy()
            nudged[:, lag] += nudge
            slopes = np.nan_to_num((forecast_with(nudged).centre - own.centre) / nudge)
            psi[:, place] += slopes * psi[earlier][:, lag]
            impulse[:, place] += slopes * impulse[earlier][:, lag]
        own_variance += shock**2
        total_variance += psi[:, place] ** 2
        spread = own.spread * np.sqrt(total_variance / own_variance)
        spread = np.minimum(spread, np.hypot(own.spread, scales.limited(spread, own.centre)))
        spread[(is_unknown & is_missing).any(axis=1)] = np.nan
        found.put((origins, place), own.with_spread(spread))
    return found, np.abs(impulse) > _EXPLOSIVE * horizons


def _warn_of_explosion(horizon: int, family: Family) -> None:
    remedy = "Drop the lag, since the model follows the level without it"
    if family.link == "Log":
        remedy += ", or put it on the link's scale, as in log(lag(y) + 1)"
    warn(
        "The recursion explodes: each forecast stands in for a lag of the next, and by horizon "
        f"{horizon:,} a small change in the first has grown over {_EXPLOSIVE * horizon:,.0f}-fold. "
        f"Do not rely on forecasts that far ahead. {remedy}."
    )


# --------------------------------------------------------------------------------------------------
# The working model of a fit with `time`: it forecasts any later rows from any origin.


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
    state: FilterState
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
PlacedForecasts = tuple[Ints, Forecasts]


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
        self._sparsity = sparsity_of(cells, y, family)
        # Amounts that have all been 0 have no units in which to forecast.
        self._has_units = np.full(len(cells), family.discrete or family.is_least_squares)
        if not self._has_units.all():
            self._has_units = cells.running_sums(cells.means(y) > 0) > 0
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
        return observe(self.cells, chosen, self._y, self._sparsity, offsets, scales, stage.repairs)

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

    def _run(
        self, stage: Stage, questions: Questions
    ) -> tuple[list[PlacedForecasts], list[FinalStates]]:
        """Filter a batch of tracks, and answer the questions put to the origins that it serves."""
        answers: list[PlacedForecasts] = []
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
        is_regular = np.logical_and.reduceat(gaps == 1, edges[:-1]).tolist()

        candidates = self.filter.candidates
        state = self.filter.start(coordinates, steps.seen.values[: edges[1]])
        held: list[FilterState] = []
        done = 0
        for age, (start, stop) in enumerate(pairwise(edges)):
            if stop - start < len(state.mean):
                state = state[: stop - start]
            evolution = candidates.one_step
            if not is_regular[age]:
                evolution = candidates.evolution(gaps[start:stop])
            state = self.filter.update(state, steps.take(slice(start, stop)), evolution, age + 1)
            held.append(state)
            if (stop - done) * self._numbers_per_state >= CELLS or stop == len(order):
                picks = order[done:stop]
                states = FilterState.joined(held, [], np.concatenate) if len(held) > 1 else state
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

    def _answer(
        self, stage: Stage, origins: Origins, questions: Questions
    ) -> Iterator[PlacedForecasts]:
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
            found, explodes = step_by_step(
                predict, self.filter.scales, targets, lags, slots, horizons
            )
            # Early fits to a few rows often explode, and that is no news in a backtest.
            if targets is not self.cells and explodes.any():
                _warn_of_explosion(int(horizons[explodes].min()), self.family)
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
        if not self.family.is_least_squares:
            # Among zeros, a trend is mostly the luck of a few events, and a link would compound it.
            passed = z - coordinates.of(self._x[cells, None])
            z -= (1 - origins.state.overall_share**2) * coordinates.is_trend[:, None] * passed
        horizons = rows.roles["steps"].reshape(shape) - self.cells.steps[cells, None]
        parts, is_unknown = self.filter.forecast(origins.state, z, coordinates.drift, horizons)

        weights = self.family.as_glm(rows, np.zeros(len(rows)))[0].weighted(np.ones(len(rows)))
        weights = np.where(weights > 0, weights, 1.0).reshape(shape)
        sparsity = self._sparsity[cells, None]
        resolution = sparsity.resolution
        offsets = self._offsets(stage, rows, np.repeat(resolution, shape[1])).reshape(shape)
        centre, variance, skewed = self.filter.scales.mix(parts, offsets, weights, resolution)
        variance += origins.within[:, None] * self.family.variance(centre) / weights
        if not self.family.discrete and sparsity.lump.any():
            variance = np.maximum(variance, sparsity.least_variance(centre))
        spread = np.maximum(np.sqrt(variance), least_spread(centre))
        spread[is_unknown | ~self._has_units[cells, None]] = np.nan
        centre[~self._has_units[cells]] = 0.0
        freedom = origins.state.freedom.repeat(shape[1])
        return Forecasts(centre.ravel(), spread.ravel(), freedom, skewed.repeat(shape[1]))


# --------------------------------------------------------------------------------------------------
# What each track was found to do: the features of the candidates that have the most weight.

# A slower drift than this is not worth a word.
_NOTABLE_DRIFT = 0.01
# The root must have this much of the weight, since each scale starts with half.
_CLEARLY = 0.8


class Dynamics(NamedTuple):
    """For each track, the name of its disturbance, and what it has and does."""

    disturbances: Floats
    has_trend: Mask
    keeps_trend: Mask
    has_effects: Mask
    drifts: Mask
    on_root: Mask


def dynamics_of(forecaster: Forecaster, final_states: list[FinalStates]) -> Dynamics:
    candidates = forecaster.filter.candidates
    coordinates = forecaster.coordinates
    by_candidate = np.zeros((len(coordinates.drift), len(candidates)))
    on_root = np.zeros(len(by_candidate))
    for final in final_states:
        weights = forecaster.filter.weights(final.origins.state)
        tracks = forecaster.cells.track_numbers[final.origins.cells]
        by_candidate[tracks] = weights.sum(axis=1)
        on_root[tracks] = weights[:, 1:].sum(axis=(1, 2))
    names = np.unique(candidates.names)
    return Dynamics(
        disturbances=names[(by_candidate @ (candidates.names[:, None] == names)).argmax(axis=1)],
        has_trend=coordinates.is_trend.sum(axis=1) > 0,
        keeps_trend=by_candidate @ candidates.has_trend > 0.5,
        has_effects=coordinates.drift.sum(axis=1) > 0,
        drifts=by_candidate @ (candidates.drift > _NOTABLE_DRIFT) > 0.5,
        on_root=on_root > _CLEARLY,
    )
