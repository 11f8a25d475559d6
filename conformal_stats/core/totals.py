"""The error of a predicted total, by resampling the held-out errors of the fitted rows.

It has two parts: the new rows' own errors, and the error of the fit, which they all share. The
second is drawn by the Bayesian bootstrap. It is right in large samples, whatever the model.

References
----------
Rubin (1981), "The Bayesian bootstrap", Annals of Statistics 9.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints

DRAWS = 10_000
# So many of the largest terms of a sum are drawn one by one. The rest are drawn as one.
_SINGLE_TERMS = 40
# A stratum spans at least this ratio of units, and has at least so many rows.
_STRATUM_RATIO = 1.5
_STRATUM_ROWS = 12
# No stratum's spread is under this share of the typical one.
_LEAST_SPREAD = 0.1


class Chance:
    """The random numbers of one call. All its totals use the same, which saves drawing them."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._uniforms: dict[str, Floats] = {}

    def uniforms(self, purpose: str) -> Floats:
        if purpose not in self._uniforms:
            self._uniforms[purpose] = self._rng.random((_SINGLE_TERMS, DRAWS))
        return self._uniforms[purpose]

    @cached_property
    def exponentials(self) -> Floats:
        """Less their mean of 1."""
        return self._rng.standard_exponential((_SINGLE_TERMS, DRAWS)) - 1

    def skewed(self, variance: float, third_cumulant: float) -> Floats:
        """Draws with a mean of 0 and these cumulants, from a shifted gamma law."""
        if not variance > 0:
            return np.zeros(DRAWS)
        skewness = third_cumulant / variance**1.5
        shape = 4 / max(skewness**2, 1e-6)
        standard = (self._rng.standard_gamma(shape, DRAWS) - shape) / np.sqrt(shape)
        return np.copysign(np.sqrt(variance), skewness) * standard

    def student_factors(self, freedom: float) -> Floats:
        return np.sqrt(freedom / self._rng.chisquare(freedom, DRAWS))


def _largest_apart(values: Floats) -> tuple[Floats, Floats]:
    if len(values) <= _SINGLE_TERMS:
        return values, values[:0]
    order = np.argpartition(-np.abs(values), _SINGLE_TERMS)
    return values[order[:_SINGLE_TERMS]], values[order[_SINGLE_TERMS:]]


def _resampled_sum(units: Floats, scores: Floats, chance: Chance, purpose: str) -> Floats:
    """Draws of Σ unit · score, with each score drawn from some whose mean is 0."""
    single, rest = _largest_apart(units)
    picks = (chance.uniforms(purpose)[: len(single)] * len(scores)).astype(np.intp)
    variance = float(rest @ rest) * np.mean(scores**2)
    third_cumulant = (rest**2 @ rest) * np.mean(scores**2 * scores)
    return single @ scores[picks] + chance.skewed(variance, third_cumulant)


def _bootstrapped_sum(influences: Floats, chance: Chance) -> Floats:
    """Draws of Σ (w − 1) · influence, for exponential weights w."""
    single, rest = _largest_apart(influences)
    others = chance.skewed(float(rest @ rest), float(2 * rest**2 @ rest))
    return single @ chance.exponentials[: len(single)] + others


def _with_spread(values: Floats, variance: float) -> Floats:
    centred = values - values.mean()
    return centred * np.sqrt(variance / (np.mean(centred**2) or 1.0))


def _edges_of_strata(units: Floats) -> Floats:
    """The least unit of each stratum but the lowest, cut from the largest down."""
    ordered = np.sort(units)
    edges: list[float] = []
    stop = len(ordered)
    while True:
        least = min(ordered[stop - 1] / _STRATUM_RATIO, ordered[max(stop - _STRATUM_ROWS, 0)])
        stop = int(ordered.searchsorted(least))
        if stop < _STRATUM_ROWS:
            return np.array(edges[::-1])
        edges.append(least)


class Summands(NamedTuple):
    """Some rows' predictions, the units of their errors, and any clusters numbered from 0."""

    predictions: Floats
    units: Floats
    clusters: Ints | None = None


class Floor(NamedTuple):
    """The least `spread` of some errors, and `scores` that stand in if they show under half of it.

    Rows that happen to have no event show no error at all.
    """

    spread: float
    scores: Floats


class HeldOutErrors:
    """The errors of some fitted rows, as scores.

    A wrong model can be far too high where its units are large, and right elsewhere. So rows of
    like units form a stratum, with a bias and a spread of its own.
    """

    def __init__(self, held: Summands, y: Floats, floor: Floor | None = None) -> None:
        self.clusters = held.clusters
        self._edges = _edges_of_strata(held.units)
        self._strata = strata = self._edges.searchsorted(held.units, "right")
        errors = y - held.predictions
        self._sizes = np.bincount(strata, held.units)
        self._biases = np.bincount(strata, errors) / self._sizes
        self.errors = errors - self._biases[strata] * held.units
        variances = np.bincount(strata, self.errors**2) / np.bincount(strata, held.units**2)
        least = _LEAST_SPREAD * np.sqrt(variances.mean()) + 1e-50
        self._spreads = np.maximum(np.sqrt(variances), max(least, floor.spread if floor else 0))
        self.units = held.units * self._spreads[strata]
        # The variance of each row's error that its stratum happened not to show.
        self.unseen = np.maximum(self._spreads**2 - variances, 0)[strata] * held.units**2
        self.scores = _with_spread(self.errors / self.units, 1.0)
        if floor is not None and self.unseen.sum() > self.errors @ self.errors:
            self.scores = floor.scores
        self.count = len(y) if self.clusters is None else int(self.clusters.max()) + 1

    def corrected(self, new: Summands) -> tuple[Summands, Floats]:
        """New rows with the bias and the spread of their strata.

        Beside them, for each fitted row: how many times over its error enters their total.
        """
        strata = self._edges.searchsorted(new.units, "right")
        ratios = np.bincount(strata, new.units, len(self._sizes)) / self._sizes
        predictions = new.predictions + self._biases[strata] * new.units
        units = new.units * self._spreads[strata]
        return Summands(predictions, units, new.clusters), ratios[self._strata]

    def draws(self, new: Summands, influences: Floats, chance: Chance) -> Floats:
        """Errors of the total of some corrected rows.

        `influences` are those of each fitted row or cluster on it.
        """
        if self.clusters is None or new.clusters is None:
            own = _resampled_sum(new.units, self.scores, chance, "rows")
        else:
            effects, within = self._by_cluster
            own = _resampled_sum(np.bincount(new.clusters, new.units), effects, chance, "clusters")
            own += _resampled_sum(new.units, within, chance, "rows")
        whole = own + _bootstrapped_sum(influences, chance)
        return whole * chance.student_factors(self.count - 1)

    @cached_property
    def _by_cluster(self) -> tuple[Floats, Floats]:
        """The clusters' effects, and the rows' scores about them, with their moments' variances."""
        assert self.clusters is not None
        units = self.units
        sizes = np.bincount(self.clusters, units)
        sums = np.bincount(self.clusters, self.errors)
        pairs = sizes @ sizes - units @ units
        products = sums @ sums - self.errors @ self.errors
        whole = np.mean(self.scores**2)
        between = np.clip(products / pairs, 0, whole) if pairs > 1e-9 * (sizes @ sizes) else whole
        means = sums / sizes
        within = self.scores - means[self.clusters]
        return _with_spread(means, between), _with_spread(within, whole - between)
