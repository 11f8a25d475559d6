"""What each track was found to do: the features of the kinds that have the most weight."""

from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.sequential.forecaster import Forecaster

# A slower drift than this is not worth a word.
_NOTABLE_DRIFT = 0.01
# The root must have this much of the weight, since each scale starts with half.
_CLEARLY = 0.8


class Habits(NamedTuple):
    """For each track, the name of its disturbance, and what it has and does."""

    disturbances: Floats
    has_trend: Mask
    keeps_trend: Mask
    has_effects: Mask
    drifts: Mask
    on_root: Mask


def habits_of(forecaster: Forecaster) -> Habits:
    kinds = forecaster.filter.kinds
    coordinates = forecaster.coordinates
    by_kind = np.zeros((len(coordinates.drift), len(kinds)))
    on_root = np.zeros(len(by_kind))
    for ending in forecaster.endings:
        weights = forecaster.filter.weights(ending.origins.state)
        tracks = forecaster.cells.track_numbers[ending.origins.cells]
        by_kind[tracks] = weights.sum(axis=1)
        on_root[tracks] = weights[:, 1:].sum(axis=(1, 2))
    names = np.unique(kinds.names)
    return Habits(
        disturbances=names[(by_kind @ (kinds.names[:, None] == names)).argmax(axis=1)],
        has_trend=coordinates.is_trend.sum(axis=1) > 0,
        keeps_trend=by_kind @ kinds.has_trend > 0.5,
        has_effects=coordinates.drift.sum(axis=1) > 0,
        drifts=by_kind @ (kinds.drift > _NOTABLE_DRIFT) > 0.5,
        on_root=on_root > _CLEARLY,
    )
