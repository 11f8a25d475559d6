"""Values of the response at which to read a distribution."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.forecast import Forecast
from conformal_stats.errors import ConformalError
from conformal_stats.model.cases import Cases

POINTS = 201
_COLUMNS, _MOST_CELLS = 6, 10**8


def check_size(rows: int, points: float) -> None:
    if rows * points * _COLUMNS > _MOST_CELLS:
        raise ConformalError(
            f"A curve of {rows:,} rows at {points:,.0f} values would have more than "
            f"{_MOST_CELLS:,} cells. Take fewer rows, as with dist[:100], or a shorter grid `y`."
        )


def spanning(
    forecast: Forecast, cases: Cases, points: int = POINTS, holding: Sequence[float] = ()
) -> tuple[Ints, Floats]:
    """A grid for each row, as positions among all rows and values. Counts get whole numbers."""
    support, centre = forecast.support, forecast.atoms.centre
    low, high = (forecast.quantile(Fraction(k, 200)) for k in (1, 199))
    low, high = np.where(np.isnan(low), centre, low), np.where(np.isnan(high), centre, high)
    for value in filter(np.isfinite, holding):
        low, high = np.minimum(low, value), np.maximum(high, value)
    flat = high - low <= 100 * support.tolerance(high, centre)
    room = np.where(flat, 0.5, 0.08 * (high - low))
    low, high = cases.expand(support.clip(low - room)), cases.expand(support.clip(high + room))
    step, counts = (high - low) / (points - 1), np.full(len(low), points)
    if support.discrete:
        low, high = np.floor(low), np.ceil(high)
        step = np.maximum(np.ceil(step), 1)
        counts = np.nan_to_num(np.ceil((high - low) / step)).astype(np.intp) + 1
    counts[~cases.complete] = 1
    check_size(len(counts), counts.sum() / max(len(counts), 1))
    positions = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(positions)) - (counts.cumsum() - counts)[positions]
    return positions, low[positions] + step[positions] * within
