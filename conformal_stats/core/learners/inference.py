"""What the textbook says of a fitted GLM: standard errors, intervals, statsmodels' results."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.likelihood import Likelihood, weighted_gram
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.rows import Rows


@dataclass(frozen=True, eq=False)
class Inference:
    """Coefficients in the user's units, with their unscaled covariance and the scale."""

    fit: LinearFit
    coefficients: Floats
    covariance: Floats
    scale: float
    residual_df: int
    is_perfect: bool

    @property
    def errors(self) -> Floats:
        # A fit that did not converge may have no variance.
        with np.errstate(invalid="ignore"):
            return np.sqrt(self.scale * self.covariance.diagonal())

    def law(self, centre: Floats | float = 0.0, spread: Floats | float = 1.0) -> Any:
        """Student's t where the scale is estimated, as in R, and otherwise the normal."""
        from scipy import stats

        if self.fit.family.discrete:
            return stats.norm(centre, spread)
        return stats.t(self.residual_df, centre, spread)

    def predictive_quantiles(self, rows: Rows, probabilities: list[float]) -> list[Floats]:
        """From the exact t law for least squares, else from the family's law at the fit."""
        fit, mean = self.fit, self.fit.mean(rows)
        noise = 1.0 if rows.weights is None else 1 / rows.weights
        if not fit.family.is_least_squares:
            return [fit.family.quantile(each, mean, self.scale * noise) for each in probabilities]
        z = fit.basis.whiten(rows.x)
        leverage = np.einsum("ij,ij->i", z, z) / fit.basis.total_weight
        spread = np.sqrt(self.scale * (noise + leverage)) + 1e-300
        return [mean + spread * each for each in self.law().ppf(probabilities)]


def infer(fit: LinearFit, rows: Rows, y: Floats) -> Inference:
    family, basis, eta = fit.family, fit.basis, fit.eta(rows)
    mean, residual_df = family.mean(eta), len(y) - basis.rank
    scale = 1.0
    if not family.discrete:
        squares = rows.weighted((y - mean) ** 2 / family.variance(mean)).sum()
        scale = float(squares / residual_df) if residual_df else np.nan
    to_coefficients = basis.to_coefficients()
    if family.is_least_squares:
        covariance = to_coefficients @ to_coefficients.T / basis.total_weight
    else:
        problem = Likelihood(replace(rows, x=basis.whiten(rows.x)), y, family)
        information = weighted_gram(problem.rows.x, problem.expected_curvature(eta))
        inverse = np.linalg.pinv(information, 1e-16, hermitian=True)
        covariance = to_coefficients @ inverse @ to_coefficients.T
    size = np.abs(y).max() + (fit.magnitude if family.is_least_squares else 0.0)
    is_perfect = not family.discrete and bool(np.abs(y - mean).max() <= 1e-14 * size)
    coefficients = to_coefficients @ fit.coordinates
    return Inference(fit, coefficients, covariance, scale, residual_df, is_perfect)


def statsmodels_results(inference: Inference, rows: Rows, response: Any, design: Any) -> Any:
    """Present the fit as statsmodels results, given its labelled response and design.

    Fitting again in the user's units would go wrong on badly scaled columns.
    """
    from statsmodels.genmod import generalized_linear_model as glm
    from statsmodels.regression import linear_model as lm

    family, rank = inference.fit.family, inference.fit.basis.rank
    estimates = inference.coefficients, inference.covariance
    with warnings.catch_warnings(action="ignore"):
        if not family.is_least_squares:
            model = glm.GLM(
                response, design, family.to_statsmodels(), rows.offset, var_weights=rows.weights
            )
            model.df_model, model.df_resid = rank - 1, inference.residual_df
            model.scale, model.mu = inference.scale, inference.fit.mean(rows)
            model.weights = rows.weighted(model.family.weights(model.mu))
            results = glm.GLMResults(model, *estimates, inference.scale)
            results.method, results.converged = "newton", inference.fit.converged
            results.fit_history = {"iteration": inference.fit.iterations}
            return glm.GLMResultsWrapper(results)
        response = response if rows.offset is None else response - rows.offset
        if rows.weights is None:
            model, kind = lm.OLS(response, design), lm.OLSResults
        else:
            model, kind = lm.WLS(response, design, rows.weights), lm.RegressionResults
        model.rank, model.normalized_cov_params = rank, inference.covariance
        model.df_model, model.df_resid = rank - model.k_constant, inference.residual_df
        basis = inference.fit.basis
        white = model.whiten(basis.whiten(rows.x)) / basis.total_weight
        model.pinv_wexog = basis.to_coefficients() @ white.T
        return lm.RegressionResultsWrapper(kind(model, *estimates))
