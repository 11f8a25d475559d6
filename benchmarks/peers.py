"""The same work in other packages, from data frames. Each gets its design from patsy."""

import crepes
import crepes_weighted
import numpy as np
import online_cp
import patsy
import statsmodels.api as sm
import statsmodels.formula.api as smf
from mapie import regression as mapie
from sklearn.linear_model import LinearRegression, PoissonRegressor, QuantileRegressor
from sklearn.model_selection import LeaveOneOut


def designs(formula, data, new):
    y, x = patsy.dmatrices(formula, data)
    (new_x,) = patsy.build_design_matrices([x.design_info], new)
    return np.asarray(x), np.asarray(y)[:, 0], np.asarray(new_x)


def _learner(family):
    if family == "poisson":
        return PoissonRegressor(alpha=0, solver="newton-cholesky", fit_intercept=False)
    return LinearRegression(fit_intercept=False)


def mapie_cross(formula, data, new, folds=None, family="gaussian"):
    x, y, new_x = designs(formula, data, new)
    peer = mapie.CrossConformalRegressor(_learner(family), 0.95, cv=folds or LeaveOneOut())
    return peer.fit_conformalize(x, y).predict_interval(new_x)


def _mapie_halves(peer, formula, data, new):
    (x, y, new_x), half = designs(formula, data, new), len(data) // 2
    return peer.fit(x[:half], y[:half]).conformalize(x[half:], y[half:]).predict_interval(new_x)


def mapie_split(*problem):
    peer = mapie.SplitConformalRegressor(_learner("gaussian"), 0.95, prefit=False)
    return _mapie_halves(peer, *problem)


def mapie_cqr(*problem):
    learner = QuantileRegressor(alpha=0, fit_intercept=False)
    return _mapie_halves(mapie.ConformalizedQuantileRegressor(learner, 0.95), *problem)


class Crepes:
    """A split fit on the first half of the rows, which then reads new data frames."""

    def __init__(self, formula, data):
        y, x = patsy.dmatrices(formula, data)
        self.design, half = x.design_info, len(data) // 2
        x, y = np.asarray(x), np.asarray(y)[:, 0]
        self.learner = _learner("gaussian").fit(x[:half], y[:half])
        self.residuals, self.calibration = y[half:] - self.learner.predict(x[half:]), data[half:]

    def means(self, new):
        return self.learner.predict(np.asarray(patsy.build_design_matrices([self.design], new)[0]))

    def intervals(self, new):
        return crepes.ConformalRegressor().fit(self.residuals).predict_int(self.means(new))

    def _system(self):
        return crepes.ConformalPredictiveSystem().fit(self.residuals)

    def pvalues(self, new):
        return self._system().predict_p(self.means(new), new["y"].to_numpy(), smoothing=False)

    def quantiles(self, new):
        return self._system().predict(self.means(new), lower_percentiles=[25])

    def crps(self, new):
        return self._system().evaluate(self.means(new), new["y"].to_numpy(), metrics=["CRPS"])

    def weighted(self, new, ratio):
        peer = crepes_weighted.ConformalRegressor()
        peer.fit(self.residuals, likelihood_ratios=ratio(self.calibration).to_numpy())
        return peer.predict(self.means(new), likelihood_ratios=ratio(new).to_numpy())


def crepes_split(formula, data, new):
    return Crepes(formula, data).intervals(new)


def online_full(formula, data, new):
    x, y, new_x = designs(formula, data, new)
    peer = online_cp.ConformalRidgeRegressor(studentised=True, epsilon=0.05)
    peer.learn_initial_training_set(x, y)
    return [peer.predict(each) for each in new_x]


def statsmodels_fit(formula, data, family="gaussian"):
    if family == "gaussian":
        return smf.ols(formula, data).fit()
    kind = {
        "poisson": sm.families.Poisson(),
        "binomial": sm.families.Binomial(),
        "gamma": sm.families.Gamma(sm.families.links.Log()),
        "negative_binomial": sm.families.NegativeBinomial(alpha=0.5),
    }[family]
    return smf.glm(formula, data, family=kind).fit()


def classical(formula, data, new, family="gaussian"):
    return statsmodels_fit(formula, data, family).get_prediction(new)
