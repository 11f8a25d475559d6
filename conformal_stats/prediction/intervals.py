"""Intervals as users get them: with warnings about unbounded ends, and as columns of a table."""

from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.distribution.labels import LabelSets
from conformal_stats.core.distribution.numbers import Bounds, Distribution
from conformal_stats.core.ranks import INTERVALS, miscoverage
from conformal_stats.display.numbers import percent
from conformal_stats.errors import ConformalError, check_choice, warn
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.prediction.far_rows import ROWS_JUDGED, vast_rows, warn_of_vast_intervals
from conformal_stats.prediction.remembering import once_per_fit
from conformal_stats.prediction.shortfall import Shortfall
from conformal_stats.prediction.units import Units
from conformal_stats.reading.cases import Cases


def check_interval(distribution: Distribution, interval: str | None) -> str | None:
    """Return the kind of interval that was asked for, if the distribution can give it."""
    if interval is None:
        return None
    check_choice("interval", interval, INTERVALS)
    if distribution.rule.kinds is not None and interval not in distribution.rule.kinds:
        distribution.rule.require_distribution(f"interval={interval!r}")
    return interval


@once_per_fit
def _already_said(fitted: Fitted) -> set[str]:
    return set()


class IntervalBuilder:
    """Builds the intervals of one level for some batches of rows, and then warns of them all."""

    def __init__(self, fitted: Fitted, alpha: Fraction, interval: str | None) -> None:
        self.fitted = fitted
        self.alpha = alpha
        self.interval = interval
        self._total = 0
        self._shortfall: Shortfall | None = None
        self._crossed = 0
        self._vast_labels: list[pd.Index] = []
        self._vast_x: list[Floats] = []

    def build(self, distribution: Distribution, cases: Cases) -> Bounds:
        """The intervals of one batch."""
        bounds = distribution.interval(self.alpha, check_interval(distribution, self.interval))
        self._total += len(cases.rows)
        self._crossed += bounds.crossed
        if bounds.fell_back.any() or bounds.unbounded.any():
            found = Shortfall.of(distribution, cases, bounds, self.alpha, self.interval)
            self._shortfall = found if self._shortfall is None else self._shortfall.joined(found)
        return bounds

    def report(self, distribution: Distribution, cases: Cases) -> Bounds:
        """The same for intervals that users will read row by row, of which vast ones are noted."""
        bounds = self.build(distribution, cases)
        vast = vast_rows(self.fitted, bounds)
        if len(vast):
            room = ROWS_JUDGED - sum(map(len, self._vast_x))
            self._vast_labels.append(cases.labels[vast])
            self._vast_x.append(cases.rows.matrix[vast[:room]])
        return bounds

    def warn(self) -> None:
        """Give one warning for each kind of trouble, which counts the rows of every batch."""
        cause = self.fitted.rule.cause_of_crossing
        if self._crossed and cause is not None:
            warn(
                f"The ends of {self._crossed:,} of {self._total:,} intervals crossed, as they can "
                f"where {cause}, and now meet in the middle. Do not rely on those rows."
            )
        if self._shortfall is not None:
            message = self._shortfall.explain(self.fitted.reader, self._total)
            # Intervals that are bounded and valid need explaining only once.
            if self._shortfall.is_unbounded or message not in _already_said(self.fitted):
                warn(message)
            _already_said(self.fitted).add(message)
        if self._vast_labels:
            first, *later = self._vast_labels
            warn_of_vast_intervals(self.fitted, first.append(later), np.vstack(self._vast_x))


def warned_bounds(
    fitted: Fitted,
    distribution: Distribution,
    cases: Cases,
    alpha: Fraction,
    interval: str | None = None,
) -> Bounds:
    """Build intervals, and warn where the calibration rows were too few for them."""
    builder = IntervalBuilder(fitted, alpha, interval)
    bounds = builder.build(distribution, cases)
    builder.warn()
    return bounds


def reported_bounds(
    fitted: Fitted, distribution: Distribution, cases: Cases, alpha: Fraction, interval: str | None
) -> Bounds:
    """Intervals that users will read row by row, with a warning also of vast ones."""
    builder = IntervalBuilder(fitted, alpha, interval)
    bounds = builder.report(distribution, cases)
    builder.warn()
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
