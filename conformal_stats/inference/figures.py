"""What a summary says of the model itself: its coefficients, and the figures that R prints."""

from dataclasses import replace

import numpy as np
import pandas as pd

from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.base import learner_for
from conformal_stats.core.request import Request
from conformal_stats.display.summary import Block, Table, number
from conformal_stats.errors import held_warnings, listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.inference.converted import reported_estimates
from conformal_stats.inference.estimates import Estimates
from conformal_stats.inference.variances import variance_blocks
from conformal_stats.prediction.predicting import residuals_of

# Beyond this dispersion, a 5% test rejects about 8% of true hypotheses.
_HARMFUL_DISPERSION = 1.25
# Even the mean has a held-out R² a little under 0.
_HARMFUL_R_SQUARED = -0.1


def model_blocks(fitted: FittedCall) -> list[Block]:
    """The coefficients with their notes, and the figures of the fit as a whole."""
    blocks: list[Block] = []
    figures = {}
    if fitted.fit.coefficients is not None:
        estimates = reported_estimates(fitted, "The summary")
        blocks += [
            Table("coefficients", f"Coefficients ({estimates.premise})", estimates.table()),
            fitted.fit.explain_coefficients(fitted.design.labels),
            _dispersion(fitted, estimates),
            _aliased(fitted),
            *variance_blocks(fitted),
            *_penalties(fitted),
        ]
        figures = _textbook_figures(fitted, estimates)
    figures |= _held_out_r_squared(fitted)
    if figures:
        blocks.append(Table("figures", "Fit", pd.DataFrame(figures, [""])))
    if figures.get("held_out_r2", 0.0) < _HARMFUL_R_SQUARED:
        blocks.append(
            "On held-out rows, the fit predicts worse than the mean of the response would. The "
            'intervals cover, but are needlessly wide. Try fewer terms, penalty="ridge", or the '
            "log of a skewed predictor."
        )
    return blocks


def _textbook_figures(fitted: FittedCall, estimates: Estimates) -> dict[str, float]:
    rows = fitted.fitting.rows
    y = fitted.fitting.y
    fit = fitted.fit
    residuals = residuals_of(fitted)
    deviance = fit.deviance(rows, y)
    null_deviance = _null_deviance(fitted)
    if not fit.family.is_least_squares:
        figures = {"null_deviance": null_deviance, "deviance": deviance}
    else:
        unexplained = deviance / null_deviance if null_deviance > 0 else np.nan
        null_df = residuals.count - fitted.design.has_intercept
        figures = {
            "residual_sd": np.sqrt(residuals.dispersion),
            "r2": 1 - unexplained,
            "adjusted_r2": 1 - unexplained * null_df / (residuals.df or np.nan),
        }
        slopes = estimates.columns >= fitted.design.has_intercept
        if fitted.learner.is_likelihood and slopes.any():
            test = estimates.wald_test(slopes, np.zeros_like(slopes))
            is_chi_squared = estimates.degrees == np.inf
            figures["F"] = test.statistic / test.df if is_chi_squared else test.statistic
            figures["pvalue"] = test.pvalue
    figures["df"] = residuals.df
    if fitted.learner.is_likelihood and not fit.family.is_quasi and fitted.call.sampling is None:
        has_scale = fit.family.has_free_scale or fitted.family.learns_dispersion
        figures["aic"] = 2 * (fit.freedom + has_scale - fit.log_likelihood(rows, y))
    return {name: value for name, value in figures.items() if not np.isnan(value)}


def _null_deviance(fitted: FittedCall) -> float:
    """That of the intercept and the offset alone, at the fit's own dispersion."""
    rows = fitted.fitting.rows
    rows = replace(rows, matrix=np.ones((len(rows), int(fitted.design.has_intercept))))
    arguments = {name: True for name in ("trials", "sampling") if fitted.learner.request.has(name)}
    request = Request(fitted.fit.family, arguments)
    with held_warnings():
        fit = learner_for(request)(request).fit(rows, fitted.fitting.y)
    return fit.deviance(rows, fitted.fitting.y)


def _held_out_r_squared(fitted: FittedCall) -> dict[str, float]:
    """The share of the calibration rows' squared deviations that held-out predictions explain."""
    y = fitted.scored_y
    has_means = fitted.family.has_variance and not fitted.reader.is_by_class
    if not has_means or fitted.call.time is not None or np.ptp(y) == 0:
        return {}
    rows = fitted.scored.rows
    weights = rows.weighted(rows.roles.get("sampling", np.ones(len(y))))
    errors = y - fitted.calibration.held.fit
    deviations = y - np.average(y, weights=weights)
    return {"held_out_r2": 1 - float(weights @ errors**2 / (weights @ deviations**2))}


def _aliased(fitted: FittedCall) -> str:
    assert fitted.fit.coefficients is not None
    columns = fitted.fit.coefficients.columns
    # Thresholds or a baseline hazard may take the place of the intercept.
    first = int(fitted.design.has_intercept)
    aliased = np.setdiff1d(np.arange(first, len(fitted.design.names)), columns)
    if len(aliased) == 0:
        return ""
    return f"Dropped as aliased with earlier columns: {listing(fitted.names(aliased), most=20)}."


def _penalties(fitted: FittedCall) -> list[Block]:
    if not fitted.fit.freedom_by_penalty:
        return []
    widths: dict[str, int] = {}
    for penalty in fitted.reader.penalties:
        widths |= penalty.widths
    table = pd.DataFrame({"edf": fitted.fit.freedom_by_penalty}).rename_axis("term")
    table["columns"] = pd.Series(widths)
    return [Table("penalties", "Effective degrees of freedom of the penalised terms", table)]


def _dispersion(fitted: FittedCall, estimates: Estimates) -> str:
    """A note on counts, whose tests assume a variance that the data may not have."""
    from scipy.special import chdtrc

    family = fitted.family
    residuals = residuals_of(fitted)
    if residuals.is_perfect:
        return "The fit is exact but for rounding, so there are no tests."
    is_assumed = family.discrete and not (family.has_labels or family.learns_dispersion)
    if not is_assumed or np.isnan(residuals.dispersion):
        return ""
    text = f"The dispersion is {number(residuals.dispersion, 3)}"
    if family.has_free_scale or "scale" in (fitted.call.inference or {}):
        return f"{text}, and the tests allow for it."
    text += f", where the {family.name} family assumes 1."
    pvalue = chdtrc(residuals.df, residuals.dispersion * residuals.df)
    if not estimates.is_robust and residuals.dispersion > _HARMFUL_DISPERSION and pvalue < 0.01:
        text += " So these tests are void, as their standard errors are too small"
        if (quasi := f"quasi{family.name}") in FAMILIES:
            text += f': use family="{quasi}"'
        text += ". The conformal sets do not rest on that assumption."
    return text
