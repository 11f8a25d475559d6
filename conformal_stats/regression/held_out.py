"""Held-out coverage along the fit, which the summary tabulates and `plot_scores` draws."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.distribution import Bounds, Observed
from conformal_stats.core.scores.labels import held_out_chances
from conformal_stats.display.summary import number
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.prediction.evaluation import Averages, GroupCodes, bins_by_size

_MOST_LABELS = 6


def fitted_values(fitted: FittedCall) -> Floats:
    """A prediction for each calibration row that says nothing of that row's own error."""
    # A GLM's held-out mean falls as its own response rises, and an estimator's fitted one follows
    # it. Either would sort the rows by their errors.
    if fitted.is_linear or fitted.family.is_censored:
        return fitted.calibration.model.locate(fitted.scored.rows).fit
    return fitted.calibration.held.fit


def along_the_fit(fitted: FittedCall, values: Floats, most_bins: int = 5) -> GroupCodes:
    """Group the calibration rows by the size of their fitted value, or by their fitted label."""
    if fitted.family.fit_is_label:
        return GroupCodes(
            values.astype(np.intp), pd.Index(fitted.design.labels, name="fitted label")
        )
    return by_size(values, "fitted value", most_bins)


def _range_of(values: Floats) -> str:
    least = number(values.min())
    most = number(values.max())
    return least if least == most else f"{least} to {most}"


def by_size(values: Floats, name: str, most_bins: int = 5) -> GroupCodes:
    bins = bins_by_size(values, most_bins)
    names = [_range_of(values[bins == each]) for each in range(bins.max() + 1)]
    return GroupCodes(bins, pd.Index(names, name=name))


@once_per_fit
def _observed(fitted: FittedCall) -> Observed:
    return fitted.distribution(None).observed(fitted.scored.rows, fitted.scored_y)


def coverage_table(
    fitted: FittedCall, bounds: Bounds, groups: GroupCodes | None, **others: Floats
) -> pd.DataFrame:
    """The coverage and mean width of the calibration rows' own held-out intervals."""
    observed = _observed(fitted)
    y = observed.y
    bounds = observed.judged(bounds)
    averages = Averages(len(y), fitted.scored.rows.clusters, groups, observed.weights)
    return averages.table(averages.columns(bounds.covers(y), width=bounds.widths, **others))


def calibration_of_labels(fitted: FittedCall, most_bins: int) -> dict[Any, pd.DataFrame]:
    """For the commonest labels: how often rows have one, in bins of its held-out probability."""
    labels = fitted.design.labels
    if labels is None:
        return {}
    y = fitted.scored_y
    chances = held_out_chances(fitted.calibration)
    commonest = np.argsort(-np.bincount(y.astype(np.intp)), kind="stable")[:_MOST_LABELS]
    tables = {}
    for code in [1] if len(labels) == 2 else np.sort(commonest):
        bins = by_size(chances[:, code], "probability", most_bins)
        averages = Averages(len(y), fitted.scored.rows.clusters, bins, _observed(fitted).weights)
        tables[labels[code]] = averages.table(averages.columns(y == code, chance=chances[:, code]))
    return tables
