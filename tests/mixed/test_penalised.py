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
        ({"formula": "y ~ te(x, z, k=40)"}, "limit is 1,000"),
        ({"formula": "y ~ s(x)", "method": "full"}, "full"),
    ],
)
def test_what_does_not_combine_is_refused(arguments, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal(data=draw(50, seed=4), **arguments)


@pytest.mark.parametrize("terms", ["x + f", "x * f + h", "f * h", "0 + f + h", "x:f + x:h"])
def test_ridge_treats_all_levels_alike(terms):
    data = draw(60, seed=5)
    # One level is missing from a fold, and so are some cells.
    data["f"] = ["a", *np.array(["b", "c", "d"])[data["g"][1:] % 3]]
    data["h"] = np.where(data["z"] > 4, "p", "q")
    renamed = data.replace({"f": {"a": "z", "b": "y"}, "h": {"p": "r"}})
    first, second = (
        cs.conformal(f"y ~ {terms}", each, penalty="ridge", seed=1).predict(each, 0.8)
        for each in (data, renamed)
    )
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_ridge_treats_two_levels_as_one_number():
    data = draw(60, seed=6).assign(f=lambda rows: rows["x"] > 3)
    as_factor = cs.conformal("y ~ z + f", data, penalty="ridge", seed=1)
    as_number = as_factor.update("y ~ z + as.numeric(f)")
    np.testing.assert_allclose(as_factor.predict(data), as_number.predict(data), atol=1e-5)


def test_a_smooth_by_a_factor_reads_new_rows_by_label():
    data = draw(200, seed=7).assign(f=lambda rows: np.where(rows["g"] < 6, "a", "b"))
    fit = cs.conformal("y ~ f + s(x, by=f)", data, folds=3, seed=1)
    later = data[data["f"] == "b"]
    np.testing.assert_allclose(fit.predict(later), fit.predict(data).loc[later.index])
    with pytest.raises(cs.ConformalError, match="'c'"):
        fit.predict(later.assign(f="c"))
    ordered = fit.update("y ~ f + s(x) + s(x, by=factor(f, ordered=TRUE))")
    assert [name[-3:] for name in ordered.summary().penalties.index] == ["(x)", "[b]"]
