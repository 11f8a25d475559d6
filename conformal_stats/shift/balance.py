"""Whether weights can make, and did make, the source look like the target."""

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.learners.odds import OddsLearner

_CLEAR_Z = 4.0
_OVERLAP_ROWS = 2000

Moments = tuple[Floats, Floats, Floats, Floats]


def moments(values: Floats, weights: Floats | None = None) -> Moments:
    """Each column's mean and standard deviation, then the standard errors of the two."""
    shares = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    mean = shares @ values
    squares = (values - mean) ** 2
    variance = shares @ squares
    spread = np.sqrt(variance)
    variance_error = np.sqrt(shares**2 @ (squares - variance) ** 2)
    # A few large weights hide their own noise, so take no less than an equal sample would show.
    floor = spread * np.sqrt(shares @ shares)
    mean_error = np.maximum(np.sqrt(shares**2 @ squares), floor)
    return mean, spread, mean_error, np.maximum(variance_error / (2 * spread + 1e-300), floor / 1.5)


def clear_gaps(ours: Moments, theirs: Moments) -> tuple[Mask, Mask]:
    """Mark columns whose weighted mean, and whose spread, miss the target's by much, and surely."""
    size = np.maximum(ours[1], theirs[1])

    def gap(moment: int) -> Mask:
        difference = np.abs(ours[moment] - theirs[moment])
        noise = np.hypot(ours[moment + 2], theirs[moment + 2])
        return (difference > 0.2 * size) & (difference > _CLEAR_Z * noise)

    return gap(0), gap(1)


def share_beyond_overlap(old: Floats, new: Floats, calibration_rows: int, tail: float) -> float:
    """The share of new rows to which weighting by a logistic ratio would give no bounds."""
    old, new = (part[:: max(len(part) // _OVERLAP_ROWS, 1)] for part in (old, new))
    labels = np.arange(len(old) + len(new)) >= len(old)
    odds = OddsLearner(np.vstack([old, new]), labels).fit(0, np.ones(len(labels), dtype=bool))
    own, total = odds(new), odds(old).mean() * calibration_rows
    return float(np.mean(own > tail * (total + own)))
