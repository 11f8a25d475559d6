"""The radius that a measured variable would have needed, had it been hidden."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import simulate
from pandas.testing import assert_frame_equal
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression, Ridge

import conformal_stats as cs


def draw(n, rng, centre=0.0):
    """`u` moves and matters, `v` moves and does not, and `x` matters and stays."""
    x, u, v = rng.normal([[0], [centre], [centre]], 1, (3, n))
    return pd.DataFrame({"x": x, "u": u, "v": v, "y": x + u + rng.normal(size=n)})


def tilt(rows):
    return np.exp(0.7 * rows["u"])


@pytest.mark.parametrize("divergence", ["kl", "tv"])
def test_it_follows_its_definition(divergence):
    data = draw(1500, np.random.default_rng(1))
    shifted = cs.conformal("y ~ u", data).under_shift(ratio=tilt, divergence=divergence)
    # Without `u`, the weights are equal, and a held-out score is a multiple of y less its mean.
    sizes = (data["y"] - data["y"].mean()).abs()
    pvalues = sizes.rank(ascending=False) / len(data)
    # The rows keep whatever of the known ratio a logistic regression does not explain.
    missed = tilt(data)[pvalues.sort_values().index].cumsum() / tilt(data).sum()
    working = pvalues[missed.index[missed > 0.1][0]]
    expected = 0.1 - working
    if divergence == "kl":
        expected = special.rel_entr([0.1, 0.9], [working, 1 - working]).sum()
    found = shifted.benchmarks(0.9, "symmetric").loc["u"]
    assert found["rho"] == pytest.approx(expected, rel=0.1)
    covered = np.average(pvalues > 0.1, weights=tilt(data))
    assert found["coverage"] == pytest.approx(covered, abs=0.005)


def test_it_is_the_radius_that_the_hidden_variable_needs():
    rng = np.random.default_rng(2)
    source, target = draw(6000, rng), draw(6000, rng, centre=0.7)
    table = cs.conformal("y ~ x + u + v", source).under_shift(target, seed=1).benchmarks(0.9)
    assert table.index[0] == "u"
    assert (table.loc[["x", "v"], "rho"] < 0.001).all()

    # Without `u`, the errors are N(0, 2) in the source and N(0.7, 2) in the target.
    def missed(half_width):
        return special.ndtr((np.array([-0.7, 0.7]) - half_width) / np.sqrt(2)).sum()

    working = 2 * special.ndtr(-optimize.brentq(lambda h: missed(h) - 0.1, 0, 9) / np.sqrt(2))
    true = special.rel_entr([0.1, 0.9], [working, 1 - working]).sum()
    assert table.loc["u", "rho"] == pytest.approx(true, rel=0.4)
    blind = cs.conformal("y ~ x + v", source).under_shift(
        target.drop(columns="u"), rho=table.loc["u", "rho"], seed=1
    )
    assert blind.evaluate(target, 0.9)["coverage"].item() == pytest.approx(0.9, abs=0.015)


DATA = simulate("poisson", 200, 1).assign(c=np.arange(200) % 10, k=1 + np.arange(200) % 2)
TARGET = DATA.query("x0 > -0.5").drop(columns="y")


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
@pytest.mark.parametrize(
    ("formula", "fitting", "shifting", "variables"),
    [
        ("y ~ ns(x0, 2) * g", {"family": "poisson", "exposure": "t"}, {}, {"x0", "g"}),
        ("y ~ s(x0, k=4) + (1 | c)", {"folds": 2}, {}, {"x0", "c"}),
        ("y ~ x0", {"scale": "~ x1", "method": "split"}, {"debias": True}, {"x0", "x1"}),
        ("y ~ x0", {"method": "full", "frequency": "k"}, {"ratio": "~ x0 + x1"}, {"x0", "x1"}),
        ("y ~ x0", {"learner": Ridge(), "folds": 2}, {"ratio": LogisticRegression()}, {"x0"}),
        ("y ~ x0", {"penalty": "ridge", "scale": "auto", "folds": 2}, {}, {"x0"}),
        ("g ~ x0", {"family": "multinomial", "folds": 2}, {}, {"x0"}),
        ("I(y > 1) ~ x0", {"family": "binomial"}, {}, {"x0"}),
        ("y ~ 1", {}, {}, set()),
    ],
)
def test_every_kind_of_fit(formula, fitting, shifting, variables):
    shifted = cs.conformal(formula, DATA, seed=1, **fitting).under_shift(TARGET, **shifting)
    table = shifted.benchmarks(0.8)
    assert set(table.index) == variables
    assert ((table["rho"] > 0) == (table["coverage"] < 0.8)).all()
    assert table["coverage"].between(0.65, 1).all()
    assert_frame_equal(pickle.loads(pickle.dumps(shifted)).benchmarks(0.8), table)


def test_rows_that_lack_the_variable_stay_out():
    data = draw(400, np.random.default_rng(3))
    gappy = data.assign(u=data["u"].where(data.index >= 50))
    tables = [
        cs.conformal("y ~ x + u", rows).under_shift(ratio=tilt).benchmarks(0.8)
        for rows in (gappy, data[50:])
    ]
    assert_allclose(*tables)


def test_it_needs_a_shift_in_the_predictors():
    with pytest.raises(cs.ConformalError, match="a `target` or a `ratio`"):
        cs.conformal("y ~ x0", DATA).under_shift(rho=0.01).benchmarks()
