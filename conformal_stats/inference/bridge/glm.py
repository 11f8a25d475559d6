"""Least squares and GLMs, as `smf.ols`, `smf.wls` and `smf.glm` fit them."""

from typing import Any

import pandas as pd
from statsmodels.genmod.generalized_linear_model import GLM, GLMResultsWrapper
from statsmodels.regression.linear_model import OLS, WLS

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.glm.fit import LinearFit
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.inference.bridge.formula import (
    formula_of,
    frame_of,
    informative,
    is_least_squares,
)
from conformal_stats.inference.bridge.options import fit_options, with_our_covariance
from conformal_stats.inference.bridge.rescaled import RESCALED, is_badly_scaled


def glm_result(fit: LinearFit, fitted: Fitted) -> Any:
    result = _least_squares(fit, fitted) if is_least_squares(fitted) else _glm(fit, fitted)
    is_robust = fitted.call.cluster is not None or fitted.call.sampling is not None
    return with_our_covariance(result, fitted) if is_robust else result


def _least_squares(fit: LinearFit, fitted: Fitted) -> Any:
    weights = _weights(fitted)
    kind, settings = (OLS, {}) if weights is None else (WLS, {"weights": weights})
    model = _suited(kind, fit).from_formula(formula_of(fitted), frame_of(fitted), **settings)
    return model.fit(**fit_options(fitted))


def _glm(fit: LinearFit, fitted: Fitted) -> Any:
    formula = formula_of(fitted)
    frame = frame_of(fitted)
    exposure = fitted.reader.roles.get("exposure")
    model = _suited(GLM, fit).from_formula(
        formula,
        frame,
        family=fit.family.to_statsmodels(),
        offset=formula.offset(frame),
        exposure=None if exposure is None else exposure.read(frame).values,
        var_weights=_weights(fitted),
    )
    # Where the likelihood has no maximum, more steps would only wander off.
    steps = 100 if fit.converged else 1
    result = model.fit(fit.coefficients.values, maxiter=steps, rtol=1e-10, **fit_options(fitted))
    wrapper = NegativeBinomialResults if fitted.family.learns_dispersion else FormulaGLMResults
    return wrapper(result._results)


def _weights(fitted: Fitted) -> Floats | None:
    rows = fitted.fitting.rows
    if "sampling" not in rows.roles:
        return rows.weights
    return rows.weighted(rows.roles["sampling"])[informative(fitted)]


def _suited(kind: Any, fit: LinearFit) -> Any:
    return RESCALED[kind] if is_badly_scaled(fit.basis) else kind


class FormulaGLMResults(GLMResultsWrapper):
    """statsmodels' GLM results, which read the formula's `offset` terms from new rows."""

    def _with_offset(self, exog: Any, transform: bool, options: dict[str, Any]) -> dict[str, Any]:
        if exog is None or not transform or options.get("offset") is not None:
            return options
        if isinstance(exog, pd.Series):
            exog = exog.to_frame() if exog.name in self.model.data.frame else exog.to_frame().T
        return options | {"offset": self.model.formula.offset(exog)}

    def predict(self, exog: Any = None, transform: bool = True, **options: Any) -> Any:
        """As statsmodels' `predict`. By default, `offset` is that of the formula."""
        options = self._with_offset(exog, transform, options)
        return self._results.predict(exog, transform=transform, **options)

    def get_prediction(self, exog: Any = None, transform: bool = True, **options: Any) -> Any:
        """As statsmodels' `get_prediction`. By default, `offset` is that of the formula."""
        options = self._with_offset(exog, transform, options)
        return self._results.get_prediction(exog, transform=transform, **options)


class NegativeBinomialResults(FormulaGLMResults):
    """Results whose information criteria count the estimated dispersion, as R's `glm.nb` does."""

    @property
    def aic(self) -> float:
        return self.info_criteria("aic", dk_params=1)

    @property
    def bic_llf(self) -> float:
        return self.info_criteria("bic", dk_params=1)
