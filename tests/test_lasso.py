"""A lasso, written as one module, gets its coefficients printed and refuses what it cannot use."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import simulate, words
from sklearn import linear_model

import conformal_stats as cs
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.fit import Coefficients, Fit

STRENGTH = 0.1


@dataclass(frozen=True)
class LassoFit(Fit):
    family: Family
    slopes: np.ndarray

    def mean(self, rows):
        return rows.x @ self.slopes

    @property
    def coefficients(self):
        return Coefficients(self.slopes, np.arange(len(self.slopes)))


class Lasso(Learner):
    name = "lasso"
    arguments = ("penalty",)
    penalty = "lasso"

    @classmethod
    def claims(cls, request):
        return request.get("penalty") == cls.penalty

    def fit(self, rows, y, key=MAIN):
        found = linear_model.Lasso(STRENGTH).fit(rows.x[:, 1:], y)
        return LassoFit(self.family, np.append(found.intercept_, found.coef_))


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(LEARNERS, Lasso.name, Lasso)


DATA = simulate("gaussian", 200, 1)


def test_its_coefficients_are_in_the_summary():
    summary = cs.conformal("y ~ x0 + x1", DATA, penalty="lasso", seed=1).summary()
    expected = linear_model.Lasso(STRENGTH).fit(DATA[["x0", "x1"]], DATA["y"])
    assert list(summary.coefficients.index) == ["Intercept", "x0", "x1"]
    assert_allclose(summary.coefficients["estimate"], [expected.intercept_, *expected.coef_])
    assert "gives no standard errors" in words(summary)


@pytest.mark.parametrize("term", ["s(x1)", "(1 | g)"])
def test_it_refuses_a_penalty_that_it_would_ignore(term):
    with pytest.raises(cs.ConformalError, match="lasso learner has no penalised terms"):
        cs.conformal(f"y ~ x0 + {term}", DATA, penalty="lasso")
