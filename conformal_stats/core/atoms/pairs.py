"""The CRPS of cv+ where each fold's atoms are its scores, shifted and stretched.

The CRPS is E|A − y| − E|A − A′|/2. A pair of folds enters the second term only by the gap of its
means and the ratio of its units, so a few exact values serve all rows.
"""

from functools import cache
from itertools import combinations

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.blocks import blocks, progress
from conformal_stats.core.atoms.crps import Integrals, shortcut_allowance
from conformal_stats.core.atoms.pool import Pool, running_total
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import LocationScale

_ROUNDING = 1e-14


def paired_crps(
    maps: LocationScale, parts: list[Pool], pool: Pool, y: Floats, support: Support
) -> Floats:
    """The CRPS of a `pool` in `parts`, each with a column of `maps`. NaN where it must be listed.

    Merging scores takes a quarter of the shortcut's allowance. Interpolating takes at most a half,
    which is the share of pairs of atoms that it serves, each counted once.
    """
    values = np.full(len(y), np.nan)
    if not np.isfinite(pool.scores).all():
        return values
    # Atoms outside the support would have to be moved first.
    is_inside = np.ones(len(y), dtype=bool)
    for column, part in enumerate(parts):
        is_inside &= maps[:, column].response(part.ordered()[0]) >= support.lowest
        is_inside &= maps[:, column].response(part.ordered()[-1]) <= support.highest
    # In the order of their scores, neighbouring rows search alike, which is far quicker.
    rows = np.argsort(maps[:, 0].threshold(y))
    rows = rows[is_inside[rows]]
    y = y[rows]

    allowed = shortcut_allowance(pool.scores)
    folds = [
        (maps[:, column].rows(rows), Integrals(merged(part, allowed / 4)))
        for column, part in enumerate(parts)
        if part.total > 0
    ]
    total = np.zeros(len(rows))
    for own_map, sums in folds:
        for block in blocks(len(rows), 8):
            distance = sums.distance(own_map[block].threshold(y[block]))
            total[block] += own_map.unit[block] * (distance * pool.total - sums.spread())
    pairs = list(combinations(folds, 2))
    for (first_map, first), (second_map, second) in progress(pairs, len(pairs), "CRPS"):
        shifts = second_map.threshold(first_map.fit)
        stretches = first_map.unit / second_map.unit
        total -= second_map.unit * cross_distance(first, second, shifts, stretches, allowed)
    values[rows] = total / pool.total**2
    return values


def merged(pool: Pool, allowed: float) -> Pool:
    """The pool with runs of close scores merged at their means.

    A merger lowers the mean distance to a point only if that lies within the run, and then by at
    most half the run's width times its share of the mass. That is kept under `allowed`. Both terms
    of the CRPS fall by at most so much, so the CRPS moves by no more.
    """
    masses = np.diff(pool.cumulative())
    scores = pool.ordered()[masses > 0]
    masses = masses[masses > 0]
    shares = running_total(masses) / pool.total
    edges = np.array([0, len(scores)])
    while True:
        starts = edges[:-1]
        stops = edges[1:]
        errors = (scores[stops - 1] - scores[starts]) * (shares[stops] - shares[starts]) / 2
        is_wide = errors > allowed
        if not is_wide.any():
            break
        edges = np.union1d(edges, (starts + stops)[is_wide] // 2)
    run_masses = np.add.reduceat(masses, starts)
    means = np.add.reduceat(masses * scores, starts) / run_masses
    return Pool(np.arange(len(means)), means, masses=run_masses)


def cross_distance(
    first: Integrals, second: Integrals, shifts: Floats, stretches: Floats, allowed: float
) -> Floats:
    """Σ masses · |shift + stretch · A − B| over two sets of scores, with a mean error `allowed`.

    The sum is convex in the shift and the stretch, so interpolating between the corners of a box
    strays by at most four times its gap at the centre.
    """
    masses = np.diff(first.cumulative)
    allowed *= first.total * second.total

    @cache
    def exact(shift: float, stretch: float) -> float:
        return float(second.distance(shift + stretch * first.ordered) @ masses)

    typical_score = np.abs(first.ordered).mean() + 1e-300
    values = np.empty(len(shifts))
    boxes = [(np.arange(len(shifts)), shifts, stretches)]
    while boxes:
        places, shifts, stretches = boxes.pop()
        if len(places) <= 5:
            values[places] = [exact(*point) for point in zip(shifts, stretches, strict=True)]
            continue
        left, right = shifts.min(), shifts.max()
        bottom, top = stretches.min(), stretches.max()
        corners = np.array([[exact(x, y) for y in (bottom, top)] for x in (left, right)])
        gap = corners.mean() - exact((left + right) / 2, (bottom + top) / 2)
        # Beside a row that lies absurdly far out, rounding hides the gap and swamps the others.
        if gap + _ROUNDING * corners.max() <= allowed / 4:
            height = (stretches - bottom) / (top - bottom) if top > bottom else 0.0
            at_left, at_right = (low + (high - low) * height for low, high in corners)
            values[places] = at_left + (shifts - left) * (
                (at_right - at_left) / (right - left or 1)
            )
            continue
        if (top - bottom) * typical_score > right - left:
            is_near = _in_lower_half(stretches, bottom, top)
        else:
            is_near = _in_lower_half(shifts, left, right)
        for half in (np.flatnonzero(is_near), np.flatnonzero(~is_near)):
            boxes.append((places.take(half), shifts.take(half), stretches.take(half)))
    return values


def _in_lower_half(values: Floats, least: float, most: float) -> Floats:
    return values < max((least + most) / 2, np.nextafter(least, np.inf))
