"""The distance between two folds' atoms, for many rows at once, which the CRPS of cv+ needs."""

from functools import cache

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.atoms.crps import Integrals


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
        if corners.mean() - exact((left + right) / 2, (bottom + top) / 2) <= allowed / 4:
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
