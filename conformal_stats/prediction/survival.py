"""Survival curves of some rows, as far as their follow-up goes."""

from fractions import Fraction
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.display.survival import draw_survival
from conformal_stats.errors import ConformalError
from conformal_stats.prediction.predicted_rows import PredictedRows

_POINTS = 200


def survival_curves(predicted: PredictedRows) -> tuple[Floats, Floats]:
    """A grid of times, and each complete row's chance of exceeding them."""
    distribution = predicted.distribution
    count = len(predicted.cases.rows)
    if count == 0 or predicted.units.labels is not None:
        raise ConformalError("Survival curves need a complete row, and numbers as the response.")
    end = distribution.follow_up
    if end == np.inf:
        end = np.nanmax(predicted.units.quantile(distribution, Fraction(99, 100)))
    times = np.linspace(0, end, _POINTS)
    ranks = predicted.ranks(np.repeat(np.arange(count), _POINTS), np.tile(times, count))
    return times, 1 - ranks.cdf().reshape(count, _POINTS)


def plot_survival(
    predicted: PredictedRows, levels: list[float], ax: Any, caption: str | None = None
) -> Any:
    """Draw a curve for each row, named by its label."""
    times, chances = survival_curves(predicted)
    names = [name if isinstance(name, str) else f"row {name}" for name in predicted.cases.labels]
    curves = list(zip(names, chances, strict=True))
    return draw_survival(times, curves, predicted.units.name, levels, caption, ax)
