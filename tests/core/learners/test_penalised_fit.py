"""Penalised fits, against dense algebra written from their definition."""

import numpy as np
import pytest
from scipy.optimize import minimize
from statsmodels.genmod import families

from conformal_stats.core.families.resolve import resolve_family
from conformal_stats.core.learners.penalised.design import RIDGE, penalised_rows
from conformal_stats.core.learners.penalised.fit import fit_penalised
from conformal_stats.core.request import Penalty
from conformal_stats.core.rows import Rows

ROWS = 150
DIFFERENCES = np.diff(np.eye(8), axis=0)
PENALTIES = [
    Penalty("curve", slice(2, 10), DIFFERENCES.T @ DIFFERENCES),
    Penalty("few", slice(10, 15), np.eye(5), True),
    Penalty("many", slice(15, 27), np.eye(12), True),
]


def draw(rng):
    """Rows with a plain column, a smooth and two random intercepts, and their predictor."""
    plain = rng.normal(size=ROWS)
    place = rng.uniform(0, 9, ROWS)
    hats = np.maximum(1 - np.abs(place[:, None] - np.arange(1, 9)), 0)
    few = np.eye(5)[rng.integers(5, size=ROWS)]
    many = np.eye(12)[rng.integers(12, size=ROWS)]
    x = np.column_stack([np.ones(ROWS), plain, hats, few, many])
    offset = rng.normal(0, 0.1, ROWS)
    eta = 0.5 + 0.3 * plain + np.sin(place) + x[:, 10:] @ rng.normal(0, 0.6, 17) + offset
    return Rows(x, offset=offset, weights=rng.uniform(0.5, 2, ROWS)), eta


def fit(rows, y, penalties=PENALTIES, family="gaussian", has_ridge=False):
    return fit_penalised(penalised_rows(rows, penalties), y, resolve_family(family), has_ridge)


def total_penalty(strengths):
    matrix = np.zeros((27, 27))
    for penalty in PENALTIES:
        matrix[penalty.columns, penalty.columns] = strengths[penalty.name] * penalty.matrix
    return matrix


def test_least_squares_maximises_the_restricted_likelihood():
    rng = np.random.default_rng(1)
    rows, eta = draw(rng)
    y = eta + rng.normal(size=ROWS) / np.sqrt(rows.weights)
    target = y - rows.offset
    gram = rows.x.T @ (rows.weights[:, None] * rows.x)
    sums = rows.x.T @ (rows.weights * target)
    names = [penalty.name for penalty in PENALTIES]
    ranks = np.array([7, 5, 12])

    def criterion(log_strengths):
        matrix = gram + total_penalty(dict(zip(names, np.exp(log_strengths), strict=True)))
        squares = rows.weights @ target**2 - sums @ np.linalg.solve(matrix, sums)
        return (ROWS - 3) * np.log(squares) + np.linalg.slogdet(matrix)[1] - ranks @ log_strengths

    found = fit(rows, y)
    best = minimize(criterion, np.zeros(3)).x
    np.testing.assert_allclose(np.log([found.strengths[name] for name in names]), best, atol=2e-3)

    inverse = np.linalg.inv(gram + total_penalty(found.strengths))
    np.testing.assert_allclose(found.coefficients.values, inverse @ sums, atol=1e-8)
    np.testing.assert_allclose(found.mean(rows), rows.x @ inverse @ sums + rows.offset, atol=1e-8)
    freedom = np.diag(inverse @ gram)
    assert found.total_freedom == pytest.approx(freedom.sum())
    for penalty in PENALTIES:
        assert found.term_freedom[penalty.name] == pytest.approx(freedom[penalty.columns].sum())
    covariance = found.scale * inverse[:15, :15]
    np.testing.assert_allclose(
        found.scale * (found.root.T @ found.root)[1:, 1:], covariance[1:, 1:], atol=1e-8
    )


@pytest.mark.parametrize(
    ("family", "sample"),
    [
        ("poisson", lambda rng, eta: rng.poisson(np.exp(eta))),
        ("binomial", lambda rng, eta: rng.binomial(1, 1 / (1 + np.exp(-2 * eta)))),
        ("negative_binomial", lambda rng, eta: rng.poisson(rng.gamma(3, np.exp(eta) / 3))),
        ("gamma", lambda rng, eta: rng.gamma(4, np.exp(eta) / 4)),
        (families.Tweedie(var_power=1.5), lambda rng, eta: rng.gamma(rng.poisson(np.exp(eta)))),
        (families.Poisson(families.links.Sqrt()), lambda rng, eta: rng.poisson((5 + eta) ** 2)),
    ],
)
def test_a_glm_solves_its_penalised_equations_at_reml_strengths(family, sample):
    rng = np.random.default_rng(2)
    rows, eta = draw(rng)
    y = sample(rng, eta).astype(float)
    found = fit(rows, y, family=family)
    assert found.converged

    law = found.family.to_statsmodels()
    mean = found.mean(rows)
    weights = rows.weights * law.weights(mean)
    gradient = rows.x.T @ (weights * law.link.deriv(mean) * (y - mean))
    penalty = total_penalty(found.strengths)
    np.testing.assert_allclose(gradient, penalty @ found.coefficients.values, atol=1e-3)

    inverse = np.linalg.inv(rows.x.T @ (weights[:, None] * rows.x) + penalty)
    for term, rank in zip(PENALTIES, [7, 5, 12], strict=True):
        block = (term.columns, term.columns)
        effects = found.coefficients.values[term.columns]
        size = effects @ penalty[block] @ effects / found.scale
        assert size == pytest.approx(rank - np.trace(inverse[block] @ penalty[block]), abs=2e-3)


@pytest.mark.parametrize("columns", [6, 60])
def test_ridge_standardises_its_columns_and_leaves_the_intercept_free(columns):
    rng = np.random.default_rng(3)
    standard = rng.normal(size=(40, columns)) + rng.normal(size=(40, 1))
    standard = (standard - standard.mean(axis=0)) / standard.std(axis=0)
    y = 1e7 + standard[:, :3].sum(axis=1) + 2 * rng.normal(size=40)
    raw = (standard + 1000) * 10.0 ** rng.integers(-6, 6, columns)
    rows = Rows(np.column_stack([np.ones(40), raw, np.full(40, 0.1)]))

    found = fit(rows, y, penalties=[], has_ridge=True)
    matrix = standard.T @ standard + found.strengths[RIDGE] * np.eye(columns)
    hat = standard @ np.linalg.solve(matrix, standard.T)
    np.testing.assert_allclose(found.mean(rows) - y.mean(), hat @ (y - y.mean()), atol=1e-6)
    assert found.term_freedom[RIDGE] == pytest.approx(np.trace(hat))
    assert 1 < found.term_freedom[RIDGE] < min(columns, 30)


def test_a_column_that_repeats_a_smooths_free_part_changes_nothing():
    rng = np.random.default_rng(4)
    rows, eta = draw(rng)
    y = eta + rng.normal(size=ROWS)
    wider = Rows(np.column_stack([rows.x, rows.x[:, 2:10].sum(axis=1)]))
    plain = Rows(rows.x)
    np.testing.assert_allclose(fit(wider, y).mean(wider), fit(plain, y).mean(plain), atol=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial"])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_constant_response_is_fitted_exactly(family, value):
    rows = Rows(draw(np.random.default_rng(5))[0].x)
    found = fit(rows, np.full(ROWS, value), family=family)
    np.testing.assert_allclose(found.mean(rows), value, atol=1e-6)


def test_separated_labels_get_a_finite_fit():
    rows = Rows(draw(np.random.default_rng(6))[0].x)
    y = (rows.x[:, 1] > 0).astype(float)
    found = fit(rows, y, family="binomial")
    assert np.isfinite(found.slopes).all()
    np.testing.assert_allclose(found.mean(rows), y, atol=1e-3)
