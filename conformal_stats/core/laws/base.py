"""Working laws: a guess at the response's distribution, under which it is given a place."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.maps import ScoreMap

# --------------------------------------------------------------------------------------------------
# Working laws: a guess at the response's distribution, under which it is given a place.
#
# Probabilities are held as normal scores, Φ⁻¹(F), which keep their digits far out in both tails.

# A tail under this is about to underflow, and is taken from its asymptotic form.
FAR_TAIL = 1e-280
# The most by which a computed `angle` is off.
ANGLE_PRECISION = 2e-7
_NEWTON_STEPS = 8


class Jump(NamedTuple):
    """The normal scores of the probabilities below a value, and up to and including it."""

    below: Floats
    at_or_below: Floats


class Place(NamedTuple):
    """A quantile. All scores above `below` and up to `at_or_below` have the same one."""

    value: Floats
    below: Floats
    at_or_below: Floats

    def take(self, picks: Ints) -> "Place":
        return Place(self.value[picks], self.below[picks], self.at_or_below[picks])

    def holds(self, lowest: Floats, highest: Floats) -> Mask:
        """Whether all the scores between two angles have this quantile."""
        starts_under = (self.below < score_at(lowest)) | (self.below == -np.inf)
        return starts_under & (score_at(highest) <= self.at_or_below)


class Moments(NamedTuple):
    """Each row's share in the dispersion, which is Σ `observed` / Σ `per_unit`."""

    observed: Floats
    per_unit: Floats


class RootInformation(NamedTuple):
    """Bounds on the square root of the Fisher information in each parameter."""

    mean: Floats
    dispersion: Floats


@dataclass(frozen=True, eq=False)
class Law(ScoreMap):
    """One distribution for each entry of some arrays that broadcast.

    `fit` is the fitted mean. The law keeps its expected number of events at least `floor`,
    so that an event where none was fitted is surprising, and not impossible.
    """

    dispersion: Floats | float = 0.0
    floor: Floats | float = 0.0

    # Whether the law has a dispersion to learn.
    has_dispersion: ClassVar[bool] = True

    @property
    @abstractmethod
    def mean(self) -> Floats:
        """`fit`, raised to the floor."""

    def moved_to(self, means: Floats) -> Self:
        """The same laws around other values of the inverse link."""
        return replace(self, fit=means)

    def widened(self, variances: Floats) -> Self:
        """The laws when the inverse link is not known, but has about these variances."""
        return self

    def flat(self, shape: tuple[int, ...]) -> Self:
        """The same laws, broadcast to a shape and listed along one axis."""
        return self.changed(lambda array: flattened(array, shape))

    def shape_with(self, values: Floats | float) -> tuple[int, ...]:
        return np.broadcast_shapes(np.shape(values), *(array.shape for array in self.arrays()))

    @abstractmethod
    def jump(self, y: Floats) -> Jump:
        """The step of the distribution function at each y, which is a possible response."""

    @abstractmethod
    def place(self, scores: Floats) -> Place:
        """The least y at which each normal score is reached."""

    @abstractmethod
    def moments(self, y: Floats) -> Moments:
        """What each response says of the dispersion. It is smooth in `fit`."""

    def response(self, scores: Floats | float) -> Floats:
        """The quantile at each normal score."""
        shape = self.shape_with(scores)
        return self.flat(shape).place(flattened(scores, shape)).value.reshape(shape)

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        """The normal score of each response, placed within its step by a uniform draw."""
        return within(self.jump(y), draws)


@dataclass(frozen=True, eq=False)
class CountLaw(Law):
    """A law on the whole numbers from 0 to `highest`, whose quantiles are found by search."""

    is_discrete = True

    @property
    def highest(self) -> Floats | float:
        return np.inf

    @abstractmethod
    def guess(self, scores: Floats) -> Floats:
        """A cheap and rough quantile, not rounded."""

    @abstractmethod
    def root_information(self, other: Self) -> RootInformation:
        """Its greatest value among the laws whose parameters lie between these two's."""

    def agreed_response(self, others: Self, scores: Floats) -> Floats:
        place = self.place(scores)
        radius = self[:, None].radius(others).max(axis=1)
        angles = angle(scores)
        return np.where(place.holds(angles - radius, angles + radius), place.value, np.nan)

    def radius(self, other: Self) -> Floats:
        """The `distance`, kept finite and with room for rounding."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.fmin(self.distance(other), np.pi) + ANGLE_PRECISION

    def distance(self, other: Self) -> Floats:
        """A bound on how far the `angle` of any event's probability differs between two laws.

        By the Cramér–Rao inequality, that is at most the length of any path between them.
        """
        root_information = self.root_information(other)
        by_mean = root_information.mean * np.abs(other.mean - self.mean)
        return by_mean + root_information.dispersion * np.abs(other.dispersion - self.dispersion)

    def threshold(self, y: Floats | float) -> Floats:
        shape = self.shape_with(y)
        law = self.flat(shape)
        count = np.ceil(flattened(y, shape))
        possible = np.clip(count, 0, np.minimum(law.highest, 1e300))
        below = np.where(count > possible, np.inf, law.jump(possible).below)
        return just_above(below).reshape(shape)

    def place(self, scores: Floats) -> Place:
        found = Place(*np.empty((3, len(scores))))
        pending = np.arange(len(scores))
        least = np.zeros(len(scores))
        most = least + self.highest
        scores = np.clip(scores, -1e100, 1e100)
        with np.errstate(all="ignore"):
            start = self.guess(scores)
        y = np.fmin(np.fmax(np.rint(start), least), np.minimum(most, 1e300))
        law = self
        steps = 0
        while True:
            jump = law.jump(y)
            found.value[pending] = y
            found.below[pending] = jump.below
            found.at_or_below[pending] = jump.at_or_below
            too_low = jump.at_or_below < scores
            too_high = jump.below >= scores
            # Past 2⁵³, the next whole number is more than 1 away.
            gap = 1 + np.floor(y * 1e-14)
            least = np.where(too_low, y + gap, least)
            most = np.where(too_high, y - gap, most)
            missed = np.flatnonzero((too_low | too_high) & (least <= most) & (least < 1e300))
            if len(missed) == 0:
                return found
            pending = pending[missed]
            law = law[missed]
            scores = scores[missed]
            least = least[missed]
            most = most[missed]
            steps += 1
            if steps <= _NEWTON_STEPS:
                y = _newton_step(y[missed], jump.below[missed], jump.at_or_below[missed], scores)
            else:
                y = np.full(len(missed), np.nan)
            y = np.where(np.isfinite(y), np.clip(y, least, most), _midway(least, most))


def _newton_step(y: Floats, below: Floats, at_or_below: Floats, scores: Floats) -> Floats:
    """Newton's step toward a score, on the cube root of the count, where scores are straightest."""
    with np.errstate(all="ignore"):
        slope = at_or_below - below
        step = np.where(np.isinf(slope), 0.0, (scores - (below + at_or_below) / 2) / slope)
        return np.rint((y + 1) * (1 + step / (3 * (y + 1))) ** 3 - 1)


def _midway(least: Floats, most: Floats) -> Floats:
    """A whole number that halves a range, or a leap ahead where the range has no end."""
    halfway = np.floor(np.sqrt(least + 1) * np.sqrt(most + 1) - 1)
    return np.clip(np.where(np.isinf(most), 16 * least, halfway), least, most)


def flattened(array: Floats | float, shape: tuple[int, ...]) -> Floats:
    return np.broadcast_to(array, shape).ravel()


def just_above(scores: Floats) -> Floats:
    """Turn "at most this score" into "less than this one"."""
    return np.where(scores == -np.inf, scores, np.nextafter(scores, np.inf))


def normal_score(log_tail: Floats, upper: Mask | bool) -> Floats:
    """Φ⁻¹(F), from the log of F, or of 1 − F where `upper`."""
    from scipy.special import ndtri_exp

    scores = ndtri_exp(np.minimum(log_tail, 0.0))
    return np.where(upper, -scores, scores)


def within(jump: Jump, draws: Floats | None) -> Floats:
    """The normal score of the probability that lies a share `draws` of the way up each step.

    Without draws, it lies halfway.
    """
    from scipy.special import log_ndtr

    share = 0.5 if draws is None else draws
    upper = jump.below > 0
    side = np.where(upper, -1.0, 1.0)
    at_foot = log_ndtr(side * jump.below) + np.log1p(-share)
    at_top = log_ndtr(side * jump.at_or_below) + np.log(share)
    scores = normal_score(np.logaddexp(at_foot, at_top), upper)
    # Rounding must not move a score out of its own step.
    return np.minimum(np.maximum(scores, np.nextafter(jump.below, np.inf)), jump.at_or_below)


def skewed_quantile(scores: Floats, mean: Floats, spread: Floats, skewness: Floats) -> Floats:
    """Wilson and Hilferty's approximate quantile, from three moments."""
    shift = (scores - skewness / 6) / 3
    bend = skewness * shift / 2
    return mean + spread * shift * (3 + bend * (3 + bend))


def angle(scores: Floats) -> Floats:
    """The scale 2·arcsin √F − π/2, on which probabilities move no faster than their law."""
    from scipy.special import ndtr

    return np.sign(scores) * (np.pi / 2 - 2 * np.arcsin(np.sqrt(ndtr(-np.abs(scores)))))


def score_at(angles: Floats) -> Floats:
    """The inverse of `angle`. It is infinite at and beyond ±π/2."""
    from scipy.special import ndtri

    from_edge = np.fmax(np.pi / 2 - np.abs(angles), 0.0)
    return -np.sign(angles) * ndtri(np.sin(from_edge / 2) ** 2)


# --------------------------------------------------------------------------------------------------
# The floor on fitted means of counts.

_HIGHEST_FLOOR = 0.25


def floor_of_means(columns: int, rows: int | Ints) -> Floats:
    """Half an event, over the number of rows that typically inform a fitted mean.

    Leaving out a level's only event sends its mean to 0, and would send its score to infinity.
    """
    return np.minimum(columns / (2 * np.maximum(rows, 1)), _HIGHEST_FLOOR)
