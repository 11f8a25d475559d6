"""The floor on fitted means of counts."""

import numpy as np

from conformal_stats.arrays import Floats, Ints

_HIGHEST_FLOOR = 0.25


def floor_of_means(columns: int, rows: int | Ints) -> Floats:
    """Half an event, over the number of rows that typically inform a fitted mean.

    Leaving out a level's only event sends its mean to 0, and would send its score to infinity.
    """
    return np.minimum(columns / (2 * np.maximum(rows, 1)), _HIGHEST_FLOOR)
