"""The speed goals of the quantile score, trials and labels, from data frame to sets."""

from functools import partial

import numpy as np
from mapie.classification import CrossConformalClassifier
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import conformal_stats as cs
from benchmarks import peers
from benchmarks.measure import formula, frames

FORMULA = formula()


def ours(data, new, **arguments):
    return cs.conformal(FORMULA, data, seed=1, **arguments).predict(new)


def counts(n, typical, dispersion):
    """The quantile score against Pearson's, on counts around a typical size."""
    rng = np.random.default_rng(1)
    data, new = frames(n)
    mean = typical * np.exp(0.5 * data["x0"])
    if dispersion:
        mean *= rng.gamma(1 / dispersion, dispersion, n)
    data["y"] = rng.poisson(mean)
    work = partial(ours, data, new, family="poisson")
    return work, [partial(work, score="pearson")]


def trials():
    rng = np.random.default_rng(1)
    data, new = frames(10_000, "binomial")
    herds = data.assign(n=rng.integers(1, 50, len(data)))
    herds["y"] = rng.binomial(herds["n"], expit(0.6 * data["x0"] + rng.normal(0, 0.3, len(data))))
    work = partial(ours, herds, new.assign(n=herds["n"]), family="binomial", trials="n")
    return work, [partial(ours, data, new, family="binomial")]


def mapie_labels(data, new):
    x, y, new_x = peers.designs(FORMULA, data, new)
    learner = LogisticRegression(C=np.inf, fit_intercept=False)
    peer = CrossConformalClassifier(learner, 0.95, "aps", cv=10, random_state=1)
    return peer.fit_conformalize(x, y.astype(int)).predict_set(new_x, agg_scores="crossval")


def labels():
    data, new = frames(10_000, new=1000)
    data["y"] = np.digitize(data["y"], [-0.5, 0.2, 0.8, 1.5])
    return partial(ours, data, new, family="multinomial"), [partial(mapie_labels, data, new)]


COUNTS = {
    "small counts": (2, 0.5),
    "counts in the thousands": (3000, 0.0),
    "overdispersed counts in the thousands": (3000, 0.1),
}
# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [
    (
        f"Quantile score, {name}, n = {n:,}",
        "our Pearson score",
        1 / 2.5,
        None,
        partial(counts, n, typical, dispersion),
    )
    for name, (typical, dispersion) in COUNTS.items()
    for n in (2000, 100_000)
] + [
    ("Successes out of trials, n = 10,000", "our binary response", 1 / 2, None, trials),
    ("Multinomial cv+, n = 10,000, 5 labels, 1,000 new rows", "MAPIE", 3, None, labels),
]
