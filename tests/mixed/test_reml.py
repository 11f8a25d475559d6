"""REML against dense algebra that is written from its definition."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import minimize_scalar
from statsmodels.genmod import families
from threadpoolctl import ThreadpoolController

import conformal_stats as cs
from conformal_stats.core.learners.penalised.cholesky import EffectsShape, factorise
from conformal_stats.core.learners.penalised.reml import PenalisedSolution
from conformal_stats.fitting.source import source_of


def draw(seed, rows=150):
    rng = np.random.default_rng(seed)
    g = rng.integers(12, size=rows)
    data = pd.DataFrame(
        {"g": g, "school": g // 3, "h": rng.integers(5, size=rows), "u": rng.uniform(0, 6, rows)}
    )
    data["x"] = rng.normal(size=rows)
    data["eta"] = np.sin(data["u"]) + 0.3 * data["x"] + rng.normal(0, 0.6, 12)[g]
    return data.assign(y=rng.normal(data["eta"])), rng


def fitted(formula, data, family="gaussian", **arguments):
    return source_of(cs.conformal(formula, data, family, folds=2, seed=1, **arguments)).fitted


@pytest.mark.parametrize("nested", [0, 1, 2])
def test_elimination_by_levels_equals_the_dense_inverse(nested):
    data, rng = draw(1)
    shapes = [EffectsShape(2, 12), EffectsShape(2, 4), EffectsShape(2, 5)]
    slopes = [np.ones(len(data)), data["x"].to_numpy()]
    dummies = [pd.get_dummies(data[name]).to_numpy() for name in ("g", "school", "h")]
    z = np.hstack([each * slope[:, None] for each in dummies for slope in slopes])
    matrix = z.T @ z + np.eye(z.shape[1])
    inverse = np.linalg.inv(matrix)
    factor = factorise(sparse.csr_array(matrix), shapes[:nested])

    columns = rng.normal(size=(len(matrix), 2))
    assert_allclose(factor.backward(factor.forward(columns)), inverse @ columns, atol=1e-10)
    assert_allclose(factor.log_determinant, np.linalg.slogdet(matrix)[1])
    assert_allclose(factor.forms([sparse.csr_array(z)])[0, 0], np.diag(z @ inverse @ z.T))
    start = 0
    for shape, found in zip(shapes, factor.inverse_sums(shapes), strict=True):
        own = slice(start, start + shape.size)
        assert_allclose(found, np.einsum("ajbj->ab", inverse[own, own].reshape(*shape, *shape)))
        start += shape.size


def best_hat_matrix(z, y):
    """That of an intercept and independent effects of z, at REML's highest maximum on a grid."""
    centring = np.eye(len(y)) - 1 / len(y)
    vectors, sizes, _ = np.linalg.svd(centring @ z, full_matrices=False)
    squares = (vectors.T @ y) ** 2

    def criterion(log_variance):
        ratios = np.exp(log_variance) * sizes**2
        rest = y @ centring @ y - squares @ (ratios / (1 + ratios))
        return (len(y) - 1) * np.log(rest) + np.log1p(ratios).sum()

    near = min(np.arange(-25, 25, 0.1), key=criterion)
    best = minimize_scalar(criterion, bounds=(near - 0.1, near + 0.1), options={"xatol": 1e-8}).x
    ratios = np.exp(best) * sizes**2
    return 1 / len(y) + vectors * (ratios / (1 + ratios)) @ vectors.T


@pytest.mark.parametrize("seed", range(4))
def test_ridge_finds_a_strong_signal_in_a_weak_direction(seed):
    rng = np.random.default_rng(seed)
    a, noise, errors = rng.normal(size=(3, 200))
    data = pd.DataFrame({"a": a, "b": a + 0.03 * noise, "y": noise + 0.2 * errors})
    found = fitted("y ~ a + b", data, penalty="ridge")
    z = data[["a", "b"]] / data[["a", "b"]].std()
    expected = best_hat_matrix(z.to_numpy(), found.y) @ found.y
    assert_allclose(found.fit.mean(found.cases.rows), expected, atol=1e-4)
    assert found.fit.freedom > 2.9


def test_a_random_intercept_takes_the_higher_of_two_maxima():
    """Large levels that agree favour a variance of 0, and small ones that differ a large one."""
    rng = np.random.default_rng(2)
    g = np.repeat(np.arange(9), [400] * 3 + [1] * 6)
    y = rng.normal(size=len(g))
    y -= pd.Series(y).groupby(g).transform("mean").to_numpy()
    y[-6:] = [4, -4] * 3
    found = fitted("y ~ (1 | g)", pd.DataFrame({"g": g, "y": y}))
    assert_allclose(
        found.fit.mean(found.cases.rows), best_hat_matrix(np.eye(9)[g], y) @ y, atol=1e-4
    )
    assert found.fit.freedom > 7


@pytest.mark.parametrize("columns", [6, 60])
def test_ridge_standardises_its_columns_and_leaves_the_intercept_free(columns):
    rng = np.random.default_rng(3)
    standard = rng.normal(size=(40, columns)) + rng.normal(size=(40, 1))
    standard = (standard - standard.mean(axis=0)) / standard.std(axis=0)
    y = standard[:, :3].sum(axis=1) + 2 * rng.normal(size=40)
    raw = pd.DataFrame((standard + 1000) * 10.0 ** rng.integers(-6, 6, columns)).add_prefix("x")
    found = fitted("y ~ .", raw.assign(y=y + 1e7, constant=0.1), penalty="ridge")
    hat = best_hat_matrix(standard, y)
    assert_allclose(found.fit.mean(found.cases.rows) - 1e7, hat @ y, atol=1e-4)
    assert found.fit.freedom == pytest.approx(np.trace(hat), 1e-4)


@pytest.mark.parametrize(
    ("family", "sample"),
    [
        ("inverse_gaussian", lambda rng, eta: rng.wald(np.exp(eta), 9)),
        (families.Tweedie(var_power=1.5), lambda rng, eta: rng.gamma(rng.poisson(np.exp(eta)))),
        (families.Poisson(families.links.Sqrt()), lambda rng, eta: rng.poisson((5 + eta) ** 2)),
        (families.Binomial(families.links.Probit()), lambda rng, eta: rng.normal(eta) > 0),
    ],
)
def test_a_glms_effects_are_at_their_mode(family, sample):
    data, rng = draw(2)
    data["y"] = sample(rng, data["eta"].to_numpy())
    found = fitted("y ~ x + (1 | g)", data, family)
    fit = found.fit
    law = fit.family.to_statsmodels()
    mean = fit.mean(found.cases.rows)
    gradients = (found.y - mean) / (law.variance(mean) * law.link.deriv(mean) * fit.scale)
    (random,) = fit.random
    pulls = random.effects[:-1, 0] / random.covariance.item()
    assert_allclose(np.bincount(data["g"], gradients), pulls, atol=1e-6)


def test_a_column_that_repeats_a_smooths_free_part_changes_nothing():
    data, _ = draw(4)
    plain = cs.conformal("y ~ s(u) + (1 | g)", data, folds=3, seed=1)
    assert_allclose(plain.update(". ~ . + u").predict(data), plain.predict(data), atol=1e-4)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_constant_response_is_fitted_exactly(family, value):
    has_maximum = (family, value) != ("poisson", 0)
    with nullcontext() if has_maximum else pytest.warns(cs.ConformalWarning, match="converge"):
        found = fitted("y ~ s(u) + (x | g)", draw(5)[0].assign(y=value), family)
    assert_allclose(found.fit.mean(found.cases.rows), value, atol=1e-6)


def test_levels_that_explain_everything_are_fitted_exactly():
    data = draw(5)[0].assign(y=lambda d: np.cos(d["g"]) + np.sin(d["g"]) * d["x"])
    found = fitted("y ~ (x | g)", data)
    assert_allclose(found.fit.mean(found.cases.rows), data["y"], atol=1e-5)


def test_separated_labels_get_a_finite_fit():
    data = draw(6)[0].assign(y=lambda d: d["x"] > 0)
    with pytest.warns(cs.ConformalWarning, match="separate the responses"):
        found = fitted("y ~ x + s(u) + (1 | g)", data, "binomial")
    assert_allclose(found.fit.mean(found.cases.rows), data["y"], atol=1e-3)


@pytest.fixture
def solutions(monkeypatch):
    """A list that grows by one whenever the equations are solved."""
    calls = []
    solve = PenalisedSolution.__init__
    monkeypatch.setattr(
        PenalisedSolution, "__init__", lambda *given: calls.append(1) or solve(*given)
    )
    return calls


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
@pytest.mark.parametrize("seed", range(4))
def test_labels_that_random_slopes_separate_are_fitted_in_bounded_work(seed, solutions):
    data, rng = draw(seed)
    data["y"] = data["x"] > rng.normal(size=12)[data["g"]]
    found = fitted("y ~ x + (x | g)", data, "binomial")
    assert np.abs(found.fit.mean(found.cases.rows) - data["y"]).mean() < 0.05
    assert len(solutions) < 3 * 400


@pytest.mark.parametrize("terms", ["x + s(u)", "x + (1 | g)"])
@pytest.mark.parametrize(("family", "most"), [("gaussian", 15), ("poisson", 25)])
def test_a_small_fit_solves_few_equations(terms, family, most, solutions):
    data, rng = draw(7, rows=400)
    data["y"] = rng.poisson(np.exp(data["eta"]))
    fitted(f"y ~ {terms}", data, family)
    assert len(solutions) <= 3 * most


def test_a_variance_of_zero_leaves_the_plain_fit_of_a_response_that_hardly_varies():
    years = np.tile(np.arange(1980.0, 1990), 30)
    data = pd.DataFrame({"y": years, "g": np.arange(300) // 10})
    data["x"] = years + np.random.default_rng(8).normal(0, 9, 300)
    found = fitted("y ~ x + (1 | g)", data, "gamma")
    expected = cs.conformal("y ~ x", data, "gamma").model.fittedvalues
    assert_allclose(found.fit.mean(found.cases.rows), expected, rtol=0, atol=1e-5)


def test_fits_use_one_blas_thread_and_leave_the_setting_as_it_was(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in pools.info()}

    pools = ThreadpoolController().select(user_api="blas")
    during = set()
    solve = PenalisedSolution.__init__
    monkeypatch.setattr(
        PenalisedSolution, "__init__", lambda *given: during.update(threads()) or solve(*given)
    )
    data, _ = draw(7)
    with pools.limit(limits=2), ThreadPoolExecutor(4) as workers:
        before = threads()
        fitted("y ~ x + (1 | g)", data)
        assert during <= {1}
        list(workers.map(lambda _: fitted("y ~ x + (1 | g)", data), range(8)))
        assert threads() == before
