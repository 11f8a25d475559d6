"""A classifier's odds for one set of rows against another: density ratios and propensities."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.estimators.fit import predict_mean, train
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.core.learners.glm.maximum import best_coordinates
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.rows import Rows, take

# A standard normal prior on each whitened slope. It keeps a small sample from separating.
PENALTY = 1.0
_LARGEST_LOG_ODDS = 300.0


class OddsLearner:
    """Learns the odds of `labels` from subsets of the rows of `x`.

    `trained` holds the classifiers by key, and any that it starts with are not trained again.
    """

    def __init__(
        self,
        x: Floats,
        labels: Mask,
        classifier: Any = None,
        seed: int = 0,
        trained: dict[int, Any] | None = None,
    ) -> None:
        self.x = x
        self.labels = labels
        self.classifier = classifier
        self.seed = seed
        self.trained = {} if trained is None else trained

    def fit(self, key: int, chosen: Mask) -> Callable[[Floats], Floats]:
        """Learn from the `chosen` rows, and return the odds as a function of a design."""
        x = take(self.x, np.flatnonzero(chosen))
        labels = self.labels[chosen]
        if self.classifier is None:
            return _logistic_odds(x, labels)
        if key not in self.trained:
            self.trained[key] = train(
                self.classifier, x, labels.astype(int), weights=None, seed=self.seed
            )
        classifier = self.trained[key]

        def odds(new: Floats) -> Floats:
            if len(new) == 0:
                return np.empty(0)
            chance = predict_mean(classifier, new, binary=True)
            return chance / np.maximum(1 - chance, 1e-100)

        return odds


def _logistic_odds(x: Floats, labels: Mask) -> Callable[[Floats], Floats]:
    """The odds by logistic regression, with a free intercept and a ridge penalty on the rest."""
    has_intercept = x.shape[1] > 0 and (x[:, 0] == 1).all()

    def with_intercept(design: Floats) -> Floats:
        return design if has_intercept else np.column_stack([np.ones(len(design)), design])

    x = with_intercept(x)
    basis = find_basis(x)
    ridge = np.append(0.0, np.full(basis.rank - 1, PENALTY))
    problem = Likelihood(Rows(basis.whiten(x)), labels.astype(float), FAMILIES["binomial"], ridge)
    overall_log_odds = np.log(labels.mean() / (1 - labels.mean()))
    start = basis.project(x, np.full(len(x), overall_log_odds))
    coordinates, _ = best_coordinates(problem, start, tolerance=1e-5)

    def odds(new: Floats) -> Floats:
        log_odds = basis.combine(with_intercept(new), coordinates)
        return np.exp(np.clip(log_odds, -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS))

    return odds
