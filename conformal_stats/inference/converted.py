"""The standard errors of a fit that came from a statsmodels result with a covariance of its own."""

from dataclasses import replace

import numpy as np

from conformal_stats.errors import warn
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.inference.estimates import (
    Estimates,
    all_estimates_of,
    coefficients_of,
    estimates_of,
)


def reported_estimates(fitted: FittedCall, asked: str) -> Estimates:
    """The coefficients that have tests, with the covariance that the user chose."""
    return all_reported_estimates(fitted, asked).without_smooths


def all_reported_estimates(fitted: FittedCall, asked: str) -> Estimates:
    """The same with those of any smooths."""
    coefficients_of(fitted.fit, asked)
    if caution := all_estimates_of(fitted).caution:
        warn(caution)
    call = fitted.call
    if call.inference is None or call.cov_type is not None or fitted.fit.freedom_by_penalty:
        return all_estimates_of(fitted)
    return _as_statsmodels_has_them(fitted)


@once_per_fit
def _as_statsmodels_has_them(fitted: FittedCall) -> Estimates:
    from conformal_stats.inference.bridge import model_of

    result = model_of(fitted)
    covariance = np.asarray(result.cov_params())
    errors = np.sqrt(covariance.diagonal())
    values, vectors = np.linalg.eigh(covariance / np.outer(errors, errors))
    df = getattr(result, "df_resid_inference", result.df_resid)
    is_robust = result.cov_type.replace("_", " ") not in ("nonrobust", "fixed scale")
    kind = "cluster-robust" if result.cov_type == "cluster" else result.cov_type
    return replace(
        estimates_of(fitted),
        root=errors[:, None] * vectors * np.sqrt(np.maximum(values, 0.0)),
        scale=float(covariance.trace() / np.sum(estimates_of(fitted).model_root ** 2)),
        degrees=df if result.use_t else np.inf,
        premise=f"with {kind} standard errors" if is_robust else "at the result's own scale",
        is_robust=is_robust,
        is_hotelling=False,
    )
