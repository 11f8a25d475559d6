"""The working laws of counts, and of amounts with exact zeros. Both rest on the gamma law."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.laws.base import (
    ANGLE_PRECISION,
    FAR_TAIL,
    CountLaw,
    Jump,
    Law,
    Moments,
    Place,
    RootInformation,
    flattened,
    just_above,
    normal_score,
    skewed_quantile,
)

# --------------------------------------------------------------------------------------------------
# The gamma law's tails and quantiles, on the log scale and beyond where scipy is exact.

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


# --------------------------------------------------------------------------------------------------
# The working law of counts: negative binomial, or Poisson where there is no extra variance.

# With less extra variance than this share, the Poisson law has more correct digits.
_NEGLIGIBLE = 1e-7
# Past this mean, single counts have too little probability to compute, and the law is a gamma.
_HUGE = 1e9
# Past this normal score, a tail may come from its asymptotic form.
_FARTHEST_SCORE = 35.0


@dataclass(frozen=True, eq=False)
class NegativeBinomialLaw(CountLaw):
    """Counts with mean μ and variance (μ + φμ²)/weight, or μ if that is larger."""

    weights: Floats | float = 1.0

    @cached_property
    def mean(self) -> Floats:
        return np.maximum(self.fit, np.maximum(self.floor, 1e-100))

    @cached_property
    def extra(self) -> Floats:
        """The variance over the mean, less 1."""
        return np.maximum((self.dispersion * self.mean + (1 - self.weights)) / self.weights, 0.0)

    def widened(self, variances: Floats) -> Self:
        added = self.weights * variances / self.mean**2
        return replace(self, dispersion=self.dispersion + added)

    def guess(self, scores: Floats) -> Floats:
        spread = np.sqrt(self.mean * (1 + self.extra))
        return skewed_quantile(scores, self.mean, spread, (1 + 2 * self.extra) / spread)

    def place(self, scores: Floats) -> Place:
        huge = self.mean > _HUGE
        if not huge.any():
            return super().place(scores)
        from scipy.special import log_ndtr

        # The steps of huge counts are too small to search among, and the gamma law has an inverse.
        found = Place(np.empty(len(scores)), scores.copy(), scores.copy())
        scale = 1 + self.extra[huge]
        log_tail = log_ndtr(-np.abs(scores[huge]))
        amounts = scale * gamma_quantile(self.mean[huge] / scale, log_tail, scores[huge] > 0)
        found.value[huge] = np.rint(amounts)
        rest = self[~huge].place(scores[~huge])
        for whole, part in zip(found, rest, strict=True):
            whole[~huge] = part
        return found

    def jump(self, y: Floats) -> Jump:
        found = Jump(*np.empty((2, len(y))))
        huge = self.mean > _HUGE
        poisson = ~huge & (self.extra < _NEGLIGIBLE)
        kinds = [(huge, _gamma_jump), (poisson, _poisson_jump), (~huge & ~poisson, _mixed_jump)]
        for chosen, jump_of in kinds:
            if chosen.all():
                return jump_of(y, self.mean, self.extra)
            if chosen.any():
                part = jump_of(y[chosen], self.mean[chosen], self.extra[chosen])
                found.below[chosen] = part.below
                found.at_or_below[chosen] = part.at_or_below
        return found

    def agreed_response(self, others: Self, scores: Floats) -> Floats:
        """Angles say little far out in a tail, so there the laws are put in order instead.

        Every quantile rises with the law's size, which is mean/extra, and with its `extra`.
        """
        found = super().agreed_response(others, scores)
        rest = np.flatnonzero(np.isnan(found) & (np.abs(scores) < _FARTHEST_SCORE))
        means, extras = (each[rest] for each in np.broadcast_arrays(others.mean, others.extra))
        # Poisson laws all get one tiny extra, so that their sizes are in the order of their means.
        extras = np.where(extras < _NEGLIGIBLE, _NEGLIGIBLE**3, extras)
        sizes = means / extras
        least = _of_size(sizes.min(axis=1), extras.min(axis=1))
        most = _of_size(sizes.max(axis=1), extras.max(axis=1))
        exact = np.flatnonzero(most.mean <= _HUGE)
        rest = rest[exact]
        lowest = least[exact].response(scores[rest] - ANGLE_PRECISION)
        holds = most[exact].jump(lowest).at_or_below >= scores[rest] + ANGLE_PRECISION
        found[rest[holds]] = lowest[holds]
        return found

    def moments(self, y: Floats) -> Moments:
        # Dividing by 1 + μ, and not by μ, keeps one event at a tiny mean from deciding φ.
        damping = 1 + np.maximum(self.fit, 0.0)
        observed = self.weights * (y - self.fit) ** 2 - y
        return Moments(observed / damping, self.fit**2 / damping)

    def root_information(self, other: Self) -> RootInformation:
        """The information in μ is 1/variance, and that in φ at most (μ/(1 + φμ))².

        The second follows from Fisher's (1941) series for the information in 1/φ. Each term has
        at least the square of φμ/(1 + φμ) as a factor, and without those they add up to under φ².
        """
        least = np.minimum(self.mean, other.mean)
        most = np.maximum(self.mean, other.mean)
        dispersion = np.minimum(self.dispersion, other.dispersion)
        by_mean = np.sqrt(self.weights / (least * (1 + dispersion * least)))
        # Under a weight, the law's own φ changes with its mean.
        by_mean += np.abs(self.weights - 1) / np.maximum(self.weights, 1) / least
        # No path joins the exact law to the gamma one.
        by_mean = np.where((least <= _HUGE) & (most > _HUGE), np.inf, by_mean)
        return RootInformation(by_mean, most / (1 + dispersion * most))


def _of_size(size: Floats, extra: Floats) -> NegativeBinomialLaw:
    return NegativeBinomialLaw(fit=size * extra, dispersion=1 / size)


def _poisson_jump(y: Floats, mean: Floats, extra: Floats) -> Jump:
    from scipy.special import gammaln

    upper = y > mean
    log_beyond = log_gamma_tail(np.maximum(y + upper, 1), mean, ~upper)
    log_beyond[y == 0] = -np.inf
    return _from_tail(log_beyond, y * np.log(mean) - mean - gammaln(y + 1), upper)


def _mixed_jump(y: Floats, mean: Floats, extra: Floats) -> Jump:
    from scipy.special import betainc, betaln

    size = mean / extra
    failure = extra / (1 + extra)
    upper = y > mean
    lower = ~upper & (y > 0)
    beyond = np.zeros(len(y))
    beyond[upper] = betainc(y[upper] + 1, size[upper], failure[upper])
    beyond[lower] = betainc(size[lower], y[lower], 1 / (1 + extra[lower]))
    log_mass = -size * np.log1p(extra) - y * np.log1p(1 / extra)
    some = np.flatnonzero(y)
    log_mass[some] -= betaln(size[some], y[some] + 1) + np.log(size[some] + y[some])
    is_far = (beyond < FAR_TAIL) & (y > 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_beyond = np.log(beyond)
        if is_far.any():
            # Far out, the masses are a geometric series.
            rising = failure * (size + y) / (y + 1)
            falling = y / (failure * (size + y - 1))
            decay = np.where(upper, rising, falling)[is_far]
            log_beyond[is_far] = log_mass[is_far] + np.log(decay / (1 - decay))
    return _from_tail(log_beyond, log_mass, upper)


def _gamma_jump(y: Floats, mean: Floats, extra: Floats) -> Jump:
    shape = mean / (1 + extra)
    below = gamma_score(shape, np.maximum(y - 0.5, 0.0) / (1 + extra))
    return Jump(below, gamma_score(shape, (y + 0.5) / (1 + extra)))


def _from_tail(log_beyond: Floats, log_mass: Floats, upper: Mask) -> Jump:
    """The step at a count, from its own mass and that beyond it, away from the mean."""
    outer = normal_score(log_beyond, upper)
    inner = normal_score(np.logaddexp(log_beyond, log_mass), upper)
    return Jump(np.where(upper, inner, outer), np.where(upper, outer, inner))


# --------------------------------------------------------------------------------------------------
# The working law of amounts with exact zeros.


@dataclass(frozen=True, eq=False)
class TwoPartLaw(Law):
    """An amount that is 0 with the chance `zero`, and otherwise gamma with shape/dispersion."""

    zero: Floats | float = 0.5
    shape: Floats | float = 1.0

    @cached_property
    def mean(self) -> Floats:
        return np.maximum(self.fit, self.floor)

    @cached_property
    def _shape(self) -> Floats:
        return self.shape / np.broadcast_to(self.dispersion, self.fit.shape)

    @cached_property
    def _scale(self) -> Floats:
        return self.mean / ((1 - self.zero) * self._shape)

    def widened(self, variances: Floats) -> Self:
        added = (self.shape + self.dispersion) * variances / self.mean**2
        return replace(self, dispersion=self.dispersion + added)

    def jump(self, y: Floats) -> Jump:
        x = y / self._scale
        upper = x > self._shape
        log_tail = log_gamma_tail(self._shape, x, upper) + np.log1p(-self.zero)
        log_tail = np.where(upper, log_tail, np.logaddexp(log_tail, np.log(self.zero)))
        at_or_below = normal_score(log_tail, upper)
        return Jump(np.where(y > 0, at_or_below, -np.inf), at_or_below)

    def threshold(self, y: Floats | float) -> Floats:
        shape = self.shape_with(y)
        amounts = flattened(np.clip(y, 0, 1e200), shape)
        return just_above(self.flat(shape).jump(amounts).below).reshape(shape)

    def place(self, scores: Floats) -> Place:
        at_zero = normal_score(np.log(self.zero), upper=False)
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
            less_zeros = log_tail + np.log(-np.expm1(np.fmin(np.log(self.zero) - log_tail, 0.0)))
        log_tail = np.where(upper, log_tail, less_zeros) - np.log1p(-self.zero)
        return self._scale * gamma_quantile(self._shape, np.minimum(log_tail, 0.0), upper)

    def moments(self, y: Floats) -> Moments:
        is_positive = (y > 0).astype(float)
        ratios = y * (1 - self.zero) / self.mean
        return Moments(is_positive * self.shape * (ratios - 1) ** 2, is_positive)
