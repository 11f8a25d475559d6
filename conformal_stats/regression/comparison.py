"""Several fits in one table."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.core.ranks import miscoverage
from conformal_stats.errors import ConformalError, listing, public, warn
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.source import source_of
from conformal_stats.prediction.predictor import Predictor, measured
from conformal_stats.prediction.tables import PlottedTable
from conformal_stats.regression.fit import ConformalFit


@public
def compare(fits: Mapping[Any, Any], newdata: Any = None, level: float = 0.95) -> PlottedTable:
    """Compare fits of one response. All should cover; a better model is narrower.

    Parameters
    ----------
    fits : dict
        Maps each name to a fit, or, if `newdata` is given, to a shifted fit.
    newdata : DataFrame, optional
        Rows with responses. Without them, each fit is judged on its held-out calibration rows,
        where coverage is near the level by construction and the other columns tell more.
    level : float, default 0.95

    Returns
    -------
    PlottedTable
        A line per fit, with the columns of `ConformalFit.evaluate`.

    Examples
    --------
    >>> data = cs.designs.linear.draw(500, seed=1)
    >>> fits = {formula: cs.conformal(formula, data) for formula in ("y ~ z", "y ~ z + w")}
    >>> cs.compare(fits)[["coverage", "width", "crps"]].round(2)
               coverage  width  crps
    fit
    y ~ z          0.95   6.88  0.99
    y ~ z + w      0.95   4.17  0.60
    """
    alpha, kind = miscoverage(level), ConformalFit if newdata is None else Predictor
    given = isinstance(fits, Mapping) and len(fits) > 0
    if not given or not all(isinstance(fit, kind) for fit in fits.values()):
        raise ConformalError(
            '`fits` must map names to fits, as in {"linear": fit}. Shifted fits need `newdata`.'
        )
    responses = list(dict.fromkeys(source_of(fit).fitted.response for fit in fits.values()))
    if len(responses) > 1:
        raise ConformalError(
            f"The fits model {listing(responses)}, whose widths and scores cannot be compared. "
            "Give them one response; a log link can stand in for a logged one."
        )
    lines = [
        _held_out(source_of(fit).fitted, alpha) if newdata is None else fit.evaluate(newdata, level)
        for fit in fits.values()
    ]
    table = pd.concat(lines).set_axis(pd.Index(list(fits), name="fit", tupleize_cols=False))
    if newdata is not None and table["n"].nunique() > 1:
        warn("The fits were judged on different rows, since some lack a predictor. See `n`.")
    if newdata is None and not _share_rows(list(fits.values())):
        warn(
            "The fits were made on different rows, so their held-out figures differ for that "
            "reason too. Fit them on the same complete rows, or give `newdata`."
        )
    return PlottedTable.at_level(table, level)


def _share_rows(fits: list[ConformalFit]) -> bool:
    first, *others = (np.sort(source_of(fit).fitted.calibration.y) for fit in fits)
    return all(np.array_equal(first, other) for other in others)


def _held_out(fitted: Fitted, alpha: Fraction) -> pd.DataFrame:
    return measured(fitted, fitted.scored, fitted.forecast(None), fitted.scored_y, alpha)
