"""Tolerance intervals are Wilks's, and reach their confidence."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import ends, simulate
from scipy import stats

import conformal_stats as cs

ONE_ROW = {"id": [1]}


def ranks(count):
    return cs.conformal("y ~ 0", {"y": np.arange(1.0, count + 1)})


@pytest.mark.parametrize(
    ("count", "kind", "expected"),
    [
        (59, "upper-bound", [-np.inf, 59]),
        (93, "equal-tailed", [1, 93]),
        (93, "lower-bound", [2, np.inf]),
        (152, "equal-tailed", [1, 152]),
        (153, "equal-tailed", [2, 152]),
    ],
)
def test_the_order_statistics_are_those_of_wilks(count, kind, expected):
    assert_allclose(ends(ranks(count).predict(ONE_ROW, 0.95, kind, confidence=0.95))[0], expected)


@pytest.mark.parametrize(("count", "kind", "needed"), [(58, "upper-bound", 59), (25, None, 93)])
def test_too_few_rows_give_the_number_needed(count, kind, needed):
    with pytest.warns(cs.ConformalWarning, match=f"95% confidence, .* need {needed} calibration"):
        table = ranks(count).predict(ONE_ROW, 0.95, kind, confidence=0.95)
    assert table["upper"].item() == np.inf


def test_the_confidence_is_reached_in_each_group():
    rng = np.random.default_rng(1)
    sizes = rng.integers(60, 200, 1000)
    data = pd.DataFrame({"g": np.repeat(range(1000), sizes), "y": rng.normal(size=sizes.sum())})
    fit = cs.conformal("y ~ 1", data, method="split", by="g", seed=1)
    table = fit.predict({"g": range(1000)}, 0.8, confidence=0.9)
    contents = stats.norm.cdf(table["upper"]) - stats.norm.cdf(table["lower"])
    assert 0.89 < np.mean(contents >= 0.8) < 0.97


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": None}, 'needs method="split"'),
        ({"cluster": "c"}, "`cluster`"),
        ({"sampling": "w"}, "`sampling`"),
        ({"score": "cqr"}, "cqr"),
    ],
)
def test_what_is_refused(arguments, message):
    data = simulate("gaussian", 200, 2).assign(c=np.arange(200) % 50)
    fit = cs.conformal("y ~ x0", data, seed=1, **{"method": "split"} | arguments)
    with pytest.raises(cs.ConformalError, match=message):
        fit.predict(data, confidence=0.9)


@pytest.mark.parametrize("family", ["poisson", "multinomial"])
def test_discrete_sets_grow_with_the_confidence(family):
    data = simulate("poisson", 400, 3).eval("y = y.clip(0, 4)")
    fit = cs.conformal("y ~ x0", data, family, method="split", seed=1)
    sizes = [fit.predict(data, 0.7, confidence=each)["size"] for each in (None, 0.99)]
    assert (sizes[0] <= sizes[1]).all()
    assert sizes[0].mean() < sizes[1].mean()
