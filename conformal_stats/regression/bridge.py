"""The bridge to statsmodels: a fit's GLM as a result that statsmodels itself fitted.

Importing this module imports statsmodels, so import it where it is first needed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from statsmodels.genmod.generalized_linear_model import GLM, GLMResultsWrapper
from statsmodels.regression.linear_model import OLS, WLS

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.learners.quiet import quietly
from conformal_stats.core.rows import Rows
from conformal_stats.formula.patsy_design import PatsyFormula
from conformal_stats.regression.rescaled import RESCALED, is_badly_scaled


@dataclass(frozen=True, eq=False)
class Problem:
    """A GLM that has been fitted, as statsmodels needs it to fit it again.

    `rows` are the coded rows of `frame`, and their offset includes the log of `exposure`.
    `options` go to statsmodels' `fit`, as `cov_type` does.
    """

    formula: PatsyFormula
    frame: pd.DataFrame
    rows: Rows
    solution: LinearFit
    exposure: Floats | None = None
    learns_dispersion: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


def fit_statsmodels(problem: Problem) -> Any:
    """Fit by `from_formula`, as `smf.ols`, `smf.wls` and `smf.glm` do."""
    with quietly():
        if problem.solution.family.is_least_squares:
            return _fit_least_squares(problem)
        return _fit_glm(problem)


def _model(kind: type, problem: Problem, **arguments: Any) -> Any:
    basis = problem.solution.basis
    if is_badly_scaled(basis):
        kind = RESCALED[kind]
    return kind.from_formula(problem.formula, problem.frame, **arguments)


def _fit_least_squares(problem: Problem) -> Any:
    weights = problem.rows.weights
    model = _model(OLS, problem) if weights is None else _model(WLS, problem, weights=weights)
    return model.fit(**problem.options)


def _fit_glm(problem: Problem) -> Any:
    solution = problem.solution
    model = _model(
        GLM,
        problem,
        family=solution.family.to_statsmodels(),
        offset=problem.formula.offset(problem.frame),
        exposure=problem.exposure,
        var_weights=problem.rows.weights,
    )
    start = solution.basis.to_coefficients() @ solution.coordinates
    # Where the likelihood has no maximum, more steps would only wander off.
    steps = 100 if solution.converged else 1
    result = model.fit(start, maxiter=steps, rtol=1e-10, **problem.options)
    kind = NegativeBinomialResults if problem.learns_dispersion else FormulaGLMResults
    return kind(result._results)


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
