"""The working law of amounts with exact zeros."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.laws.base import (
    FAR_TAIL,
    Jump,
    Law,
    Moments,
    Pace,
    Place,
    flattened,
    just_above,
    normal_score,
)

_TINY = 1e-100


@dataclass(frozen=True, eq=False)
class TweedieLaw(Law):
    """A Poisson number of gamma amounts, with variance φ μ^power / weight.

    The chance of zero, the mean and the variance are the Tweedie law's. A total that is not
    zero is taken to be gamma, which spares an infinite series.
    """

    weights: Floats | float = 1.0
    power: float = 1.5

    @cached_property
    def _unit(self) -> Floats:
        """μ^(2 − power) over the expected number of amounts."""
        return np.maximum(self.dispersion, _TINY) * (2 - self.power) / self.weights

    @cached_property
    def mean(self) -> Floats:
        least = (self.floor * self._unit) ** (1 / (2 - self.power))
        return np.maximum(self.fit, np.maximum(least, _TINY))

    @cached_property
    def rate(self) -> Floats:
        """The expected number of amounts."""
        return np.clip(self.mean ** (2 - self.power) / self._unit, _TINY, 1e15)

    @cached_property
    def _nonzero(self) -> Floats:
        return -np.expm1(-self.rate)

    @cached_property
    def _shape(self) -> Floats:
        return 1 / (self._nonzero / (self.rate * (2 - self.power)) - np.exp(-self.rate))

    @cached_property
    def _scale(self) -> Floats:
        return self.mean / (self._nonzero * self._shape)

    def jump(self, y: Floats) -> Jump:
        x = y / self._scale
        upper = x > self._shape
        log_tail = log_gamma_tail(self._shape, x, upper) + np.log(self._nonzero)
        log_tail = np.where(upper, log_tail, np.logaddexp(log_tail, -self.rate))
        through = normal_score(log_tail, upper)
        return Jump(np.where(y > 0, through, -np.inf), through)

    def threshold(self, y: Floats | float) -> Floats:
        shape = self.shape_with(y)
        amounts = flattened(np.clip(y, 0, 1e200), shape)
        return just_above(self.flat(shape).jump(amounts).below).reshape(shape)

    def place(self, scores: Floats) -> Place:
        at_zero = normal_score(-self.rate, upper=False)
        positive = scores > at_zero
        amounts = np.zeros(len(scores))
        amounts[positive] = self[positive]._amount(scores[positive])
        below = np.where(positive, scores, -np.inf)
        return Place(amounts, below, np.where(positive, scores, at_zero))

    def _amount(self, scores: Floats) -> Floats:
        """The quantiles at scores above that of zero."""
        from scipy.special import log_ndtr

        upper = scores > 0
        log_tail = log_ndtr(-np.abs(scores))
        with np.errstate(all="ignore"):
            less_zeros = log_tail + np.log(-np.expm1(np.fmin(-self.rate - log_tail, 0.0)))
        log_tail = np.where(upper, log_tail, less_zeros) - np.log(self._nonzero)
        return self._scale * gamma_quantile(self._shape, np.minimum(log_tail, 0.0), upper)

    def moments(self, y: Floats) -> Moments:
        mean = np.maximum(self.fit, _TINY)
        pearson = self.weights * (y - mean) ** 2 / mean**self.power
        return Moments(pearson, np.ones_like(pearson))

    def pace(self, other: Self) -> Pace:
        # On the log scale, the chance of zero and the gamma's shape each have information under 1.
        single_shape = (2 - self.power) / (self.power - 1)
        mean = np.maximum(self.mean, other.mean)
        rate = mean ** (2 - self.power) / np.minimum(self._unit, other._unit)
        by_log_mean = np.sqrt(single_shape + rate + 2)
        by_log_dispersion = np.sqrt(single_shape + 3)
        dispersion = np.maximum(np.minimum(self.dispersion, other.dispersion), _TINY)
        return Pace(by_log_mean / np.minimum(self.mean, other.mean), by_log_dispersion / dispersion)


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
    far = np.flatnonzero(tail < FAR_TAIL)
    log_tail[far] = _log_far_tail(shape[far], x[far])
    return log_tail


def _log_far_tail(shape: Floats, x: Floats) -> Floats:
    """The first term of either tail's continued fraction."""
    from scipy.special import gammaln

    with np.errstate(all="ignore"):
        # For a large shape, the exact constant would cancel all the digits of the rest.
        stirling = np.log(shape / (2 * np.pi)) / 2 - 1 / (12 * shape)
        constant = np.where(shape > 1e3, stirling, shape * (np.log(shape) - 1) - gammaln(shape))
        gap = (x - shape) / shape
        log_ratio = np.where(np.abs(gap) < 0.5, np.log1p(gap), np.log(x / shape))
        divisor = np.where(gap > 0, x + 1 - shape, shape * (1 - x / (shape + 1)))
        return shape * (log_ratio - gap) + constant - np.log(np.abs(divisor))


def gamma_quantile(shape: Floats, log_tail: Floats, upper: Mask) -> Floats:
    """The inverse of `log_gamma_tail`."""
    from scipy.special import gammainccinv, gammaincinv

    tail = np.exp(np.maximum(log_tail, np.log(FAR_TAIL)))
    x = np.empty(len(tail))
    x[upper] = gammainccinv(shape[upper], tail[upper])
    x[~upper] = gammaincinv(shape[~upper], tail[~upper])
    far = np.flatnonzero((log_tail < np.log(FAR_TAIL)) & (x > 0))
    if len(far):
        x[far] = _far_quantile(shape[far], log_tail[far], x[far])
    return x


def _far_quantile(shape: Floats, log_tail: Floats, start: Floats) -> Floats:
    """Go on from the last quantile that scipy reaches, by halving on the log scale."""
    inner = np.log(start)
    outer = np.where(start > shape, 700.0, -700.0)
    for _ in range(62):
        middle = (inner + outer) / 2
        short = _log_far_tail(shape, np.exp(middle)) > log_tail
        inner = np.where(short, middle, inner)
        outer = np.where(short, outer, middle)
    return np.where(np.isinf(log_tail) & (start > shape), np.inf, np.exp(inner))
