"""A classifier's odds for one set of rows against another: density ratios and propensities."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.blocks import blocks
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.estimators.fit import predict_mean, train
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.core.learners.glm.maximum import best_coordinates
from conformal_stats.core.rows import Rows, take

# A standard normal prior on each standardised slope. It keeps a small sample from separating.
PENALTY = 1.0
_LARGEST_LOG_ODDS = 300.0
_CUT = 0.02
_KNOTS = 100
# More rows than these add nothing to the ranks, or of one kind to the regression.
_ROWS_RANKED = 20_000
_ROWS_FITTED = 50_000


class OddsLearner:
    """Learns the odds of `labels` from subsets of the rows of `x`.

    Without a `classifier`, that is by logistic regression on bounded features. `trained` holds the
    classifiers by key, and any that it starts with are not trained again.
    """

    def __init__(
        self, x: Floats, labels: Mask, classifier: Any, seed: int, trained: dict[int, Any]
    ) -> None:
        self.x = x
        self.labels = labels
        self.classifier = classifier
        self.seed = seed
        self.trained = trained

    @cached_property
    def features(self) -> "BoundedFeatures":
        return BoundedFeatures.of(self.x)

    def fit(self, key: int, chosen: Mask) -> Callable[[Floats], Floats]:
        """Learn from the `chosen` rows, and return the odds as a function of a design."""
        picks = np.flatnonzero(chosen)
        if self.classifier is None:
            return self._logistic_odds(picks)
        if key not in self.trained:
            labels = self.labels[picks].astype(int)
            self.trained[key] = train(self.classifier, take(self.x, picks), labels, None, self.seed)
        classifier = self.trained[key]

        def odds(new: Floats) -> Floats:
            if len(new) == 0:
                return np.empty(0)
            chance = predict_mean(classifier, new, binary=True)
            return chance / np.maximum(1 - chance, 1e-100)

        return odds

    def _logistic_odds(self, picks: Ints) -> Callable[[Floats], Floats]:
        """With a free intercept, and a ridge penalty on the rest."""
        features = self.features
        labels = self.labels[picks]
        share = labels.mean()
        # Each kind of row is thinned alone, so that a rare kind keeps all of its rows.
        kinds = [picks[labels], picks[~labels]]
        kept = [kind[thinned(len(kind), _ROWS_FITTED)] for kind in kinds]
        z = features.at(take(self.x, np.concatenate(kept)))
        y = np.repeat([1.0, 0.0], [len(each) for each in kept])
        ridge = np.append(0.0, np.full(z.shape[1] - 1, PENALTY))
        start = np.append(np.log(y.mean() / (1 - y.mean())), np.zeros(z.shape[1] - 1))
        problem = Likelihood(Rows(z), y, FAMILIES["binomial"], ridge)
        slopes, _ = best_coordinates(problem, start, tolerance=1e-5)
        slopes[0] += np.log(share / (1 - share)) - start[0]

        def odds(new: Floats) -> Floats:
            log_odds = np.empty(len(new))
            for block in blocks(len(new), len(slopes)):
                log_odds[block] = features.at(new[block]) @ slopes
            return np.exp(np.clip(log_odds, -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS))

        return odds


@dataclass(frozen=True, eq=False)
class BoundedFeatures:
    """Standardised functions of each column, none of which a far row can make large.

    A column with over two values gives its rank share u, (u − ½)², and its normal score and its own
    value, both cut where u reaches `_CUT` or 1 − `_CUT`. Any other column stays as it is.
    """

    # By column, some of its values and their rank shares.
    knots: list[tuple[Floats, Floats]]
    centre: Floats | float = 0.0
    spread: Floats | float = 1.0

    @classmethod
    def of(cls, x: Floats) -> "BoundedFeatures":
        sample = x[thinned(len(x), _ROWS_RANKED)]
        knots = []
        for column in sample.T:
            values, counts = np.unique(column, return_counts=True)
            shares = (counts.cumsum() - counts / 2) / len(column)
            kept = np.unique(np.linspace(0, len(values) - 1, _KNOTS).round().astype(int))
            knots.append((values[kept], shares[kept]))
        raw = cls(knots).at(sample)
        spread = raw.std(axis=0)
        spread[spread <= 1e-12 * np.abs(raw).max(axis=0)] = np.inf
        centre = raw.mean(axis=0)
        # The first column is the intercept.
        centre[0] = 0.0
        spread[0] = 1.0
        return cls(knots, centre, spread)

    def at(self, x: Floats) -> Floats:
        from scipy.special import ndtri

        features = [np.ones(len(x))]
        for column, (values, shares) in zip(x.T, self.knots, strict=True):
            if len(values) <= 2:
                features.append(column.clip(values[0], values[-1]))
                continue
            u = np.interp(column, values, shares)
            cut = column.clip(*np.interp([_CUT, 1 - _CUT], shares, values))
            features += [u, (u - 0.5) ** 2, ndtri(u.clip(_CUT, 1 - _CUT)), cut]
        return (np.array(features).T - self.centre) / self.spread
