"""The coordinates in which a series' coefficients are filtered."""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.linalg.basis import ALIAS_TOLERANCE
from conformal_stats.core.maps import PerRow

# Columns that are rougher than this in all have coefficients that may drift.
_LEAST_ROUGHNESS = 0.05
# A trend is smoother than that, and turns less often than a sine that makes this many cycles.
_MOST_CYCLES = 1.9


@dataclass(frozen=True, eq=False)
class Coordinates(PerRow):
    """For each series, the map z = (x − centre) @ transform, whose first column is an intercept.

    The columns of z are uncorrelated, and so are their changes from step to step. `drift` is each
    one's share in the drift of the coefficients. Seasons and predictors are `effects`.
    """

    centre: Floats
    transform: Floats
    drift: Floats
    is_trend: Mask
    is_effect: Mask

    @classmethod
    def learn(cls, designs: list[Floats], is_lag: Mask) -> "Coordinates":
        """From each series' own columns, in order of time, of which some lag the response."""
        learned = [_learn(x, is_lag) for x in designs]
        return cls.joined(learned, [1] * len(learned), np.array)

    def of(self, x: Floats) -> Floats:
        """The z of a matrix of rows for each series."""
        z = (x - self.centre[:, None]) @ self.transform
        z[..., 0] = 1.0
        return z


def _learn(x: Floats, is_lag: Mask) -> Coordinates:
    width = x.shape[1]
    plain = np.flatnonzero(~is_lag)
    lags = np.flatnonzero(is_lag)
    centre = x.mean(axis=0)
    transform = np.zeros((width, 1 + width))
    roughness = np.zeros(1 + width)
    is_trend = np.zeros(1 + width, dtype=bool)
    is_effect = np.zeros(1 + width, dtype=bool)

    if len(plain) and len(x) > 1:
        centred = x[:, plain] - centre[plain]
        whitening, rank = _whitening(centred, centre[plain])
        changes = np.diff(centred @ whitening[:, :rank], axis=0)
        irregular = changes - changes.mean(axis=0)
        values, rotation = np.linalg.eigh(irregular.T @ irregular / (2 * len(changes)))
        whitening[:, :rank] = whitening[:, :rank] @ rotation
        cycles = len(x) * np.sqrt(np.mean((changes @ rotation) ** 2, axis=0)) / (2 * np.pi)
        shown = slice(1, 1 + rank)
        transform[plain, 1 : 1 + len(plain)] = whitening
        roughness[shown] = np.maximum(values, 0.0)
        is_trend[shown] = (values < _LEAST_ROUGHNESS) & (cycles < _MOST_CYCLES)
        is_effect[shown] = ~is_trend[shown]
    else:
        transform[plain, 1 + np.arange(len(plain))] = 1.0

    # No later response may touch an earlier forecast, so a lag is scaled by its first values.
    for place, column in enumerate(lags, start=1 + len(plain)):
        centre[column] = x[0, column]
        reach = np.maximum.accumulate(np.abs(x[:, column] - x[0, column]))[width + 1 :]
        transform[column, place] = 1 / next(iter(reach[reach > 0]), 1.0)

    total = roughness.sum()
    drift = roughness / max(total, 1.0) * (total > _LEAST_ROUGHNESS)
    return Coordinates(centre, transform, drift, is_trend, is_effect)


def _whitening(centred: Floats, centre: Floats) -> tuple[Floats, int]:
    """A matrix that whitens some columns, and their rank.

    Directions in which they never vary come last. They are kept, so that the filter knows nothing
    of a new row that leaves the span of the old ones.
    """
    spread = np.sqrt(np.mean(centred**2, axis=0))
    is_constant = spread <= 1e-14 * np.abs(centre)
    spread[is_constant] = np.abs(centre[is_constant]) + (centre[is_constant] == 0)
    triangle = np.linalg.qr(centred / (spread * np.sqrt(len(centred))), mode="r")
    _, values, directions = np.linalg.svd(triangle)
    rank = int(np.count_nonzero(values > ALIAS_TOLERANCE))
    lengths = np.ones(len(spread))
    lengths[:rank] = values[:rank]
    return directions.T / lengths / spread[:, None], rank
