"""The gamma law's tails and quantiles, on the log scale and beyond where scipy is exact."""

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.laws.base import FAR_TAIL, normal_score

# Past this shape, scipy cuts its series short for lower tails that are under the second number.
_LARGE_SHAPE = 1e5
_SHORT_SERIES_TAIL = 1e-5


def gamma_score(shape: Floats, x: Floats) -> Floats:
    """The normal score of x under the gamma law of unit scale."""
    upper = x > shape
    return normal_score(log_gamma_tail(shape, x, upper), upper)


def log_gamma_tail(shape: Floats, x: Floats, upper: Mask) -> Floats:
    """The log of the probability below x, or above it where `upper`."""
    from scipy.special import gammainc, gammaincc

    tail = np.empty(len(x))
    tail[upper] = gammaincc(shape[upper], x[upper])
    tail[~upper] = gammainc(shape[~upper], x[~upper])
    log_tail = np.log(np.maximum(tail, FAR_TAIL))
    far = np.flatnonzero(_is_far(shape, log_tail, upper))
    log_tail[far] = _log_far_tail(shape[far], x[far])
    return log_tail


def _is_far(shape: Floats, log_tail: Floats, upper: Mask) -> Mask:
    is_cut_short = (shape > _LARGE_SHAPE) & ~upper & (log_tail < np.log(_SHORT_SERIES_TAIL))
    return is_cut_short | (log_tail <= np.log(FAR_TAIL))


def _log_far_tail(shape: Floats, x: Floats) -> Floats:
    """Barndorff-Nielsen's r* for a large shape, and else the first term of a continued fraction."""
    from scipy.special import gammaln, log_ndtr

    with np.errstate(all="ignore"):
        gap = (x - shape) / shape
        excess = shape * (gap - np.where(np.abs(gap) < 0.5, np.log1p(gap), np.log(x / shape)))
        root = np.sqrt(2 * excess)
        by_r_star = log_ndtr(-root - np.log(np.abs(gap) * np.sqrt(shape) / root) / root)
        divisor = np.where(gap > 0, x + 1 - shape, shape * (1 - x / (shape + 1)))
        by_fraction = (
            shape * (np.log(shape) - 1) - gammaln(shape) - excess - np.log(np.abs(divisor))
        )
    return np.where((shape > _LARGE_SHAPE) & np.isfinite(root), by_r_star, by_fraction)


def gamma_quantile(shape: Floats, log_tail: Floats, upper: Mask) -> Floats:
    """The inverse of `log_gamma_tail`."""
    from scipy.special import gammainccinv, gammaincinv

    tail = np.exp(np.maximum(log_tail, np.log(FAR_TAIL)))
    x = np.empty(len(tail))
    x[upper] = gammainccinv(shape[upper], tail[upper])
    x[~upper] = gammaincinv(shape[~upper], tail[~upper])
    far = np.flatnonzero(_is_far(shape, log_tail, upper) & (x > 0))
    if len(far):
        x[far] = _far_quantile(shape[far], log_tail[far], upper[far])
    return x


def _far_quantile(shape: Floats, log_tail: Floats, upper: Mask) -> Floats:
    """Halve the way from the mean, on the log scale."""
    inner = np.log(shape)
    outer = np.where(upper, 700.0, -700.0)
    for _ in range(62):
        middle = (inner + outer) / 2
        short = _log_far_tail(shape, np.exp(middle)) > log_tail
        inner = np.where(short, middle, inner)
        outer = np.where(short, outer, middle)
    return np.where(np.isinf(log_tail) & upper, np.inf, np.exp(inner))
