"""From the rows of each cell to the one observation that the filter takes."""

from collections.abc import Callable, Mapping

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.families.family import Family
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.cells import TimeCells, ranges
from conformal_stats.core.sequential.scales import ROUNDING, Observations, Scales


def resolutions(cells: TimeCells, y: Floats, family: Family) -> Floats:
    """For each cell, about the least mean response above 0 that it could have.

    For an amount, that is the track's latest above 0, and NaN until there has been one.
    """
    if family.discrete:
        trials = cells.rows.roles.get("trials", np.ones(len(y)))
        return 1 / np.maximum(np.add.reduceat(trials, cells.starts), 1)
    if family.is_least_squares:
        return np.zeros(len(cells))
    means = cells.means(y)
    latest = np.maximum.accumulate(np.where(means > 0, np.arange(len(cells)), -1))
    return np.where(latest >= cells.track_edges[cells.track_numbers], means[latest], np.nan)


def observe(
    cells: TimeCells,
    chosen: Ints,
    y: Floats,
    resolutions: Floats,
    offsets_of: Callable[[Rows, Floats], Floats],
    scales: Scales,
    repairs: Mapping[int, float],
) -> tuple[Observations, Floats]:
    """The observations of the `chosen` cells, and the variance of each one's rows about theirs.

    That variance is in the units of Pearson's residual.
    """
    family = scales.family
    cell, positions = ranges(cells.starts[chosen], cells.stops[chosen])
    # Amounts that have all been 0 have no scale yet, and tell nothing.
    has_scale = ~np.isnan(resolutions[chosen])
    resolution = np.where(has_scale, resolutions[chosen], 1.0)
    rows = cells.rows.take(positions)
    offsets = offsets_of(rows, resolution[cell])
    rows, y = family.as_glm(rows, y[positions])
    weights = rows.weighted(np.ones(len(y)))
    counts = np.bincount(cell)
    is_informative = has_scale & (np.bincount(cell, weights) > 0)
    weights = np.where(is_informative[cell], weights, 1.0)
    weight = np.bincount(cell, weights) / counts

    mean, offset, within = y, offsets, np.zeros(len(chosen))
    if len(y) > len(chosen):
        shares = weights / (weight * counts)[cell]
        mean = np.bincount(cell, shares * y)
        offset = scales.linked(np.bincount(cell, shares * family.mean(offsets)), 1e-9 * resolution)
        fitted = family.mean(offsets + (scales.linked(mean, resolution) - offset)[cell])
        squares = np.bincount(cell, weights * (y - fitted) ** 2 / family.variance(fitted))
        within = np.where(counts > 1, squares / counts, 0.0)
    if repairs:
        is_wild = np.isin(chosen, list(repairs))
        mean = mean.copy()
        mean[is_wild] = [repairs[cell] for cell in chosen[is_wild]]
        resolution = np.where(is_wild, np.minimum(resolution, mean), resolution)
    fields = [
        each[:, None, None] for each in (mean, offset, weight, counts, resolution, is_informative)
    ]
    values, *logs = scales.view(*(each[:, None, None] for each in (mean, offset, resolution)))
    fields += [values, *logs, np.square(ROUNDING * values) + 1e-300]
    return Observations(*fields), within
