"""Lags of the response, for which a forecast stands in where the response is not yet known."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.cells import TimeCells, place_of
from conformal_stats.core.sequential.laws import Forecasts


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
    targets: TimeCells,
    lags: Lags,
    slots: Ints,
    horizons: Ints,
) -> Forecasts:
    """Forecast a line of consecutive rows from each origin, each from the forecasts before it.

    Errors are taken to be sums of independent shocks, with weights ψ. Those of the filter's own
    error follow from its growing variance, and each stand-in adds its own, times its coefficient.
    """
    origins = np.arange(len(slots))
    found = Forecasts.empty(slots.shape)
    own_variance = np.zeros(len(slots))
    total_variance = np.zeros(len(slots))
    psi = np.zeros(slots.shape)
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
        own_variance += shock**2
        total_variance += psi[:, place] ** 2
        spread = own.spread * np.sqrt(total_variance / own_variance)
        spread[(is_unknown & is_missing).any(axis=1)] = np.nan
        found.put((origins, place), own.with_spread(spread))
    return found
