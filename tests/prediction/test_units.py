"""Answers in the units of the response's column, against atoms that are mapped one by one."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import ends, simulate

import conformal_stats as cs

DATA = simulate("gamma", 160, 1).eval("y = y + 3")
NEW = simulate("gamma", 6, 2).eval("y = y + 3")
# Each response, with the way to its scale and the way back.
CHAINS = {
    "log(y / 1000)": (lambda y: np.log(y / 1000), lambda t: 1000 * np.exp(t)),
    "y^0.5": (np.sqrt, np.square),
    "I(-log(y + 1))": (lambda y: -np.log1p(y), lambda t: np.expm1(-t)),
}


def atoms_of(response):
    """A fit, and the sorted atoms of each new row in the column's units."""
    forth, back = CHAINS[response]
    x = np.column_stack([np.ones(160), DATA["x0"]])
    y = forth(DATA["y"].to_numpy())
    atoms = []
    for row in range(160):
        others = np.arange(160) != row
        _, slope = np.linalg.lstsq(x[others], y[others], rcond=None)[0]
        atoms.append(y[row] + slope * (NEW["x0"].to_numpy() - x[row, 1]))
    return cs.conformal(f"{response} ~ x0", DATA), np.sort(back(np.array(atoms).T), axis=1)


@pytest.mark.parametrize("response", CHAINS)
def test_every_answer_follows_from_the_mapped_atoms(response):
    fit, atoms = atoms_of(response)
    dist = fit.distribution(NEW, back_transform=True)
    y = NEW["y"].to_numpy()
    below = (atoms < y[:, None]).sum(axis=1)
    assert_allclose(ends(fit.predict(NEW, 0.9, back_transform=True)), atoms[:, [7, -8]])
    assert_allclose(ends(dist.interval(0.9)), atoms[:, [7, -8]])
    assert_allclose(dist.interval(0.9, "lower-bound")["lower"], atoms[:, 15])
    assert_allclose(dist.quantile([0, 0.25, 0.501, 1]), atoms[:, [0, 39, 80, 159]])
    assert_allclose(dist.mean(), atoms.mean(axis=1))
    assert_allclose(dist.cdf(y), below / 160)
    assert_allclose(dist.q_minus(y), (below + 1) / 161)
    assert_allclose(dist.q_plus(y), below / 161, atol=1e-12)
    assert_allclose(dist.pvalue(y, "less"), (161 - below) / 161)
    spread = np.abs(atoms[:, None] - atoms[:, :, None]).mean(axis=(1, 2))
    expected_crps = np.abs(atoms - y[:, None]).mean(axis=1) - spread / 2
    assert_allclose(dist.crps(y), expected_crps)
    table = fit.evaluate(NEW, 0.9, back_transform=True)
    assert_allclose(table["width"], (atoms[:, -8] - atoms[:, 7]).mean())
    assert_allclose(table["crps"], expected_crps.mean())
    assert_allclose(pickle.loads(pickle.dumps(dist))[1:].mean(), dist.mean()[1:])
    assert dist[0].plot().get_xlabel() == "y"


def test_the_mean_of_log_normal_data():
    rng = np.random.default_rng(3)
    x = rng.normal(size=5000)
    fit = cs.conformal("log(y) ~ x", {"x": x, "y": np.exp(1 + x + rng.normal(size=5000))})
    means = fit.distribution({"x": [-1, 0, 1]}, back_transform=True).mean()
    assert_allclose(means, np.exp([0.5, 1.5, 2.5]), rtol=0.05)


def test_a_shifted_fit_answers_in_the_same_units():
    shifted = cs.conformal("log(y) ~ x0", DATA, method="split", seed=1).under_shift(DATA[:99])
    pd.testing.assert_frame_equal(
        shifted.predict(NEW, 0.8, back_transform=True), np.exp(shifted.predict(NEW, 0.8))
    )
    medians = shifted.distribution(NEW, back_transform=True).median()
    assert_allclose(medians, np.exp(shifted.distribution(NEW).median()))


def test_a_response_that_cannot_be_undone_is_refused():
    fit = cs.conformal("I(y / w) ~ x0", DATA)
    for question in (fit.predict, fit.distribution, fit.evaluate):
        with pytest.raises(cs.ConformalError, match="cannot undo"):
            question(NEW, back_transform=True)
