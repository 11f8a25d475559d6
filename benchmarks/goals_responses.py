"""The speed goal of labels, from data frame to sets."""

from functools import partial

import numpy as np
from mapie.classification import CrossConformalClassifier
from sklearn.linear_model import LogisticRegression

import conformal_stats as cs
from benchmarks import peers
from benchmarks.measure import formula, frames

FORMULA = formula()


def ours(data, new, **arguments):
    return cs.conformal(FORMULA, data, seed=1, **arguments).predict(new)


def mapie_labels(data, new):
    x, y, new_x = peers.designs(FORMULA, data, new)
    learner = LogisticRegression(C=np.inf, fit_intercept=False)
    peer = CrossConformalClassifier(learner, 0.95, "aps", cv=10, random_state=1)
    return peer.fit_conformalize(x, y.astype(int)).predict_set(new_x, agg_scores="crossval")


def labels():
    data, new = frames(10_000, new=1000)
    data["y"] = np.digitize(data["y"], [-0.5, 0.2, 0.8, 1.5])
    return partial(ours, data, new, family="multinomial"), [partial(mapie_labels, data, new)]


# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [("Multinomial cv+, n = 10,000, 5 labels, 1,000 new rows", "MAPIE", 3, None, labels)]
