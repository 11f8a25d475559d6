"""Intervals as users get them: with warnings about unbounded ends, and as columns of a table."""

from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.forecast import Bounds, Forecast
from conformal_stats.core.label_forecast import LabelSets
from conformal_stats.core.ranks import INTERVALS, miscoverage
from conformal_stats.display.numbers import percent
from conformal_stats.errors import ConformalError, check_choice, warn
from conformal_stats.model.cases import Cases
from conformal_stats.model.far_rows import ROWS_JUDGED, vast_rows, warn_of_vast_intervals
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.reader import Reader
from conformal_stats.prediction.shortfall import explain
from conformal_stats.prediction.units import Units


def check_interval(forecast: Forecast, interval: str | None) -> str | None:
    """Return the kind of interval that was asked for, if the forecast can give it."""
    if interval is None:
        return None
    check_choice("interval", interval, INTERVALS)
    if forecast.rule.kinds is not None and interval not in forecast.rule.kinds:
        forecast.rule.require_distribution(f"interval={interval!r}")
    return interval


def warned_bounds(
    reader: Reader, forecast: Forecast, cases: Cases, alpha: Fraction, interval: str | None
) -> Bounds:
    """Build intervals, and warn where the calibration rows were too few for them."""
    bounds = forecast.interval(alpha, check_interval(forecast, interval))
    if bounds.fell_back.any() or bounds.unbounded.any():
        warn(explain(reader, forecast, cases, bounds, alpha, interval or forecast.usual_kind))
    return bounds


def reported_bounds(
    fitted: Fitted, forecast: Forecast, cases: Cases, alpha: Fraction, interval: str | None
) -> Bounds:
    """Intervals that users will read row by row, with a warning also of vast ones."""
    bounds = warned_bounds(fitted.reader, forecast, cases, alpha, interval)
    vast = vast_rows(fitted, bounds)
    if len(vast):
        warn_of_vast_intervals(fitted, cases.labels[vast], cases.rows.x[vast[:ROWS_JUDGED]])
    return bounds


def named_levels(level: Any) -> dict[str, Fraction]:
    """The α of one level or of several, by the ending that each gives to its columns."""
    if not pd.api.types.is_list_like(level):
        return {"": miscoverage(level)}
    alphas = [miscoverage(each) for each in level]
    if not alphas:
        raise ConformalError("No level is given. Give one or more, such as [0.8, 0.95].")
    return {"_" + percent(float(1 - alpha), 12).rstrip("%"): alpha for alpha in alphas}


def set_columns(bounds: Bounds, units: Units, ending: str = "") -> dict[str, Floats]:
    """`lower` and `upper`, `size` and `labels`, as far as the sets have them."""
    bounds = units.bounds(bounds)
    columns = {}
    if isinstance(bounds, LabelSets):
        assert units.labels is not None
        columns["labels"] = _likeliest_first(bounds, units.labels)
        columns["size"] = bounds.widths
    else:
        columns["lower"] = units.named(bounds.lower)
        columns["upper"] = units.named(bounds.upper)
        if bounds.discrete:
            columns["size"] = bounds.widths
        if units.labels is not None:
            columns["labels"] = _runs(bounds, units.labels)
    return {name + ending: values for name, values in columns.items()}


def label_members(bounds: Bounds, labels: int) -> Mask:
    """Whether each row's set holds each label."""
    size = len(bounds.lower)
    return np.column_stack([bounds.covers(np.full(size, float(code))) for code in range(labels)])


def _runs(bounds: Bounds, labels: tuple[Any, ...]) -> Floats:
    """For each row, the tuple of the labels from its lower to its upper end."""
    keys = (bounds.lower * len(labels) + bounds.upper).astype(np.intp)
    which, distinct = pd.factorize(keys)
    firsts, lasts = np.divmod(distinct, len(labels))
    runs = (labels[first : last + 1] for first, last in zip(firsts, lasts, strict=True))
    return np.fromiter(runs, dtype=object, count=len(distinct))[which]


def _likeliest_first(sets: LabelSets, labels: tuple[Any, ...]) -> Floats:
    """For each row, the tuple of the labels in its set."""
    is_member = np.take_along_axis(sets.members, sets.order, axis=1)
    codes = np.where(is_member, sets.order, -1)
    # Rows are many and their sets are few, so build each distinct tuple once.
    which = np.zeros(len(codes), dtype=np.intp)
    for column in codes.T:
        which = pd.factorize(which * (len(labels) + 1) + column + 1)[0]
    firsts = np.unique(which, return_index=True)[1]
    tuples = (tuple(labels[code] for code in line if code >= 0) for line in codes[firsts].tolist())
    return np.fromiter(tuples, dtype=object, count=len(firsts))[which]
