"""Conditional quantiles, for conformalised quantile regression."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.learners.basis import find_basis
from conformal_stats.learners.estimators import predict_mean, train


def quantile_learner(estimator: Any, probability: float) -> Any:
    """A copy of `estimator` set to learn a quantile, or None if it cannot learn one."""
    parameters = estimator.get_params(deep=False) if hasattr(estimator, "get_params") else {}
    if "quantile" in parameters:
        settings: dict[str, Any] = {"quantile": probability}
    elif parameters.get("loss") == "quantile" and "alpha" in parameters:
        settings = {"alpha": probability}
    else:
        return None
    if "loss" in parameters:
        settings["loss"] = "quantile"
    return type(estimator)(**(parameters | settings))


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
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        model = QuantReg(y / size, np.asfortranarray(basis.whiten(x)), hasconst=False)
        coordinates = size * model.fit(probability, vcov="iid", p_tol=1e-5).params
    return lambda new: basis.combine(new, coordinates)
