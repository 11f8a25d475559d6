"""The summary of a fit."""

from fractions import Fraction

import numpy as np
import pandas as pd

from conformal_stats.arrays import Mask, thinned
from conformal_stats.core.distribution import Bounds
from conformal_stats.display.summary import Block, Summary, Table, percent
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.notices import note_drift, notice_of_clusters
from conformal_stats.fitting.source import describe_call, describe_guarantee
from conformal_stats.inference.figures import model_blocks
from conformal_stats.prediction.evaluation import interval_widths, plainly_short
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.predicting import classical_ends
from conformal_stats.regression import held_out
from conformal_stats.regression.survival import censoring_lines, survival_blocks

# Classical quantiles are slow, and this many rows fix their mean width.
_WIDTH_ROWS = 5000


def summarise(fitted: FittedCall, alpha: Fraction) -> Summary:
    """Report the call, the guarantee, the coefficients, and how the held-out rows fared."""
    opening = describe_call(fitted)
    if fitted.family.is_censored:
        opening |= censoring_lines(fitted, alpha)
    opening.setdefault("Guarantee", describe_guarantee(fitted, alpha))
    if fitted.family.is_censored:
        record = [*survival_blocks(fitted, alpha), notice_of_clusters(fitted)]
    else:
        record = _held_out(fitted, alpha)
    return Summary("Conformal fit", [opening, *model_blocks(fitted), *record, *note_drift(fitted)])


def _held_out(fitted: FittedCall, alpha: Fraction) -> list[Block]:
    bounds = warned_bounds(fitted, fitted.distribution(None), fitted.scored, alpha)
    return [
        _scores(fitted, alpha),
        _widths(fitted, bounds, alpha),
        *_coverage(fitted, bounds, float(1 - alpha)),
        *_along_weights(fitted, bounds, float(1 - alpha)),
        _uninformative_sets(fitted, bounds),
        notice_of_clusters(fitted),
    ]


def _scores(fitted: FittedCall, alpha: Fraction) -> Table:
    quartiles = np.quantile(fitted.rule.scores(alpha), [0, 0.25, 0.5, 0.75, 1])
    table = pd.DataFrame([quartiles], [""], ["min", "25%", "median", "75%", "max"])
    heading = "Held-out scores" + ("" if fitted.call.sampling is None else ", unweighted")
    return Table("scores", heading, table)


def _widths(fitted: FittedCall, bounds: Bounds, alpha: Fraction) -> Table:
    widths = {"conformal": held_out.coverage_table(fitted, bounds, None)["width"].item()}
    if fitted.is_linear:
        rows = fitted.scored.rows
        sample = rows.take(thinned(len(rows), _WIDTH_ROWS))
        lower, upper = classical_ends(fitted, sample, alpha, interval=None)
        widths["classical"] = interval_widths(lower, upper, bounds.discrete).mean()
    heading = f"Mean {'size' if bounds.discrete else 'width'} at {percent(float(1 - alpha))}"
    return Table("widths", heading, pd.DataFrame(widths, [""]))


def _coverage(fitted: FittedCall, bounds: Bounds, level: float) -> list[Block]:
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
    if len(parts) > 1:
        text += f" {_evenness(fitted, parts, level)}"
    heading = f"Held-out coverage at {percent(level)}"
    return [Table("coverage", heading, table.rename_axis(groups.names.name)), text]


def _along_weights(fitted: FittedCall, bounds: Bounds, level: float) -> list[Block]:
    """Weights that are no precisions leave the heaviest rows short."""
    if fitted.call.weights is None:
        return []
    weights = fitted.reader.roles["weights"].read(fitted.frame).values[fitted.scored_positions]
    parts = held_out.coverage_table(fitted, bounds, held_out.by_size(weights, "weight"))
    text = (
        "The weights are taken as precisions: a row of twice the weight has half the variance. For "
        "survey weights use `sampling`, and for counts of like rows `frequency`."
    )
    if not _is_short(parts, level).any():
        return [text]
    heading = f"Held-out coverage at {percent(level)}, along the weights"
    return [Table("weights", heading, parts), f"Coverage falls short along the weights. {text}"]


def _uninformative_sets(fitted: FittedCall, bounds: Bounds) -> str:
    labels = fitted.design.labels
    if labels is None or len(labels) != 2 or (share := np.mean(bounds.widths == 2)) < 0.5:
        return ""
    text = (
        f"{percent(share, 2)} of the sets hold both labels, and so say nothing: the predictors "
        "seldom make either label unlikely enough to rule out."
    )
    if fitted.score.name == fitted.family.default_score and not fitted.reader.is_by_class:
        text += (
            ' score="residual" rules one out more often. Its price is that those sets miss far '
            "more than the level allows, since only the average is covered."
        )
    return text


def _is_short(parts: pd.DataFrame, level: float) -> Mask:
    counts = parts.get("clusters", parts["n"])
    is_short = plainly_short((parts["coverage"] * counts).round(), counts, level)
    # Unequal weights make the limits wider than the counts suggest.
    return is_short & (parts["coverage_upper"] < level)


def _evenness(fitted: FittedCall, parts: pd.DataFrame, level: float) -> str:
    is_short = _is_short(parts, level)
    if not is_short.any():
        is_under = parts["coverage_upper"] < level
        if not is_under.any():
            return "The other lines show whether it is even: all their limits reach the level."
        return (
            f"The limits for {parts.index.name}s of {parts.index[is_under.argmax()]} lie under the "
            f"level. Among {len(parts)} lines that can be chance, but watch those rows."
        )
    short = parts["coverage"][is_short]
    where = f"{parts.index.name}s of {short.index[short.argmin()]}"
    return f"Coverage is uneven: it falls short for {where}. {_remedy(fitted)}"


def _remedy(fitted: FittedCall) -> str:
    """What may even out this fit's coverage."""
    family = fitted.family
    groups = "`by` for coverage within groups"
    if family.has_labels:
        return f"One cutoff serves all rows, so only their average is covered. Use {groups}."
    other = "another family or formula"
    if family.power and not fitted.score.uses_variance:
        other = 'score="pearson"'
    elif family.wider_family and fitted.design.response_is_column and fitted.y.min() >= 0:
        other = f'family="{family.wider_family}"'
    if fitted.call.scale == "auto":
        return f"Try {groups}, or {other}."
    changes = 'scale="auto"'
    # A method that divides no rows takes no `scale`, and `update` would keep it if it was named.
    if fitted.call.method is not None and fitted.calibration.partition is None:
        changes += ', method="cv+"'
    return f"Try update({changes}) for a spread that varies, {groups}, or {other}."
