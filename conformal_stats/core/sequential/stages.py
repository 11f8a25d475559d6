"""Which coefficients the filter follows, and the refits that supply all the others.

A track's filter follows its `own` columns. A learner, a penalty, or coefficients that several rows
of a time share are fitted again as the rows grow, and enter the filter as an offset. Each such fit
is a stage, and serves the origins until the next.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.glm.fit import fit_linear
from conformal_stats.core.penalties import Smooth
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.cells import TimeCells, place_of
from conformal_stats.errors import held_warnings
from conformal_stats.matrices import as_array, columns_at, each_column

# The filter follows no more columns than this.
_MOST_OWN = 300
# A series is fitted again when its rows have grown by this factor, from this many rows.
_GROWTH = 1.2
_FEWEST_ROWS = 20
# A flexible fit is too close to its own rows for the filter to learn from them. It leaves out the
# latest times: this share of them, up to a limit.
_SHARE_HELD_BACK = 1 / 3
_MOST_HELD_BACK = 60
# The filter forgets, so a stage starts at most this many times before its first origin.
_MOST_REPEATED = 500


@dataclass(frozen=True, eq=False)
class Stage:
    """For some tracks, the cells from `first` to `stop`, which are origins from `serves` on.

    `mean` gives the means, with their offsets, that a refit predicts for any rows.
    """

    first: Ints
    serves: Ints
    stop: Ints
    mean: Callable[[Rows], Floats] | None = None
    # The refit, under the key by which it is stored.
    fits: tuple[tuple[int, Fit], ...] = ()
    # Means that take the place of wild ones, by cell.
    repairs: Mapping[int, float] = field(default_factory=dict)

    def part(self, picks: Ints) -> "Stage":
        first, serves, stop = self.first[picks], self.serves[picks], self.stop[picks]
        return Stage(first, serves, stop, self.mean, repairs=self.repairs)


@dataclass(frozen=True, eq=False)
class ColumnSplit:
    """The columns that are a track's `own`, and those that are `shared`, and so refitted."""

    own: Ints
    shared: Ints
    has_units: bool
    needs_refits: bool

    @classmethod
    def of(cls, cells: TimeCells, learner: Learner) -> "ColumnSplit":
        rows = cells.rows
        has_units = len(np.unique(rows.roles["series"])) < len(cells.track_edges) - 1
        same_track = np.diff(rows.roles["tracks"]) == 0
        same_cell = np.diff(cells.row_places) == 0
        varies = np.zeros(rows.width, dtype=bool)
        is_shared = np.full(rows.width, has_units or learner.is_regularised)
        for place, column in enumerate(each_column(rows.matrix)):
            changes = np.diff(column) != 0
            # What never changes within a track is part of its level.
            varies[place] = (changes & same_track).any()
            is_shared[place] |= (changes & same_cell).any()
        for penalty in learner.request.penalties:
            if isinstance(penalty, Smooth):
                is_shared[penalty.columns] = True
        if np.count_nonzero(varies & ~is_shared) > _MOST_OWN:
            is_shared[:] = True
        shared = np.flatnonzero(varies & is_shared)
        needs_refits = bool(len(shared) or learner.request.groupings)
        return cls(np.flatnonzero(varies & ~is_shared), shared, has_units, needs_refits)


def refitted_stages(
    cells: TimeCells, y: Floats, learner: Learner, split: ColumnSplit, tracks: Ints
) -> list[Stage]:
    """The stages of the series that has these tracks, which are numbered as in `track_edges`."""
    firsts = cells.track_edges[tracks]
    in_cells = slice(firsts[0], cells.track_edges[tracks[-1] + 1])
    in_series = slice(cells.edges[in_cells.start], cells.edges[in_cells.stop])
    row_times = cells.rows.roles["times"][in_series]
    times, counts = np.unique(row_times, return_counts=True)
    places = place_of(cells.tracks[in_cells], cells.times[in_cells])
    times = np.append(times, times[-1] + 1)

    def cells_before(time: int) -> Ints:
        return firsts[0] + places.searchsorted(place_of(cells.tracks[firsts], times[time]))

    stages = []
    sizes = counts.cumsum()
    ample = _FEWEST_ROWS + 2 * (len(split.own) + len(split.shared))
    starts = list(refit_times(sizes, _FEWEST_ROWS if learner.is_regularised else ample))
    for start, end in zip(starts, [*starts[1:], len(counts)], strict=True):
        seen = start + 1
        first = max(start - _MOST_REPEATED, 0)
        if learner.request.has("learner") or (learner.is_regularised and sizes[start] < ample):
            seen -= min(int(_SHARE_HELD_BACK * seen), _MOST_HELD_BACK)
            first = min(seen, start)
        past = np.flatnonzero(row_times < times[seen])
        past = in_series.start + past[np.argsort(row_times[past], kind="stable")]
        stage = Stage(cells_before(first), cells_before(start), cells_before(end))
        # A track whose last cell is older keeps its level under the newest coefficients.
        is_served = stage.serves < stage.stop
        if end == len(counts):
            is_served |= stage.first < stage.stop
        stage = stage.part(np.flatnonzero(is_served))
        # The fit to all rows has already said all there is to say.
        with held_warnings():
            stages.append(_with_refit(stage, cells, y, learner, split, past, in_series.start))
    return stages


def refit_times(sizes: Ints, fewest: int) -> Iterator[int]:
    """The times, by number, at which to refit. The last is always one."""
    last = len(sizes) - 1
    time = max(int(sizes.searchsorted(fewest)), 2)
    while time < last:
        yield time
        time = max(int(sizes.searchsorted(_GROWTH * sizes[time])), time + 1)
    yield last


def _with_refit(
    stage: Stage,
    cells: TimeCells,
    y: Floats,
    learner: Learner,
    split: ColumnSplit,
    past: Ints,
    before: int,
) -> Stage:
    is_plain = not (learner.is_regularised or learner.request.penalties)
    if is_plain and split.has_units and learner.family.is_least_squares:
        slopes = _slopes_of_changes(cells, y, np.sort(past), split.shared, learner)
        return replace(stage, mean=partial(_linear_mean, split.shared, slopes))
    key = before + len(past)
    fit = learner.fit(cells.rows.take(past), y[past], key)
    held = cells.rows.matrix[past[-1:]][0, split.own]
    return replace(stage, mean=partial(_mean_at, fit, split.own, held), fits=((key, fit),))


def _slopes_of_changes(
    cells: TimeCells, y: Floats, past: Ints, columns: Ints, learner: Learner
) -> Floats:
    """Regress the units' changes on those of the columns, so that no level matters.

    A unit counts by the inverse of its mean squared change.
    """
    rows = cells.rows.take(past)
    tracks = rows.roles["tracks"]
    is_change: Mask = np.diff(tracks) == 0
    slopes = np.zeros(len(columns))
    if not is_change.any():
        return slopes
    changes = np.diff(y[past] - rows.plus_offset(np.zeros(len(past))))[is_change]
    x = np.diff(as_array(columns_at(rows.matrix, columns)), axis=0)[is_change]
    gaps = np.maximum(np.diff(rows.roles["steps"])[is_change], 1)
    _, units = np.unique(tracks[1:][is_change], return_inverse=True)
    sizes = np.bincount(units, changes**2 / gaps) / np.bincount(units)
    # A unit that has not yet moved must not outweigh all others.
    sizes += 0.1 * np.median(sizes) or sizes.mean() or 1.0
    weights = sizes.mean() / (sizes[units] * gaps)
    found = fit_linear(Rows(x, weights=weights), changes, learner.family).coefficients
    slopes[found.columns] = found.values
    return slopes


def _linear_mean(columns: Ints, slopes: Floats, rows: Rows) -> Floats:
    return rows.plus_offset(columns_at(rows.matrix, columns) @ slopes)


def _mean_at(fit: Fit, own: Ints, held: Floats, rows: Rows) -> Floats:
    """A fit's means with the filter's own columns `held` fixed."""
    if len(own):
        x = rows.x.copy()
        x[:, own] = held
        rows = replace(rows, matrix=x)
    return fit.mean(rows)
