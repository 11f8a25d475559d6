"""The reference that is used where none is given: the fit's formula, allowed to bend."""

import numpy as np

from conformal_stats.arrays import Floats, thinned
from conformal_stats.data.columns import read_column
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.formula import quote

# Each degree of freedom takes power from the model check, so all splines share a budget.
_ROWS_PER_DEGREE = 10
_MOST_DEGREES = 30
_KNOT_ROWS = 5000


def with_splines(fitted: Fitted) -> str:
    """An update that lets each numeric predictor bend, as far as the rows can pay for it."""
    design = fitted.design
    smoothed = {name for term in design.terms if term.penalties for name in term.predictors}
    names = [name for name in design.numeric_predictors if name not in smoothed]
    budget = min(len(fitted.y) // _ROWS_PER_DEGREE, _MOST_DEGREES)
    degrees = int(np.clip(budget // max(len(names), 1), 2, 4))
    update = ". ~ ."
    for name in names:
        values = np.asarray(read_column(fitted.frame, name))[fitted.cases.complete]
        curve = _curve(quote(name), values[np.isfinite(values)], degrees)
        if curve is None:
            continue
        # A curve holds its own linear term, but only beside an intercept.
        if design.has_intercept:
            update += f" - {quote(name)}"
        update += f" + {curve}"
    return update if design.has_intercept else f"{update} + 1"


def _curve(name: str, values: Floats, degrees: int) -> str | None:
    """A spline, or a quadratic where ties leave too few knots, or nothing for two values."""
    sample = values[thinned(len(values), _KNOT_ROWS)]
    knots = np.unique(np.quantile(sample, np.linspace(0, 1, degrees + 1)))
    if len(knots) > degrees and len(np.unique(values[:_KNOT_ROWS])) > degrees:
        return f"ns({name}, df={degrees})"
    return f"poly({name}, 2)" if len(np.unique(values)) > 2 else None
