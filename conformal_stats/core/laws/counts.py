"""The working law of counts: negative binomial, or Poisson where there is no extra variance."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.laws.amounts import gamma_quantile, gamma_score
from conformal_stats.core.laws.base import (
    FAR_TAIL,
    CountLaw,
    Jump,
    Moments,
    Pace,
    Place,
    normal_score,
    skewed_quantile,
)
from conformal_stats.core.laws.curves import (
    GREATEST_FITTED_MEAN,
    LEAST_MEAN,
    ROWS_WORTH_CURVES,
    SLIGHT_DISPERSION,
    ExpandedCurves,
    FittedCurves,
    QuantileCurves,
)

# With less extra variance than this share, the Poisson law has more correct digits.
_NEGLIGIBLE = 1e-7
# Past this mean, single counts have too little probability to compute, and the law is a gamma.
_HUGE = 1e9
# Up to this count, adding up the masses is cheaper than a tail function, given enough rows.
_MOST_SUMMED = 24
_ROWS_WORTH_SUMS = 500
# Past this normal score, a sum has too few digits of the tail.
_FARTHEST_SUMMED = 5.0
_QUANTILES_WORTH_A_FIT = 10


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

    def guess(self, scores: Floats) -> Floats:
        spread = np.sqrt(self.mean * (1 + self.extra))
        return skewed_quantile(scores, self.mean, spread, (1 + 2 * self.extra) / spread)

    @classmethod
    def curves(cls, dispersions: Floats, scores: Floats, means: Floats) -> QuantileCurves | None:
        """Curves from which to read a quantile at each of `means`. None if they would not pay."""
        # The expansion costs nothing to set up, but with any dispersion it leaves more in doubt.
        is_worth_fitting = dispersions.any() and means.size > _QUANTILES_WORTH_A_FIT * len(scores)
        if dispersions.max() <= SLIGHT_DISPERSION and not is_worth_fitting:
            return ExpandedCurves(dispersions, scores)
        if len(means) < ROWS_WORTH_CURVES or means.min() > GREATEST_FITTED_MEAN:
            return None
        return FittedCurves(cls, dispersions, scores, means)

    def response(self, scores: Floats | float) -> Floats:
        """Where each column of a matrix differs only in its means, read most of it off curves."""
        shape = self.shape_with(scores)
        if len(shape) != 2 or shape[0] < ROWS_WORTH_CURVES or np.ndim(self.weights):
            return super().response(scores)
        means = np.broadcast_to(self.mean, shape)
        dispersions = np.broadcast_to(self.dispersion, shape)
        scores = np.broadcast_to(scores, shape)
        is_by_column = (dispersions == dispersions[0]).all() and (scores == scores[0]).all()
        if not is_by_column or np.count_nonzero(means > LEAST_MEAN) <= means.size / 2:
            return super().response(scores)
        curves = self.curves(dispersions[0], scores[0], means)
        if curves is None:
            return super().response(scores)
        limits = curves.limits(means)
        found = np.ceil(limits.upper)
        unsure = found != np.ceil(limits.lower)
        found[unsure] = self.chosen(unsure).place(scores[unsure]).value
        return found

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
        is_small = y <= _MOST_SUMMED
        if np.count_nonzero(is_small) < _ROWS_WORTH_SUMS:
            return self._jump_by_tails(y)
        found = _summed_jump(np.where(is_small, y, 0.0), self.mean, self.extra)
        is_precise = is_small & (np.abs(found.through) < _FARTHEST_SUMMED)
        rest = np.flatnonzero(~is_precise)
        if len(rest):
            found.below[rest], found.through[rest] = self[rest]._jump_by_tails(y[rest])
        return found

    def _jump_by_tails(self, y: Floats) -> Jump:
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
                found.through[chosen] = part.through
        return found

    def moments(self, y: Floats) -> Moments:
        # Dividing by 1 + μ, and not by μ, keeps one event at a tiny mean from deciding φ.
        damping = 1 + np.maximum(self.fit, 0.0)
        observed = self.weights * (y - self.fit) ** 2 - y
        return Moments(observed / damping, self.fit**2 / damping)

    def pace(self, other: Self) -> Pace:
        least = np.minimum(self.mean, other.mean)
        most = np.maximum(self.mean, other.mean)
        dispersion = np.minimum(self.dispersion, other.dispersion)
        by_mean = np.sqrt(self.weights / (least * (1 + dispersion * least)))
        # Under a weight, the law's own φ changes with its mean.
        by_mean += np.abs(self.weights - 1) / np.maximum(self.weights, 1) / least
        return Pace(by_mean, most / (1 + dispersion * most))


def _summed_jump(y: Floats, mean: Floats, extra: Floats) -> Jump:
    """The step at each small count, from the masses of all counts up to it."""
    from scipy.special import ndtri

    # From the greatest count down, so that those still to be summed come first.
    order = np.argsort(-y.astype(np.int8), kind="stable")
    still_to_sum = len(y) - np.bincount(y.astype(np.intp)).cumsum()[:-1]
    mean = mean[order]
    extra = np.maximum(extra[order], 1e-100)
    mass = np.exp(-mean * (np.log1p(extra) / extra))
    below = np.zeros(len(y))
    # The mass of k + 1 is that of k times (first + k · failure)/(k + 1).
    first = mean / (1 + extra)
    failure = extra / (1 + extra)
    for count, rows in enumerate(still_to_sum):
        below[:rows] += mass[:rows]
        mass[:rows] *= (first[:rows] + count * failure[:rows]) / (count + 1)
    found = Jump(*np.empty((2, len(y))))
    found.below[order] = ndtri(below)
    found.through[order] = ndtri(below + mass)
    return found


def _poisson_jump(y: Floats, mean: Floats, extra: Floats) -> Jump:
    from scipy.special import gammainc, gammaincc, gammaln

    upper = y > mean
    lower = ~upper & (y > 0)
    beyond = np.zeros(len(y))
    beyond[upper] = gammainc(y[upper] + 1, mean[upper])
    beyond[lower] = gammaincc(y[lower], mean[lower])
    log_mass = y * np.log(mean) - mean - gammaln(y + 1)
    return _from_tail(beyond, log_mass, np.where(upper, mean / (y + 1), y / mean), upper)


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
    log_mass -= np.where(y > 0, betaln(size, y + 1) + np.log(size + y), 0.0)
    rising = failure * (size + y) / (y + 1)
    falling = y / (failure * (size + np.maximum(y - 1, 0)))
    return _from_tail(beyond, log_mass, np.where(upper, rising, falling), upper)


def _gamma_jump(y: Floats, mean: Floats, extra: Floats) -> Jump:
    shape = mean / (1 + extra)
    below = gamma_score(shape, np.maximum(y - 0.5, 0.0) / (1 + extra))
    return Jump(below, gamma_score(shape, (y + 0.5) / (1 + extra)))


def _from_tail(beyond: Floats, log_mass: Floats, decay: Floats, upper: Mask) -> Jump:
    """The step at a count, from its own mass and that `beyond` it, away from the mean.

    `decay` is the next count's mass over its own. Far out, the masses are a geometric series.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        log_beyond = np.log(beyond)
        far = np.flatnonzero(beyond < FAR_TAIL)
        log_beyond[far] = log_mass[far] + np.log(decay[far] / (1 - decay[far]))
        outer = normal_score(log_beyond, upper)
        inner = normal_score(np.logaddexp(log_beyond, log_mass), upper)
    return Jump(np.where(upper, inner, outer), np.where(upper, outer, inner))
