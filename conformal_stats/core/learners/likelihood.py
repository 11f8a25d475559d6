"""A GLM's likelihood: each row's term, the negative binomial's dispersion, and the maximum."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Mask, Picks
from conformal_stats.blocks import blocks
from conformal_stats.core.families.family import Family
from conformal_stats.core.linalg.newton import Curvature, Point, newton
from conformal_stats.core.rows import Rows
from conformal_stats.matrices import Matrix, SparseMatrix, weighted_gram

# --------------------------------------------------------------------------------------------------
# Each row's term of a GLM's log likelihood, and its derivatives in the linear predictor η.
#
# Any family has them through its mean and variance. The usual models of labels and counts have
# forms of their own, which keep their digits where a mean runs to the edge of its range.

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


# --------------------------------------------------------------------------------------------------
# The negative binomial's dispersion α, in Var = μ + αμ²: its score and its estimate.
#
# A row's score is `count_term` plus `mean_term`. They are split so that neither cancels the other,
# however large the count or the mean.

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


# --------------------------------------------------------------------------------------------------
# A GLM's likelihood on a whitened design, with its derivatives.


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A GLM's log likelihood, as a function of the coordinates of its linear predictor η.

    `rows.matrix` is the whitened design z. At the maximum, Σ z · gradients(η) = ridge ·
    coordinates. In arrays of η, the rows run along the last axis.
    """

    rows: Rows
    y: Floats
    family: Family
    ridge: Floats | float = 0.0

    @property
    def z(self) -> Matrix:
        return self.rows.matrix

    @cached_property
    def _terms(self) -> RowTerms:
        return row_terms(self.family, self.y)

    @property
    def response(self) -> Floats:
        """The response, nudged away from the edge of a discrete support."""
        return self._terms.response

    @cached_property
    def dispersion_score(self) -> DispersionScore:
        return DispersionScore(self.y, self.rows.weights)

    def eta(self, coordinates: Floats) -> Floats:
        return self.rows.plus_offset(self.z @ coordinates)

    def at_edge(self, eta: Floats) -> Mask:
        """Mark the rows whose fitted mean has run to an edge where responses can lie."""
        return self._terms.at_edge(eta)

    def eta_scale(self, eta: Floats) -> Floats | float:
        """The size of a change in η that is large: 1, unless η has the response's units."""
        return eta_scale(self.family, eta)

    def gradients(self, eta: Floats, picks: Picks = EVERY_ROW) -> Floats:
        """Each row's derivative of the log likelihood in η."""
        gradients = self._terms.gradients(eta, picks)
        if self.rows.weights is not None:
            gradients *= self.rows.weights[picks]
        return gradients

    def curvature(self, eta: Floats) -> Floats:
        """Each row's observed information on its η."""
        return self.rows.weighted(self._terms.curvatures(eta))

    def expected_curvature(self, eta: Floats) -> Floats:
        """Each row's Fisher information on its η."""
        return self.rows.weighted(self._terms.expected_curvatures(eta))

    def working_weights(self, eta: Floats, gradients: Floats) -> Floats:
        """Fisher's, with a floor that keeps a working response finite at the wrong edge."""
        return np.maximum(self.expected_curvature(eta), 1e-8 * np.abs(gradients) + 1e-300)

    def slopes_of(self, weights: Callable[[Floats], Floats], eta: Floats) -> Floats:
        """The derivative of each row's weight in its η."""
        step = _DIFFERENCE * self.eta_scale(eta)
        return (weights(eta + step) - weights(eta - step)) / (2 * step)

    def gram(self, weights: Floats) -> Floats:
        """Σ weight · z zᵀ."""
        if isinstance(self.z, SparseMatrix):
            return self.z.gram(weights)
        # Under separation, most rows have far less weight than the nudge gives any direction.
        sizes = np.abs(weights)
        is_negligible = sizes < NUDGE**2 * sizes.max(initial=0)
        if is_negligible.sum() < len(weights) / 4:
            return weighted_gram(self.z, weights)
        return weighted_gram(self.z[~is_negligible], weights[~is_negligible])

    def factor(self, eta: Floats) -> tuple[Floats, Floats]:
        """The Cholesky factor of an information matrix, and the curvatures that made it.

        It is the observed information if that is positive definite, and else the expected.
        """
        for curvature_at in (self.curvature, self.expected_curvature):
            curvature = curvature_at(eta)
            matrix = self.gram(curvature)
            matrix.flat[:: len(matrix) + 1] += self.ridge + 1e-16 * matrix.trace()
            try:
                return np.linalg.cholesky(matrix), curvature
            except np.linalg.LinAlgError:
                continue
        return np.eye(len(matrix)) * np.sqrt(matrix.trace() + 1e-300), curvature

    def loss(self, coordinates: Floats) -> float:
        """The penalised deviance."""
        return self.deviance(self.eta(coordinates)) + self.penalty(coordinates)

    def penalty(self, coordinates: Floats) -> float:
        return float((self.ridge * coordinates) @ coordinates)

    def deviances(self, eta: Floats) -> Floats:
        """Each row's part of the deviance."""
        return self.rows.weighted(self._terms.deviances(eta))

    def deviance(self, eta: Floats) -> float:
        """Twice the shortfall from a perfect fit; infinite where a mean leaves the support."""
        deviance = self.deviances(eta).sum()
        return float(deviance) if np.isfinite(deviance) else np.inf


# --------------------------------------------------------------------------------------------------
# The maximum of a GLM's likelihood, over its coordinates and any dispersion that it learns.

_MOST_TURNS = 200
_FEW_ROWS = 300


class _GlmPoint(Point):
    def __init__(self, problem: Likelihood, coordinates: Floats) -> None:
        self.problem = problem
        self.parameters = coordinates
        self.eta = problem.eta(coordinates)

    def moved(self, step: Floats) -> Self:
        return type(self)(self.problem, self.parameters + step)

    @cached_property
    def loss(self) -> float:
        return self.problem.deviance(self.eta) + self.problem.penalty(self.parameters)

    @cached_property
    def gradient(self) -> Floats:
        problem = self.problem
        return problem.gradients(self.eta) @ problem.z - problem.ridge * self.parameters

    def curvature(self) -> Curvature:
        factor, curvatures = self.problem.factor(self.eta)
        return Curvature(factor, np.sum(np.abs(curvatures) * self.problem.eta_scale(self.eta) ** 2))

    def largest_change(self, other: Self) -> float:
        return float(np.abs((other.eta - self.eta) / self.problem.eta_scale(self.eta)).max())


def best_coordinates(
    problem: Likelihood, start: Floats, tolerance: float = 1e-9
) -> tuple[Floats, bool]:
    """Maximise with the dispersion held. Also say whether the steps converged."""
    point, converged = newton(_GlmPoint(problem, start), tolerance)
    return point.parameters, converged


class Solution(NamedTuple):
    """Where a likelihood is highest."""

    coordinates: Floats
    dispersion: float
    converged: bool


def maximise(problem: Likelihood, start: Floats) -> Solution:
    """Maximise over the coordinates and, where the family learns it, the dispersion."""
    family = problem.family
    if not family.learns_dispersion:
        coordinates, converged = best_coordinates(problem, start)
        return Solution(coordinates, family.dispersion, converged)
    found = _alternate(problem, start, family.dispersion)
    if found.dispersion > 0 or len(problem.y) > _FEW_ROWS:
        return found

    def log_likelihood(solution: Solution) -> float:
        mean = family.mean(problem.eta(solution.coordinates))
        law = family.held_at(solution.dispersion).law(mean)
        return float(problem.rows.weighted(law.logpmf(problem.y)).sum())

    # Among few rows, a Poisson fit can bend to an outlier and hide a higher maximum.
    return max(found, _alternate(problem, start, 1.0), key=log_likelihood)


def _alternate(problem: Likelihood, start: Floats, dispersion: float) -> Solution:
    """Take turns at the coordinates and the dispersion."""
    family = problem.family
    coordinates = start
    previous_change = np.inf
    for _ in range(_MOST_TURNS):
        held = replace(problem, family=family.held_at(dispersion))
        coordinates, converged = best_coordinates(held, coordinates)
        mean = family.mean(problem.eta(coordinates))
        best = problem.dispersion_score.maximise(mean, near=dispersion)
        change = best - dispersion
        if abs(change) <= 1e-10 * (best + 1 / problem.y.max(initial=1)):
            return Solution(coordinates, best, converged)
        # Where the changes shrink geometrically, jump to their sum, as Aitken did.
        rate = change / previous_change
        if 0 < rate < 0.9 and abs(change) < 0.05 * best:
            dispersion += change / (1 - rate)
            previous_change = np.inf
        else:
            dispersion = best
            previous_change = change
    return Solution(coordinates, dispersion, converged=False)
