"""Whether the weights make the source look like the target, variable by variable."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.data.columns import read_column, read_labels
from conformal_stats.display.summary import percent
from conformal_stats.errors import listing
from conformal_stats.formula import quote
from conformal_stats.prediction.audit import related_columns
from conformal_stats.prediction.dependence import TableRows
from conformal_stats.reading.reader import Reader
from conformal_stats.shift.odds import unfitted_levels
from conformal_stats.shift.reweighting import Reweighting

# --------------------------------------------------------------------------------------------------
# Robust screens of variables, on which checks and advice rest.

# The size of every check.
SIZE = 0.01


def winsorised(values: Floats, numeric: Mask | None = None, out: Floats | None = None) -> Floats:
    """Centre each column, and scale and winsorise the numeric ones, so no outlier decides."""
    sample = values[:: max(len(values) // 4000, 1)]
    low, middle, high = np.quantile(sample, (0.1, 0.5, 0.9), axis=0)
    scale = (high - low) / 2.5
    if not np.all(scale):
        scale = np.where(scale > 0, scale, values.std(axis=0) + 1e-300)
    if numeric is not None:
        middle = np.where(numeric, middle, 0.0)
        scale = np.where(numeric, scale, 1.0)
    result = np.subtract(values, middle, out=out)
    result /= scale
    np.clip(result, -3, 3, out=result)
    result -= result.mean(axis=0)
    return result


# --------------------------------------------------------------------------------------------------
# The variables of fitted and new rows, side by side, for comparing the two.

# A factor's rarer levels share one column.
_MOST_LEVELS = 20
# Numbers that the fit reads as labels count as labels here too, up to this many.
_MOST_CODES = 100


@dataclass(frozen=True, eq=False)
class Variables:
    """A column of `values` for each number and each level. `owners` index into `names`."""

    names: list[Any]
    labels: list[str]
    values: Floats
    owners: Ints
    numeric: Mask


class _Column(NamedTuple):
    label: str
    values: Floats
    is_numeric: bool


def encode(reader: Reader, names: list[Any], *samples: TableRows) -> Variables:
    """Stack the samples' rows. A missing number counts as the mean, a missing label as none."""
    read_as_labels = set(reader.predictors) - reader.numeric_predictors
    columns: list[_Column] = []
    owners: list[int] = []
    for owner, name in enumerate(names):
        parts = [read_column(frame, name)[rows] for frame, rows in samples]
        is_code = name in read_as_labels and len(pd.unique(parts[0])) <= _MOST_CODES
        if is_code or not all(isinstance(part, np.ndarray) for part in parts):
            own = list(_level_columns(name, samples))
        else:
            own = [_number_column(name, np.concatenate(parts))]
        columns += own
        owners += [owner] * len(own)
    values = np.empty((sum(len(rows) for _, rows in samples), len(columns)), order="F")
    for place, column in enumerate(columns):
        values[:, place] = column.values
    return Variables(
        names=names,
        labels=[column.label for column in columns],
        values=values,
        owners=np.array(owners, dtype=int),
        numeric=np.array([column.is_numeric for column in columns], dtype=bool),
    )


def _number_column(name: Any, values: Floats) -> _Column:
    known = np.isfinite(values)
    if not known.all():
        values[~known] = values[known].mean() if known.any() else 0.0
    return _Column(str(name), values, is_numeric=True)


def _level_columns(name: Any, samples: Iterable[TableRows]) -> Iterator[_Column]:
    factors = [read_labels(frame, name)[rows] for frame, rows in samples]
    levels = pd.Index([level for part in factors for level in part.categories]).unique()
    codes = np.concatenate(
        [np.append(levels.get_indexer(part.categories), -1)[part.codes] for part in factors]
    )
    counts = np.bincount(codes[codes >= 0], minlength=len(levels))
    common = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])
    for code in common:
        yield _Column(f"{name} = {levels[code]}", codes == code, is_numeric=False)
    if len(levels) > _MOST_LEVELS:
        yield _Column(f"{name} = (other)", ~np.isin(codes, common), is_numeric=False)


# --------------------------------------------------------------------------------------------------
# Whether the weights make the source look like the target.

# A gap is clear if it is over this share of a standard deviation, and this many standard errors.
_LARGE_GAP = 0.2
_CLEAR_Z = 4.0
# Enough rows to see a clear gap.
_ROWS = 20_000
# A summary prints this many lines of a balance.
SHOWN_LINES = 5
# A curve is advised only for a number with this many values.
_FEWEST_FOR_A_CURVE = 10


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


def worst_first(ours: ColumnMoments, theirs: ColumnMoments, numeric: Mask) -> Ints:
    """Order the columns: those with a clear gap first, and then by the gap in their own units."""
    mean_gaps, sd_gaps = clear_gaps(ours, theirs)
    is_clear = mean_gaps | (sd_gaps & numeric)
    gaps = np.maximum(np.abs(ours.mean - theirs.mean), np.abs(ours.sd - theirs.sd) * numeric)
    # Rounding must not show as a gap in a column that is constant.
    units = np.maximum(ours.sd, theirs.sd) + 1e-9 * np.abs(ours.mean) + 1e-300
    return np.lexsort((-gaps / units, ~is_clear))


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
    named = [*fitted.reader.predictors, *reweighting.ratio_features.columns]
    names = list(dict.fromkeys([*named, *related_columns(fitted, target, SIZE)]))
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
    order = worst_first(found["weighted"], found["target"], variables.numeric)
    table = pd.DataFrame(means | spreads, variables.labels).take(order)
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
    sd_gaps = sd_gaps & variables.numeric
    moved = [variables.names[owner] for owner in np.unique(variables.owners[mean_gaps | sd_gaps])]
    if not moved:
        return None
    sentences = [
        f"After weighting, the source still differs clearly from the target in {listing(moved)}, "
        "so coverage may be off."
    ]
    design = reweighting.fitted.design
    used = [*design.predictors, *reweighting.ratio_features.columns]
    obstacles = {name: _obstacle(reweighting, name) for name in dict.fromkeys([*used, *moved])}
    blocked = [obstacle for name in moved if (obstacle := obstacles[name])]
    if blocked:
        sentences.append(max(blocked).sentence)
    if len(blocked) == len(moved):
        if reweighting.ball.rho == 0:
            sentences.append("Allow for it with a radius, such as rho=0.01.")
        return " ".join(sentences)
    terms = [quote(name) for name, obstacle in obstacles.items() if not obstacle]
    for place in np.flatnonzero((mean_gaps | sd_gaps) & variables.numeric):
        name = variables.names[variables.owners[place]]
        if obstacles[name] or len(np.unique(variables.values[:, place])) < _FEWEST_FOR_A_CURVE:
            continue
        if sd_gaps[place]:
            terms.append(f"I({quote(name)}^2)")
        elif name in design.numeric_predictors:
            terms.append(f"ns({quote(name)}, df=4)")
    formula = "~ " + " + ".join(terms)
    if formula != reweighting.shift.ratio:
        sentences.append(f"Try ratio={formula!r}.")
    return " ".join(sentences)


class _Obstacle(NamedTuple):
    # The share of the target that is at a level which no fitted row has.
    share: float
    sentence: str


def _obstacle(reweighting: Reweighting, name: Any) -> _Obstacle | None:
    """Why a formula for the ratio cannot hold a variable, if it cannot."""
    frame = reweighting.fitted.frame
    complete = reweighting.fitted.cases.complete
    target = reweighting.shift.target
    values = read_column(frame, name)[complete]
    is_number = isinstance(values, np.ndarray)
    if not np.all(np.isfinite(values) if is_number else pd.notna(values)):
        return _Obstacle(0.0, f"No ratio can use {name!r}, which some fitted rows lack.")
    levels = [] if is_number else unfitted_levels(frame, complete, target, name)
    if not levels:
        return None
    share = read_labels(target, name).isin(levels).mean()
    return _Obstacle(
        share,
        f"In {percent(share, 2)} of the target, {name!r} is {listing(levels, 'or', most=3)}. "
        "No fitted row has that, so no weights can mend it.",
    )
