"""Conditional quantiles, for conformalised quantile regression."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.basis import find_basis
from conformal_stats.core.learners.estimators import predict_mean, train
from conformal_stats.core.learners.quiet import quietly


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
    z, y = basis.whiten(x), y / size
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
        free, pulls = nearest[:count], probability - (residuals < 0)
        pulls[free] = 0.0
        limits = probability - 1, probability
        dual = linprog(-y[free], A_eq=z[free].T, b_eq=-pulls @ z, bounds=limits)
        if dual.success and (pulls * (y + z @ dual.eqlin.marginals) >= -1e-9).all():
            return -dual.eqlin.marginals
        if count >= len(y):
            return rough
        count *= 3
