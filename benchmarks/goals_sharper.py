"""The speed goals of `scale="auto"`, ridge and `by="~ terms"`, from data frame to intervals."""

from functools import partial

from mapie.conditional_conformal_prediction import ConditionalSplitConformalRegressor
from mapie.regression import CrossConformalRegressor
from sklearn.linear_model import LinearRegression, RidgeCV

import conformal_stats as cs
from benchmarks import peers
from benchmarks.measure import formula, frames

# With the intercept, these terms have 10 columns.
BY = formula(9).removeprefix("y ")


def ours(text, data, new, **arguments):
    return cs.conformal(text, data, seed=1, **arguments).predict(new)


def mapie_ridge(text, data, new):
    x, y, new_x = peers.designs(text, data, new)
    peer = CrossConformalRegressor(RidgeCV(), 0.95, cv=10)
    return peer.fit_conformalize(x, y).predict_interval(new_x)


def mapie_conditional(text, data, new):
    peer = ConditionalSplitConformalRegressor(
        lambda x: x[:, :10], LinearRegression(fit_intercept=False), 0.95, prefit=False
    )
    x, y, new_x = peers.designs(text, data, new)
    half = len(data) // 2
    peer.fit(x[:half], y[:half])
    return peer.conformalize(x[half:], y[half:]).predict_interval(new_x)


def against(peer, n, p=10, new=None, **arguments):
    problem = (formula(p), *frames(n, p=p, new=new))
    return partial(ours, *problem, **arguments), [partial(peer, *problem)] if peer else []


# The work, its peer, the least speed-up, the most memory in GB, and how to build the two.
TARGETS = [
    (
        '`scale="auto"`, n = 10,000',
        "MAPIE's linear CQR",
        20,
        None,
        lambda: against(peers.mapie_cqr, 10_000, scale="auto"),
    ),
    (
        "ridge cv+, n = 1,000 with 50 predictors",
        "MAPIE with `RidgeCV`",
        10,
        None,
        lambda: against(mapie_ridge, 1000, p=50, penalty="ridge"),
    ),
    (
        '`by="~ terms"`, 2,000 on 2,000 with 10 columns',
        "MAPIE's conditional regressor",
        30,
        None,
        lambda: against(mapie_conditional, 4000, new=2000, by=BY),
    ),
    ('`scale="auto"`, n = 1,000,000', "", None, 2, lambda: against(None, 10**6, scale="auto")),
    ("ridge cv+, n = 1,000,000", "", None, 2, lambda: against(None, 10**6, penalty="ridge")),
    ('`by="~ terms"`, n = 1,000,000', "", None, 2, lambda: against(None, 10**6, by=BY)),
]
