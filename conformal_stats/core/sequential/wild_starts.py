"""Wild values among a track's first rows.

The filter must take those rows on trust, since it finds its coefficients from them, and it would
then see every later row of their season as wild. So once there are enough rows to outvote them, a
track that began with one starts again, with a robust fit in its place.
"""

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.families.family import Family
from conformal_stats.core.sequential.cells import TimeCells
from conformal_stats.core.sequential.coordinates import Coordinates
from conformal_stats.core.sequential.scales import Observations
from conformal_stats.core.sequential.stages import Stage

# A track is looked at again when it has this many rows for each that it took on trust.
_ROWS_TO_OUTVOTE = 3
# Beside those that find the coefficients, this many rows come before the variance is known.
_MORE_ON_TRUST = 2
# A wild value lies this many typical residuals out.
_LARGEST_RESIDUAL = 10.0
_REWEIGHTINGS = 12


def whole_tracks(
    cells: TimeCells, x: Floats, coordinates: Coordinates, seen: Observations, family: Family
) -> list[Stage]:
    """The stages of a model that needs no refits: each whole track, but for any new starts."""
    first, stop = cells.track_edges[:-1], cells.track_edges[1:]
    again = first + _ROWS_TO_OUTVOTE * (1 + x.shape[1] + _MORE_ON_TRUST)
    repairs: dict[int, float] = {}
    starts_again = np.zeros(len(first), dtype=bool)
    for track in np.flatnonzero(again <= stop):
        start = slice(first[track], again[track])
        z = coordinates[[track]].of(x[None, start])[0]
        wild, fitted = _wild_at_start(z, seen.values[start, 0, 0])
        wild += first[track]
        repairs |= zip(wild.tolist(), family.mean(fitted + seen.offset[wild, 0, 0]), strict=True)
        starts_again[track] = len(wild) > 0
    return [
        Stage(first, first, np.where(starts_again, again - 1, stop)),
        Stage(first, again - 1, stop, repairs=repairs).part(np.flatnonzero(starts_again)),
    ]


def _wild_at_start(z: Floats, values: Floats) -> tuple[Ints, Floats]:
    """Find the wild values that the filter took on trust, and what a robust fit gives for them."""
    trusted = len(values) // _ROWS_TO_OUTVOTE
    # Most series show at a glance that they have none.
    deviations = np.abs(values - np.median(values))
    if deviations[:trusted].max() <= 2 * deviations[trusted:].max():
        return np.arange(0), np.zeros(0)
    # Least squares, in which a row counts less the farther it is from the last fit.
    weights = np.ones(len(values))
    for _ in range(_REWEIGHTINGS):
        fitted = z @ np.linalg.lstsq(z * weights[:, None], values * weights, rcond=None)[0]
        sizes = np.abs(values - fitted)
        # The fit can pass through a third of the rows, so this is the median of the others.
        typical = np.quantile(sizes, 2 / 3) + 1e-12 * deviations.max()
        weights = 1 / np.maximum(sizes, typical)
    wild = np.flatnonzero(sizes[:trusted] > _LARGEST_RESIDUAL * typical)
    return wild, fitted[wild]
