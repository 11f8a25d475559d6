"""The warning for intervals that dwarf the fitted responses, with its cause."""

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.core.distribution.numbers import Bounds
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import warn
from conformal_stats.fitting.fitted import Fitted

_MOST_RANGES = 20
# The cause is judged from no more rows than this.
ROWS_JUDGED = 5000


def vast_rows(fitted: Fitted, bounds: Bounds) -> Ints:
    """Find the bounded intervals that are many times as wide as the fitted responses' range."""
    # A constant response has no range to compare with.
    limit = _MOST_RANGES * fitted.response_range if fitted.response_range else np.inf
    widths = bounds.widths
    wide = np.flatnonzero(widths > limit)
    return wide[np.isfinite(widths[wide])]


def warn_of_vast_intervals(fitted: Fitted, labels: pd.Index, x: Floats) -> None:
    """Warn of the rows with these `labels`. `x` is the design of the first of them."""
    rows = name_rows(labels, np.ones(len(labels), dtype=bool))
    warn(
        f"The intervals of {rows} are over {_MOST_RANGES} times as wide as the range of the "
        f"fitted {fitted.response!r}. {fitted.rule.cause_of_vast or _cause(fitted, x)}"
    )


def _cause(fitted: Fitted, x: Floats) -> str:
    term = _farthest_term(fitted, x)
    if term is None:
        return (
            "Some calibration rows were missed by that much when they were left out. Look for "
            "outliers and rare levels, or use fewer terms."
        )
    cause = f"These rows lie far out in {term!r}, where the fit rests on few rows or none"
    if fitted.family.link == "Log":
        cause += ", and under the log link the mean grows exponentially there"
    return f"{cause}. Take the log of a skewed predictor, or use fewer terms."


def _farthest_term(fitted: Fitted, x: Floats) -> str | None:
    """The term in which some rows lie the most standard deviations out, if that is over 3."""
    rows = fitted.cases.rows
    old = rows.matrix[thinned(len(rows), ROWS_JUDGED)]
    spread = old.std(axis=0)
    distances = np.abs(x - old.mean(axis=0)).mean(axis=0) / np.where(spread > 0, spread, np.inf)
    weights = np.where(distances > 3, 1.0, 0.0)
    if fitted.is_linear and (coefficients := fitted.fit.coefficients) is not None:
        # A column matters as far as it moves the mean.
        slopes = np.bincount(coefficients.columns, np.abs(coefficients.values), len(spread))
        weights *= slopes * spread
    if not weights.any():
        return None
    column = int(np.argmax(weights * distances))
    terms = fitted.design.terms
    return next(term.name for term in terms if term.columns.start <= column < term.columns.stop)
