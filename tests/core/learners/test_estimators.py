"""Estimators are read as scikit-learn defines them, however they are wrapped."""

import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from oracle import design, simulate
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import (
    LinearRegression,
    PoissonRegressor,
    QuantileRegressor,
    Ridge,
    SGDRegressor,
)
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC

import conformal_stats as cs
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.estimators import fit_estimator, train
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.cqr import quantile_fitter, quantile_learner

COUNTS = simulate("poisson", 120, 1)
DATA = simulate("gaussian", 120, 1)


def piped(estimator):
    return Pipeline([("same", FunctionTransformer()), ("last", estimator)])


def split(data, learner, **arguments):
    return cs.conformal("y ~ x0 + x1", data, learner=learner, method="split", seed=1, **arguments)


WRAPPERS = {
    "pipeline": piped,
    "search": lambda inner: GridSearchCV(inner, {}, cv=2),
    "search of a pipeline": lambda inner: GridSearchCV(piped(inner), {}, cv=2),
    "pipeline of a search": lambda inner: piped(GridSearchCV(inner, {}, cv=2)),
    "voting": lambda inner: VotingRegressor([("one", inner), ("none", "drop")]),
    "transformed target": TransformedTargetRegressor,
}


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("argument", [{"exposure": "t"}, {"weights": "w"}])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_weights_reach_a_wrapped_estimator(wrapper, argument, routing):
    bare = split(COUNTS, PoissonRegressor(), family="poisson", **argument)
    with sklearn.config_context(enable_metadata_routing=routing):
        wrapped = split(COUNTS, WRAPPERS[wrapper](PoissonRegressor()), family="poisson", **argument)
    assert_allclose(wrapped.predict(COUNTS)["fit"], bare.predict(COUNTS)["fit"])


def test_requests_for_weights_are_followed():
    x, y, weights = design(DATA), DATA["y"].to_numpy(), DATA["w"].to_numpy()
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        pipeline = make_pipeline(scaler, Ridge(50).set_fit_request(sample_weight=True))
        ours = train(pipeline, x, y, weights, seed=1)
        assert_allclose(ours.predict(x), pipeline.fit(x, y, sample_weight=weights).predict(x))


@pytest.mark.parametrize("argument", [{"exposure": "t"}, {"weights": "w"}])
@pytest.mark.parametrize(
    "learner", [KNeighborsRegressor(), VotingRegressor([("one", piped(PoissonRegressor()))])]
)
def test_weights_that_cannot_be_passed_are_reported(learner, argument):
    with pytest.warns(cs.ConformalWarning, match="takes no sample_weight"):
        split(COUNTS, learner, family="poisson", **argument)


def test_a_quantile_learner_in_a_pipeline_fits_its_own_quantiles():
    learner = QuantileRegressor(alpha=0.1)
    bare = split(DATA, learner, score="cqr").predict(DATA, 0.8)
    assert_allclose(split(DATA, piped(learner), score="cqr").predict(DATA, 0.8), bare)
    assert quantile_fitter(piped(learner)) == "QuantileRegressor"
    assert quantile_fitter(piped(Ridge())) == "linear quantile regression"


class Booster(RegressorMixin, BaseEstimator):
    """Has the parameters of the boosting libraries and, as CatBoost's regressor does, classes."""

    def __init__(self, objective=None, loss_function=None, alpha=None, quantile_alpha=None):
        self.objective = objective
        self.loss_function = loss_function
        self.alpha = alpha
        self.quantile_alpha = quantile_alpha

    def fit(self, x, y):
        self.classes_ = np.empty(0)
        self.mean_ = y.mean()
        return self

    def predict(self, x):
        return np.full(len(x), self.mean_)


@pytest.mark.parametrize(
    ("given", "aimed"),
    [
        ({"objective": "quantile"}, {"alpha": 0.05}),
        ({"objective": "reg:quantileerror"}, {"quantile_alpha": 0.05}),
        ({"loss_function": "Quantile:alpha=0.5"}, {"loss_function": "Quantile:alpha=0.05"}),
        ({"objective": "Quantile"}, {"objective": "Quantile:alpha=0.05"}),
    ],
)
def test_each_boosting_library_is_aimed_at_the_quantile(given, aimed):
    learner = quantile_learner(piped(Booster(**given)), 0.05)
    assert learner[-1].get_params() == Booster(**given | aimed).get_params()
    assert quantile_learner(Booster(objective="regression"), 0.05) is None


def test_scikit_learn_says_what_is_a_classifier():
    assert split(DATA, Booster()).predict(DATA)["fit"].nunique() == 1
    with pytest.raises(cs.ConformalError, match="is a classifier"):
        split(DATA, piped(LinearSVC()))
    with pytest.raises(cs.ConformalError, match="no probabilities"):
        split(simulate("binomial", 120, 1), LinearSVC(), family="binomial")


def test_nested_splitters_and_candidates_are_seeded():
    candidates = {"last": [SGDRegressor(alpha=0.01), SGDRegressor(alpha=0.02)]}
    search = GridSearchCV(piped(Ridge()), candidates, cv=KFold(2, shuffle=True))
    state = np.random.get_state()  # noqa: NPY002
    first, second = (train(search, design(DATA), DATA["y"], None, seed=1) for _ in range(2))
    assert first.best_score_ == second.best_score_
    assert_array_equal(first.predict(design(DATA)), second.predict(design(DATA)))
    np.testing.assert_equal(np.random.get_state(), state)  # noqa: NPY002
    assert search.cv.random_state is None
    assert candidates["last"][0].random_state is None


@pytest.mark.parametrize("wrap", [lambda frozen: frozen, piped])
def test_a_frozen_predictor_is_refused(wrap):
    frozen = pytest.importorskip("sklearn.frozen").FrozenEstimator
    model = LinearRegression().fit(design(DATA), DATA["y"])
    with pytest.raises(cs.ConformalError, match=r"y ~ 0 \+ offset\(predicted\)"):
        split(DATA, wrap(frozen(model)))


def test_a_frozen_transformer_is_allowed():
    frozen = pytest.importorskip("sklearn.frozen").FrozenEstimator
    scaled = make_pipeline(frozen(StandardScaler().fit(design(DATA))), LinearRegression())
    assert_allclose(split(DATA, scaled).scores, split(DATA, LinearRegression()).scores)


def test_an_estimator_without_scikit_learn(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    with pytest.raises(cs.ConformalError, match="pip install scikit-learn"):
        split(DATA, Booster())


def test_a_positive_mean_stays_above_the_least_response():
    rng = np.random.default_rng(1)
    size = rng.gamma(3, 0.27, 1000) + 0.2
    data = pd.DataFrame({"x": size, "y": rng.gamma(20, 200 * size**1.8)})
    widths = {}
    for score in ("pearson", "residual"):
        fit = cs.conformal("y ~ x", data, "gamma", learner=Ridge(), score=score, seed=1)
        widths[score] = fit.predict(data).eval("upper - lower").mean()
    assert widths["pearson"] < 2 * widths["residual"]

    rows, y = Rows(design(data, ["x"])), data["y"].to_numpy()
    mean = fit_estimator(Ridge(), rows, y, FAMILIES["gamma"], 1).mean(rows)
    assert mean.min() == pytest.approx(y[mean == mean.min()].mean())
