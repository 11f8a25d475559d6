"""Conditional quantiles, for conformalised quantile regression."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.estimators.fit import predict_mean, train
from conformal_stats.core.learners.estimators.wrappers import final_predictor, parameters_of
from conformal_stats.core.learners.quiet import quietly
from conformal_stats.core.linalg.basis import find_basis


def quantile_learner(estimator: Any, probability: float) -> Any:
    """A copy of `estimator` set to learn a quantile, or None if it cannot learn one."""
    final = final_predictor(estimator)
    settings = _quantile_settings(parameters_of(final.estimator), probability)
    if not settings:
        return None
    from sklearn.base import clone

    copy = clone(estimator)
    copy.set_params(**{final.prefix + name: value for name, value in settings.items()})
    return copy


def quantile_fitter(estimator: Any) -> str:
    """Name what fits the quantiles, for a summary."""
    if quantile_learner(estimator, 0.5) is None:
        return "linear quantile regression"
    return type(final_predictor(estimator).estimator).__name__


def _quantile_settings(parameters: dict[str, Any], probability: float) -> dict[str, Any]:
    """The parameters that aim an estimator at a quantile, as each library spells them."""
    # scikit-learn
    if "quantile" in parameters and "loss" in parameters:
        return {"quantile": probability, "loss": "quantile"}
    if "quantile" in parameters:
        return {"quantile": probability}
    if parameters.get("loss") == "quantile" and "alpha" in parameters:
        return {"alpha": probability}
    # LightGBM
    if parameters.get("objective") == "quantile":
        return {"alpha": probability}
    # XGBoost
    if parameters.get("objective") == "reg:quantileerror":
        return {"quantile_alpha": probability}
    # CatBoost, which has two names for its loss
    return {
        name: f"Quantile:alpha={probability}"
        for name in ("loss_function", "objective")
        if str(parameters.get(name)).startswith("Quantile")
    }


def fit_quantile(
    x: Floats, y: Floats, probability: float, estimator: Any, seed: int
) -> Callable[[Floats], Floats]:
    """Fit one quantile of y, by `estimator` if it can and else by statsmodels' QuantReg."""
    learner = quantile_learner(estimator, probability)
    if learner is not None:
        trained = train(learner, x, y, None, seed)
        return lambda new: predict_mean(trained, new, binary=False)

    from statsmodels.regression.quantile_regression import QuantReg

    basis = find_basis(x)
    # QuantReg's tolerances are absolute.
    size = float(np.abs(y).mean()) or 1.0
    z = basis.whiten(x)
    y = y / size
    with quietly():
        rough = QuantReg(y, z, hasconst=False).fit(probability, vcov="iid", p_tol=1e-3).params
    coordinates = size * _finish(z, y, probability, rough)
    return lambda new: basis.combine(new, coordinates)


def _finish(z: Floats, y: Floats, probability: float, rough: Floats) -> Floats:
    """Reach the exact optimum, which QuantReg's reweighting nears slowly and may stall before.

    Only the rows near the rough fit enter a linear programme. The others keep their side, and
    if one turns out to change it, more rows enter.
    """
    from scipy.optimize import linprog

    residuals = y - z @ rough
    nearest = np.argsort(np.abs(residuals))
    count = int(np.sqrt(z.size)) + 20
    while True:
        free = nearest[:count]
        # The slope of the pinball loss at each row that keeps its side.
        slopes = probability - (residuals < 0)
        slopes[free] = 0.0
        bounds = (probability - 1, probability)
        dual = linprog(-y[free], A_eq=z[free].T, b_eq=-slopes @ z, bounds=bounds)
        if dual.success:
            exact = -dual.eqlin.marginals
            if (slopes * (y - z @ exact) >= -1e-9).all():
                return exact
        if count >= len(y):
            return rough
        count *= 3
