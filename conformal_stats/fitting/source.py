"""Where predictions come from, and what every summary says of their guarantee."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import thinned
from conformal_stats.blocks import progress
from conformal_stats.core.distribution import Distribution
from conformal_stats.core.methods.base import Guarantee
from conformal_stats.data.frames import as_frame
from conformal_stats.display.summary import percent
from conformal_stats.errors import ConformalError, check_choice
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.matrices import SparseMatrix
from conformal_stats.reading.reader import Cases
from conformal_stats.storage import ANSWERED_ROWS, Answers, Stored

# --------------------------------------------------------------------------------------------------
# Where predictions come from: a fit as it is, or one that has been recalibrated.


class Source:
    """Reads new rows, and gives their distributions. This one does so as the fit itself does."""

    # The rows to predict where the user gives none.
    default_frame: pd.DataFrame | None = None
    # Whether, without rows, it can speak of the fit's own calibration rows.
    has_held_out = True
    need_of_rows = "`newdata` is needed here. Give a DataFrame with the predictors."
    # Whether a row's answer rests on other new rows, so that a table must be read whole.
    links_rows = False

    def __init__(self, fitted: FittedCall) -> None:
        self.fitted = fitted

    def read(self, frame: pd.DataFrame, unseen: str = "error") -> Cases:
        return self.fitted.read(frame, unseen)

    def distribution(self, cases: Cases) -> Distribution:
        return self.fitted.distribution(cases.rows)

    def answers(self) -> Answers:
        """What a pickle holds, to check that loading gives the same."""
        fitted = self.fitted
        rows = fitted.cases.rows.take(thinned(len(fitted.y), ANSWERED_ROWS))
        return fitted.answers(rows if fitted.rule.has_distribution else None)

    def require_distribution(self, asked: str) -> None:
        self.fitted.rule.require_distribution(asked)


class HasSource(Stored):
    """A result that predicts. It shows users nothing of its source, which `source_of` gives."""

    _source: Source

    @property
    def _fitted(self) -> FittedCall:
        return self._source.fitted

    def _answers(self) -> Answers:
        return self._source.answers()


def source_of(result: HasSource) -> Source:
    return result._source


# --------------------------------------------------------------------------------------------------
# The rows that a question is about, a batch at a time, so that a wide design fits in memory.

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
        raise ConformalError(source.need_of_rows)
    return source.default_frame


def is_held_out(source: Source, newdata: Any) -> bool:
    """Whether a question is about the fit's own calibration rows."""
    return newdata is None and source.has_held_out


def batch_size(fitted: FittedCall) -> int:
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


# --------------------------------------------------------------------------------------------------
# What every summary says of a fit's call and its guarantee.

_TRAINED_ELSEWHERE = "It assumes that the offset was not learned from these rows."
_SHOWN_ARGUMENTS = (
    "exposure",
    "weights",
    "frequency",
    "sampling",
    "trials",
    "bounds",
    "scale",
    "by",
    "cluster",
    "time",
    "series",
)


def describe_call(fitted: FittedCall) -> dict[str, str]:
    """The labelled lines with which a summary opens."""
    lines = {"Formula": fitted.formula, "Family": fitted.family.describe(fitted.fit.family)}
    if learner := fitted.learner.describe():
        lines["Learner"] = learner
    given = fitted.call.given
    lines |= {name.capitalize(): str(given[name]) for name in _SHOWN_ARGUMENTS if name in given}

    method = [fitted.method.name, fitted.method.describe_score()]
    method += fitted.score.details()
    method += fitted.method.details(fitted.calibration)
    if fitted.procedure.is_random:
        method.append(f"seed {fitted.call.seed}")
    lines["Method"] = ", ".join(method)
    lines["Rows"] = fitted.method.describe_rows(fitted.calibration)
    if fitted.cases.rows.clusters is not None:
        lines["Rows"] += f", in {len(np.unique(fitted.cases.rows.clusters)):,} clusters"
    if dropped := len(fitted.frame) - len(fitted.y):
        lines["Rows"] += f" ({dropped:,} dropped for missing values)"
    return lines


def describe_guarantee(fitted: FittedCall, alpha: Fraction) -> str:
    """What the fit's intervals promise, in words."""
    calibration = fitted.calibration
    pools = [calibration.pool]
    if calibration.groups is not None:
        pools = list(calibration.pool.parts(calibration.groups).values())
    guarantee = fitted.method.guarantee(float(alpha), min(pool.independent for pool in pools))
    if isinstance(guarantee, str):
        return guarantee
    if fitted.learns_nothing:
        guarantee = Guarantee(float(1 - alpha), premise=_TRAINED_ELSEWHERE)
    level = percent(float(1 - alpha))
    drawn = "rows" if fitted.call.cluster is None else "clusters"
    text = (
        f"If new {drawn} are drawn like these, {level} intervals cover with probability at least "
        f"{percent(np.maximum(guarantee.least, 0), 6)}"
    )
    if not guarantee.is_tight:
        text += f", and about {level} in practice"
    text += f", whether or not the model is right. That is an average {_average_over(fitted)}."
    if fitted.call.sampling is not None:
        text += _of_a_survey(fitted)
    elif fitted.call.cluster is not None:
        text += " Each cluster counts alike, whatever its size, and every new row is taken to be"
        text += " from a new one."
    if fitted.new_levels is not None:
        text += (
            " A row at a fitted level of a random term is calibrated by rows. One at a new "
            "level gets the effect 0, and is calibrated by leaving out whole levels."
        )
    return f"{text} {guarantee.premise}".strip()


def _of_a_survey(fitted: FittedCall) -> str:
    text = " It is for the population that the weights stand for."
    if fitted.call.cluster is not None or not fitted.method.holds_under_weights:
        text += " Under weights it is proven only for split and jackknife+, without clusters."
    return text


def _average_over(fitted: FittedCall) -> str:
    by = fitted.call.by
    if by is None and fitted.call.sampling is not None:
        return "over rows"
    if by is None:
        return "over rows" if fitted.call.cluster is None else "over the rows of a new cluster"
    if "by" in fitted.reader.sides:
        return f"under any weighting of the rows that is linear in {by!r} and never negative"
    return f"within each group of {by!r}"
