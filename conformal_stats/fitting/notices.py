"""Notices for structure that a fit was not told of: clusters, and time."""

import datetime as dt
import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.data.frames import column_at
from conformal_stats.data.times import as_dates
from conformal_stats.display.summary import Block, percent
from conformal_stats.errors import warn
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.fitting.source import Source
from conformal_stats.reading.reader import Cases

# --------------------------------------------------------------------------------------------------
# A notice for rows that come in clusters which the fit was not told of.

_LEAST_CLUSTERS = 10
_MOST_ROWS = 20_000
_MOST_COLUMNS = 200
# The chance of a false notice, over all columns.
_SIZE = 0.001
# With less of the scores' variance between clusters than this, coverage hardly suffers.
_LEAST_SHARE = 0.05
_TREND_BINS = 50
_CLUSTERS_PER_BIN = 20


def notice_of_clusters(fitted: FittedCall) -> str:
    """Name the unused column of repeated labels, if any, that best explains the scores."""
    if fitted.scored.rows.clusters is not None:
        return ""
    positions = fitted.scored_positions[:_MOST_ROWS]
    used = set(fitted.reader.columns)
    unused = [name for name in fitted.frame.columns if name not in used][:_MOST_COLUMNS]
    candidates = {}
    for name in unused:
        column = fitted.frame[name]
        if isinstance(column, pd.Series) and _may_hold_labels(column):
            candidates[name] = column.iloc[positions]
    if not candidates:
        return ""

    scores = _normal_scores(fitted.calibration.scores[:_MOST_ROWS])
    size = _SIZE / len(candidates)
    shares = {name: _explained(column, scores, size) for name, column in candidates.items()}
    name = max(shares, key=shares.__getitem__)
    if shares[name] < _LEAST_SHARE:
        return ""
    return (
        f"Rows that share a value of {name!r} have like scores: it explains "
        f"{percent(shares[name], 2)} of their variance, and the fit does not use it. If new rows "
        f"will have new values of it, coverage may fall well short: use cluster={name!r}. "
        "Otherwise, add it to the formula."
    )


def _may_hold_labels(column: pd.Series) -> bool:
    kinds = ("string", "categorical", "integer", "mixed-integer")
    return pd.api.types.infer_dtype(column.iloc[:100], skipna=True) in kinds


def _normal_scores(scores: Floats) -> Floats:
    from scipy.special import ndtri
    from scipy.stats import rankdata

    return ndtri(rankdata(scores) / (len(scores) + 1))


def _explained(column: pd.Series, scores: Floats, size: float) -> float:
    """The intraclass correlation of the scores, or 0 unless a test of this size finds one."""
    from scipy.special import fdtrc

    is_number = pd.api.types.is_numeric_dtype(column)
    codes = pd.factorize(column if is_number else column.astype("string"), sort=is_number)[0]
    scores = scores[codes >= 0]
    codes = codes[codes >= 0]
    counts = np.bincount(codes)
    if np.count_nonzero(counts > 1) < _LEAST_CLUSTERS:
        return 0.0
    means = np.bincount(codes, scores) / counts
    if is_number and _is_a_quantity(means, counts):
        return 0.0
    if is_number:
        # A trend along the numbers is no cluster effect, as with days of follow-up.
        bins = codes * min(_TREND_BINS, len(counts) // _CLUSTERS_PER_BIN + 1) // len(counts)
        scores = scores - (np.bincount(bins, scores) / np.bincount(bins))[bins]
        means = np.bincount(codes, scores) / counts
    between_df = len(counts) - 1
    within_df = len(scores) - len(counts)
    between = counts @ (means - scores.mean()) ** 2 / between_df
    within = np.sum((scores - means[codes]) ** 2) / within_df
    if between <= within or fdtrc(between_df, within_df, between / (within + 1e-300)) > size:
        return 0.0
    return float((between - within) / (between + (counts.mean() - 1) * within))


def _is_a_quantity(means: Floats, counts: Ints) -> bool:
    """Whether numbers look unlike ids: one is very common, or neighbours have like means."""
    if counts.max() > counts.sum() / 4:
        return True
    deviations = (means - np.average(means, weights=counts)) * np.sqrt(counts)
    return bool(deviations[1:] @ deviations[:-1] > 0.5 * deviations @ deviations)


# --------------------------------------------------------------------------------------------------
# Noticing that a fit without `time` was made on a series.

# A correlation counts once it is this large, and this many standard errors from 0.
_LEAST_CORRELATION = 0.2
_STANDARD_ERRORS = 3.5
# Correlation that lasts long enough to matter shows in this many rows.
_MOST_ROWS_FOR_DRIFT = 20_000
_WRITTEN_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True, eq=False)
class Drift:
    """Scores that are correlated in the order of the column `name`, or else of the index."""

    name: Hashable
    is_index: bool
    correlation: float
    last: pd.Timestamp

    def runs_past(self, frame: pd.DataFrame) -> bool:
        """Whether a table has a date after the last fitted one."""
        if not self.is_index and self.name not in frame.columns:
            return False
        values = frame.index if self.is_index else frame[self.name]
        return _looks_like_dates(values) and bool(_dates(values).max() > self.last)

    @property
    def finding(self) -> str:
        source = "the index" if self.is_index else repr(self.name)
        return f"The scores are correlated in the order of {source} ({self.correlation:.2f})"

    @property
    def remedy(self) -> str:
        if self.is_index:
            return "To forecast, make the dates a column with reset_index(), and name it in time=."
        return f"To forecast, use time={self.name!r}."


@once_per_fit
def drifts_of(fitted: FittedCall) -> list[Drift]:
    """The orders in which the scores of a fit without `time` are correlated, strongest first."""
    if not fitted.method.scores_held_out_rows:
        return []
    frame = fitted.frame
    places = [each for each in range(frame.shape[1]) if _looks_like_dates(column_at(frame, each))]
    candidates = [frame.iloc[:, place] for place in places]
    if _looks_like_dates(frame.index):
        candidates.append(frame.index)
    found = []
    for values in candidates:
        scores = fitted.calibration.scores
        some = thinned(len(scores), _MOST_ROWS_FOR_DRIFT)
        dates = _dates(values.take(fitted.scored_positions[some]))
        correlation = _clear_correlation(dates, scores[some])
        if correlation > _LEAST_CORRELATION:
            last = _dates(values)[fitted.cases.complete].max()
            is_index = isinstance(values, pd.Index)
            found.append(Drift(values.name, is_index, correlation, last))
    return sorted(found, key=lambda drift: -drift.correlation)


def _looks_like_dates(values: Any) -> bool:
    """Judge by the type or the first few values, so that other columns cost nothing."""
    if values.ndim > 1 or isinstance(values, pd.MultiIndex) or values.dtype.kind not in "MOU":
        return False
    return values.dtype.kind == "M" or any(
        isinstance(value, dt.date | pd.Period) or _WRITTEN_DATE.match(str(value))
        for value in islice(values, 5)
    )


def _dates(values: pd.Series | pd.Index) -> pd.DatetimeIndex:
    """Read values as dates without a zone. Those that are no dates count as missing."""
    dates = as_dates(values)
    if dates is None:
        texts = np.asarray(values, dtype=object)
        dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    return dates if dates.tz is None else dates.tz_convert(None)


def _clear_correlation(dates: pd.DatetimeIndex, scores: Floats) -> float:
    """The rank correlation of scores at neighbouring dates, or 0 if chance could explain it."""
    known = ~dates.isna()
    distinct, codes = np.unique(dates.asi8[known], return_inverse=True)
    ordered = np.sort(scores[known])
    below = ordered.searchsorted(scores[known])
    above = len(ordered) - ordered.searchsorted(scores[known], side="right")
    ranks = (below - above) / 2
    if len(distinct) < 3 or not ranks.any():
        return 0.0
    means = np.bincount(codes, ranks) / np.bincount(codes)
    means -= means.mean()
    covariance = np.mean(means[1:] * means[:-1])
    standard_error = np.mean(means**2) / math.sqrt(len(means))
    if covariance <= _STANDARD_ERRORS * standard_error:
        return 0.0
    return min(float(covariance / np.mean(ranks**2)), 1.0)


def note_drift(fitted: FittedCall) -> list[Block]:
    """What a summary says of the strongest drift."""
    drifts = drifts_of(fitted)
    if not drifts:
        return []
    drift = drifts[0]
    return [
        f"{drift.finding}. Rows at later dates are then not drawn like these, and neither the "
        f"guarantee nor the held-out coverage holds for them. {drift.remedy}"
    ]


class WatchedSource(Source):
    """A plain fit, which warns if it drifts and is asked about dates after its last."""

    def read(self, frame: pd.DataFrame, unseen: str = "error") -> Cases:
        cases = super().read(frame, unseen)
        passed = (drift for drift in drifts_of(self.fitted) if drift.runs_past(frame))
        if drift := next(passed, None):
            warn(
                f"{drift.finding}, and some of these rows lie after the last fitted date. Their "
                f"intervals may cover far less than the level. {drift.remedy}"
            )
        return cases
