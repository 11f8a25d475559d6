"""The summary of a fit: the model, and then a line for each check. One that fails shows more."""

from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.core.distribution import Bounds
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.data.frames import name_rows
from conformal_stats.display.summary import Block, Summary, Table, number, percent
from conformal_stats.errors import listing
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.notices import note_drift, notice_of_clusters
from conformal_stats.fitting.source import describe_call, describe_guarantee
from conformal_stats.inference.diagnostics import (
    Influence,
    has_quick_deletions,
    has_test_of_hazards,
    proportional_hazards,
)
from conformal_stats.inference.figures import (
    Chances,
    chances_of,
    dominant_error,
    is_mixed,
    model_blocks,
)
from conformal_stats.prediction.audit import Line
from conformal_stats.prediction.evaluation import GroupMeans, interval_widths, plainly_short
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.predicting import classical_ends, residuals_of
from conformal_stats.regression import held_out
from conformal_stats.regression.survival import censoring_lines, survival_blocks


class SummaryCheck(NamedTuple):
    """Labelled `lines`, and the `details` behind them, which are printed if it has failed."""

    lines: dict[str, str]
    details: list[Block]
    has_failed: bool = False

    def blocks(self, detail: bool) -> list[Block]:
        if detail or self.has_failed:
            return self.details
        return [replace(each, most_rows=0) for each in self.details if isinstance(each, Table)]


def summarise(fitted: FittedCall, alpha: Fraction, detail: bool = False) -> Summary:
    """Report the call, the guarantee, the coefficients, and how the held-out rows fared."""
    opening = describe_call(fitted)
    if fitted.family.is_censored:
        opening |= censoring_lines(fitted, alpha)
    opening.setdefault("Guarantee", describe_guarantee(fitted, alpha))
    checks = _checks(fitted, alpha, detail)
    # A check of one of the call's arguments takes that argument's line.
    findings = {label: text for check in checks for label, text in check.lines.items()}
    opening |= {label: findings.pop(label) for label in opening if label in findings}
    details = [block for check in checks for block in check.blocks(detail)]
    notices = [notice_of_clusters(fitted), *note_drift(fitted)]
    model = model_blocks(fitted, detail)
    return Summary("Conformal fit", [opening, *model, findings, *details, *notices])


def _checks(fitted: FittedCall, alpha: Fraction, detail: bool) -> list[SummaryCheck]:
    if fitted.family.is_censored:
        hazards = [_hazards(fitted)] if has_test_of_hazards(fitted) else []
        return [_lower_bounds(fitted, alpha), *hazards]
    bounds = warned_bounds(fitted, fitted.distribution(None), fitted.scored, alpha)
    level = float(1 - alpha)
    line = held_out.worst_line(fitted, bounds, alpha)
    checks = [_intervals(fitted, bounds, alpha), _coverage(fitted, bounds, level, line)]
    if fitted.call.weights is not None:
        checks.append(_along_weights(fitted, bounds, level, line))
    if fitted.design.labels is not None:
        checks.append(_calibration(fitted, detail))
    return [*checks, _dominant_rows(fitted)]


# --------------------------------------------------------------------------------------------------
# The held-out intervals: how wide they are, and whether they cover evenly.

# Classical quantiles are slow, and this many rows fix their mean width.
_WIDTH_ROWS = 5000
_REMEDY_OF_CENTRE = "Try a curve, such as ns(x, df=4), or an interaction."


def _intervals(fitted: FittedCall, bounds: Bounds, alpha: Fraction) -> SummaryCheck:
    widths = {"conformal": held_out.coverage_table(fitted, bounds, None)["width"].item()}
    heading = f"Mean {'size' if bounds.discrete else 'width'} at {percent(float(1 - alpha))}"
    text = f"{heading} is {number(widths['conformal'])}"
    if fitted.is_linear:
        rows = fitted.scored.rows
        sample = rows.take(thinned(len(rows), _WIDTH_ROWS))
        lower, upper = classical_ends(fitted, sample, alpha, interval=None)
        widths["classical"] = interval_widths(lower, upper, bounds.discrete).mean()
        if fitted.design.labels is None and not np.isnan(widths["classical"]):
            text += f", against the textbook's {number(widths['classical'])}"
    lines = {"Sets" if bounds.discrete else "Intervals": f"{text}.{_both_labels(fitted, bounds)}"}
    table = Table("widths", heading, pd.DataFrame(widths, [""]))
    return SummaryCheck(lines, [_scores(fitted, alpha), table])


def _scores(fitted: FittedCall, alpha: Fraction) -> Table:
    quartiles = np.quantile(fitted.rule.scores(alpha), [0, 0.25, 0.5, 0.75, 1])
    table = pd.DataFrame([quartiles], [""], ["min", "25%", "median", "75%", "max"])
    heading = "Held-out scores" + ("" if fitted.call.sampling is None else ", unweighted")
    return Table("scores", heading, table)


def _both_labels(fitted: FittedCall, bounds: Bounds) -> str:
    labels = fitted.design.labels
    if labels is None or len(labels) != 2 or (share := np.mean(bounds.widths == 2)) < 0.5:
        return ""
    text = (
        f" {percent(share, 2)} of the sets hold both labels: the predictors seldom make either "
        "unlikely enough to rule out."
    )
    if fitted.score.name == fitted.family.default_score and not fitted.reader.is_by_class:
        text += ' score="residual" does so more often, but those sets miss far more.'
    return text


def _coverage(fitted: FittedCall, bounds: Bounds, level: float, line: Line | None) -> SummaryCheck:
    """The worst `line` of the audit, and the coverage along the fit."""
    groups = held_out.along_the_fit(fitted, held_out.fitted_values(fitted))
    parts = held_out.coverage_table(fitted, bounds, groups)
    whole = held_out.coverage_table(fitted, bounds, None)
    # Limits would make this figure read as a test that the fit has passed.
    whole[["coverage_lower", "coverage_upper"]] = np.nan
    table = pd.concat([parts, whole]) if len(parts) > 1 else whole
    place = "at or above" if bounds.discrete else "near"
    text = f"The coverage of all rows is {place} the level by construction, and validates nothing."
    if fitted.call.sampling is not None:
        text += " Each row counts by its survey weight."
    elif "clusters" in table:
        text += " Every cluster counts equally, whatever its size."
    heading = f"Held-out coverage at {percent(level)}"
    details: list[Block] = [Table("coverage", heading, table.rename_axis(groups.names.name)), text]
    if line is None:
        return SummaryCheck({}, details)
    finding = line.describe()
    if line.uneven:
        remedy = _remedy(fitted) if "spread" in line.moves else _REMEDY_OF_CENTRE
        finding += f" {remedy} See audit()."
    return SummaryCheck({"Audit": finding}, details)


def _lower_bounds(fitted: FittedCall, alpha: Fraction) -> SummaryCheck:
    """Censored times have no audit, so their coverage is judged along the fit alone."""
    details = survival_blocks(fitted, alpha)
    table = next(each.frame for each in details if isinstance(each, Table))
    level = float(1 - alpha)
    text = f"Mean lower bound at {percent(level)} is {number(table['lower'].iloc[-1])}."
    parts = table.iloc[:-1]
    if parts.empty:
        return SummaryCheck({"Bounds": text}, details)
    counts = parts.get("clusters", parts["n"])
    is_short = plainly_short((parts["coverage"] * counts).round(), counts, level)
    # Unequal weights make the limits wider than the counts suggest.
    short = parts["coverage"][is_short & (parts["coverage_upper"] < level)]
    if short.empty:
        return SummaryCheck({"Bounds": f"{text} Coverage is nowhere plainly short."}, details)
    text += f" Coverage falls to {percent(short.min(), 3)} for medians of {short.idxmin()}."
    return SummaryCheck({"Bounds": text}, details, has_failed=True)


def _along_weights(
    fitted: FittedCall, bounds: Bounds, level: float, line: Line | None
) -> SummaryCheck:
    """Weights that are no precisions leave the heaviest rows short."""
    weights = fitted.reader.roles["weights"].read(fitted.frame).values[fitted.scored_positions]
    parts = held_out.coverage_table(fitted, bounds, held_out.by_size(weights, "weight"))
    text = (
        "The weights are taken as precisions: a row of twice the weight has half the variance. For "
        "survey weights use `sampling`, and for counts of like rows `frequency`."
    )
    heading = f"Held-out coverage at {percent(level)}, along the weights"
    lines = {"Weights": f"{fitted.call.weights}, taken as precisions"}
    has_failed = line is not None and line.uneven and line.variable == str(fitted.call.weights)
    return SummaryCheck(lines, [Table("weights", heading, parts), text], has_failed)


def _remedy(fitted: FittedCall) -> str:
    """What may even out coverage where the spread varies."""
    family = fitted.family
    groups = "`by` for coverage within groups"
    if family.has_labels:
        return f"One cutoff serves all rows, so only their average is covered. Use {groups}."
    other = "another family or formula"
    if family.power and fitted.call.score == "residual":
        other = 'score="pearson"'
    elif family.wider_family and fitted.design.response_is_column:
        is_impossible, _ = FAMILIES[family.wider_family].impossible(fitted.y, fitted.cases.rows)
        other = other if is_impossible.any() else f'family="{family.wider_family}"'
    if fitted.call.scale == "auto" or fitted.call.score == "cqr":
        return f"Try {groups}, or {other}."
    changes = 'scale="auto"'
    # A method that divides no rows takes no `scale`, and `update` would keep it if it was named.
    if fitted.call.method is not None and fitted.calibration.partition is None:
        changes += ', method="cv+"'
    return f"Try update({changes}) for a spread that varies, {groups}, or {other}."


# --------------------------------------------------------------------------------------------------
# Rows that dominate the fit, or its held-out error.

# The first contour of R's plot of influence.
_HIGH_COOK = 0.5


def _dominant_rows(fitted: FittedCall) -> SummaryCheck:
    findings = [each for each in (_of_the_fit(fitted), _of_the_error(fitted)) if each]
    return SummaryCheck({"Influence": " ".join(findings)} if findings else {}, [])


def _of_the_fit(fitted: FittedCall) -> str:
    if not has_quick_deletions(fitted):
        return ""
    cook = Influence(fitted).cook()
    # Counts that vary more than their family allows make every distance large.
    is_assumed = not fitted.family.has_free_scale and fitted.design.labels is None
    is_high = cook > _HIGH_COOK * (np.fmax(residuals_of(fitted).dispersion, 1) if is_assumed else 1)
    if not is_high.any():
        return ""
    rows = name_rows(fitted.frame.index[fitted.fitting_positions], is_high)
    distance = f"{'up to ' if is_high.sum() > 1 else ''}{number(np.nanmax(cook), 2)}"
    return f"The fit leans on {rows} (Cook's distance {distance}). See diagnostics()."


def _of_the_error(fitted: FittedCall) -> str:
    dominant = dominant_error(fitted)
    if dominant is None:
        return ""
    worst, share = dominant
    return (
        f"Row {listing(fitted.scored.labels[[worst]].tolist())} makes {percent(share, 2)} of the "
        f"held-out squared error: it is predicted as {number(fitted.calibration.held.fit[worst])}, "
        f"and is {number(fitted.scored_y[worst])}."
    )


# --------------------------------------------------------------------------------------------------
# Whether the probabilities of labels are right.
#
# References
# ----------
# Hosmer and Lemeshow (1980), "Goodness of fit tests for the multiple logistic regression model",
# Communications in Statistics 9.

_CALIBRATION_BINS = 10
_CALIBRATION_SIZE = 0.01
# A large sample finds any gap, and one under this matters little.
_LEAST_GAP = 0.03
# With fewer rows expected to have a label, or to lack it, a bin's count is far from normal.
_LEAST_EXPECTED = 5
_AT_PREDICTED_EFFECTS = (
    "They are those at each level's predicted effects, as in lme4, and so lie too near 0 and 1 "
    "where levels are small. means() averages over the effects."
)
_REMEDY_OF_ODDS = (
    'The odds may not be proportional: compare the fit with that of family="multinomial", which '
    "does not assume so."
)


def _calibration(fitted: FittedCall, detail: bool) -> SummaryCheck:
    """Compare each label's share with its mean probability, in bins of that probability."""
    from scipy.special import chdtrc

    judged = chances_of(fitted)
    tables = {}
    pvalues = []
    for code in judged.codes:
        chances = judged.chances[:, code]
        bins = held_out.by_size(chances, "probability", _CALIBRATION_BINS)
        averages = GroupMeans(len(chances), None, bins, judged.weights)
        predicted = averages.of(chances)
        observed = averages.of(judged.y == code)
        columns = {"n": averages.rows, "predicted": predicted, "observed": observed}
        tables[fitted.design.labels[code]] = averages.table(columns)
        variances = _variances_of_gaps(judged, chances, judged.y == code, bins.codes)
        least = _LEAST_EXPECTED / averages.effective
        squares = (observed - predicted) ** 2 / np.maximum(variances, least / averages.effective)
        # A fit to these very rows has used up two degrees of freedom.
        df = max(len(squares) - (0 if judged.is_held_out else 2), 1)
        pvalues.append(chdtrc(df, squares.sum()))
    table = pd.concat(tables, names=["label"])
    pvalue = min(len(pvalues) * min(pvalues), 1.0)
    gap = (table["observed"] - table["predicted"]).abs().max()
    has_failed = pvalue < _CALIBRATION_SIZE and gap > _LEAST_GAP
    if has_failed:
        text = f"Probabilities are off the observed shares by up to {gap:.2f} ({_p(pvalue)}). "
        if fitted.family.name == "ordinal" and len(tables) > 2:
            text += f"{_REMEDY_OF_ODDS} "
        text += _AT_PREDICTED_EFFECTS if is_mixed(fitted) else _REMEDY_OF_CENTRE
    elif pvalue < _CALIBRATION_SIZE:
        text = f"Probabilities are within {_LEAST_GAP} of the observed shares."
    else:
        text = f"Probabilities agree with the observed shares ({_p(pvalue)})."
    heading = f"{'Held-out' if judged.is_held_out else 'Fitted'} probabilities, and observed shares"
    shown = Table("calibration", heading, table)
    if has_failed and len(tables) > 1 and not detail:
        worst = (table["observed"] - table["predicted"]).abs().idxmax()[0]
        table = pd.concat({worst: tables[worst]} | tables, names=["label"])
        shown = Table("calibration", f"{heading}, worst label first", table, len(tables[worst]))
    return SummaryCheck({"Calibration": text}, [shown], has_failed)


def _variances_of_gaps(judged: Chances, chances: Floats, has_label: Mask, bins: Ints) -> Floats:
    """Those of each bin's mean error: the binomial one, or its clusters' if that is more."""
    shares = judged.weights / np.bincount(bins, judged.weights)[bins]
    variances = np.bincount(bins, shares**2 * chances * (1 - chances))
    if judged.rows.clusters is None:
        return variances
    errors = has_label - chances
    errors -= np.bincount(bins, shares * errors)[bins]
    sums = pd.Series(shares * errors).groupby([bins, judged.rows.clusters]).sum()
    return np.maximum(variances, (sums**2).groupby(level=0).sum().to_numpy())


# --------------------------------------------------------------------------------------------------
# Whether Cox's hazards are proportional.

_HAZARDS_SIZE = 0.05


def _hazards(fitted: FittedCall) -> SummaryCheck:
    table = proportional_hazards(fitted)
    pvalue = table["pvalue"].iloc[-1]
    has_failed = pvalue < _HAZARDS_SIZE
    text = f"A test finds no sign that they are not proportional ({_p(pvalue)})."
    if has_failed:
        term = table["pvalue"].iloc[:-1].idxmin()
        text = (
            f"They are not proportional ({_p(pvalue)}), least so for {term}. Its ratio is then an "
            'average over time. family="lognormal" lets ratios change.'
        )
    heading = "Tests of proportional hazards"
    return SummaryCheck(
        {"Hazards": text}, [Table("proportional_hazards", heading, table)], has_failed
    )


def _p(pvalue: float) -> str:
    return "p < 0.0001" if pvalue < 1e-4 else f"p = {pvalue:.2g}"
