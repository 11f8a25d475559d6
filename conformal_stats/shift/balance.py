"""Whether the weights make the source look like the target."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask, thinned
from conformal_stats.errors import listing
from conformal_stats.formula import quote
from conformal_stats.shift.reweighting import Reweighting
from conformal_stats.shift.variables import Variables, encode, telling_columns

# A gap is clear if it is over this share of a standard deviation, and this many standard errors.
_LARGE_GAP = 0.2
_CLEAR_Z = 4.0
# Enough rows to see a clear gap.
_ROWS = 20_000


class ColumnMoments(NamedTuple):
    """Each column's mean and standard deviation, with the standard errors of the two."""

    mean: Floats
    sd: Floats
    mean_se: Floats
    sd_se: Floats


def moments(values: Floats, weights: Floats | None = None) -> ColumnMoments:
    """The moments of each column, with the rows weighted if `weights` are given."""
    shares = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    mean = shares @ values
    squares = (values - mean) ** 2
    variance = shares @ squares
    sd = np.sqrt(variance)
    variance_se = np.sqrt(shares**2 @ (squares - variance) ** 2)
    # A few large weights hide their own noise, so take no less than an equal sample would show.
    least_se = sd * np.sqrt(shares @ shares)
    return ColumnMoments(
        mean=mean,
        sd=sd,
        mean_se=np.maximum(np.sqrt(shares**2 @ squares), least_se),
        sd_se=np.maximum(variance_se / (2 * sd + 1e-300), least_se / 1.5),
    )


def clear_gaps(ours: ColumnMoments, theirs: ColumnMoments) -> tuple[Mask, Mask]:
    """Mark the columns whose means differ by much and surely, and those whose spreads do."""
    large = _LARGE_GAP * np.maximum(ours.sd, theirs.sd)
    mean_noise = _CLEAR_Z * np.hypot(ours.mean_se, theirs.mean_se)
    sd_noise = _CLEAR_Z * np.hypot(ours.sd_se, theirs.sd_se)
    return (
        np.abs(ours.mean - theirs.mean) > np.maximum(large, mean_noise),
        np.abs(ours.sd - theirs.sd) > np.maximum(large, sd_noise),
    )


@dataclass(frozen=True, eq=False)
class Balance:
    """The target against the calibration rows, and what the user should be warned of."""

    table: pd.DataFrame | None
    caution: str | None


def check_balance(reweighting: Reweighting) -> Balance:
    """Compare the target with the calibration rows, before and after they are weighted."""
    caution = _poor_overlap(reweighting)
    cases = reweighting.complete_target
    if cases is None:
        return Balance(None, caution)
    fitted = reweighting.fitted
    target = reweighting.shift.target
    old = fitted.scored_positions
    new = np.flatnonzero(cases.complete)
    kept_old = thinned(len(old), _ROWS)
    names = telling_columns(fitted, target, reweighting.ratio_features.columns)
    samples = (fitted.frame, old[kept_old]), (target, new[thinned(len(new), _ROWS)])
    variables = encode(fitted.reader, names, *samples)
    ratios = reweighting.relative_ratios()[kept_old] + 1e-300
    old_values, new_values = np.split(variables.values, [len(ratios)])
    found = {
        "target": moments(new_values),
        "source": moments(old_values),
        "weighted": moments(old_values, ratios),
    }
    means = {f"{sample}_mean": each.mean for sample, each in found.items()}
    spreads = {f"{sample}_sd": each.sd for sample, each in found.items()}
    table = pd.DataFrame(means | spreads, variables.labels)
    mean_gaps, sd_gaps = clear_gaps(found["weighted"], found["target"])
    return Balance(table, caution or _remaining_gaps(reweighting, variables, mean_gaps, sd_gaps))


def _poor_overlap(reweighting: Reweighting) -> str | None:
    rows = reweighting.calibration_rows
    is_poor = reweighting.effective_size < min(rows / 10, 100)
    cases = reweighting.complete_target
    if cases is not None:
        is_poor = is_poor or np.median(reweighting.relative_ratios(cases)) > max(rows / 20, 10)
    if not is_poor:
        return None
    return (
        f"The source overlaps the target poorly: its {rows:,} calibration rows are worth "
        f"{reweighting.effective_size:.1f} once weighted. Expect wide or unbounded intervals. Only "
        "responses from rows like the target's can mend that."
    )


def _remaining_gaps(
    reweighting: Reweighting, variables: Variables, mean_gaps: Mask, sd_gaps: Mask
) -> str | None:
    """Name what the weights leave unbalanced, with a formula for the ratio that may mend it."""
    design = reweighting.fitted.design
    sd_gaps = sd_gaps & variables.numeric
    moved = [variables.names[owner] for owner in np.unique(variables.owners[mean_gaps | sd_gaps])]
    if not moved:
        return None
    used = [*design.predictors, *reweighting.ratio_features.columns]
    terms = [quote(name) for name in dict.fromkeys([*used, *moved])]
    for owner, mean_is_off, sd_is_off in zip(variables.owners, mean_gaps, sd_gaps, strict=True):
        name = variables.names[owner]
        if sd_is_off:
            terms.append(f"I({quote(name)}^2)")
        elif mean_is_off and name in design.numeric_predictors:
            terms.append(f"ns({quote(name)}, df=4)")
    return (
        f"After weighting, the source still differs clearly from the target in "
        f"{listing(moved)}, so coverage may be off. Try ratio={'~ ' + ' + '.join(terms)!r}."
    )
