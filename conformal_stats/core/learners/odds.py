"""A classifier's odds for one set of rows against another: density ratios and propensities."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.basis import find_basis
from conformal_stats.core.learners.estimators import predict_mean, train
from conformal_stats.core.learners.likelihood import Likelihood, newton
from conformal_stats.core.rows import Rows

# A standard normal prior on each whitened slope. It keeps a small sample from separating.
PENALTY = 1.0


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
        self.x, self.labels, self.classifier, self.seed = x, labels, classifier, seed
        self.trained = {} if trained is None else trained

    def fit(self, key: int, chosen: Mask) -> Callable[[Floats], Floats]:
        rows, labels = Rows(self.x).take(chosen), self.labels[chosen]
        if self.classifier is None:
            return _logistic(rows.x, labels)
        if key not in self.trained:
            self.trained[key] = train(self.classifier, rows.x, labels.astype(int), None, self.seed)
        classifier = self.trained[key]

        def odds(new: Floats) -> Floats:
            chance = predict_mean(classifier, new, binary=True) if len(new) else np.empty(0)
            return chance / np.maximum(1 - chance, 1e-100)

        return odds


def _with_intercept(x: Floats) -> Floats:
    return np.column_stack([np.ones(len(x)), x])


def _logistic(x: Floats, labels: Mask) -> Callable[[Floats], Floats]:
    prepare = np.asarray if x.shape[1] and (x[:, 0] == 1).all() else _with_intercept
    x = prepare(x)
    basis = find_basis(x)
    ridge = np.append(0.0, np.full(basis.rank - 1, PENALTY))
    problem = Likelihood(Rows(basis.whiten(x)), labels.astype(float), FAMILIES["binomial"], ridge)
    start = basis.project(x, np.full(len(x), np.log(labels.sum() / (~labels).sum())))
    coordinates = newton(problem, start, tolerance=1e-5)[0]
    return lambda new: np.exp(np.clip(basis.combine(prepare(new), coordinates), -300, 300))
