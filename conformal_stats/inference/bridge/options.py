"""What statsmodels is told of the covariance, so that its tests agree with the fit's own."""

from typing import Any

import numpy as np

from conformal_stats.fitting.fitted import Fitted
from conformal_stats.inference.bridge.formula import informative
from conformal_stats.inference.estimates import estimates_of
from conformal_stats.prediction.classical import residuals_of


def fit_options(fitted: Fitted) -> dict[str, Any]:
    """The options of `fit`. Those of a converted result come first."""
    options = dict(fitted.call.inference or {})
    options.pop("is_glm", None)
    if fitted.family.is_quasi:
        options = {"scale": "X2", "use_t": True} | options
    if str(options.get("scale")).upper() == "X2":
        # statsmodels' own estimate of the dispersion ignores the trials.
        options["scale"] = float(residuals_of(fitted).dispersion)
    clusters = fitted.fitting.rows.clusters
    if clusters is not None:
        groups = np.unique(clusters[informative(fitted)], return_inverse=True)[1]
        settings = options.get("cov_kwds", {}) if options.get("cov_type") == "cluster" else {}
        options.setdefault("use_t", True)
        options |= {"cov_type": "cluster", "cov_kwds": settings | {"groups": groups}}
    return options


def with_our_covariance(result: Any, fitted: Fitted, jacobian: Any = None) -> Any:
    """Give a result the exact covariance, or CR2, for which statsmodels has no option.

    The `jacobian` turns the fit's coefficients into the result's, if they differ.
    """
    if fitted.call.inference is None:
        root = estimates_of(fitted).root
        root = root if jacobian is None else jacobian @ root
        # statsmodels has no public way to the results inside its own wrapper.
        result._results.cov_params_default = root @ root.T
        result._results.normalized_cov_params = root @ root.T / result.scale
    return result
