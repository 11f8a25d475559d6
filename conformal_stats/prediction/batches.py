"""The rows that a question is about, a batch at a time, so that a wide design fits in memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from conformal_stats.blocks import progress
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.data.frames import as_frame
from conformal_stats.errors import ConformalError, check_choice
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.fitting.source import Source
from conformal_stats.matrices import SparseMatrix
from conformal_stats.reading.cases import Cases

# The most cells of the design that are held at once, unless the fit itself holds more.
MOST_CELLS = 5 * 10**6


class Batch(NamedTuple):
    """Some rows of a table, the first of which is at position `start`."""

    start: int
    frame: pd.DataFrame
    cases: Cases


def check_unseen(unseen: str) -> str:
    return check_choice("unseen", unseen, ("error", "nan"))


def frame_of(source: Source, newdata: Any) -> pd.DataFrame:
    """The rows that the user gave, or else those that the source stands for."""
    if newdata is not None:
        return as_frame(newdata, "newdata")
    if source.default_frame is None:
        raise ConformalError("`newdata` is needed here. Give a DataFrame with the predictors.")
    return source.default_frame


def is_held_out(source: Source, newdata: Any) -> bool:
    """Whether a question is about the fit's own calibration rows."""
    return newdata is None and source.has_held_out


def batch_size(fitted: Fitted) -> int:
    """The most rows that are read at once."""
    columns = sum(len(design.names) for design in fitted.reader.designs)
    size = MOST_CELLS // max(columns, 1)
    if isinstance(fitted.cases.rows.matrix, SparseMatrix):
        return size
    # Each batch pays for some passes over the fitted rows.
    return max(size, len(fitted.cases.rows))


def batches(source: Source, frame: pd.DataFrame, unseen: str) -> Iterator[Batch]:
    """Read a table. All but very large ones are a single batch."""
    size = batch_size(source.fitted)
    if len(frame) <= size or source.links_rows:
        yield Batch(0, frame, source.read(frame, unseen))
        return
    starts = range(0, len(frame), size)
    for start in progress(starts, len(starts), "Predicting"):
        part = frame.iloc[start : start + size]
        yield Batch(start, part, source.read(part, unseen))


def distributions(
    source: Source, newdata: Any, unseen: str
) -> Iterator[tuple[Cases, Distribution]]:
    """Yield the rows that `predict` speaks of, with their distributions."""
    if is_held_out(source, newdata):
        yield source.fitted.scored, source.fitted.distribution(None)
        return
    for batch in batches(source, frame_of(source, newdata), unseen):
        yield batch.cases, source.distribution(batch.cases)
