"""The summary of a fit."""

from fractions import Fraction

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.core import coverage
from conformal_stats.core.forecast import Bounds
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.display.summary import Block, Summary, Table, number, percent
from conformal_stats.errors import listing
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.reports import SUMMARY_SECTIONS, describe_call, describe_guarantee
from conformal_stats.prediction.intervals import record, warned_bounds
from conformal_stats.prediction.predictor import classical_ends

# Classical quantiles are slow, and this many rows fix their mean width.
_WIDTH_ROWS = 5000


def _coefficients(fitted: Fitted, learner: LinearFit) -> list[Block]:
    inference = fitted.inference
    with np.errstate(invalid="ignore", divide="ignore"):
        statistic = inference.coefficients / inference.errors
    if inference.is_perfect:
        statistic = np.full(len(statistic), np.nan)
    columns = {
        "estimate": inference.coefficients,
        "std_error": inference.errors,
        "z" if fitted.family.discrete else "t": statistic,
        "pvalue": 2 * inference.law().sf(np.abs(statistic)),
    }
    table = pd.DataFrame(columns, fitted.names(learner.basis.kept))
    aliased = fitted.names(np.setdiff1d(range(len(fitted.design.names)), learner.basis.kept))
    return [
        Table("coefficients", "Coefficients (their tests assume the model)", table),
        "The fit is exact but for rounding, so there are no tests." if inference.is_perfect else "",
        f"Dropped as aliased with earlier columns: {listing(aliased, most=20)}." if aliased else "",
    ]


def _widths(fitted: Fitted, bounds: Bounds, alpha: Fraction) -> Table:
    cases, discrete = fitted.scored, fitted.family.discrete
    widths = {"conformal": bounds.widths.mean()}
    if fitted.is_linear:
        positions = np.flatnonzero(cases.complete)[thinned(len(cases.rows), _WIDTH_ROWS)]
        lower, upper = classical_ends(fitted, cases.take(positions), alpha, None)
        widths["classical"] = coverage.widths(lower, upper, discrete).mean()
    heading = f"Mean {'size' if discrete else 'width'} at {percent(float(1 - alpha))}"
    return Table("widths", heading, pd.DataFrame(widths, [""]))


def _by_fitted_value(fitted: Fitted, bounds: Bounds, alpha: Fraction) -> list[Block]:
    method, level = fitted.calibration, float(1 - alpha)
    # A GLM's held-out mean falls as its own response rises, and an estimator's fitted one follows
    # it. Either would sort the rows by their errors.
    values: Floats = method.held.fit
    if fitted.is_linear:
        values = method.model.locate(fitted.scored.rows).fit
    bins, y = coverage.bins_by_size(values), method.y[method.scored]
    ranges = [values[bins == each] for each in range(bins.max() + 1)]
    names = [f"{number(part.min())} to {number(part.max())}" for part in ranges]
    groups = bins, pd.Index(names, name="fitted value")
    table = record(bounds, y, alpha, None, groups)
    uneven = coverage.plainly_short((table["coverage"] * table["n"]).round(), table["n"], level)
    advice = ""
    if len(table) > 1 and uneven.any():
        where = table.index[uneven][table["coverage"][uneven].argmin()]
        advice = f"Coverage is uneven: it falls short for fitted values of {where}. "
        advice += _remedy(fitted)
    if len(table) > 1:
        table = pd.concat([table, record(bounds, y, alpha, None)])
    table = table.drop(columns=["interval_score", "crps"]).rename_axis("fitted value")
    return [Table("coverage", f"Held-out coverage at {percent(level)}", table), advice]


def _remedy(fitted: Fitted) -> str:
    groups = "`by` for coverage within groups"
    if fitted.family.has_labels:
        return f"One cutoff serves all rows, so only their average is covered. Use {groups}."
    numeric = fitted.design.numeric_predictors
    scale = f'scale="~ {numeric[0]}"' if len(numeric) == 1 else '`scale`, such as scale="~ x",'
    family = None
    if fitted.family.wider_family and fitted.y.min() >= 0:
        family = f'family="{fitted.family.wider_family}"'
    if fitted.family.power and not fitted.score.uses_variance:
        family = 'score="pearson"'
    return (
        f"Try {scale} for a spread that varies, {groups}, or "
        f"{family or 'another family or formula'}."
    )


def summarise(fitted: Fitted, alpha: Fraction) -> Summary:
    bounds = warned_bounds(fitted.reader, fitted.forecast(None), fitted.scored, alpha, None)
    learner = fitted.fit
    scores = fitted.rule.scores(alpha)
    names = ["min", "25%", "median", "75%", "max"]
    quantiles = pd.DataFrame([np.quantile(scores, np.linspace(0, 1, 5))], [""], names)
    return Summary(
        "Conformal fit",
        [
            describe_call(fitted) | {"Guarantee": describe_guarantee(fitted, alpha)},
            *(_coefficients(fitted, learner) if isinstance(learner, LinearFit) else []),
            Table("scores", "Held-out scores", quantiles),
            _widths(fitted, bounds, alpha),
            *_by_fitted_value(fitted, bounds, alpha),
            *(block for section in SUMMARY_SECTIONS for block in section(fitted, alpha)),
        ],
    )
