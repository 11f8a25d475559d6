"""The speed goal of leaving out clusters, from data frame to intervals."""

from functools import partial

import numpy as np
from mapie.regression import CrossConformalRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneGroupOut

import conformal_stats as cs
from benchmarks import peers
from benchmarks.measure import formula, frames

FORMULA = formula()


def ours(data, new, **arguments):
    return cs.conformal(FORMULA, data, seed=1, **arguments).predict(new)


def mapie_groups(data, new):
    x, y, new_x = peers.designs(FORMULA, data, new)
    peer = CrossConformalRegressor(
        LinearRegression(fit_intercept=False), 0.95, cv=LeaveOneGroupOut()
    )
    return peer.fit_conformalize(x, y, groups=data["subject"].to_numpy()).predict_interval(new_x)


def clustered():
    data, new = frames(10_000)
    data["subject"] = np.random.default_rng(1).integers(500, size=len(data))
    return partial(ours, data, new, cluster="subject"), [partial(mapie_groups, data, new)]


# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [
    ("jackknife+, 10,000 rows in 500 clusters", "MAPIE, `LeaveOneGroupOut`", 100, None, clustered),
]
