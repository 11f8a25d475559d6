"""The negative binomial's dispersion α, in Var = μ + αμ²: its score and its estimate."""

import numpy as np

from conformal_stats.arrays import Floats

# Below this α the digamma form cancels, and Stirling's series is exact to rounding.
_SMALL = 0.02
_LARGEST = 1e6


def _log_gap(u: Floats) -> Floats:
    """(u − log(1 + u))/u², which is 1/2 at 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        gap = (u - np.log1p(u)) / u**2
    small = np.abs(u) < 1e-3
    u = u[small]
    gap[small] = 1 / 2 - u * (1 / 3 - u * (1 / 4 - u * (1 / 5 - u / 6)))
    return gap


def count_term(y: Floats, alpha: Floats | float) -> Floats:
    """The part of a row's score for α that is free of the mean: Σ k/(1 + αk) over k < y."""
    from scipy.special import digamma

    size = 1 / np.maximum(alpha, _SMALL)
    direct = size * (y - size * (digamma(y + size) - digamma(size)))
    if np.min(alpha, initial=1) >= _SMALL:
        return direct
    shrink = 1 / (1 + alpha * y)
    series = y**2 * _log_gap(alpha * y) - y * shrink / 2 - (1 - shrink**2) / 12
    series += alpha**2 * (1 - shrink**4) / 120 - alpha**4 * (1 - shrink**6) / 252
    return np.where(np.asarray(alpha) < _SMALL, series, direct)


def mean_term(y: Floats, mean: Floats, alpha: Floats | float) -> Floats:
    """The rest of a row's score for α."""
    u = alpha * mean
    return mean * ((mean - y) / (1 + u) - mean * _log_gap(u))


class DispersionScore:
    """The score for α of some rows, summed over their distinct counts where it can be."""

    def __init__(self, y: Floats, weights: Floats | None) -> None:
        self.y = y
        self.weights = np.ones(len(y)) if weights is None else weights
        self.counts, codes = np.unique(y, return_inverse=True)
        self.count_weights = np.bincount(codes, self.weights)

    def total(self, mean: Floats, alpha: Floats | float) -> Floats:
        """Sum over the rows, which run along the last axis of `mean`."""
        by_count = count_term(self.counts, alpha) @ self.count_weights
        return by_count + mean_term(self.y, mean, alpha) @ self.weights

    def maximise(self, mean: Floats, near: float = 0.0) -> float:
        """The maximum likelihood α given the means: 0 if the counts are not overdispersed."""
        from scipy.optimize import brentq

        def score(alpha: float) -> float:
            return float(self.total(mean, alpha))

        low, high = 0.99 * near, 1.01 * near or 0.1
        if score(low) <= 0:
            low, high = 0.0, low
            if score(0.0) <= 0:
                return 0.0
        while score(high) > 0:
            low, high = high, 4 * high
            if high > _LARGEST:
                return _LARGEST
        return float(brentq(score, low, high, xtol=1e-14 / self.y.max(initial=1), rtol=1e-12))
