"""The working law of amounts with exact zeros."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.laws.base import (
    Jump,
    Law,
    Moments,
    Place,
    flattened,
    just_above,
    normal_score,
)
from conformal_stats.core.laws.gamma import gamma_quantile, log_gamma_tail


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
        through = normal_score(log_tail, upper)
        return Jump(np.where(y > 0, through, -np.inf), through)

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
