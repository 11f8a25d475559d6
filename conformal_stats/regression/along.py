"""The data and a fit's bands along one predictor, with the others at typical values."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.display.bands import draw_bands
from conformal_stats.errors import ConformalError, did_you_mean, listing
from conformal_stats.model.source import source_of
from conformal_stats.prediction.predictor import Predictor

_MOST_POINTS, _GRID = 5000, 200


def plot_along(fit: Predictor, x: Hashable | None, levels: Sequence[float], ax: Any) -> Any:
    fitted = source_of(fit).fitted
    reader, predictors = fitted.reader, fitted.reader.predictors
    numeric = reader.numeric_predictors
    if x is None and predictors:
        x = next((name for name in predictors if name in numeric), predictors[0])
    elif x is not None and x not in predictors:
        hint = did_you_mean(x, predictors) or f" Use {listing(predictors, 'or') or 'x=None'}."
        raise ConformalError(f"x={x!r} is not a predictor of this fit.{hint}")

    data = fitted.frame.loc[fitted.cases.complete, predictors]
    shown = slice(None, None, len(data) // _MOST_POINTS + 1)
    names, at = None, np.arange(len(data))
    if x is None:
        values = grid = np.array([0, len(data) - 1])
    elif x not in numeric:
        at, distinct = pd.factorize(data[x], sort=True)
        values, grid, names = distinct, np.arange(len(distinct)), list(distinct)
    elif data[x].dtype.kind in "fiu":
        at = data[x].to_numpy(float)
        values = grid = np.linspace(at.min(), at.max(), _GRID)
    else:
        at, distinct = data[x].to_numpy(), data[x].drop_duplicates().sort_values()
        values = distinct.iloc[:: len(distinct) // _GRID + 1].array
        grid = np.asarray(values)
    typical = {name: _typical(data[name], name in numeric) for name in predictors}
    new = pd.DataFrame(typical | {x or "row": values}, index=range(len(grid)))
    bands = {level: fit.predict(new, level) for level in np.atleast_1d(levels).tolist()}
    if not bands:
        raise ConformalError("`levels` is empty. Give one or more, such as (0.5, 0.95).")
    points = at[shown], fitted.calibration.y[shown]
    return draw_bands(points, grid, bands, ("row" if x is None else x, fitted.response), names, ax)


def _typical(column: pd.Series, numeric: bool) -> Any:
    """A value that occurs: the median of numbers, and the commonest of labels."""
    if not numeric:
        return column.value_counts().index[0]
    middle = (len(column) - 1) // 2
    return column.iloc[np.argpartition(column.to_numpy(), middle)[middle]]
