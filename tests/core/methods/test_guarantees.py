"""Coverage under wrong models, by simulation."""

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsRegressor

import conformal_stats as cs


def misfit(family, rng, n):
    """A bent mean, an omitted variable, and noise that is not the family's."""
    x, hidden = rng.normal(size=(2, n))
    mean = np.exp(1.5 + np.sin(2 * x) + 0.4 * hidden)
    y = {
        "gaussian": lambda: mean + rng.standard_t(2, n),
        "gamma": lambda: mean * rng.lognormal(0, 0.3, n),
        "binomial": lambda: rng.binomial(1, mean / (5 + mean)),
    }.get(family, lambda: rng.poisson(mean * rng.exponential(size=n)))()
    return pd.DataFrame({"x": x, "y": y})


@pytest.mark.parametrize(
    "family", ["gaussian", "poisson", "binomial", "negative_binomial", "gamma"]
)
def test_every_method_covers_under_a_wrong_model(family):
    methods = {
        "jackknife+": {},
        "split": {"method": "split"},
        "cv+": {"method": "cv+", "folds": 3},
        "cqr": {"method": "split", "score": "cqr"},
        "scale": {"method": "split", "scale": "~ x"},
        "learner": {"method": "split", "learner": KNeighborsRegressor(3)},
    } | ({"full": {"method": "full"}} if family == "gaussian" else {})
    models = {name: {"formula": "y ~ x", "family": family, **m} for name, m in methods.items()}

    def sampler(rng):
        return misfit(family, rng, 78), {"iid": misfit(family, rng, 200)}

    table = cs.coverage_study(sampler, models, reps=60, level=0.8, seed=1).table
    assert (table["coverage"] >= 0.8 - 3 * table["se"]).all()
    if family in ("gaussian", "gamma"):
        assert (table["coverage"] <= 0.83).all()


def growing_spread(rng, n):
    x = rng.uniform(0, 1, n)
    y = 2 * x + (1 + 9 * x) * rng.normal(size=n)
    return pd.DataFrame({"x": x, "quartile": (4 * x).astype(int), "y": y})


@pytest.mark.parametrize("remedy", [{"scale": "~ x"}, {"score": "cqr"}, {"by": "quartile"}])
def test_adaptive_intervals_cover_every_quartile(remedy):
    rng = np.random.default_rng(1)
    data, new = growing_spread(rng, 2000), growing_spread(rng, 8000)
    plain = cs.conformal("y ~ x", data, seed=1)
    assert plain.evaluate(new, 0.9, by="quartile")["coverage"].min() < 0.78
    assert plain.update(**remedy).evaluate(new, 0.9, by="quartile")["coverage"].min() >= 0.85


def test_the_summary_names_the_remedy_only_where_coverage_is_uneven():
    data = growing_spread(np.random.default_rng(2), 1000).eval("y = y + 20 * x")
    fit = cs.conformal("y ~ x", data, seed=1)
    assert 'scale="auto"' in " ".join(repr(fit.summary()).split())
    # The scale is log-linear in its terms, and the audit tells that "~ x" is not the true one.
    assert "Coverage is uneven" not in repr(fit.update(scale="~ log(1 + 9 * x)").summary())
    assert "Coverage is uneven" not in repr(fit.update("y ~ 1").summary())
