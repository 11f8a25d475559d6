"""The chance that a response falls in its interval, if the reference is right."""

import numpy as np

from conformal_stats.arrays import Floats, row_products
from conformal_stats.core.atoms.pool import rank_among
from conformal_stats.core.distribution.numbers import Bounds
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import LocationScale, ScoreMap
from conformal_stats.core.screening import SIZE
from conformal_stats.homeostasis.spread import Regressors, model_spread
from conformal_stats.prediction.intervals import label_members

# A working law has a spread of its own. Plain residuals get one on weaker evidence.
_SIZE_FOR_RESIDUALS = 0.05


def chances_of_intervals(
    errors: Floats,
    *,
    old: Regressors,
    new: Regressors,
    score_map: ScoreMap,
    bounds: Bounds,
    support: Support,
) -> Floats:
    """The share of the `errors`, rescaled for each new row, that would land in its interval."""
    size = _SIZE_FOR_RESIDUALS if isinstance(score_map, LocationScale) else SIZE
    spread_at = model_spread(errors, old, size)
    noise = np.sort(errors / spread_at(old))
    spread = spread_at(new)
    # Noise that would leave the support lands on its edge, and a count owns half a unit each way.
    has_floor = bounds.lower > support.lowest
    has_ceiling = bounds.upper < support.highest
    lower = np.where(has_floor, bounds.lower, score_map.fit)
    upper = np.where(has_ceiling, bounds.upper, score_map.fit)
    if support.discrete:
        lower = lower - 0.5
        upper = upper + 0.5
    else:
        upper = np.nextafter(upper, np.inf)
    lowest_score = np.where(has_floor, score_map.threshold(lower), -np.inf)
    highest_score = np.where(has_ceiling, score_map.threshold(upper), np.inf)
    under = rank_among(noise, lowest_score / spread)
    through = rank_among(noise, highest_score / spread, inclusive=True)
    return (through - under) / len(noise)


def chances_of_sets(probabilities: Floats, bounds: Bounds) -> Floats:
    """The total probability of the labels in each row's set."""
    members = label_members(bounds, probabilities.shape[1])
    return row_products(probabilities, members)
