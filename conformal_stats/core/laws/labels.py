"""The working laws of labels, and of successes out of trials."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.laws.base import (
    FAR_TAIL,
    CountLaw,
    Jump,
    Moments,
    Place,
    RootInformation,
    just_above,
    normal_score,
    skewed_quantile,
    within,
)
from conformal_stats.core.maps import ScoreMap

# --------------------------------------------------------------------------------------------------
# The working laws of one trial, and of successes out of several.

_LEAST_FLOOR = 1e-12
_MOST_CORRELATION = 0.95


@dataclass(frozen=True, eq=False)
class BernoulliLaw(CountLaw):
    """One trial, which succeeds with probability `fit`."""

    has_dispersion = False

    @property
    def highest(self) -> float:
        return 1.0

    @cached_property
    def mean(self) -> Floats:
        floor = np.maximum(self.floor, _LEAST_FLOOR)
        return np.clip(self.fit, floor, 1 - floor)

    @cached_property
    def cut(self) -> Floats:
        """The normal score above which the trial succeeds."""
        from scipy.special import ndtri

        return -ndtri(self.mean)

    def guess(self, scores: Floats) -> Floats:
        return self.response(scores)

    def response(self, scores: Floats | float) -> Floats:
        return (scores > self.cut).astype(float)

    def sizes(self, scores: Floats) -> Floats:
        """How far each score lies toward the less likely label, and 0 if it lies the other way.

        A symmetric set then takes the labels in falling order of probability.
        """
        return np.maximum(np.where(self.cut >= 0, scores, -scores), 0.0)

    def jump(self, y: Floats) -> Jump:
        return Jump(np.where(y > 0, self.cut, -np.inf), np.where(y > 0, np.inf, self.cut))

    def place(self, scores: Floats) -> Place:
        y = self.guess(scores)
        jump = self.jump(y)
        return Place(y, jump.below, jump.at_or_below)

    def moments(self, y: Floats) -> Moments:
        nothing = np.zeros(self.shape_with(y))
        return Moments(nothing, nothing)

    def root_information(self, other: Self) -> RootInformation:
        variance = _least_variance(self.mean, other.mean)
        return RootInformation(1 / np.sqrt(variance), np.zeros_like(variance))


@dataclass(frozen=True, eq=False)
class BetaBinomialLaw(CountLaw):
    """Successes out of `trials`, any two of which have the correlation `dispersion`.

    The beta-binomial has at most y successes when one ratio of four gamma variables is small.
    Merging those in pairs leaves one incomplete beta function, whatever the number of trials:
    with θ = ρ/(1 − ρ), s = (y + 1)θ + 1 − p and t = (n − y)θ + p, it is

        F(y) = I(s/(s + t); (n − y)p/t, (y + 1)(1 − p)/s)

    That is exact without correlation, and otherwise within 0.025 of the beta-binomial's.
    """

    trials: Floats | float = 1.0

    @property
    def highest(self) -> Floats | float:
        return self.trials

    @cached_property
    def chance(self) -> Floats:
        floor = np.maximum(self.floor / self._divisor, _LEAST_FLOOR)
        return np.clip(self.fit / self._divisor, floor, 1 - floor)

    @cached_property
    def mean(self) -> Floats:
        return self.trials * self.chance

    def moved_to(self, means: Floats) -> Self:
        return replace(self, fit=means * self.trials)

    def widened(self, variances: Floats) -> Self:
        odds = variances / (self.chance * (1 - self.chance))
        return replace(self, dispersion=(self.dispersion + odds) / (1 + odds))

    @property
    def _divisor(self) -> Floats:
        return np.maximum(self.trials, 1.0)

    @cached_property
    def contagion(self) -> Floats:
        """1/(a + b), for the shapes a and b of the beta law."""
        correlation = np.where(self.trials > 1, np.minimum(self.dispersion, _MOST_CORRELATION), 0.0)
        return correlation / (1 - correlation)

    def guess(self, scores: Floats) -> Floats:
        inflation = (1 + self.trials * self.contagion) / (1 + self.contagion)
        spread = np.sqrt(self.mean * (1 - self.chance) * inflation)
        lean = (1 + 2 * self.trials * self.contagion) / (1 + 2 * self.contagion)
        return skewed_quantile(scores, self.mean, spread, (1 - 2 * self.chance) * lean / spread)

    def jump(self, y: Floats) -> Jump:
        return Jump(self._cut(y - 1), self._cut(y))

    def _cut(self, y: Floats) -> Floats:
        """The normal score of at most y successes."""
        cuts = np.where(y < 0, -np.inf, np.inf)
        inside = np.flatnonzero((y >= 0) & (y < self.trials))
        law = self[inside]
        successes = y[inside] + 1
        failures = law.trials - y[inside]
        lower_part = successes * law.contagion + (1 - law.chance)
        upper_part = failures * law.contagion + law.chance
        lower_shape = failures * law.chance / upper_part
        upper_shape = successes * (1 - law.chance) / lower_part
        upper = successes * (1 - law.chance) > failures * law.chance
        log_tail = _log_beta_tail(
            np.where(upper, upper_shape, lower_shape),
            np.where(upper, lower_shape, upper_shape),
            np.where(upper, upper_part, lower_part) / (lower_part + upper_part),
        )
        cuts[inside] = normal_score(log_tail, upper)
        return cuts

    def moments(self, y: Floats) -> Moments:
        chance = self.fit / self._divisor
        variance = np.abs(chance * (1 - chance))
        # The sum, over pairs of a row's trials, of the products of their errors.
        pairs = (y - self.fit) ** 2 - y * (1 - 2 * chance) - self.fit * chance
        damping = 1 + self.trials * variance
        return Moments(pairs / (self._divisor * damping), (self._divisor - 1) * variance / damping)

    def root_information(self, other: Self) -> RootInformation:
        """Each probability is that one gamma variable exceeds another, so their laws bound it.

        With chance p = 1 − q, contagion c and n trials, the log of the ratio of their means is
        logit p and a constant. The reciprocals of their shapes are c/p and c/q, plus two terms of
        at least 1/n that add up to at least 4/(n + 1). The log of a shape has information under 1.
        """
        n = self._divisor
        least = np.minimum(self.contagion, other.contagion)
        most = np.maximum(self.contagion, other.contagion)
        variance = _least_variance(self.chance, other.chance)
        chances = np.minimum(self.chance, other.chance), 1 - np.maximum(self.chance, other.chance)
        in_chance = 1 / (variance * least + 4 * variance**2 / (n + 1))
        in_chance += sum((most / (p * (most + p / n))) ** 2 for p in chances)
        # Without contagion it is the binomial law.
        in_chance = np.where(most == 0, n / variance, in_chance)
        in_contagion = sum((least + p / n) ** -2.0 for p in chances)
        return RootInformation(np.sqrt(in_chance) / n, np.sqrt(in_contagion) * (1 + most) ** 2)


def _least_variance(first: Floats, second: Floats) -> Floats:
    return np.minimum(first * (1 - first), second * (1 - second))


def _log_beta_tail(a: Floats, b: Floats, x: Floats) -> Floats:
    """The log of the regularised incomplete beta function, for x under the mean."""
    from scipy.special import betainc, betaln

    tail = betainc(a, b, x)
    log_tail = np.log(np.maximum(tail, FAR_TAIL))
    far = np.flatnonzero(tail < FAR_TAIL)
    a = a[far]
    b = b[far]
    x = x[far]
    leading = a * np.log(x) + b * np.log1p(-x) - np.log(a) - betaln(a, b)
    log_tail[far] = leading - np.log1p(-x * (a + b) / (a + 1))
    return log_tail


# --------------------------------------------------------------------------------------------------
# The working laws of labels, which are coded 0, 1, and so on.

# Every label keeps a step of its own, also one that the fitting rows lack.
_LEAST_PROBABILITY = 1e-12


def cuts_of(probabilities: Floats) -> Floats:
    """The normal scores of the cumulative probabilities of each row, from −∞ to ∞."""
    from scipy.special import ndtri

    steps = np.maximum(probabilities, _LEAST_PROBABILITY)
    steps /= steps.sum(axis=1, keepdims=True)
    below = steps[:, :-1].cumsum(axis=1)
    above = steps[:, :0:-1].cumsum(axis=1)[:, ::-1]
    inner = np.copysign(ndtri(np.minimum(below, above)), below - above)
    edge = np.full((len(steps), 1), np.inf)
    return np.hstack([-edge, inner, edge])


def entry(table: Floats, places: Ints) -> Floats:
    """Pick one entry along a table's last axis, by places that broadcast against the rest."""
    shape = np.broadcast_shapes(table.shape[:-1], np.shape(places))
    table = np.broadcast_to(table, (*shape, table.shape[-1]))
    places = np.broadcast_to(places, shape).astype(np.intp)
    return np.take_along_axis(table, places[..., None], axis=-1)[..., 0]


@dataclass(frozen=True, eq=False)
class OrderedLaw(ScoreMap):
    """Labels in their own order. Label k has the scores from `cuts[k]` to `cuts[k + 1]`.

    `fit` is the likeliest label.
    """

    cuts: Floats
    is_discrete = True

    @classmethod
    def of(cls, probabilities: Floats) -> Self:
        return cls(probabilities.argmax(axis=1).astype(float), cuts_of(probabilities))

    def response(self, scores: Floats | float) -> Floats:
        passed = np.expand_dims(scores, -1) > self.cuts[..., 1:-1]
        return passed.sum(axis=-1, dtype=float)

    def threshold(self, y: Floats | float) -> Floats:
        return just_above(entry(self.cuts, np.clip(np.ceil(y), 0, self.cuts.shape[-1] - 1)))

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        return within(Jump(entry(self.cuts, y), entry(self.cuts, y + 1)), draws)


@dataclass(frozen=True, eq=False)
class RankedLaw(OrderedLaw):
    """Labels in falling order of probability, where label k comes at `ranks[k]`.

    That order differs by row, so thresholds do not rise with y. Just under a label's code the
    threshold is where its scores start, and just over it, where they end.
    """

    ranks: Ints
    is_ordered = False

    @classmethod
    def of(cls, probabilities: Floats) -> Self:
        order = np.argsort(-probabilities, axis=1, kind="stable")
        cuts = cuts_of(np.take_along_axis(probabilities, order, axis=1))
        return cls(order[:, 0].astype(float), cuts, order.argsort(axis=1))

    def response(self, scores: Floats | float) -> Floats:
        has_rank = self.ranks == super().response(scores)[..., None]
        return has_rank.argmax(axis=-1).astype(float)

    def threshold(self, y: Floats | float) -> Floats:
        label = np.clip(np.rint(y), 0, self.ranks.shape[-1] - 1)
        return super().threshold(entry(self.ranks, label) + (y > label))

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        return super().score(entry(self.ranks, y), draws)
