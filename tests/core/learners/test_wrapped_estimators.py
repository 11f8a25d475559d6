"""Stacks, searches and frozen parts: each is fitted rightly, or refused."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from oracle import simulate
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingRegressor, VotingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import conformal_stats as cs

DATA = simulate("gaussian", 100, 1)
PARTS = [("line", LinearRegression())]


@pytest.mark.parametrize("kind", [VotingRegressor, StackingRegressor])
def test_a_frozen_ensemble_is_refused(kind):
    frozen = pytest.importorskip("sklearn.frozen").FrozenEstimator
    trained = kind(PARTS).fit(DATA[["x0"]].to_numpy(), DATA["y"])
    with pytest.raises(cs.ConformalError, match="cannot be fitted again"):
        cs.conformal("y ~ x0", DATA, learner=frozen(trained))


def test_a_stack_needs_no_final_estimator():
    fit = cs.conformal("y ~ x0", DATA, learner=StackingRegressor(PARTS), folds=2, seed=1)
    assert fit.predict({"x0": [0, 1]})["fit"].diff().iloc[1] == pytest.approx(0.5, abs=0.25)


@pytest.mark.parametrize(
    "learner",
    [
        CalibratedClassifierCV(LogisticRegression()),
        GridSearchCV(
            make_pipeline(StandardScaler(), LogisticRegression()),
            {"logisticregression__C": [1e-6, 1]},
        ),
    ],
)
def test_a_classifier_that_validates_itself_sees_the_trials(learner):
    successes = np.random.default_rng(2).binomial(20, 1 / (1 + np.exp(-DATA["x0"])))
    data = DATA.assign(y=successes, n=20)
    fit = cs.conformal("y ~ x0", data, "binomial", trials="n", learner=learner, folds=2, seed=1)
    found = fit.predict(pd.DataFrame({"x0": [-1, 1], "n": 20}), 0.8)["fit"]
    assert found.tolist() == pytest.approx([5.4, 14.6], abs=1)


def test_workers_keep_the_configuration():
    class Configured(LinearRegression):
        def fit(self, x, y):
            assert sklearn.get_config()["working_memory"] == 77
            return super().fit(x, y)

    with sklearn.config_context(working_memory=77):
        fit = cs.conformal("y ~ x0", DATA, learner=Configured(), folds=2, n_jobs=2, seed=1)
    assert fit.nobs == 100
