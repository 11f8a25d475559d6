"""The negative binomial's dispersion α, in Var = μ + αμ²: its score and its estimate.

A row's score is `count_term` plus `mean_term`. They are split so that neither cancels the other,
however large the count or the mean.
"""

from functools import cache

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.blocks import blocks

# Below this α the direct forms cancel, and their series are exact to rounding.
_SMALL = 0.02
_LARGEST = 1e6
# (v − log(1 + v))/v² as a polynomial in v, highest power first, and where that is exact.
_LOG_SERIES = (1 / 8, -1 / 7, 1 / 6, -1 / 5, 1 / 4, -1 / 3, 1 / 2)
_LOG_SERIES_RADIUS = 0.01


def count_term(y: Floats, alpha: Floats | float) -> Floats:
    """The part of a row's score that is free of the mean.

    It is (log(1 + αy) − ψ(y + 1/α) + ψ(1/α))/α², by Stirling's series if α is small.
    """
    from scipy.special import digamma

    size = 1 / np.maximum(alpha, _SMALL)
    direct = size**2 * (np.log1p(y / size) - digamma(y + size) + digamma(size))
    if np.min(alpha, initial=1) >= _SMALL:
        return direct
    shrink = 1 / (1 + alpha * y)
    square = shrink * shrink
    series = -y * shrink / 2 - (1 - square) / 12
    series += alpha**2 * (1 - square**2) / 120
    series -= alpha**4 * (1 - square**2 * square) / 252
    return np.where(np.asarray(alpha) < _SMALL, series, direct)


def mean_term(y: Floats, mean: Floats, alpha: Floats | float) -> Floats:
    """The rest of a row's score: (v − log(1 + v))/α², where 1 + v = (1 + αy)/(1 + αμ)."""
    if not np.any(alpha):
        return (y - mean) ** 2 / 2
    inflation = alpha * mean
    inflation += 1
    ratio = alpha * y
    ratio += 1
    ratio /= inflation
    term = ratio - 1
    term -= np.log(ratio, out=ratio)
    if np.min(alpha) >= _SMALL:
        term /= alpha**2
        return term
    residual = (y - mean) / inflation
    v = alpha * residual
    with np.errstate(all="ignore"):
        series = residual**2 * np.polyval(_LOG_SERIES, v)
        return np.where(np.abs(v) < _LOG_SERIES_RADIUS, series, term / alpha**2)


class DispersionScore:
    """The score for α of some rows, summed over their distinct counts where it can be."""

    def __init__(self, y: Floats, weights: Floats | None) -> None:
        self.y = y
        self.weights = np.ones(len(y)) if weights is None else weights
        self.counts = np.unique(y)
        self.count_weights = np.bincount(np.searchsorted(self.counts, y), self.weights)

    def count_total(self, alpha: Floats | float) -> Floats:
        """The sum of `count_term` over the rows, for one α or a column of them."""
        return count_term(self.counts, alpha) @ self.count_weights

    def total(self, mean: Floats, alpha: float) -> float:
        total = self.count_total(alpha)
        for block in blocks(len(mean), 4):
            total += mean_term(self.y[block], mean[block], alpha) @ self.weights[block]
        return float(total)

    def maximise(self, mean: Floats, near: float = 0.0) -> float:
        """The maximum likelihood α given the means: 0 if the counts are not overdispersed."""
        from scipy.optimize import brentq

        @cache
        def score(alpha: float) -> float:
            return self.total(mean, alpha)

        low = 0.99 * near
        high = 1.01 * near if near > 0 else 0.1
        if score(low) <= 0:
            high = low
            low = 0.0
            if score(low) <= 0:
                return 0.0
        while score(high) > 0:
            low = high
            high = 4 * high
            if high > _LARGEST:
                return _LARGEST
        return float(brentq(score, low, high, xtol=1e-14 / self.y.max(initial=1), rtol=1e-12))
