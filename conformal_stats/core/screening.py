"""Robust screens of variables, on which checks and advice rest."""

import numpy as np

from conformal_stats.arrays import Floats, Mask

# The size of every check.
SIZE = 0.01


def winsorised(values: Floats, numeric: Mask | None = None, out: Floats | None = None) -> Floats:
    """Centre each column, and scale and winsorise the numeric ones, so no outlier decides."""
    sample = values[:: max(len(values) // 4000, 1)]
    low, middle, high = np.quantile(sample, (0.1, 0.5, 0.9), axis=0)
    scale = (high - low) / 2.5
    if not np.all(scale):
        scale = np.where(scale > 0, scale, values.std(axis=0) + 1e-300)
    if numeric is not None:
        middle = np.where(numeric, middle, 0.0)
        scale = np.where(numeric, scale, 1.0)
    result = np.subtract(values, middle, out=out)
    result /= scale
    np.clip(result, -3, 3, out=result)
    result -= result.mean(axis=0)
    return result


def related_to_scores(values: Floats, numeric: Mask, scores: Floats) -> bool:
    """Whether a variable's columns, or their squares, go with the scores or their size."""
    from scipy.special import ndtr

    features = _with_squares(winsorised(values, numeric))
    targets = _with_squares(winsorised(scores[:, None]))
    z = features.T @ targets / np.sqrt((features**2).T @ targets**2 + 1e-300)
    return z.size > 0 and bool(2 * ndtr(-np.abs(z).max()) * z.size <= SIZE)


def _with_squares(columns: Floats) -> Floats:
    both = np.hstack([columns, columns**2])
    return both - both.mean(axis=0)
