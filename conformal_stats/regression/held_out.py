"""Held-out coverage along the fit, which the summary tabulates and `plot_scores` draws."""

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core import coverage
from conformal_stats.core.distribution.numbers import Bounds
from conformal_stats.display.numbers import number
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.prediction.evaluation import Averages, Grouping


def fitted_values(fitted: Fitted) -> Floats:
    """A prediction for each calibration row that says nothing of that row's own error."""
    # A GLM's held-out mean falls as its own response rises, and an estimator's fitted one follows
    # it. Either would sort the rows by their errors.
    if fitted.is_linear:
        return fitted.calibration.model.locate(fitted.scored.rows).fit
    return fitted.calibration.held.fit


def along_the_fit(fitted: Fitted, values: Floats, most_bins: int = 5) -> Grouping:
    """Group the calibration rows by the size of their fitted value, or by their fitted label."""
    if fitted.family.fit_is_label:
        return Grouping(values.astype(np.intp), pd.Index(fitted.design.labels, name="fitted label"))
    bins = coverage.bins_by_size(values, most_bins)
    parts = [values[bins == each] for each in range(bins.max() + 1)]
    names = [f"{number(part.min())} to {number(part.max())}" for part in parts]
    return Grouping(bins, pd.Index(names, name="fitted value"))


def coverage_table(
    fitted: Fitted, bounds: Bounds, groups: Grouping | None, **others: Floats
) -> pd.DataFrame:
    """The coverage and mean width of the calibration rows' own held-out intervals."""
    y = fitted.scored_y
    averages = Averages(len(y), fitted.scored.rows.clusters, groups)
    return averages.table(averages.columns(bounds.covers(y), width=bounds.widths, **others))
