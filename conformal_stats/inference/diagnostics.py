"""Regression diagnostics: influential rows, collinear terms, and the checks of a survival fit."""

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, quadratic_forms, row_lengths
from conformal_stats.blocks import blocks
from conformal_stats.core.learners.glm import LinearFit
from conformal_stats.core.learners.leave_out import leave_one_out
from conformal_stats.core.learners.likelihood import row_terms
from conformal_stats.core.learners.penalised.fit import PenalisedFit
from conformal_stats.core.learners.survival import RiskSets, SurvivalFit
from conformal_stats.core.linalg.basis import NEAR_ONE, find_basis
from conformal_stats.core.methods.jackknife import MovedCalibration
from conformal_stats.core.rows import Rows
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.inference.estimates import Test, estimates_of, scale_of
from conformal_stats.matrices import rows_at, weighted_gram
from conformal_stats.prediction.predicting import residuals_of

# --------------------------------------------------------------------------------------------------
# Each fitted row's leverage, studentised residual and Cook's distance.
#
# References
# ----------
# Cook (1977), "Detection of influential observation in linear regression", Technometrics 19.
# Williams (1987), "Generalized linear model diagnostics using the deviance and single case
# deletions", Applied Statistics 36.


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
#
# References
# ----------
# Fox and Monette (1992), "Generalized collinearity diagnostics", Journal of the American
# Statistical Association 87.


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


# --------------------------------------------------------------------------------------------------
# The concordance of a fit to censored times.
#
# References
# ----------
# Harrell, Califf, Pryor, Lee and Rosati (1982), "Evaluating the yield of medical tests", Journal of
# the American Medical Association 247.


def concordance(fitted: FittedCall) -> float:
    """Of the pairs in which one row is known to have its event first, the share that is foreseen.

    A tie in the predictions counts half. The pairs are counted by sorting, and never listed.
    """
    from scipy.stats import rankdata

    is_event = fitted.fitting.rows.roles["events"] > 0
    # A row that is censored at the time of an event has outlived it.
    times = 2 * rankdata(fitted.fitting.y, "dense") + ~is_event
    # Rounding error must not part equal rows.
    lateness = _linear_predictor(fitted).round(10)
    if fitted.fit.family.has_baseline_hazard:
        lateness = -lateness
    pairs = np.sum(len(times) - np.sort(times).searchsorted(times[is_event], side="right"))
    of_events = _net_agreement(times[is_event], lateness[is_event])
    of_censored = _net_agreement(times[~is_event], lateness[~is_event])
    # Of an event and a censored row, only pairs with the event first count. The others enter these
    # two sums with opposite signs, and so cancel.
    by_time = _net_agreement(times, lateness) - of_events - of_censored
    by_status = _net_agreement(~is_event, lateness)
    net = of_events + (by_time + by_status) / 2
    return float(0.5 + net / (2 * pairs)) if pairs else np.nan


def _net_agreement(first: Floats, second: Floats) -> float:
    """The pairs that both values order alike, less those that they order oppositely."""
    from scipy.stats import kendalltau

    untied = _untied_pairs(first) * _untied_pairs(second)
    return kendalltau(first, second).statistic * np.sqrt(untied) if untied else 0.0


def _untied_pairs(values: Floats) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (len(values) - counts)) / 2


def _linear_predictor(fitted: FittedCall) -> Floats:
    fit = fitted.fit
    assert isinstance(fit, SurvivalFit)
    rows = fitted.fitting.rows
    return rows.plus_offset((rows.x - fit.centre) @ fit.slopes)


# --------------------------------------------------------------------------------------------------
# The test of proportional hazards.
#
# References
# ----------
# Grambsch and Therneau (1994), "Proportional hazards tests and diagnostics based on weighted
# residuals", Biometrika 81.

_ALL_TERMS = "all terms"
# As in the fit, no risk is under exp(−this) of the greatest, so that no risk set is empty.
_RISK_RANGE = 300.0


def has_test_of_hazards(fitted: FittedCall) -> bool:
    """Whether it is Cox's model with some slopes, and no penalty."""
    fit = fitted.fit
    is_cox = isinstance(fit, SurvivalFit) and fit.family.has_baseline_hazard
    return is_cox and fitted.learner.is_likelihood and fit.freedom > 0


def proportional_hazards(fitted: FittedCall) -> pd.DataFrame:
    """Score tests that γ is 0, where a coefficient is β + γ g(t), as in R's `cox.zph`.

    g is the Kaplan–Meier curve. With u for the score of γ, and I₀, I₁ and I₂ for the information
    weighted by 1, g and g², the statistic is uᵀ (I₂ − I₁ I₀⁻¹ I₁)⁻¹ u.
    """
    order = np.argsort(fitted.fitting.y)
    times = fitted.fitting.y[order]
    x = fitted.fitting.rows.x[order]
    basis = find_basis(x)
    # The baseline hazard takes the place of the intercept.
    z = basis.whiten(x)[:, 1:].T
    eta = _linear_predictor(fitted)[order]
    risks = np.exp(np.maximum(eta - eta.max(), -_RISK_RANGE))
    events = fitted.fitting.rows.roles["events"][order]
    sets = RiskSets(times, events)
    totals = sets.sums(risks)
    means = sets.sums(z * risks) / totals
    # The curve is read just before each event.
    g = kaplan_meier(times, events, np.nextafter(times[sets.event_rows], -np.inf))
    g -= g.mean()

    def information(weights: Floats) -> Floats:
        expected = risks * sets.exposures(weights / totals)
        return (z * expected) @ z.T - (means * weights) @ means.T

    score = (z[:, sets.event_rows] - means) @ g
    shared = information(g)
    variance = information(g**2) - shared @ np.linalg.pinv(information(g**0)) @ shared

    # Each kept column but the intercept, as a combination of those of z.
    columns = basis.kept[1:]
    directions = np.linalg.inv(basis.transform[columns, 1:])
    chosen = {
        term.name: (term.columns.start <= columns) & (columns < term.columns.stop)
        for term in fitted.design.terms
    }
    chosen[_ALL_TERMS] = np.ones(len(columns), dtype=bool)
    tests = {}
    for name, is_own in chosen.items():
        if is_own.any():
            span = np.linalg.qr(directions[:, is_own])[0]
            own = span.T @ score
            statistic = own @ np.linalg.pinv(span.T @ variance @ span) @ own
            tests[name] = Test.of(statistic, int(is_own.sum()), np.inf)
    return Test.table(tests).drop(columns="df_residual")


def kaplan_meier(y: Floats, events: Floats, times: Floats) -> Floats:
    """The chance of surviving past each of `times`."""
    steps, deaths = np.unique(y[events > 0], return_counts=True)
    at_risk = len(y) - np.sort(y).searchsorted(steps)
    return np.append(1.0, np.cumprod(1 - deaths / at_risk))[steps.searchsorted(times, "right")]
