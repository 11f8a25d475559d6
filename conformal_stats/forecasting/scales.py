"""The scales on which a response is filtered, and the working law of a forecast on each."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import EDGE, Family
from conformal_stats.core.laws.counts import TwoPartLaw
from conformal_stats.core.maps import PerRow, ScoreMap
from conformal_stats.core.rows import Rows

# --------------------------------------------------------------------------------------------------
# The scales on which a response is filtered: its own and its root, or that of a link.

# The candidates' disagreement counts this many times in a forecast's variance. Their weights come
# from single steps, and so are too sure of which will do best over many.
DISAGREEMENT = 4.0
# A standard deviation under this share of a response is rounding.
ROUNDING = 1e-13
# Zeros drive a mean no lower than this share of the resolution.
_LEAST_MEAN = 0.05
# A candidate's mean counts as at most this many times the typical one, since a link can run away.
_MOST_TIMES_TYPICAL = 5.0
# The most doubt about a mean, as a multiple of it, that a law of counts or amounts can show.
# With more, such a law gathers at 0, and its intervals shrink.
_MOST_DOUBT = 1.5


@dataclass(frozen=True, eq=False)
class Sparsity(PerRow):
    """How rare a track's events had been by some times. An event is a response other than 0."""

    # The share of events among the latest times, and among all. Both are 1 if there are no zeros.
    recent_share: Floats
    overall_share: Floats
    # The mean size of the earlier events, times the recent share of zeros.
    lump: Floats
    # About the least mean that could be told from 0.
    resolution: Floats

    def least_variance(self, mean: Floats) -> Floats:
        """That of rare events of exponential size, which a few small ones would understate.

        It fades fast as zeros get fewer, since those may be foreseen, as on days of closure.
        """
        return 2 * np.abs(mean) * self.lump * (1 - self.recent_share) ** 3


class Observations(NamedTuple):
    """What each series showed at a time: the mean of `size` rows, with their mean `weight`.

    Each array has an axis for the series, one for the scales, and one that spans the candidates.
    """

    y: Floats
    offset: Floats
    weight: Floats
    size: Floats
    # As in `Sparsity`.
    recent_share: Floats
    overall_share: Floats
    lump: Floats
    resolution: Floats
    # Whether the filter can learn from it, as it cannot from no trials.
    is_informative: Mask
    # The response on each scale, less its offset.
    values: Floats
    # The log of each scale's derivative there, where that is known before any forecast.
    log_slope: Floats
    # 0, or −∞ for a scale that the response shows not to suit its series.
    log_possible: Floats
    # The variance that rounding alone gives the values.
    rounding: Floats


class Innovation(NamedTuple):
    """A response against each forecast of it, on the scale of that forecast."""

    errors: Floats
    # The inverse of the variance that the family and the weight imply, but for a common factor.
    precision: Floats
    # By how much the response moves for each unit of error.
    slope: Floats | float = 1.0
    # The least variance that an error can have, as for counts.
    least_variance: Floats | float = 0.0


class Components(NamedTuple):
    """Each candidate's weight and forecasts. Forecasts are by origin, row, scale and candidate."""

    weights: Floats
    means: Floats
    # The variance that comes from the states, and that of the noise at a precision of 1.
    state_variances: Floats
    noise_variances: Floats

    def average(self, values: Floats) -> Floats:
        return np.einsum("nsk,njsk->nj", self.weights, values)

    def pooled(self, variances: Floats) -> Floats:
        """The variance of the mixture, from that of each forecast about its centre.

        Standard deviations are averaged, so that a vague candidate of little weight adds little.
        """
        return np.square(self.average(np.sqrt(variances)))


class Mixture(NamedTuple):
    """The candidates' forecasts made into one, with the share that is skewed as a square is."""

    centre: Floats
    variance: Floats
    skewed: Floats


@dataclass(frozen=True, eq=False)
class Scales(ABC):
    """How the filter sees the responses of a family."""

    family: Family

    @abstractmethod
    def linked(self, y: Floats, resolution: Floats) -> Floats:
        """Responses or means on the scale of the link, kept finite."""

    @abstractmethod
    def view(self, y: Floats, offset: Floats, resolution: Floats) -> tuple[Floats, Floats, Floats]:
        """The `values`, `log_slope` and `log_possible` of some observations."""

    @abstractmethod
    def innovation(
        self, forecasts: Floats, seen: Observations, is_new: Mask, weights: Callable[[], Floats]
    ) -> Innovation:
        """Compare a response with its forecasts, which mean nothing where it `is_new`."""

    def corrected(
        self, found: Innovation, forecasts: Floats, gains: Floats, seen: Observations, is_new: Mask
    ) -> Floats:
        """The errors by which to update, where the forecast itself moves by `gains` times them."""
        return found.errors

    def limited(self, doubt: Floats, mean: Floats) -> Floats:
        """The standard deviation of a forecast's mean, as far as its law can show it."""
        if not self.family.has_working_law:
            return doubt
        return np.minimum(doubt, _MOST_DOUBT * np.minimum(mean, self.family.highest - mean))

    @abstractmethod
    def mix(self, parts: Components, offset: Floats, weight: Floats, resolution: Floats) -> Mixture:
        """The forecast of some rows, on the response's scale."""


@dataclass(frozen=True, eq=False)
class PlainAndRoot(Scales):
    """Least squares: the response, and perhaps 2√y, for a series that swings more as it grows."""

    tries_root: bool

    def linked(self, y: Floats, resolution: Floats) -> Floats:
        return y

    def view(self, y: Floats, offset: Floats, resolution: Floats) -> tuple[Floats, Floats, Floats]:
        has_root = (y > 0) & self.tries_root
        root = np.sqrt(np.where(has_root, y, 1.0))
        zeros = np.zeros(y.shape)
        return (
            np.hstack([y - offset, 2 * root]),
            np.hstack([zeros, -np.log(root)]),
            np.hstack([zeros, np.where(has_root, 0.0, -np.inf)]),
        )

    def innovation(
        self, forecasts: Floats, seen: Observations, is_new: Mask, weights: Callable[[], Floats]
    ) -> Innovation:
        return Innovation(seen.values - forecasts, seen.weight)

    def mix(self, parts: Components, offset: Floats, weight: Floats, resolution: Floats) -> Mixture:
        means = parts.means.copy()
        variances = parts.state_variances + parts.noise_variances / weight[..., None, None]
        squares = np.square(np.maximum(means[:, :, 1] / 2, 0.0))
        means[:, :, 1] = squares
        # The delta method, with a second term that keeps a variance where the root is near 0.
        variances[:, :, 1] *= squares + variances[:, :, 1] / 8
        centre = parts.average(means)
        deviations = means - centre[..., None, None]
        variance = parts.pooled(variances + DISAGREEMENT * np.square(deviations))
        return Mixture(centre + offset, variance, parts.weights[:, 1].sum(axis=1, keepdims=True))


class Linked(Scales):
    """Any other family: the linear predictor, updated by the working residual of its GLM."""

    def _inside(self, mean: Floats, margin: Floats) -> Floats:
        return np.minimum(np.maximum(mean, margin), self.family.highest - margin)

    def linked(self, y: Floats, resolution: Floats) -> Floats:
        return self.family.link_object(self._inside(y, _LEAST_MEAN * resolution))

    def view(self, y: Floats, offset: Floats, resolution: Floats) -> tuple[Floats, Floats, Floats]:
        zeros = np.zeros(y.shape)
        return self.family.link_object(self._inside(y, resolution / 2)) - offset, zeros, zeros

    def _means(self, eta: Floats, resolution: Floats) -> Floats:
        return self._inside(self.family.mean(eta), _LEAST_MEAN * resolution)

    def _average(self, means: Floats, weights: Floats) -> Floats:
        """The weighted mean of the candidates' means. That of their links would be too low."""
        links = (weights * self.family.link_object(means)).sum(axis=-1, keepdims=True)
        most = _MOST_TIMES_TYPICAL * self.family.mean(links)
        return (weights * np.minimum(means, most)).sum(axis=-1, keepdims=True)

    def innovation(
        self, forecasts: Floats, seen: Observations, is_new: Mask, weights: Callable[[], Floats]
    ) -> Innovation:
        family = self.family
        means = self._means(np.where(is_new, seen.values, forecasts) + seen.offset, seen.resolution)
        # All candidates are judged by one variance function. By its own, one that forecast next to
        # nothing would gain without limit from each zero.
        tangent = self._inside(self._average(means, weights()), seen.lump * seen.recent_share)
        slope = family.slope(family.link_object(tangent))
        errors = np.where(is_new, seen.values - forecasts, (seen.y - means) / slope)
        precision = seen.weight * slope**2 / family.variance(tangent)
        return Innovation(errors, precision, slope, family.discrete / (precision * seen.size))

    def corrected(
        self, found: Innovation, forecasts: Floats, gains: Floats, seen: Observations, is_new: Mask
    ) -> Floats:
        # As in a conjugate update, the mean moves that share of the way to the response.
        eta = forecasts + seen.offset
        mean = self._means(eta, seen.resolution)
        gains = np.maximum(gains, 1e-6)
        moved = self.linked(mean + gains * found.slope * found.errors, seen.resolution)
        kept = self.family.link_object(mean)
        # A state that has run past the least mean is drawn back to it.
        return np.where(is_new, found.errors, (moved - kept) / gains + (kept - eta))

    def mix(self, parts: Components, offset: Floats, weight: Floats, resolution: Floats) -> Mixture:
        family = self.family
        means = self._means(parts.means + offset[..., None, None], resolution[..., None, None])
        mean = self._average(means, parts.weights[:, None])
        slope = family.slope(family.link_object(mean))
        deviations = np.minimum(means, _MOST_TIMES_TYPICAL * mean) - mean
        doubt = np.sqrt(slope**2 * parts.state_variances + DISAGREEMENT * np.square(deviations))
        noise = parts.noise_variances * family.variance(mean) / weight[..., None, None]
        variance = parts.pooled(np.square(self.limited(doubt, mean)) + noise)
        return Mixture(mean[..., 0, 0], variance, np.full((len(mean), 1), float(family.power > 0)))


# --------------------------------------------------------------------------------------------------
# The working law of a forecast, in which a response's place is its score.

# A spread is well enough known once it rests on this many errors.
SETTLED = 5
# Past this score the law is a straight line, so that one wild score stays near its own size.
_FARTHEST = 4.0
# A little of the law stays unskewed, so that every response has a score.
MOST_SKEWED = 0.99
# Added to the degrees of freedom. A mixture has heavier tails than each part, by its variance.
ADDED_FREEDOM = 2.0


def least_spread(centre: Floats) -> Floats:
    """The spread that rounding alone gives a forecast."""
    return ROUNDING * np.abs(centre) + 1e-140


def bend_of_square(centre: Floats, spread: Floats) -> Floats:
    """The b of the square t + b t², whose least value lies just under a response of 0."""
    return spread / (4 * np.maximum(centre, 0.0) + spread / 2)


@dataclass(frozen=True, eq=False)
class Forecasts(PerRow):
    """The centre and spread of some forecasts, as a learner takes the response.

    The spread has `freedom` degrees of freedom, and is NaN where the past says too little.
    """

    centre: Floats
    spread: Floats
    freedom: Floats
    skewed: Floats

    @classmethod
    def empty(cls, shape: int | tuple[int, ...]) -> "Forecasts":
        return cls(*(np.full(shape, np.nan) for _ in range(4)))

    @property
    def is_known(self) -> Mask:
        return np.isfinite(self.spread) & np.isfinite(self.centre)

    @property
    def is_exact(self) -> Mask:
        """Mark those whose spread is rounding, as after a run of equal responses."""
        return self.spread <= least_spread(self.centre)

    def put(self, index: Any, values: "Forecasts") -> None:
        for whole, part in zip(self.arrays(), values.arrays(), strict=True):
            whole[index] = part

    def with_spread(self, spread: Floats) -> "Forecasts":
        return replace(self, spread=spread)

    def law(self, family: Family, rows: Rows, in_family: bool) -> ScoreMap:
        """The family's own law with this mean and variance if `in_family`, and else Student's."""
        spread = np.where(self.is_known, self.spread, 1.0)
        freedom = np.where(self.is_known, self.freedom, 1.0)
        if not in_family:
            skewed = np.minimum(np.nan_to_num(self.skewed), MOST_SKEWED)
            return Student(self.centre, spread, freedom + ADDED_FREEDOM, skewed)
        mean = np.nan_to_num(self.centre)
        # These laws have no degrees of freedom, so the variance allows for its own error.
        spread = spread * np.sqrt(1 + 2 / freedom)
        if not family.discrete:
            return _tweedie(mean, spread, family.power)
        law = family.working_law(mean, rows)
        # A law's moments are quadratic in the response, so two points give their expectation.
        spread = family.expected(spread, rows)
        below, above = law.moments(law.fit - spread), law.moments(law.fit + spread)
        dispersion = (below.observed + above.observed) / np.maximum(2 * below.per_unit, 1e-300)
        return replace(law, dispersion=np.clip(dispersion, 0.0, 1e12))


def _tweedie(mean: Floats, spread: Floats, power: float) -> TwoPartLaw:
    """The law with this mean and variance, and the chance of 0 that Tweedie's would have."""
    mean = np.maximum(mean, EDGE)
    relative_variance = (spread / mean) ** 2
    amounts = np.clip(1 / ((2 - power) * relative_variance), 1e-12, 500)
    nonzero = -np.expm1(-amounts)
    shape = 1 / (nonzero * relative_variance - np.exp(-amounts))
    return TwoPartLaw(mean, dispersion=1.0, zero=np.exp(-amounts), shape=np.clip(shape, 1e-3, 1e12))


@dataclass(frozen=True, eq=False)
class Student(ScoreMap):
    """Student's law about `fit`, whose quantiles are averaged with those of a square.

    The square has the same median and slope, and the share `skewed`. Student's t and the normal
    score are linked by the approximation of Wallace (1959).
    """

    spread: Floats
    freedom: Floats
    skewed: Floats

    @property
    def _bend(self) -> Floats:
        return bend_of_square(self.fit, self.spread)

    @property
    def _shrinkage(self) -> Floats:
        return (8 * self.freedom + 1) / (8 * self.freedom + 3)

    def _distance(self, scores: Floats | float) -> Floats:
        """How many spreads from `fit` the response of each score lies."""
        t = np.sqrt(self.freedom * np.expm1((scores / self._shrinkage) ** 2 / self.freedom))
        t = t * np.sign(scores)
        rising = np.maximum(t, -1 / (2 * self._bend))
        return (1 - self.skewed) * t + self.skewed * (rising + self._bend * rising**2)

    def response(self, scores: Floats | float) -> Floats:
        inner = np.clip(scores, -_FARTHEST, _FARTHEST)
        return self.fit + self.spread * (self._distance(inner) + (scores - inner))

    def threshold(self, y: Floats | float) -> Floats:
        with np.errstate(over="ignore"):
            distance = (y - self.fit) / self.spread
        inner = np.clip(distance, self._distance(-_FARTHEST), self._distance(_FARTHEST))
        vertex = -1 / (2 * self._bend)
        on_line = (inner - self.skewed * vertex / 2) / (1 - self.skewed)
        discriminant = np.maximum(1 + 4 * self.skewed * self._bend * inner, 0.0)
        t = np.where(on_line < vertex, on_line, 2 * inner / (1 + np.sqrt(discriminant)))
        scores = np.sign(t) * np.sqrt(self.freedom * np.log1p(t**2 / self.freedom))
        return self._shrinkage * scores + (distance - inner)


@dataclass(frozen=True, eq=False)
class Stretched(ScoreMap):
    """A `law` whose scores are divided by a `factor`."""

    law: ScoreMap
    factor: Floats

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.law.is_discrete

    def response(self, scores: Floats | float) -> Floats:
        return self.law.response(self.factor * scores)

    def threshold(self, y: Floats | float) -> Floats:
        return self.law.threshold(y) / self.factor

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        return self.law.score(y, draws) / self.factor
