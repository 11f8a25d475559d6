"""The summary of a fit."""

from fractions import Fraction

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core import coverage
from conformal_stats.core.forecast import Bounds
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.methods.base import METHODS
from conformal_stats.display.summary import Block, Summary, Table, number, percent
from conformal_stats.errors import listing
from conformal_stats.model.fitted import Fitted
from conformal_stats.prediction.intervals import record, warned_bounds
from conformal_stats.prediction.predictor import classical_ends

# Classical quantiles are slow, and this many rows fix their mean width.
_WIDTH_ROWS = 5000


def describe_call(fitted: Fitted) -> dict[str, str]:
    call, method, family = fitted.call, fitted.calibration, fitted.calibration.model.learner.family
    family_line = f"{family.name}, {family.link.lower()} link"
    if family.name == "negative_binomial":
        how = "estimated" if fitted.family.learns_excess else "fixed"
        family_line += f", variance μ + {number(family.excess)} μ² ({how})"
    method_line = f"{fitted.method}, {fitted.score} score"
    if fitted.method == "cv+":
        method_line += f", {len(method.models) - 1} folds"
    if call.is_random:
        method_line += f", seed {call.seed}"
    rows_line = f"{len(method.y):,}"
    if fitted.method == "split":
        rows_line += f": {len(method.fitting):,} to fit, {len(method.scored):,} to calibrate"
    if dropped := len(fitted.frame) - len(method.y):
        rows_line += f" ({dropped:,} dropped for missing values)"
    extras = {
        "Learner": None if call.learner is None else " ".join(repr(call.learner).split()),
        "Exposure": call.exposure,
        "Weights": call.weights,
        "Scale": call.scale,
        "By": call.by,
    }
    return {
        "Formula": fitted.formula,
        "Family": family_line,
        **{name: str(value) for name, value in extras.items() if value is not None},
        "Method": method_line,
        "Rows": rows_line,
    }


def _guarantee(fitted: Fitted, alpha: Fraction) -> str:
    method, level = fitted.calibration, percent(float(1 - alpha))
    groups = method.groups
    rows = (
        len(method.scored)
        if groups is None
        else int(np.unique(groups, return_counts=True)[1].min())
    )
    least = max(METHODS[fitted.method].guarantee(float(alpha), rows), 0)
    over = "over rows" if fitted.call.by is None else f"within each group of {fitted.call.by!r}"
    text = (
        f"If new rows are drawn like these, {level} intervals cover with probability at least "
        f"{percent(least, 3 if fitted.method == 'cv+' else 6)}"
    )
    if fitted.method in ("jackknife+", "cv+"):
        text += f", and about {level} in practice"
    text += f", whether or not the model is right. That is an average {over}."
    if isinstance(fitted.call.folds, np.ndarray):
        text += " The bound assumes that the given folds are random and of equal size."
    return text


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
    widths = {"conformal": coverage.widths(bounds.lower, bounds.upper, discrete).mean()}
    if fitted.call.learner is None:
        positions = np.flatnonzero(cases.complete)[:: len(cases.rows) // _WIDTH_ROWS + 1]
        lower, upper = classical_ends(fitted, cases.take(positions), alpha, None)
        widths["classical"] = coverage.widths(lower, upper, discrete).mean()
    heading = f"Mean {'size' if discrete else 'width'} at {percent(float(1 - alpha))}"
    return Table("widths", heading, pd.DataFrame(widths, [""]))


def _by_fitted_value(fitted: Fitted, bounds: Bounds, alpha: Fraction) -> list[Block]:
    method, level = fitted.calibration, float(1 - alpha)
    # A GLM's held-out mean falls as its own response rises, and an estimator's fitted one follows
    # it. Either would sort the rows by their errors.
    values: Floats = method.held_mean
    if fitted.call.learner is None:
        values = method.model.learner.mean(fitted.scored.rows)
    bins, y = coverage.bins_by_size(values), method.y[method.scored]
    ranges = [values[bins == each] for each in range(bins.max() + 1)]
    names = [f"{number(part.min())} to {number(part.max())}" for part in ranges]
    groups = bins, pd.Index(names, name="fitted value")
    table = record(bounds, y, alpha, fitted.family.discrete, None, groups)
    uneven = coverage.plainly_short((table["coverage"] * table["n"]).round(), table["n"], level)
    advice = ""
    if len(table) > 1 and uneven.any():
        where = table.index[uneven][table["coverage"][uneven].argmin()]
        advice = f"Coverage is uneven: it falls short for fitted values of {where}. "
        advice += _remedy(fitted)
    if len(table) > 1:
        table = pd.concat([table, record(bounds, y, alpha, fitted.family.discrete, None)])
    table = table.drop(columns=["interval_score", "crps"]).rename_axis("fitted value")
    return [Table("coverage", f"Held-out coverage at {percent(level)}", table), advice]


def _remedy(fitted: Fitted) -> str:
    groups = "`by` for coverage within groups"
    if fitted.family.is_binomial:
        return f"One cutoff serves all rows, so only their average is covered. Use {groups}."
    numeric = fitted.design.numeric_predictors
    scale = f'scale="~ {numeric[0]}"' if len(numeric) == 1 else '`scale`, such as scale="~ x",'
    other = {"gaussian": 'family="gamma"', "poisson": 'family="negative_binomial"'}
    family = other.get(fitted.family.name) if fitted.calibration.y.min() >= 0 else None
    family = 'score="pearson"' if fitted.family.power and fitted.score == "residual" else family
    return (
        f"Try {scale} for a spread that varies, {groups}, or "
        f"{family or 'another family or formula'}."
    )


def summarise(fitted: Fitted, alpha: Fraction) -> Summary:
    bounds = warned_bounds(fitted.reader, fitted.forecast(None), fitted.scored, alpha, None)
    learner = fitted.calibration.model.learner
    scores = fitted.band(alpha).scores if fitted.score == "cqr" else fitted.calibration.scores
    names = ["min", "25%", "median", "75%", "max"]
    quantiles = pd.DataFrame([np.quantile(scores, np.linspace(0, 1, 5))], [""], names)
    return Summary(
        "Conformal fit",
        [
            describe_call(fitted) | {"Guarantee": _guarantee(fitted, alpha)},
            *(_coefficients(fitted, learner) if isinstance(learner, LinearFit) else []),
            Table("scores", "Held-out scores", quantiles),
            _widths(fitted, bounds, alpha),
            *_by_fitted_value(fitted, bounds, alpha),
        ],
    )
