"""Regression diagnostics: the rows that stand out or sway a fit, and the terms that are collinear.

References
----------
Cook (1977), "Detection of influential observation in linear regression", Technometrics 19.
Williams (1987), "Generalized linear model diagnostics using the deviance and single case
deletions", Applied Statistics 36.
Fox and Monette (1992), "Generalized collinearity diagnostics", Journal of the American Statistical
Association 87.
"""

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, quadratic_forms, row_lengths
from conformal_stats.blocks import blocks
from conformal_stats.core.learners.glm import LinearFit
from conformal_stats.core.learners.leave_out import leave_one_out
from conformal_stats.core.learners.likelihood import row_terms
from conformal_stats.core.learners.penalised.fit import PenalisedFit
from conformal_stats.core.linalg.basis import NEAR_ONE
from conformal_stats.core.methods.jackknife import MovedCalibration
from conformal_stats.core.rows import Rows
from conformal_stats.display.tables import PlottedTable
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.inference.estimates import estimates_of, scale_of
from conformal_stats.matrices import rows_at, weighted_gram
from conformal_stats.prediction.predicting import residuals_of

# --------------------------------------------------------------------------------------------------
# Each fitted row's leverage, studentised residual and Cook's distance.


def diagnostics(fitted: FittedCall) -> PlottedTable:
    """A line for each row that the learner saw."""
    from scipy.special import stdtr

    fit = fitted.fit
    if not isinstance(fit, LinearFit | PenalisedFit):
        raise ConformalError(
            f"`diagnostics` needs the hat matrix of a GLM, and the {fitted.learner.name} learner "
            "has none. Use fit.plot_scores()."
        )
    influence = Influence(fitted)
    studentised = influence.studentised()
    residuals = residuals_of(fitted)
    df = residuals.df - 1 if fitted.family.has_free_scale else np.inf
    rows = fitted.fitting.rows
    expected = fit.family.expected(fit.mean(rows), rows)
    columns = {
        "fit": expected,
        "residual": fitted.fitting.y - expected,
        "leverage": influence.leverages,
        "studentised": studentised,
        "cook": influence.cook(),
        "pvalue": np.minimum(2 * residuals.count * stdtr(df, -np.abs(studentised)), 1.0),
    }
    table = pd.DataFrame(columns, fitted.frame.index[fitted.fitting_positions])
    return PlottedTable.of("diagnostics", table, level=0.95)


def has_quick_deletions(fitted: FittedCall) -> bool:
    """Whether a plain GLM's fit without each row has a closed form, or has been found already."""
    return fitted.is_linear and (fitted.family.is_least_squares or _has_left_out_rows(fitted))


def _has_left_out_rows(fitted: FittedCall) -> bool:
    return isinstance(fitted.calibration, MovedCalibration) and fitted.call.cluster is None


class Influence:
    """What each row does to a GLM. Smooths and random terms keep their fitted variances."""

    def __init__(self, fitted: FittedCall) -> None:
        fit = fitted.fit
        assert isinstance(fit, LinearFit | PenalisedFit)
        self.fitted = fitted
        self.fit = fit
        family = fit.family
        self.rows, self.y = family.as_glm(fitted.fitting.rows, fitted.fitting.y)
        self.eta = fit.eta(self.rows)
        mean = family.mean(self.eta)
        self.pearson = (self.y - mean) * np.sqrt(self.rows.weighted(1 / family.variance(mean)))
        if isinstance(fit, LinearFit):
            weights = self.rows.weighted(row_terms(family, self.y).expected_curvatures(self.eta))
            self.information, self.leverages = _information_and_leverages(fit, self.rows, weights)
        else:
            self.leverages = fit.leverages(fitted.fitting.rows, fitted.fitting.y)
        # No other row speaks of one that has a coefficient to itself, or of one without trials.
        is_unknown = (self.leverages > 1 - NEAR_ONE) | (self.rows.weighted(np.ones(len(mean))) == 0)
        self.remainders = np.where(is_unknown, np.nan, 1 - self.leverages)
        # An exact fit has no errors to measure against.
        self.scale = scale_of(fitted) or np.nan

    def studentised(self) -> Floats:
        """±√(d² + h r² / (1 − h)) / s, for the deviance residual d and Pearson's r.

        For least squares that is r / (s √(1 − h)). The scale s is estimated without the row.
        """
        terms = row_terms(self.fit.family, self.y)
        is_normal = self.fit.family.is_least_squares
        deviances = self.pearson**2 if is_normal else self.rows.weighted(terms.deviances(self.eta))
        deviances = np.maximum(deviances, 0.0)
        squares = deviances + self.leverages * self.pearson**2 / self.remainders
        # A survey weight says how many a row stands for, and nothing of its variance.
        squares /= self.fitted.fitting.rows.roles.get("sampling", 1.0)
        if self.fitted.family.has_free_scale:
            df = residuals_of(self.fitted).df - 1
            if not (df > 0 and self.scale > 0):
                return np.full(len(squares), np.nan)
            rest = np.maximum(deviances.sum() - deviances / self.remainders, 0.0)
            with np.errstate(divide="ignore"):
                squares /= rest / df
        return np.copysign(np.sqrt(squares), self.pearson)

    def cook(self) -> Floats:
        """(b − b₋ᵢ)ᵀ XᵀWX (b − b₋ᵢ) / (p φ), where b₋ᵢ is fitted without the row."""
        if isinstance(self.fit, PenalisedFit) or self.fit.family.is_least_squares:
            distances = self.leverages * (self.pearson / self.remainders) ** 2
        else:
            distances = quadratic_forms(self._moves(self.fit), self.information)
            distances[np.isnan(self.remainders)] = np.nan
        return distances / ((self.fit.freedom or np.nan) * self.scale)

    def _moves(self, fit: LinearFit) -> Floats:
        calibration = self.fitted.calibration
        if _has_left_out_rows(self.fitted):
            assert isinstance(calibration, MovedCalibration)
            return calibration.left_out.moves
        return leave_one_out(fit, self.rows, self.y, self.fitted.family).moves


def _information_and_leverages(
    fit: LinearFit, rows: Rows, weights: Floats
) -> tuple[Floats, Floats]:
    """ZᵀWZ in the fit's basis, and the diagonal of the hat matrix."""
    z = fit.basis.cheapest_z(rows.matrix)
    information = weighted_gram(z, weights)
    inverse = np.linalg.pinv(information, rcond=1e-15, hermitian=True)
    variances = np.empty(len(rows))
    positions = np.arange(len(rows))
    for block in blocks(len(rows), fit.basis.rank):
        variances[block] = quadratic_forms(rows_at(z, positions[block]), inverse)
    return information, np.minimum(weights * variances, 1.0)


# --------------------------------------------------------------------------------------------------
# Variance inflation factors.


def variance_inflation(fitted: FittedCall) -> pd.DataFrame:
    """det(R₁) det(R₂) / det(R), for the correlations R of all slopes, a term's and the others'."""
    estimates = estimates_of(fitted)
    is_slope = estimates.columns >= fitted.design.has_intercept
    columns = estimates.columns[is_slope]
    root = estimates.model_root[is_slope]
    root = root / row_lengths(root)[:, None]
    whole = _log_determinant(root)
    lines = {}
    for term in fitted.design.terms:
        is_own = (term.columns.start <= columns) & (columns < term.columns.stop)
        if is_own.any():
            parts = _log_determinant(root[is_own]) + _log_determinant(root[~is_own])
            lines[term.name] = np.exp(parts - whole), int(is_own.sum())
    if not lines:
        raise ConformalError(f"`vif` needs terms with slopes, and {fitted.formula!r} has none.")
    table = pd.DataFrame(lines.values(), pd.Index(list(lines), name="term"), ["gvif", "df"])
    return table.assign(se_factor=table["gvif"] ** (0.5 / table["df"]))


def _log_determinant(root: Floats) -> float:
    """That of `root @ root.T`, without forming it, which would lose half the digits."""
    triangle = np.asarray(np.linalg.qr(root.T, mode="r"))
    return float(2 * np.log(np.abs(triangle.diagonal())).sum())
