"""At sizes where atoms are pruned, every search agrees with listing them all."""

import numpy as np
import oracle
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from oracle import simulate
from sklearn.tree import DecisionTreeRegressor

import conformal_stats as cs
from conformal_stats.core.atoms import crps, folds, moving
from conformal_stats.core.ranks import Side, Sign

PROBIT = sm.families.Binomial(sm.families.links.Probit())
TREE = DecisionTreeRegressor(min_samples_leaf=10)
CASES = {
    "gaussian": ("gaussian", {}),
    "weights": ("gaussian", {"weights": "w"}),
    "ties": ("poisson", {"family": "gaussian", "formula": "y ~ g + I(x0 > 0)"}),
    "poisson": ("poisson", {"exposure": "t", "score": "pearson"}),
    "poisson residual": ("poisson", {"score": "residual"}),
    "binomial": ("binomial", {"score": "pearson"}),
    "probit": ("binomial", {"family": PROBIT, "score": "residual"}),
    "gamma": ("gamma", {}),
    "gamma residual": ("gamma", {"score": "residual"}),
    "negative binomial": ("negative_binomial", {"score": "pearson"}),
    "full": ("gaussian", {"method": "full"}),
    "cv+": ("gaussian", {"method": "cv+"}),
    "cv+ scale": ("gamma", {"scale": "~ x0"}),
    "cv+ spread": ("gaussian", {"scale": "~ x0"}),
    "cv+ gamma": ("gamma", {"method": "cv+"}),
    "tree": ("gaussian", {"learner": TREE, "folds": 3}),
    "tree with ties": ("poisson", {"learner": TREE, "folds": 3, "family": "gaussian"}),
    "split": ("poisson", {"method": "split"}),
    "split residual": ("gamma", {"method": "split", "score": "residual"}),
}


def build(case, n, far=4):
    source, arguments = CASES[case]
    data, new = simulate(source, n, 1), simulate(source, 400, 2)
    data.loc[:2, "x1"] *= 4
    new.loc[:19, "x0"] *= far
    arguments = {"formula": "y ~ x0 + x1", "family": source, "seed": 1} | arguments
    return cs.conformal(data=data, **arguments).distribution(new), new["y"].to_numpy(float)


@pytest.mark.parametrize("case", CASES)
def test_order_statistics_and_counts(case):
    dist, y = build(case, 2500)
    atoms, rows = dist._distribution.atoms, np.arange(400)
    matrix = np.sort(atoms.matrix(rows))
    for k in (1, 13, 62, atoms.count // 2, atoms.count - 61, atoms.count):
        assert_allclose(
            atoms.first_past(k - 1, Side.MIDDLE, Sign.KEPT), matrix[:, k - 1], 1e-11, 1e-11
        )
    if isinstance(atoms, moving.MovingAtoms):
        for side, sign in ((Side.LOWER, Sign.NEGATIVE), (Side.UPPER, Sign.POSITIVE)):
            mirrored = np.sort(atoms.values(rows[:, None], np.arange(atoms.count), side, sign))
            assert_allclose(atoms.first_past(1199, side, sign), mirrored[:, 1199], 1e-11, 1e-11)
    for at in (y + 1e-7, y - 1e-7, matrix[:, 300] + 1e-9):
        assert_array_equal(atoms.below(rows, at), (matrix < at[:, None]).sum(axis=1))


@pytest.mark.parametrize("case", CASES)
def test_crps(case):
    dist, y = build(case, 1500)
    distribution, rows = dist._distribution, np.arange(0, 60, 6)
    matrix = distribution.support.nearest(
        distribution.atoms.matrix(rows), distribution.atoms.centre[rows, None]
    )
    for at in (y, y - 2.3):
        assert_allclose(dist.crps(at)[rows], oracle.crps(matrix, at[rows]), 1e-9)


@pytest.mark.parametrize(
    "case",
    ["gaussian", "weights", "gamma", "gamma residual", "full"],
)
def test_the_crps_shortcut_keeps_its_tolerance(case, monkeypatch):
    dist, y = build(case, 30_000, far=1)
    atoms, support = dist._distribution.atoms, dist._distribution.support
    exact = dist.crps(y).to_numpy()
    monkeypatch.setattr(crps, "EXACT_CELLS", 0)
    quick = atoms.quick_crps(y, support)
    taken = ~np.isnan(quick)
    assert taken.mean() > 0.5
    assert (np.abs(quick - exact) <= 1e-5 * np.abs(atoms.pool.scores).mean() * atoms.map.unit)[
        taken
    ].all()


@pytest.mark.parametrize("case", ["gaussian", "poisson", "full", "cv+"])
def test_mean_of_the_atoms(case, monkeypatch):
    atoms = build(case, 5000, far=1)[0]._distribution.atoms
    monkeypatch.setattr(crps, "EXACT_CELLS", 0)
    assert_allclose(atoms.average(), atoms.matrix(np.arange(400)).mean(axis=1), 1e-5, 1e-6)


def test_fold_predictions_in_batches(monkeypatch):
    whole, y = build("cv+", 300)
    expected = whole.interval(), whole.pv(y), whole.crps(y)
    monkeypatch.setattr(folds, "_HELD_CELLS", 700)
    batched = build("cv+", 300)[0]
    for ours, theirs in zip(
        (batched.interval(), batched.pv(y), batched.crps(y)), expected, strict=True
    ):
        assert_allclose(ours, theirs)


@pytest.mark.parametrize("case", ["cv+", "cv+ spread", "tree with ties"])
def test_selection_among_folds_for_many_rows(case):
    source, arguments = CASES[case]
    arguments = {"family": source, "seed": 1} | arguments
    fit = cs.conformal("y ~ x0 + x1", simulate(source, 6000, 3), **arguments)
    atoms = fit.distribution(simulate(source, 20_000, 4).eval("x0 = 3 * x0"))._distribution.atoms
    rows = np.arange(0, 20_000, 100)
    matrix = np.sort(atoms.matrix(rows))
    for count in (300, 3000):
        found = atoms.first_past(count, Side.MIDDLE, Sign.KEPT)
        assert_allclose(found[rows], matrix[:, count], 1e-12, 1e-12)


@pytest.mark.parametrize("case", ["tree", "cv+", "cv+ spread", "cv+ gamma", "poisson"])
def test_the_grid_keeps_its_tolerance(case, monkeypatch):
    dist, y = build(case, 3000, far=1)
    monkeypatch.setattr(crps, "EXACT_CELLS", np.inf)
    exact = dist.crps(y), dist.mean()
    monkeypatch.setattr(crps, "EXACT_CELLS", 0)
    # Small counts are exact, and elsewhere the error is far less than its bound.
    tolerance = 1e-9 if case == "poisson" else 0.01
    assert_allclose(dist.crps(y), exact[0], tolerance)
    assert_allclose(dist.mean(), exact[1], tolerance, tolerance)
