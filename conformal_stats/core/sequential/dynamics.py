"""What each track was found to do: the features of the candidates that have the most weight."""

from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.sequential.forecaster import FinalStates, Forecaster

# A slower drift than this is not worth a word.
_NOTABLE_DRIFT = 0.01
# The root must have this much of the weight, since each scale starts with half.
_CLEARLY = 0.8


class Dynamics(NamedTuple):
    """For each track, the name of its disturbance, and what it has and does."""

    disturbances: Floats
    has_trend: Mask
    keeps_trend: Mask
    has_effects: Mask
    drifts: Mask
    on_root: Mask


def dynamics_of(forecaster: Forecaster, final_states: list[FinalStates]) -> Dynamics:
    candidates = forecaster.filter.candidates
    coordinates = forecaster.coordinates
    by_candidate = np.zeros((len(coordinates.drift), len(candidates)))
    on_root = np.zeros(len(by_candidate))
    for final in final_states:
        weights = forecaster.filter.weights(final.origins.state)
        tracks = forecaster.cells.track_numbers[final.origins.cells]
        by_candidate[tracks] = weights.sum(axis=1)
        on_root[tracks] = weights[:, 1:].sum(axis=(1, 2))
    names = np.unique(candidates.names)
    return Dynamics(
        disturbances=names[(by_candidate @ (candidates.names[:, None] == names)).argmax(axis=1)],
        has_trend=coordinates.is_trend.sum(axis=1) > 0,
        keeps_trend=by_candidate @ candidates.has_trend > 0.5,
        has_effects=coordinates.drift.sum(axis=1) > 0,
        drifts=by_candidate @ (candidates.drift > _NOTABLE_DRIFT) > 0.5,
        on_root=on_root > _CLEARLY,
    )
