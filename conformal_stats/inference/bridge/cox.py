"""Cox's regression, as statsmodels' `PHReg` fits it."""

from typing import Any

from statsmodels.duration.hazard_regression import PHReg, PHRegResults

from conformal_stats.core.learners.survival.fit import SurvivalFit
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.inference.bridge.formula import formula_of, frame_of
from conformal_stats.inference.estimates import estimates_of


def cox_result(fit: SurvivalFit, fitted: Fitted) -> Any:
    if not fit.family.has_baseline_hazard or fit.freedom_by_penalty:
        raise ConformalError(
            "Of the models for censored times, statsmodels has only Cox's, without penalties. "
            "Use fit.params and fit.summary()."
        )
    formula = formula_of(fitted)
    frame = frame_of(fitted)
    # PHReg's own `from_formula` only adds the removal of an intercept.
    model = super(PHReg, PHReg).from_formula(
        formula,
        frame,
        status=fitted.fitting.rows.roles["events"],
        offset=formula.offset(frame),
        ties="efron",
    )
    # Its own steps and covariance would lose their digits with badly scaled columns.
    root = estimates_of(fitted).root
    return PHRegResults(model, fit.coefficients.values, root @ root.T)
