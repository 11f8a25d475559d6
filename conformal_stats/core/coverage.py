"""How well intervals did on rows with known responses."""

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask


def exact_limits(covered: Floats, n: Floats, confidence: float = 0.95) -> tuple[Floats, Floats]:
    """Clopper–Pearson limits for a proportion."""
    from scipy.special import betaincinv

    tail = (1 - confidence) / 2
    lower = np.where(covered > 0, betaincinv(np.maximum(covered, 1), n - covered + 1, tail), 0.0)
    upper = np.where(covered < n, betaincinv(covered + 1, np.maximum(n - covered, 1), 1 - tail), 1)
    return lower, upper


def widths(lower: Floats, upper: Floats, discrete: bool) -> Floats:
    """The lengths of intervals, or the sizes of discrete sets."""
    return upper - lower + discrete


def interval_scores(lower: Floats, upper: Floats, y: Floats, alpha: float) -> Floats:
    return upper - lower + 2 / alpha * (np.maximum(lower - y, 0) + np.maximum(y - upper, 0))


def bins_by_size(values: Floats, most: int = 5) -> Ints:
    """Number the rows by quantile of a value, keeping equal values together."""
    count = int(np.clip(len(values) // 20, 1, most))
    # Rounding error must not part equal values.
    steps = np.round(
        (values - values.min()) / (np.ptp(values) + 1e-9 * np.abs(values).max() or 1), 6
    )
    edges = np.unique(np.quantile(steps, np.arange(1, count) / count, method="lower"))
    bins = edges.searchsorted(steps)
    return (np.cumsum(np.bincount(bins) > 0) - 1)[bins]


def plainly_short(covered: Floats, n: Floats, level: float) -> Mask:
    """Mark the groups whose coverage misses the level by more than chance, and by enough."""
    upper = exact_limits(covered, n, 1 - 0.02 / len(n))[1]
    return (upper < level) & (covered / n < level - (1 - level) / 3)
