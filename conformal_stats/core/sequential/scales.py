"""The scales on which a response is filtered: its own and its root, or that of a link."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import Family

# The candidates' disagreement counts this many times in a forecast's variance. Their weights come
# from single steps, and so are too sure of which will do best over many.
DISAGREEMENT = 4.0
# A standard deviation under this share of a response is rounding.
ROUNDING = 1e-13
# Zeros drive a mean no lower than this share of the least response above zero.
_LEAST_MEAN = 0.05


class Observations(NamedTuple):
    """What each series showed at a time: the mean of `size` rows, with their mean `weight`.

    Each array has an axis for the series, one for the scales, and one that spans the candidates.
    """

    y: Floats
    offset: Floats
    weight: Floats
    size: Floats
    # About the least response above 0.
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
    log_slope: Floats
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

    def pooled(self, variances: Floats, deviations: Floats) -> Floats:
        """The variance of the mixture, given how far each forecast lies from the centre.

        Standard deviations are averaged, so that a vague candidate of little weight adds little.
        """
        return np.square(self.average(np.sqrt(variances + DISAGREEMENT * np.square(deviations))))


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
    def innovation(self, forecasts: Floats, seen: Observations, is_new: Mask) -> Innovation:
        """Compare a response with its forecasts, which mean nothing where it `is_new`."""

    def corrected(
        self, errors: Floats, forecasts: Floats, gains: Floats, seen: Observations, is_new: Mask
    ) -> Floats:
        """The errors by which to update, where the forecast itself moves by `gains` times them."""
        return errors

    @abstractmethod
    def mix(self, parts: Components, offset: Floats, weight: Floats) -> Mixture:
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

    def innovation(self, forecasts: Floats, seen: Observations, is_new: Mask) -> Innovation:
        return Innovation(seen.values - forecasts, seen.weight, seen.log_slope)

    def mix(self, parts: Components, offset: Floats, weight: Floats) -> Mixture:
        means = parts.means.copy()
        variances = parts.state_variances + parts.noise_variances / weight[..., None, None]
        squares = np.square(np.maximum(means[:, :, 1] / 2, 0.0))
        means[:, :, 1] = squares
        # The delta method, with a second term that keeps a variance where the root is near 0.
        variances[:, :, 1] *= squares + variances[:, :, 1] / 8
        centre = parts.average(means)
        variance = parts.pooled(variances, means - centre[..., None, None])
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

    def _tangent(self, forecasts: Floats, seen: Observations) -> tuple[Floats, Floats]:
        """The mean at each forecast, kept off the edges, and its slope there."""
        family = self.family
        mean = self._inside(family.mean(forecasts + seen.offset), _LEAST_MEAN * seen.resolution)
        return mean, family.slope(family.link_object(mean))

    def innovation(self, forecasts: Floats, seen: Observations, is_new: Mask) -> Innovation:
        mean, slope = self._tangent(np.where(is_new, seen.values, forecasts), seen)
        errors = np.where(is_new, seen.values - forecasts, (seen.y - mean) / slope)
        precision = seen.weight * slope**2 / self.family.variance(mean)
        least = self.family.discrete / (precision * seen.size)
        return Innovation(errors, precision, -np.log(np.abs(slope)), least)

    def corrected(
        self, errors: Floats, forecasts: Floats, gains: Floats, seen: Observations, is_new: Mask
    ) -> Floats:
        # As in a conjugate update, the mean moves that share of the way to the response.
        mean, slope = self._tangent(forecasts, seen)
        gains = np.maximum(gains, 1e-6)
        moved = self.linked(mean + gains * slope * errors, seen.resolution)
        return np.where(is_new, errors, (moved - self.family.link_object(mean)) / gains)

    def mix(self, parts: Components, offset: Floats, weight: Floats) -> Mixture:
        eta = parts.average(parts.means)
        mean = self.family.mean(eta + offset)
        slope = self.family.slope(eta + offset)[..., None, None]
        noise = parts.noise_variances * (self.family.variance(mean) / weight)[..., None, None]
        deviations = slope * (parts.means - eta[..., None, None])
        variance = parts.pooled(slope**2 * parts.state_variances + noise, deviations)
        return Mixture(mean, variance, np.full((len(mean), 1), float(self.family.power > 0)))
