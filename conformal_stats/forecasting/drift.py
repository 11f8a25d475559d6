"""Noticing that a fit without `time` was made on a series."""

import datetime as dt
import math
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.data.times import as_dates
from conformal_stats.display.summary import Block
from conformal_stats.errors import warn
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.reports import SUMMARY_SECTIONS
from conformal_stats.model.source import NEW_ROW_CHECKS

# A correlation counts once it is this large, and this many standard errors from 0.
_LEAST_CORRELATION = 0.2
_STANDARD_ERRORS = 3.5
# Correlation that lasts long enough to matter shows in this many rows.
_MOST_ROWS = 50_000


@dataclass(frozen=True, eq=False)
class DatedScores:
    """A fit's scores with their dates, from the column `name` or else from the index."""

    name: Hashable
    is_index: bool
    last: pd.Timestamp
    dates: pd.DatetimeIndex
    scores: Floats

    @cached_property
    def correlation(self) -> float | None:
        """The rank correlation of scores at neighbouring dates, if it is clear."""
        codes, distinct = pd.factorize(self.dates, sort=True)
        known = codes >= 0
        ranks = pd.Series(self.scores[known]).rank().to_numpy()
        ranks = ranks - (len(ranks) + 1) / 2
        if len(distinct) < 3 or not ranks.any():
            return None
        means = np.bincount(codes[known], ranks) / np.bincount(codes[known])
        means -= means.mean()
        covariance = np.mean(means[1:] * means[:-1])
        correlation = covariance / np.mean(ranks**2)
        is_clear = covariance * math.sqrt(len(means)) > _STANDARD_ERRORS * np.mean(means**2)
        return min(correlation, 1.0) if is_clear and correlation > _LEAST_CORRELATION else None

    def runs_past(self, frame: pd.DataFrame) -> bool:
        """Whether a table has a date after the last fitted one."""
        if not self.is_index and self.name not in frame.columns:
            return False
        dates = _dates_among(frame.index if self.is_index else frame[self.name])
        return dates is not None and bool(dates.max() > self.last)

    def finding(self) -> str:
        source = "the index" if self.is_index else repr(self.name)
        return f"The scores are correlated in the order of {source} ({self.correlation:.2f})"

    def remedy(self) -> str:
        if self.is_index:
            return (
                "To forecast, put the dates in a column with reset_index(), and give it as time=."
            )
        return f"To forecast, use time={self.name!r}."


_found: WeakKeyDictionary[Fitted, list[DatedScores]] = WeakKeyDictionary()


def _dates_among(values: pd.Series | pd.Index) -> pd.DatetimeIndex | None:
    """Read values as dates without a zone, if they are dates. Others are turned away quickly."""
    if values.ndim > 1 or isinstance(values, pd.MultiIndex) or values.dtype.kind not in "MO":
        return None
    is_typed = values.dtype.kind == "M" or isinstance(values.dtype, pd.PeriodDtype)
    if not (is_typed or any(isinstance(value, dt.date) for value in values.array[:5])):
        return None
    dates = as_dates(values)
    return dates if dates is None or dates.tz is None else dates.tz_convert(None)


def _dated_scores(fitted: Fitted) -> list[DatedScores]:
    """The scores in the order of each column of dates, and of an index of them."""
    if fitted not in _found:
        _found[fitted] = [] if fitted.cases.rows.times is not None else _search(fitted)
    return _found[fitted]


def _search(fitted: Fitted) -> list[DatedScores]:
    frame = fitted.frame
    names = [name for name, dtype in frame.dtypes.items() if dtype.kind in "MO"]
    found = []
    for values in [*(frame[name] for name in names), frame.index]:
        dates = _dates_among(values)
        if dates is None:
            continue
        scores = fitted.calibration.scores
        some = thinned(len(scores), _MOST_ROWS)
        dated = DatedScores(
            name=values.name,
            is_index=values is frame.index,
            last=dates[fitted.cases.complete].max(),
            dates=dates[fitted.scored_positions[some]],
            scores=scores[some],
        )
        found.append(dated)
    return found


def note_correlation(fitted: Fitted, alpha: Fraction) -> list[Block]:
    correlated = [dated for dated in _dated_scores(fitted) if dated.correlation is not None]
    if not correlated:
        return []
    dated = max(correlated, key=lambda each: each.correlation or 0.0)
    return [
        f"{dated.finding()}. Rows at later dates are then not drawn like these, and neither the "
        f"guarantee nor the held-out coverage holds for them. {dated.remedy()}"
    ]


def warn_of_forecast(fitted: Fitted, frame: pd.DataFrame) -> None:
    for dated in _dated_scores(fitted):
        if dated.runs_past(frame) and dated.correlation is not None:
            warn(
                f"{dated.finding()}, and some of these rows lie after the last fitted date. Their "
                f"intervals may cover far less than the level. {dated.remedy()}"
            )
            return


SUMMARY_SECTIONS.append(note_correlation)
NEW_ROW_CHECKS.append(warn_of_forecast)
