"""The multinomial and ordinal learners, against statsmodels' own converged fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.discrete.discrete_model import MNLogit
from statsmodels.miscmodels.ordinal_model import OrderedModel

from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.labels import MultinomialFit, OrdinalFit
from conformal_stats.core.rows import Rows

FAMILY = FAMILIES["multinomial"].for_labels(tuple("abcd"))


def labelled(rows, seed):
    random = np.random.default_rng(seed)
    x = np.column_stack([np.ones(rows), random.normal(5, [1, 3], (rows, 2))])
    latent = x[:, 1] - 0.2 * x[:, 2] + random.logistic(size=rows)
    return Rows(x), np.digitize(latent, [3, 4, 6]).astype(float)


def test_multinomial_equals_statsmodels():
    rows, y = labelled(300, 0)
    fit = MultinomialFit.learn(rows, y, FAMILY)
    expected = MNLogit(y, rows.x).fit(disp=False, tol=1e-12)
    assert_allclose(fit.coefficients.values, expected.params.T.ravel(), atol=1e-6)
    assert_allclose(fit.mean(rows), expected.predict(), atol=1e-7)
    assert not fit.is_separated


def test_ordinal_equals_statsmodels():
    rows, y = labelled(300, 1)
    rows = Rows(rows.x, offset=np.sin(np.arange(300)))
    fit = OrdinalFit.learn(rows, y, FAMILY)
    model = OrderedModel(y, rows.x[:, 1:], rows.offset, "logit")
    expected = model.fit(method="newton", disp=False).params
    assert fit.kept.tolist() == [1, 2]
    assert_allclose(fit.coefficients.values[:2], expected[:2], atol=1e-5)
    assert_allclose(
        fit.coefficients.values[2:], model.transform_threshold_params(expected)[1:-1], atol=1e-5
    )
    assert_allclose(fit.mean(rows), model.predict(expected), atol=1e-5)


@pytest.mark.parametrize("kind", [MultinomialFit, OrdinalFit])
@pytest.mark.parametrize("absent", [[], [0], [2], [3], [0, 1, 3]])
def test_an_update_equals_a_fresh_fit_also_without_some_labels(kind, absent):
    rows, y = labelled(200, 2)
    kept = ~np.isin(y, absent) & (np.arange(200) > 20)
    updated = kind.learn(rows.take(kept), y[kept], FAMILY, near=kind.learn(rows, y, FAMILY))
    chances = updated.mean(rows)
    assert_allclose(chances, kind.learn(rows.take(kept), y[kept], FAMILY).mean(rows), atol=1e-7)
    assert_allclose(chances.sum(axis=1), 1)
    assert (chances[:, absent] == 0).all()


@pytest.mark.parametrize("kind", [MultinomialFit, OrdinalFit])
def test_separated_labels_get_a_finite_fit(kind):
    rows, _ = labelled(80, 3)
    y = np.digitize(rows.x[:, 1], [4, 5, 6]).astype(float)
    fit = kind.learn(rows, y, FAMILY)
    assert fit.is_separated
    assert np.isfinite(fit.parameters).all()
    assert fit.mean(rows)[np.arange(80), y.astype(int)].min() > 0.99
