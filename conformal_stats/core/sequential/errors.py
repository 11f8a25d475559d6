"""Origins, and the record of the forecasts made from them at one horizon."""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Ints

# With fewer pairs than this, nothing is carried over.
FEWEST_PAIRS = 10


def _ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """List the members of some ranges: the number of the range of each, and the member itself."""
    lengths = stops - starts
    numbers = np.repeat(np.arange(len(starts)), lengths)
    offsets = starts - (np.cumsum(lengths) - lengths)
    return numbers, np.arange(len(numbers)) + offsets[numbers]


@dataclass(frozen=True, eq=False)
class Origins:
    """The times from which forecasts are made, among rows that are in order of time.

    `row_steps` is the time of each row, and `steps` that of each origin. `sizes` counts the rows
    up to each origin. The last time is always an origin.
    """

    row_steps: Floats
    steps: Floats
    sizes: Ints

    @classmethod
    def among(cls, row_steps: Floats, fewest_rows: int) -> "Origins":
        """The times that have at least `fewest_rows` up to them."""
        sizes = np.append(np.flatnonzero(np.diff(row_steps)) + 1, len(row_steps))
        sizes = sizes[sizes >= min(fewest_rows, len(row_steps))]
        return cls(row_steps, row_steps[sizes - 1], sizes)

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def starts(self) -> Ints:
        """Count the rows before each origin."""
        return self.row_steps.searchsorted(self.steps)

    def pairs(self, horizon: int) -> tuple[Ints, Ints]:
        """Pair each origin with each row `horizon` steps later. Both are in order of time."""
        targets = self.steps + horizon
        starts = self.row_steps.searchsorted(targets)
        return _ranges(starts, self.row_steps.searchsorted(targets, side="right"))

    def latest(self, steps: Floats) -> Ints:
        """The last origin at or before each time, or −1 where there is none."""
        return self.steps.searchsorted(steps, side="right") - 1


@dataclass(frozen=True, eq=False)
class TrackRecord:
    """The past forecasts at one horizon, in order of time.

    Forecast i was made at origin `origins[i]` for row `rows[i]`, when the first `known[i]` scores
    had come in. It carried `carried[i]` over from the origin's own error, and `scores[i]` is the
    error that was left. `carried_now` is what a forecast from the last origin carries over.
    """

    horizon: int
    origins: Ints
    rows: Ints
    known: Ints
    carried: Floats
    scores: Floats
    carried_now: float

    def __len__(self) -> int:
        return len(self.scores)


def carry_over(origins: Origins, horizon: int, own_errors: Floats, errors: Floats) -> TrackRecord:
    """Take from each error the part that the error at its origin foretold.

    `own_errors` has one value for each origin, and `errors` one for each pair at this horizon.
    """
    made_at, rows = origins.pairs(horizon)
    known = rows.searchsorted(origins.sizes)
    own = own_errors[made_at]
    products = np.append(0.0, np.cumsum(own * errors))[known]
    squares = np.append(0.0, np.cumsum(own * own))[known]
    slopes = np.zeros(len(origins))
    np.divide(products, squares, out=slopes, where=(known >= FEWEST_PAIRS) & (squares > 0))
    carried = np.clip(slopes, 0, 1) * own_errors
    return TrackRecord(
        horizon=horizon,
        origins=made_at,
        rows=rows,
        known=known[made_at],
        carried=carried[made_at],
        scores=errors - carried[made_at],
        carried_now=float(carried[-1]),
    )
