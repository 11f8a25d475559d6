"""The CRPS of many atoms in a few sets, from the CRPS of each set.

A mixture's CRPS is the mean of its parts', less the integral of the variance of their
distribution functions. Among large folds that integral is small, and a grid finds it.
"""

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms import crps
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import ScoreMap

_GRID_POINTS = 129
# With fewer atoms than this, listing them is as quick.
_FEW_ATOMS = 5000


def mixture_crps(
    parts: list[FixedAtoms], main: ScoreMap, pool: Pool, y: Floats, support: Support
) -> Floats:
    """The CRPS of all `parts` together, whose maps lie around `main` and whose scores are `pool`.

    It is NaN where the atoms must be listed, as when halving the grid changes a row's answer.
    """
    if len(pool) < _FEW_ATOMS or not main.pieces:
        return np.full(len(y), np.nan)
    parts = [part for part in parts if part.total > 0]
    shares = np.array([part.total for part in parts]) / pool.total
    values = shares @ np.array([part.quick_crps(y, support) for part in parts])

    grid = _grid(pool.ordered())
    allowed = 3 * crps.shortcut_allowance(pool.scores)
    least_unit = np.min([piece.unit for piece in main.pieces], axis=0)
    for block in blocks(len(y), len(grid), "CRPS"):
        points = support[block, None].clip(main[block, None].response(grid))
        below = np.empty((len(parts), *points.shape))
        for share_below, part in zip(below, parts, strict=True):
            # Along one point of the grid, the rows' thresholds are close, which speeds the search.
            thresholds = part.map[block, None].threshold(points).T
            ranks = part.pool.ordered().searchsorted(thresholds).T
            share_below[:] = part.pool.cumulative()[ranks] / part.total
        variance = np.tensordot(shares, (below - np.tensordot(shares, below, 1)) ** 2, 1)
        fine = _trapezoid(variance, points)
        coarse = _trapezoid(variance[:, ::2], points[:, ::2])
        is_sure = np.abs(fine - coarse) <= allowed * least_unit[block]
        values[block] -= np.where(is_sure, fine, np.nan)
    return values


def _grid(ordered: Floats) -> Floats:
    """Scores from the least to the greatest, whose ranks lie closer in the tails."""
    shares = (1 - np.cos(np.linspace(0, np.pi, _GRID_POINTS))) / 2
    return ordered[np.round(shares * (len(ordered) - 1)).astype(int)]


def _trapezoid(heights: Floats, points: Floats) -> Floats:
    return np.sum((heights[:, 1:] + heights[:, :-1]) * np.diff(points), axis=1) / 2
