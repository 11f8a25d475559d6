"""Each row's term of a GLM's log likelihood, and its derivatives in the linear predictor η.

Any family has them through its mean and variance. The usual models of labels and counts have
forms of their own, which keep their digits where a mean runs to the edge of its range.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Mask, Picks
from conformal_stats.core.families.family import Family

# Responses at the edge of the support move in by this much. Every fit then has a finite
# optimum, also under separation or with a group of zeros, and no other fit notices.
NUDGE = 1e-11
# A mean this near to the edge has reached it.
NEGLIGIBLE = 1e3 * NUDGE
_LEAST_AMOUNT = 1e-60
_LARGEST_LOG = 200.0
_DIFFERENCE = 1e-4


def eta_scale(family: Family, eta: Floats) -> Floats | float:
    """The size of a change in η that is large: 1, unless η has the response's units."""
    if not family.has_power_link:
        return 1.0
    return np.abs(eta) + 1e-8 * np.abs(eta).mean()


class RowTerms(ABC):
    """The terms of some responses, unweighted. In arrays of η, the rows run along the last axis."""

    def __init__(self, family: Family, y: Floats) -> None:
        self.family = family
        self.response = np.clip(y, NUDGE, family.highest - NUDGE) if family.discrete else y

    @abstractmethod
    def deviances(self, eta: Floats) -> Floats:
        """Twice each row's shortfall from a perfect fit; infinite if a mean is impossible."""

    @abstractmethod
    def gradients(self, eta: Floats, picks: Picks = EVERY_ROW) -> Floats:
        """The first derivatives."""

    def at_edge(self, eta: Floats) -> Mask:
        """Mark the rows whose fitted mean has run to an edge where responses can lie."""
        if not self.family.discrete:
            return np.zeros(eta.shape, bool)
        mean = self.family.mean(eta)
        return (mean < NEGLIGIBLE) | (self.family.highest - mean < NEGLIGIBLE)

    def curvatures(self, eta: Floats) -> Floats:
        """Minus the second derivatives: the observed information."""
        step = _DIFFERENCE * eta_scale(self.family, eta)
        return (self.gradients(eta - step) - self.gradients(eta + step)) / (2 * step)

    def expected_curvatures(self, eta: Floats) -> Floats:
        """The Fisher information."""
        family = self.family
        if family.is_canonical:
            return self.curvatures(eta)
        return family.slope(eta) ** 2 / family.variance(family.mean(eta))


def row_terms(family: Family, y: Floats) -> RowTerms:
    """The best form of the terms for this family and link."""
    if family.is_canonical and family.link == "Logit":
        # Nudged after the subtraction, so that the nudge keeps its digits.
        return _Logistic(family, y, failures=np.clip(1 - y, NUDGE, 1 - NUDGE))
    if family.discrete and family.highest == 1 and family.link in _TAILS:
        return _Binary(family, y)
    if family.discrete and family.link == "Log" and family.power == 1:
        if family.dispersion == 0:
            return _LogLinear(family, y)
        if family.dispersion > 0:
            # A negative binomial count is the successes before 1/α failures, at odds of αμ.
            failures = np.broadcast_to(1 / family.dispersion, len(y))
            return _Logistic(family, y, failures, odds_factor=family.dispersion)
    if family.link == "Log" and family.dispersion == 0:
        has_zeros = 1 <= family.power < 2 and y.min(initial=1) == 0
        return _LogPowerWithZeros(family, y) if has_zeros else _LogPower(family, y)
    return _AnyLink(family, y)


class _AnyLink(RowTerms):
    def deviances(self, eta: Floats) -> Floats:
        family = self.family
        mean = family.mean(eta)
        with np.errstate(all="ignore"):
            deviances = family.to_statsmodels().resid_dev(self.response, mean) ** 2
        if family.power:
            deviances[(mean < 0) | (mean > family.highest)] = np.inf
        # An inverse link has a pole at 0, and no mean beyond it.
        if family.has_power_link and family.link_object.power < 0:
            deviances[eta <= 0] = np.inf
        return deviances

    def gradients(self, eta: Floats, picks: Picks = EVERY_ROW) -> Floats:
        family = self.family
        mean = family.mean(eta)
        gradients = self.response[picks] - mean
        gradients *= family.slope(eta)
        gradients /= family.variance(mean)
        return gradients

    def curvatures(self, eta: Floats) -> Floats:
        family = self.family
        curvatures = super().curvatures(eta)
        if family.highest == np.inf:
            return curvatures
        # Under some links, the difference can step out of the support.
        step = _DIFFERENCE * eta_scale(family, eta)
        highest = np.maximum(family.mean(eta - step), family.mean(eta + step))
        return np.where(highest >= family.highest, self.expected_curvatures(eta), curvatures)


class _LogPower(_AnyLink):
    """Amounts whose mean is exp(η), and whose variance is a power of it."""

    def gradients(self, eta: Floats, picks: Picks = EVERY_ROW) -> Floats:
        mean = _bounded_exp(eta)
        return (self.response[picks] - mean) / mean ** (self.family.power - 1)

    def curvatures(self, eta: Floats) -> Floats:
        power = self.family.power
        mean = _bounded_exp(eta)
        return ((power - 1) * self.response + (2 - power) * mean) / mean ** (power - 1)


class _LogPowerWithZeros(_LogPower):
    """Tweedie amounts with zeros, which are nudged so that a group of zeros has a finite fit.

    A row's information is its mean to the power 2 − p. Zeros move up to the amount whose
    information is `NUDGE` times that of the average amount, so the units do not matter.
    """

    def __init__(self, family: Family, y: Floats) -> None:
        super().__init__(family, y)
        typical = y.mean() or 1.0
        least = typical * max(NUDGE ** (1 / (2 - family.power)), _LEAST_AMOUNT)
        self.response = np.maximum(y, least)
        self._edge = np.log(least * NEGLIGIBLE / NUDGE)

    def at_edge(self, eta: Floats) -> Mask:
        return eta < self._edge


class _LogLinear(RowTerms):
    """Poisson counts, whose mean is exp(η)."""

    @cached_property
    def _log_response(self) -> Floats:
        return np.log(self.response)

    def deviances(self, eta: Floats) -> Floats:
        log_ratio = eta - self._log_response
        return 2 * self.response * (np.expm1(np.minimum(log_ratio, 2 * _LARGEST_LOG)) - log_ratio)

    def gradients(self, eta: Floats, picks: Picks = EVERY_ROW) -> Floats:
        mean = _bounded_exp(eta)
        return np.subtract(self.response[picks], mean, out=mean)

    def curvatures(self, eta: Floats) -> Floats:
        return _bounded_exp(eta)


class _Logistic(RowTerms):
    """Successes, which are the response, and `failures`, at odds of `odds_factor` · exp(η)."""

    def __init__(
        self, family: Family, y: Floats, failures: Floats, odds_factor: float = 1.0
    ) -> None:
        super().__init__(family, y)
        self.failures = failures
        self.odds_factor = odds_factor

    def _odds(self, eta: Floats) -> Floats:
        odds = _bounded_exp(eta)
        odds *= self.odds_factor
        return odds

    def _losses(self, log_odds: Floats) -> Floats:
        size = np.abs(log_odds)
        losses = np.log1p(_bounded_exp(-size))
        losses *= self.response + self.failures
        losses += size * np.where(log_odds > 0, self.failures, self.response)
        return losses

    @cached_property
    def _least_losses(self) -> Floats:
        return self._losses(np.log(self.response / self.failures))

    def deviances(self, eta: Floats) -> Floats:
        return 2 * (self._losses(eta + np.log(self.odds_factor)) - self._least_losses)

    def gradients(self, eta: Floats, picks: Picks = EVERY_ROW) -> Floats:
        odds = self._odds(eta)
        gradients = self.failures[picks] * odds
        np.subtract(self.response[picks], gradients, out=gradients)
        odds += 1
        gradients /= odds
        return gradients

    def curvatures(self, eta: Floats) -> Floats:
        odds = self._odds(eta)
        return (self.response + self.failures) * odds / (1 + odds) ** 2


class _Binary(RowTerms):
    """Successes and failures, whose chances are the two tails of a distribution function.

    In tails this light, a nudged response would pull hard on a far-out row. The nudge is instead
    the cost that it has under the logit link, which grows only as |η|.
    """

    def __init__(self, family: Family, y: Floats) -> None:
        super().__init__(family, y)
        self.successes = y
        self.failures = 1 - y
        self.success_tail, self.failure_tail = _TAILS[family.link]

    def deviances(self, eta: Floats) -> Floats:
        from scipy.special import entr

        losses = NUDGE * np.logaddexp(eta, -eta) - entr(self.successes) - entr(self.failures)
        losses -= self.successes * self.success_tail.log_chance(eta)
        losses -= self.failures * self.failure_tail.log_chance(-eta)
        return 2 * losses

    def gradients(self, eta: Floats, picks: Picks = EVERY_ROW) -> Floats:
        gradients = self.successes[picks] * self.success_tail.log_slope(eta)
        gradients -= self.failures[picks] * self.failure_tail.log_slope(-eta)
        return gradients - NUDGE * np.tanh(eta)

    def expected_curvatures(self, eta: Floats) -> Floats:
        return self.success_tail.log_slope(eta) * self.failure_tail.log_slope(-eta)


class _NormalTail:
    """The log of the normal distribution function, and its derivative."""

    def log_chance(self, eta: Floats) -> Floats:
        from scipy.special import log_ndtr

        return log_ndtr(eta)

    def log_slope(self, eta: Floats) -> Floats:
        from scipy.special import erfcx

        return np.sqrt(2 / np.pi) / erfcx(-eta / np.sqrt(2))


class _GumbelTail:
    """The same for exp(−exp(−η))."""

    def log_chance(self, eta: Floats) -> Floats:
        return -_bounded_exp(-eta)

    def log_slope(self, eta: Floats) -> Floats:
        return _bounded_exp(-eta)


class _GompertzTail:
    """The same for 1 − exp(−exp(η))."""

    def log_chance(self, eta: Floats) -> Floats:
        from scipy.special import exprel

        rate = _bounded_exp(eta)
        with np.errstate(divide="ignore"):
            return np.where(eta < 0, eta + np.log(exprel(-rate)), np.log1p(-np.exp(-rate)))

    def log_slope(self, eta: Floats) -> Floats:
        from scipy.special import exprel

        return 1 / exprel(_bounded_exp(eta))


# By link, the chance of success as a function of η, and that of failure as one of −η.
_TAILS: dict[str, tuple[Any, Any]] = {
    "Probit": (_NormalTail(), _NormalTail()),
    "CLogLog": (_GompertzTail(), _GumbelTail()),
    "LogLog": (_GumbelTail(), _GompertzTail()),
}


def _bounded_exp(eta: Floats) -> Floats:
    bounded = eta.clip(-_LARGEST_LOG, _LARGEST_LOG)
    return np.exp(bounded, out=bounded)
