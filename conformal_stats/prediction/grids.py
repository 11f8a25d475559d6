"""Values of the response at which to read a distribution."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.errors import ConformalError
from conformal_stats.reading.cases import Cases

POINTS = 201
MOST_CELLS = 10**8
_COLUMNS_OF_A_CURVE = 6


def check_size(rows: int, points: float) -> None:
    """Refuse a table of curves that would be too large."""
    if rows * points * _COLUMNS_OF_A_CURVE > MOST_CELLS:
        raise ConformalError(
            f"A curve of {rows:,} rows at {points:,.0f} values would have more than "
            f"{MOST_CELLS:,} cells. Take fewer rows, as with dist[:100], or a shorter grid `y`."
        )


def shared(rows: int, grid: Floats) -> tuple[Ints, Floats]:
    """The same grid for each row, as positions and values."""
    check_size(rows, len(grid))
    return np.repeat(np.arange(rows), len(grid)), np.tile(grid, rows)


def spanning(
    distribution: Distribution, cases: Cases, points: int = POINTS, holding: Sequence[float] = ()
) -> tuple[Ints, Floats]:
    """A grid for each row, as positions among all rows and values. Counts get whole numbers."""
    rows = len(cases.index)
    check_size(rows, 1 if distribution.support.discrete else points)
    low, high = map(cases.expand, _bulk(distribution, holding))
    step = (high - low) / (points - 1)
    counts = np.full(rows, points)
    if distribution.support.discrete:
        low = np.floor(low)
        step = np.maximum(np.ceil(step), 1)
        counts = np.nan_to_num(np.ceil((np.ceil(high) - low) / step)).astype(np.intp) + 1
    counts[~cases.complete] = 1
    check_size(rows, counts.sum() / max(rows, 1))
    positions = np.repeat(np.arange(rows), counts)
    starts = counts.cumsum() - counts
    steps_taken = np.arange(len(positions)) - starts[positions]
    return positions, low[positions] + step[positions] * steps_taken


def _bulk(distribution: Distribution, holding: Sequence[float]) -> tuple[Floats, Floats]:
    """A range that holds 99% of each distribution and some further values, with room to spare."""
    support = distribution.support
    centre = distribution.atoms.centre
    low = distribution.quantile(Fraction(1, 200))
    high = distribution.quantile(Fraction(199, 200))
    low = np.where(np.isnan(low), centre, low)
    high = np.where(np.isnan(high), centre, high)
    for value in filter(np.isfinite, holding):
        low = np.minimum(low, value)
        high = np.maximum(high, value)
    is_a_point = high - low <= 100 * support.tolerance(high, centre)
    room = np.where(is_a_point, 0.5, 0.08 * (high - low))
    return support.clip(low - room), support.clip(high + room)
