"""What the filter is given: cells in order of time, their observations, and what it follows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.glm import fit_linear
from conformal_stats.core.request import Smooth
from conformal_stats.core.rows import Rows
from conformal_stats.errors import held_warnings
from conformal_stats.forecasting.filter import Coordinates
from conformal_stats.forecasting.scales import ROUNDING, Observations, Scales, Sparsity
from conformal_stats.matrices import as_array, columns_at, each_column

# --------------------------------------------------------------------------------------------------
# Rows in order of track and time.
#
# A track is a run of rows with a level of its own: a series, or a unit within one. A cell is a
# track's rows at one time, which are usually one. A forecast is made from a cell, its origin.


def ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """List the members of some ranges: the number of the range of each, and the member itself."""
    lengths = stops - starts
    numbers = np.repeat(np.arange(len(starts)), lengths)
    offsets = starts - (np.cumsum(lengths) - lengths)
    return numbers, np.arange(len(numbers)) + offsets[numbers]


def place_of(tracks: Ints, times: Floats) -> Floats:
    """Keys that sort by track and then by time, as complex numbers do."""
    return tracks + 1j * times


@dataclass(frozen=True, eq=False)
class TimeCells:
    """Some `rows`, which `order` has sorted. Their roles hold tracks, series, times and steps."""

    order: Ints
    rows: Rows

    @classmethod
    def sort(cls, rows: Rows, y: Floats | None = None) -> "TimeCells":
        """Sort rows. Those of a cell go by their values, so that their order has no effect."""
        keys = (rows.roles["steps"], rows.roles["tracks"])
        cells = cls._in_order(rows, np.lexsort(keys))
        if y is None or len(cells) == len(rows):
            return cells
        return cls._in_order(rows, np.lexsort((y, *rows.predictors.T, *keys)))

    @classmethod
    def _in_order(cls, rows: Rows, order: Ints) -> "TimeCells":
        return cls(order, rows.take(order))

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def row_places(self) -> Floats:
        return place_of(self.rows.roles["tracks"], self.rows.roles["steps"])

    @cached_property
    def edges(self) -> Ints:
        """The first row of each cell, and last the number of rows."""
        return np.append(np.flatnonzero(np.diff(self.row_places, prepend=-1)), len(self.rows))

    @property
    def starts(self) -> Ints:
        return self.edges[:-1]

    @property
    def stops(self) -> Ints:
        return self.edges[1:]

    @cached_property
    def tracks(self) -> Ints:
        return self.rows.roles["tracks"][self.starts]

    @cached_property
    def steps(self) -> Ints:
        return self.rows.roles["steps"][self.starts]

    @cached_property
    def times(self) -> Floats:
        """The time of each cell on a clock that all tracks share, which `steps` need not be."""
        return self.rows.roles["times"][self.starts]

    @cached_property
    def track_edges(self) -> Ints:
        """The first cell of each track that has any, and last the number of cells."""
        return np.append(np.flatnonzero(np.diff(self.tracks, prepend=-1)), len(self))

    @cached_property
    def track_numbers(self) -> Ints:
        """The place of each cell's track among those that have cells."""
        return np.repeat(np.arange(len(self.track_edges) - 1), np.diff(self.track_edges))

    def rows_before(self, tracks: Ints, steps: Floats) -> Ints:
        """Count the rows that come before each track's step."""
        return self.row_places.searchsorted(place_of(tracks, steps))

    def last_of(self, tracks: Ints) -> Ints:
        """The last cell of each of some tracks."""
        return self.tracks.searchsorted(tracks, side="right") - 1

    def following(self, count: int) -> Ints:
        """For each origin, where the rows of its track's next `count` cells stop."""
        track_stops = self.track_edges[1:][self.track_numbers]
        return self.edges[np.minimum(np.arange(len(self)) + 1 + count, track_stops)]

    def reached(self, horizon: int) -> tuple[Ints, Ints]:
        """Pair each row with the last origin that is at least `horizon` steps before it."""
        first = self.rows_before(self.tracks, self.steps + horizon)
        stop = np.append(first[1:], 0)
        last_cells = self.track_edges[1:] - 1
        stop[last_cells] = first[last_cells]
        return ranges(first, stop)

    @cached_property
    def ages(self) -> Ints:
        """How many cells of its track come before each."""
        return np.arange(len(self)) - self.track_edges[self.track_numbers]

    def running_sums(self, values: Floats) -> Floats:
        """The sum of the cells' values so far in each track."""
        return np.concatenate([*map(np.cumsum, np.split(values, self.track_edges[1:-1]))])

    def means(self, values: Floats) -> Floats:
        """The mean of each cell's values."""
        return np.add.reduceat(values, self.starts) / np.diff(self.edges)


# --------------------------------------------------------------------------------------------------
# Which coefficients the filter follows, and the refits that supply all the others.
#
# A track's filter follows its `own` columns. A learner, a penalty, or coefficients that several
# rows of a time share are fitted again as the rows grow, and enter the filter as an offset. Each
# such fit is a stage, and serves the origins until the next.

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


# --------------------------------------------------------------------------------------------------
# From the rows of each cell to the one observation that the filter takes.


# The recent share of events is that among this many times.
_RECENT = 30
# An unbroken run of events brings that share halfway to 1 when it is this much longer than one.
_TELLING_RUN = 3


def sparsity_of(cells: TimeCells, y: Floats, family: Family) -> Sparsity:
    """How rare events had been by each cell. Out of trials, the events may be the failures."""
    means = cells.means(family.as_glm(cells.rows, y)[1])
    if family.is_least_squares:
        return _sparsity(cells, np.abs(means), np.zeros(len(cells)))
    if not family.discrete:
        return _sparsity(cells, means, _latest_amounts(cells, means))
    trials = cells.rows.roles.get("trials", np.ones(len(y)))
    least = 1 / np.maximum(np.add.reduceat(trials, cells.starts), 1)
    successes = _sparsity(cells, means, least)
    if family.highest == np.inf:
        return successes
    failures = _sparsity(cells, family.highest - means, least)
    is_rarer = failures.overall_share < successes.overall_share
    return Sparsity.joined([failures, successes], [], lambda pair: np.where(is_rarer, *pair))


def _latest_amounts(cells: TimeCells, means: Floats) -> Floats:
    """Each track's latest mean above 0. The zeros before its first take their units from that."""
    places = np.arange(len(cells))
    latest = np.maximum.accumulate(np.where(means > 0, places, -1))
    following = np.minimum.accumulate(np.where(means > 0, places, places[-1])[::-1])[::-1]
    amounts = means[np.where(latest >= places - cells.ages, latest, following)]
    return np.where(amounts > 0, amounts, 1.0)


def _sparsity(cells: TimeCells, sizes: Floats, least: Floats) -> Sparsity:
    """From the size of each cell's event, or 0, and about the `least` size that one can have."""
    is_event = sizes > 0
    if is_event.all():
        return Sparsity(np.ones(len(sizes)), np.ones(len(sizes)), np.zeros(len(sizes)), least)
    places = np.arange(len(cells))
    events = cells.running_sums(is_event)
    recent = events - np.where(cells.ages >= _RECENT, np.roll(events, _RECENT), 0)
    # One more event is counted, so that no share is 0.
    share = (recent + 1) / (np.minimum(cells.ages + 1, _RECENT) + 1)
    last_zero = np.maximum.accumulate(np.where(is_event, places - cells.ages - 1, places))
    run = np.maximum(places - last_zero - 1, 0)
    share = np.maximum(share, run / (run + _TELLING_RUN))
    earlier = events - is_event
    usual = np.roll(cells.running_sums(sizes), 1) / np.maximum(earlier, 1)
    lump = np.where(earlier > 0, usual, least) * (1 - share)
    return Sparsity(share, (events + 1) / (cells.ages + 2), lump, least * share)


def observe(
    cells: TimeCells,
    chosen: Ints,
    y: Floats,
    sparsity: Sparsity,
    offsets_of: Callable[[Rows, Floats], Floats],
    scales: Scales,
    repairs: Mapping[int, float],
) -> tuple[Observations, Floats]:
    """The observations of the `chosen` cells, and the variance of each one's rows about theirs.

    That variance is in the units of Pearson's residual.
    """
    family = scales.family
    cell, positions = ranges(cells.starts[chosen], cells.stops[chosen])
    sparsity = sparsity[chosen]
    resolution = sparsity.resolution
    rows = cells.rows.take(positions)
    offsets = offsets_of(rows, resolution[cell])
    rows, y = family.as_glm(rows, y[positions])
    weights = rows.weighted(np.ones(len(y)))
    counts = np.bincount(cell)
    is_informative = np.bincount(cell, weights) > 0
    weights = np.where(is_informative[cell], weights, 1.0)
    weight = np.bincount(cell, weights) / counts

    mean, offset, within = y, offsets, np.zeros(len(chosen))
    if len(y) > len(chosen):
        shares = weights / (weight * counts)[cell]
        mean = np.bincount(cell, shares * y)
        offset = scales.linked(np.bincount(cell, shares * family.mean(offsets)), 1e-9 * resolution)
        fitted = family.mean(offsets + (scales.linked(mean, resolution) - offset)[cell])
        squares = np.bincount(cell, weights * (y - fitted) ** 2 / family.variance(fitted))
        within = np.where(counts > 1, squares / counts, 0.0)
    if repairs:
        is_wild = np.isin(chosen, list(repairs))
        mean = mean.copy()
        mean[is_wild] = [repairs[cell] for cell in chosen[is_wild]]
        resolution = np.where(is_wild, np.minimum(resolution, mean), resolution)
    sparsity = replace(sparsity, resolution=resolution)
    plain = (mean, offset, weight, counts, *sparsity.arrays(), is_informative)
    fields = [each[:, None, None] for each in plain]
    values, *logs = scales.view(*(each[:, None, None] for each in (mean, offset, resolution)))
    fields += [values, *logs, np.square(ROUNDING * values) + 1e-300]
    return Observations(*fields), within


# --------------------------------------------------------------------------------------------------
# Wild values among a track's first rows.
#
# The filter must take those rows on trust, since it finds its coefficients from them, and it would
# then see every later row of their season as wild. So once there are enough rows to outvote them, a
# track that began with one starts again, with a robust fit in its place.

# A track is last looked at when it has this many rows for each that it took on trust.
_ROWS_TO_OUTVOTE = 3
# Beside those that find the coefficients, this many rows come before the variance is known.
_MORE_ON_TRUST = 2
# A wild value lies this many times as far out as the others.
_STANDING_OUT = 2.0
# A wild value lies this many typical residuals out.
_LARGEST_RESIDUAL = 10.0
_REWEIGHTINGS = 12


def whole_tracks(
    cells: TimeCells, x: Floats, coordinates: Coordinates, seen: Observations, family: Family
) -> list[Stage]:
    """The stages of a model that needs no refits: each whole track, but for any new starts."""
    trusted = 1 + x.shape[1] + _MORE_ON_TRUST
    # For the first start of any track, the second, and so on: its cells, and their repairs.
    spans: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    repairs: dict[int, dict[int, float]] = defaultdict(dict)
    for track, (first, stop) in enumerate(pairwise(cells.track_edges.tolist())):
        early = slice(first, min(first + _ROWS_TO_OUTVOTE * trusted, stop))
        starts = _starts(Opening(coordinates, track, x[early], seen, early, family), trusted)
        origins = [first + length - 1 for length in starts]
        for number, (serves, end, (wild, fitted)) in enumerate(
            zip(origins, [*origins[1:], stop], starts.values(), strict=True)
        ):
            spans[number].append((first, serves, end))
            if len(wild):
                means = family.mean(fitted + seen.offset[first + wild, 0, 0])
                repairs[number] |= zip((first + wild).tolist(), means, strict=True)
    stages = [Stage(*np.transpose(spans[number])) for number in spans]
    return [replace(stage, repairs=repairs[number]) for number, stage in enumerate(stages)]


class Repair(NamedTuple):
    """The places of some wild values in their track, and what a robust fit gives for them."""

    wild: Ints = np.arange(0)
    fitted: Floats = np.zeros(0)


class Opening(NamedTuple):
    """The first cells of a track: their own columns `x`, and their place among those `seen`."""

    coordinates: Coordinates
    track: int
    x: Floats
    seen: Observations
    cells: slice
    family: Family

    @property
    def values(self) -> Floats:
        return self.seen.values[self.cells, 0, 0]

    def repair(self, length: int, trusted: int) -> Repair:
        """Find the wild values among the `trusted` first, by a robust fit to so many cells."""
        z = self.coordinates[[self.track]].of(self.x[None, :length])[0]
        values = self.values[:length]
        sizes = np.abs(values - np.median(values))
        least = 1e-12 * sizes.max() + 1e-100
        if not self.family.is_least_squares:
            # On a link's scale, an ordinary event among zeros lies far out.
            least += 1 - self.seen.overall_share[self.cells][length - 1].item()
        # The fit can pass through as many rows as are trusted, so this is the median of the others.
        rank = min((length + trusted) // 2, length - 2)
        # Least squares, in which a row counts less the farther it is from the last fit.
        typical = max(np.sort(sizes)[rank], least)
        for _ in range(_REWEIGHTINGS):
            weights = 1 / np.maximum(sizes, typical)
            fitted = z @ np.linalg.lstsq(z * weights[:, None], values * weights, rcond=None)[0]
            sizes = np.abs(values - fitted)
            typical = max(np.sort(sizes)[rank], least)
            # Mostly the first fit shows that nothing is near to being wild.
            if sizes[:trusted].max() < _LARGEST_RESIDUAL / 2 * typical:
                break
        wild = np.flatnonzero(sizes[:trusted] > _LARGEST_RESIDUAL * typical)
        return Repair(wild, fitted[wild])


def _starts(opening: Opening, trusted: int) -> dict[int, Repair]:
    """What is repaired among a track's first values, from each length at which that changes."""
    starts = {1: Repair()}
    values = opening.values
    last_look = _ROWS_TO_OUTVOTE * trusted
    if len(values) <= trusted:
        return starts

    # Two rows of a season cannot outvote each other. So until there are more, a value is repaired
    # only for as long as it stands out from all the seasons, on the link's scale or the mean's.
    views = [values] if opening.family.link == "Identity" else [values, opening.family.mean(values)]
    lapses = min(max(_end_of_standing_out(view, trusted) for view in views), last_look)
    for length in range(trusted + 1, lapses):
        repair = opening.repair(length, trusted)
        if len(repair.wild):
            starts[length] = repair
            if lapses <= len(values):
                starts[lapses] = Repair()
            break

    if len(values) == last_look:
        # Most series show at a glance that they have nothing to repair.
        deviations = np.abs(np.array(views) - np.sort(views)[:, [last_look // 2]])
        first, later = deviations[:, :trusted].max(axis=1), deviations[:, trusted:].max(axis=1)
        if (first > _STANDING_OUT * later).any():
            repair = opening.repair(last_look, trusted)
            if len(repair.wild):
                starts[last_look] = repair
    return starts


def _end_of_standing_out(values: Floats, trusted: int) -> int:
    """The least length at which none of the `trusted` first values stands out from all others."""
    deviations = np.abs(values - np.sort(values[:trusted])[trusted // 2])
    deviations[:trusted].sort()
    others = np.maximum.accumulate(np.delete(deviations, trusted - 1))[trusted - 2 :]
    return trusted + int(np.count_nonzero(deviations[trusted - 1] > _STANDING_OUT * others))
