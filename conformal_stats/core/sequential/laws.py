"""The working law of a forecast, in which a response's place is its score."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import EDGE, Family
from conformal_stats.core.laws.amounts import TwoPartLaw
from conformal_stats.core.maps import PerRow, ScoreMap
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.scales import ROUNDING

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
