"""statsmodels' models for columns that are too badly scaled for its own linear algebra.

Given a time in nanoseconds, or the cube of a year, statsmodels finds too low a rank, and gives
wrong coefficients without a word. These models let it fit an orthonormal basis of the same
columns, and state its answer in the user's units.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
from statsmodels.genmod.generalized_linear_model import GLM, GLMResults, GLMResultsWrapper
from statsmodels.regression import linear_model as lm

from conformal_stats.arrays import Floats
from conformal_stats.core.linalg.basis import Basis, find_basis

# Up to this condition number, statsmodels finds the rank and at least eight digits.
_WORST_CONDITION = 1e8
_NOTES = ("method", "converged", "fit_history", "cov_type", "cov_kwds", "df_resid_inference")


def is_badly_scaled(basis: Basis) -> bool:
    """Whether the columns that a basis spans need the models of this module."""
    return bool(np.linalg.cond(basis.to_coefficients()) > _WORST_CONDITION)


def _described_as(results: Any, whitened: Any) -> Any:
    """Carry over what statsmodels noted of its fit, none of which depends on the units."""
    for name in _NOTES:
        if hasattr(whitened, name):
            setattr(results, name, getattr(whitened, name))
    results.get_prediction = partial(_prediction, results.model, whitened)
    return results


def _prediction(
    model: Any,
    whitened: Any,
    exog: Any = None,
    *others: Any,
    transform: bool = True,
    **options: Any,
) -> Any:
    """Predict in the basis, since a variance would lose its digits in the user's units."""
    if exog is not None:
        if transform:
            exog = model.formula.columns(exog)
            options.setdefault("row_labels", exog.index)
        exog = model.basis.whiten(np.atleast_2d(exog))
    return whitened.get_prediction(exog, *others, transform=False, **options)


class _Rescaled:
    """What the models share. Their columns have full rank."""

    exog: Floats

    @cached_property
    def basis(self) -> Basis:
        return find_basis(self.exog, self.prior_weights)

    @property
    def prior_weights(self) -> Floats:
        raise NotImplementedError

    def in_users_units(self, whitened: Any) -> tuple[Floats, Floats]:
        """The coefficients and their unscaled covariance, from the fit in the basis."""
        change = self.basis.to_coefficients()
        covariance = change @ whitened.cov_params() @ change.T / whitened.scale
        return change @ whitened.params, covariance


class _RescaledLeastSquares(_Rescaled):
    results_class: type

    @property
    def prior_weights(self: Any) -> Floats:
        return self.weights

    def fit(self: Any, **options: Any) -> Any:
        z = self.basis.whiten(self.exog)
        whitened = lm.WLS(self.endog, z, self.weights).fit(**options)
        # As the parent's `fit` does, leave what influence and robust errors are computed from.
        self.rank = self.basis.rank
        self.wexog_singular_values = np.linalg.svd(self.wexog, compute_uv=False)
        self.pinv_wexog = self.basis.to_coefficients() @ whitened.model.pinv_wexog
        self.normalized_cov_params = self.pinv_wexog @ self.pinv_wexog.T
        results = self.results_class(self, *self.in_users_units(whitened), use_t=whitened.use_t)
        return lm.RegressionResultsWrapper(_described_as(results, whitened))


class RescaledOLS(_RescaledLeastSquares, lm.OLS):
    results_class = lm.OLSResults


class RescaledWLS(_RescaledLeastSquares, lm.WLS):
    results_class = lm.RegressionResults


class RescaledGLM(_Rescaled, GLM):
    @property
    def prior_weights(self) -> Floats:
        return self.var_weights

    def initialize(self) -> None:
        super().initialize()
        self.df_model = self.exog.shape[1] - 1
        self.df_resid = self.wnobs - self.exog.shape[1]

    def fit(self, start_params: Floats | None = None, **options: Any) -> Any:
        z = self.basis.whiten(self.exog)
        if start_params is not None:
            start_params = np.linalg.lstsq(z, self.exog @ start_params, rcond=None)[0]
        # Two columns hold successes and failures, of which `endog` keeps only the share.
        response = np.squeeze(np.asarray(self.data.orig_endog))
        offset = getattr(self, "offset", None)
        log_exposure = getattr(self, "exposure", None)
        exposure = None if log_exposure is None else np.exp(log_exposure)
        model = GLM(response, z, self.family, offset, exposure, var_weights=self.var_weights)
        whitened = model.fit(start_params, **options)

        self.mu = model.mu
        self.weights = model.weights
        self.scale = model.scale
        coefficients, covariance = self.in_users_units(whitened)
        results = GLMResults(self, coefficients, covariance, whitened.scale, use_t=whitened.use_t)
        return GLMResultsWrapper(_described_as(results, whitened))


RESCALED = {lm.OLS: RescaledOLS, lm.WLS: RescaledWLS, GLM: RescaledGLM}
