"""Rows in order of track and time.

A track is a run of rows with a level of its own: a series, or a unit within one. A cell is a
track's rows at one time, which are usually one. A forecast is made from a cell, its origin.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.rows import Rows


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

    def means(self, values: Floats) -> Floats:
        """The mean of each cell's values."""
        return np.add.reduceat(values, self.starts) / np.diff(self.edges)
