"""A design that is held in sparse form gives the answers of the same design as an array."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import simulate

import conformal_stats as cs
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.glm import fit_linear
from conformal_stats.core.learners.leave_out import leave_one_out
from conformal_stats.core.linalg import basis
from conformal_stats.core.rows import Rows
from conformal_stats.formula import design, learn_design
from conformal_stats.matrices import SparseMatrix


def with_levels(family, n, levels):
    data = simulate(family, n, 1)
    return data.assign(level=[f"l{code}" for code in np.arange(n) % levels])


def hold_designs(monkeypatch, *, sparse):
    monkeypatch.setattr(design, "is_mostly_zeros", lambda blocks, rows: sparse and rows > 0)
    monkeypatch.setattr(basis, "_FEW_CELLS", 0 if sparse else np.inf)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x0 + level",
        "y ~ 0 + level * g",
        "y ~ poly(x0, 2):level:g + x1:t",
        "y ~ C(level, Sum) + I(x0 > 0) + (1 | g)",
    ],
)
def test_the_sparse_design_equals_the_dense_one(formula, monkeypatch):
    data = with_levels("gaussian", 60, 7)
    _, dense = learn_design(formula, data, {}, penalties=True)
    hold_designs(monkeypatch, sparse=True)
    learned, coded = learn_design(formula, data, {}, penalties=True)
    assert isinstance(coded.matrix, SparseMatrix)
    assert_array_equal(coded.x, dense.x)
    assert_allclose(learned.code(data[3:4]).x, dense.x[3:4], atol=1e-12)


def test_an_interaction_that_overflows_is_refused(monkeypatch):
    hold_designs(monkeypatch, sparse=True)
    data = with_levels("gaussian", 60, 7)
    data.loc[4, ["x0", "x1"]] = 1e200
    with pytest.raises(cs.ConformalError, match="interaction is infinite"):
        learn_design("y ~ x0:x1:level", data, {})


def test_the_basis_keeps_its_digits_and_finds_the_same_aliases():
    rng = np.random.default_rng(2)
    dummies = np.eye(6)[rng.integers(6, size=90)]
    x = np.column_stack([np.ones(90), 1e9 + rng.normal(size=90), dummies, np.full(90, 0.1)])
    # The first dummy is then nearly constant, though it is mostly zeros.
    weights = 1e-9 + dummies[:, 0]
    for columns in (x, x[:, :7], x[:, 2:8]):
        sparse = SparseMatrix.of(columns)
        for each in (None, weights):
            expected = basis.find_basis(columns, each)
            found = basis.find_basis(sparse, each)
            assert_array_equal(found.kept, expected.kept)
            assert_allclose(found.spread, expected.spread, 1e-6, 1e-15)
            assert_allclose(expected.whiten(sparse), expected.whiten(columns), 1e-9, 1e-9)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("gaussian", {"weights": "w"}),
        ("gaussian", {"method": "cv+", "seed": 1}),
        ("gaussian", {"penalty": "ridge"}),
        ("poisson", {"exposure": "t"}),
        ("gamma", {"cluster": "pair"}),
        ("negative_binomial", {"score": "pearson"}),
    ],
)
def test_intervals_equal_those_of_the_dense_design(family, arguments, monkeypatch):
    data = with_levels(family, 1000, 30).assign(pair=np.arange(1000) // 2)
    data.loc[0, "level"] = "once"
    formula = "y ~ I(x0 + 1000) + I(2 * x0) + level"
    hold_designs(monkeypatch, sparse=True)
    fit = cs.conformal(formula, data, family, **arguments)
    found = fit.predict(data[1:40], 0.8)
    hold_designs(monkeypatch, sparse=False)
    # A stored fit learns its design again.
    dense = pickle.loads(pickle.dumps(fit))
    assert_allclose(fit.scores, dense.scores, 1e-5, 1e-5)
    assert_allclose(found, dense.predict(data[1:40], 0.8), 1e-5, 1e-5)


def test_a_wide_factor_with_a_level_of_zeros_is_left_out_exactly():
    data = with_levels("poisson", 2400, 200)
    data.loc[data["level"] == "l7", "y"] = 0
    _, coded = learn_design("y ~ x0 + level", data, {})
    rows = Rows(SparseMatrix.of(coded.x), weights=data["w"].to_numpy())
    fit = fit_linear(rows, coded.y, FAMILIES["poisson"])
    moves = leave_one_out(fit, rows, coded.y, FAMILIES["poisson"]).moves
    for row in np.argsort(-np.linalg.norm(moves, axis=1))[[0, 30, 1200]]:
        others = np.arange(2400) != row
        moved = replace(fit, coordinates=fit.coordinates + moves[row])
        residuals = rows.weighted(coded.y - moved.mean(Rows(coded.x)))
        assert_allclose(residuals[others] @ coded.x[others], 0, atol=2e-5)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_wide_factor_is_never_made_dense(family, monkeypatch):
    data = with_levels(family, 5000, 200)
    monkeypatch.setattr(Rows, "x", property(lambda rows: pytest.fail("The design was filled.")))
    cs.conformal("y ~ x0 + level", data, family).predict(data)
