"""`scale` in a series: how the errors one step ahead spread along some columns."""

import math

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.blocks import members
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.residual.model import spread_rows
from conformal_stats.core.scores.residual.spread import fit_spread
from conformal_stats.core.sequential.laws import Forecasts
from conformal_stats.core.sequential.stages import refit_times

_FEWEST_ROWS = 20
_ROWS_PER_COLUMN = 5
# The mean absolute value of a standard normal variable.
_USUAL_SIZE = math.sqrt(2 / math.pi)
# An error counts as at most this many spreads.
_LARGEST_ERROR = 6.0


def _columns_of(rows: Rows) -> Rows:
    """The design of the `scale` formula or, for "auto", the model's own."""
    return spread_rows(rows) if "spread_x" in rows.roles else Rows(rows.x)


class Spreads:
    """Factors for the spread of forecasts, learned again as `errors`, in spreads, come in."""

    def __init__(self, rows: Rows, errors: Floats) -> None:
        due = rows.roles["times"]
        columns = _columns_of(rows)
        times, counts = np.unique(due, return_counts=True)
        fewest = _FEWEST_ROWS + _ROWS_PER_COLUMN * columns.width
        self._times = times[
            list(refit_times(counts.cumsum(), fewest)) if len(due) >= fewest else []
        ]
        errors = np.clip(errors, -_LARGEST_ERROR, _LARGEST_ERROR)
        self._spreads = [
            fit_spread(columns.take(due <= time), errors[due <= time], shrink=True)
            for time in self._times
        ]

    def scaled(self, forecasts: Forecasts, rows: Rows, made: Floats) -> Forecasts:
        """Multiply each spread by its row's factor, as known when the forecast was `made`."""
        columns = _columns_of(rows)
        factors = np.ones(len(rows))
        for known, some in members(self._times.searchsorted(made, side="right")):
            if known:
                factors[some] = self._spreads[known - 1].at(columns.take(some)) / _USUAL_SIZE
        return forecasts.with_spread(forecasts.spread * factors)
