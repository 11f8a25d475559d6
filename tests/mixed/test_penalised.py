"""`s(x)`, `(1 | g)` and ridge, through users' calls."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import conformal_stats as cs


def draw(rows, seed):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(0, 6, (2, rows))
    g = np.arange(rows) % 12
    mean = np.exp(np.sin(x) + np.cos(g))
    return pd.DataFrame(
        {"x": x, "z": z, "g": g, "mean": mean, "y": rng.normal(mean), "count": rng.poisson(mean)}
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"formula": "y ~ s(x) + z + (1 | g)"},
        {"formula": "y ~ x + z + factor(g)", "penalty": "ridge"},
        {"formula": "count ~ x + z", "penalty": "ridge", "family": "poisson", "score": "residual"},
    ],
    ids=str,
)
def test_a_fold_is_scored_by_a_fit_that_never_saw_its_responses(arguments):
    data = draw(120, seed=1)
    is_held = np.arange(120) < 40
    changed = data.assign(y=data["y"] + 50 * is_held, count=data["count"] + 50 * is_held)
    crossed = cs.conformal(data=changed, folds=np.arange(120) // 40, **arguments)
    split = cs.conformal(data=data, method="split", calibration=is_held, **arguments)
    expected = split.predict(data[is_held], level=0.5)["fit"]
    np.testing.assert_allclose(crossed.predict(level=0.5)["fit"][is_held], expected, rtol=1e-9)


def test_a_smooth_and_a_random_intercept_nearly_match_the_true_model():
    data = draw(1500, seed=2)
    fit = cs.conformal("count ~ s(x) + s(z) + (1 | g)", data, "poisson", seed=1)
    true_model = fit.update("count ~ sin(x) + factor(g)")
    error, least_error = (
        np.abs(np.log(each.predict(data)["fit"] / data["mean"])).mean()
        for each in (fit, true_model)
    )
    assert error < 1.5 * least_error


def test_ridge_covers_with_more_columns_than_rows():
    rng = np.random.default_rng(3)
    factors = rng.normal(size=(1060, 3))
    data = pd.DataFrame(factors @ rng.normal(size=(3, 80)) + rng.normal(size=(1060, 80)))
    data = data.add_prefix("x").assign(y=3 * factors[:, 0] + rng.normal(size=1060))
    found = cs.conformal("y ~ .", data[:60], penalty="ridge", seed=1).evaluate(data[60:], level=0.9)
    assert found["coverage"].item() > 0.85
    assert found["width"].item() < 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "y ~ x", "penalty": "lasso"}, "ridge"),
        ({"formula": "y ~ x", "penalty": "ridge", "learner": Ridge()}, "penalty"),
        ({"formula": "y ~ s(x)", "method": "full"}, "full"),
    ],
)
def test_what_does_not_combine_is_refused(arguments, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal(data=draw(50, seed=4), **arguments)
