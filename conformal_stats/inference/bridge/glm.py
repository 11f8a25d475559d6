"""The bridge to statsmodels: a fit's GLM as a result that statsmodels itself fitted.

Importing this module imports statsmodels, so import it where it is first needed.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from statsmodels.genmod.generalized_linear_model import GLM, GLMResultsWrapper
from statsmodels.regression.linear_model import OLS, WLS

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.glm.fit import LinearFit
from conformal_stats.core.learners.quiet import quietly
from conformal_stats.formula.design.patsy_design import PatsyFormula
from conformal_stats.inference.bridge.rescaled import RESCALED, is_badly_scaled


def least_squares(
    formula: PatsyFormula,
    frame: pd.DataFrame,
    solution: LinearFit,
    weights: Floats | None,
    options: Mapping[str, Any],
) -> Any:
    """Fit as `smf.ols` or `smf.wls` does. `options` go to `fit`, as `cov_type` does."""
    with quietly():
        if weights is None:
            model = _suited(OLS, solution).from_formula(formula, frame)
        else:
            model = _suited(WLS, solution).from_formula(formula, frame, weights=weights)
        return model.fit(**options)


def glm(
    formula: PatsyFormula,
    frame: pd.DataFrame,
    solution: LinearFit,
    weights: Floats | None,
    options: Mapping[str, Any],
    *,
    exposure: Floats | None,
    learns_dispersion: bool,
) -> Any:
    """Fit as `smf.glm` does, starting from the package's own `solution`."""
    start = solution.basis.to_coefficients() @ solution.coordinates
    # Where the likelihood has no maximum, more steps would only wander off.
    steps = 100 if solution.converged else 1
    with quietly():
        model = _suited(GLM, solution).from_formula(
            formula,
            frame,
            family=solution.family.to_statsmodels(),
            offset=formula.offset(frame),
            exposure=exposure,
            var_weights=weights,
        )
        result = model.fit(start, maxiter=steps, rtol=1e-10, **options)
    wrapper = NegativeBinomialResults if learns_dispersion else FormulaGLMResults
    # statsmodels has no public way to the results inside its own wrapper.
    return wrapper(result._results)


def _suited(kind: Any, solution: LinearFit) -> Any:
    return RESCALED[kind] if is_badly_scaled(solution.basis) else kind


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
