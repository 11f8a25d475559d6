"""Each form of a row's likelihood agrees with statsmodels, and holds up at the edge."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from conformal_stats.core.families.family import resolve_family
from conformal_stats.core.learners.glm import fit_linear
from conformal_stats.core.learners.likelihood import row_terms
from conformal_stats.core.rows import Rows

links = sm.families.links
BINARY = [
    sm.families.Binomial(link())
    for link in (links.Logit, links.Probit, links.CLogLog, links.LogLog)
]
COUNTS = [sm.families.Poisson(), sm.families.NegativeBinomial(alpha=0.4)]
AMOUNTS = [
    sm.families.Gamma(links.Log()),
    sm.families.Gaussian(links.Log()),
    sm.families.Tweedie(var_power=1.4),
]


@pytest.mark.parametrize("peer", BINARY + COUNTS + AMOUNTS)
def test_terms_equal_those_of_statsmodels(peer):
    eta = np.linspace(-2, 2, 12)
    y = np.resize([0, 1, 0.25] if peer in BINARY else [0.0, 1, 7], 12)
    if peer in AMOUNTS:
        y += 0.5
    terms = row_terms(resolve_family(peer), y)
    mean = peer.fitted(eta)
    assert_allclose(terms.deviances(eta), peer.resid_dev(y, mean) ** 2, atol=1e-8)
    assert_allclose(terms.expected_curvatures(eta), peer.weights(mean))
    step = 1e-5
    fall = terms.deviances(eta - step) - terms.deviances(eta + step)
    assert_allclose(terms.gradients(eta), fall / (4 * step), atol=1e-7)
    fall = terms.gradients(eta - step) - terms.gradients(eta + step)
    assert_allclose(terms.curvatures(eta), fall / (2 * step), atol=1e-7)


@pytest.mark.parametrize("peer", BINARY)
def test_separated_labels_converge(peer):
    x = np.column_stack([np.ones(80), np.random.default_rng(1).normal(size=(80, 2))])
    y = (x[:, 1] > x[:, 2]).astype(float)
    fit = fit_linear(Rows(x), y, resolve_family(peer))
    assert fit.converged
    assert fit.rows_at_edge > 70
    assert_allclose(fit.mean(Rows(x)), y, atol=1e-5)


@pytest.mark.parametrize("peer", BINARY)
def test_a_far_out_row_that_is_predicted_right_changes_nothing(peer):
    rng = np.random.default_rng(2)
    x = np.column_stack([np.ones(200), rng.normal(size=200)])
    y = (x[:, 1] > rng.normal(size=200)).astype(float)
    family = resolve_family(peer)
    plain = fit_linear(Rows(x), y, family)
    extended = fit_linear(Rows(np.vstack([x, [1, 80], [1, -80]])), np.append(y, [1, 0]), family)
    assert_allclose(extended.eta(Rows(x)), plain.eta(Rows(x)), atol=1e-8)
