"""How intervals did on rows with known responses: row by row, and on average."""

from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core import coverage
from conformal_stats.core.forecast import Bounds, Forecast
from conformal_stats.core.label_forecast import LabelSets
from conformal_stats.data.columns import read_labels
from conformal_stats.errors import ConformalError, warn
from conformal_stats.model.cases import Cases
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.repeats import repeats
from conformal_stats.model.source import Source
from conformal_stats.prediction.batches import Batch, batches, frame_of, is_held_out
from conformal_stats.prediction.intervals import reported_bounds
from conformal_stats.prediction.units import Units


class Grouping(NamedTuple):
    """A code for each row, and the names that the codes stand for."""

    codes: Ints
    names: pd.Index


@dataclass(frozen=True, eq=False)
class Outcomes:
    """How each of some rows fared. `positions` say where they are in their table."""

    positions: Ints
    covered: Mask
    width: Floats
    interval_score: Floats
    # NaN where there is no distribution.
    crps: Floats
    # The response less the fit.
    error: Floats

    @classmethod
    def joined(cls, parts: list["Outcomes"]) -> "Outcomes":
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def take(self, picks: Mask) -> "Outcomes":
        return Outcomes(*(getattr(self, field.name)[picks] for field in fields(self)))


class Question(NamedTuple):
    """What intervals are to be judged, and in what units."""

    alpha: Fraction
    units: Units
    interval: str | None = None
    unseen: str = "error"


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The outcomes of the rows of a table, and their clusters if those are known."""

    frame: pd.DataFrame
    outcomes: Outcomes
    clusters: Ints | None

    def table(self, by: Any = None) -> pd.DataFrame:
        """The averages over all rows, or within each group of a column."""
        if by is None:
            return tabulate(self.outcomes, self.clusters)
        labels = read_labels(self.frame, by)
        codes = labels.codes[self.outcomes.positions]
        known = codes >= 0
        if not known.any():
            raise ConformalError(f"No row with a response has a value of by={by!r}.")
        clusters = None if self.clusters is None else self.clusters[known]
        groups = Grouping(codes[known], labels.categories.rename(by))
        return tabulate(self.outcomes.take(known), clusters, groups)


def evaluate(source: Source, newdata: Any, question: Question) -> Evaluation:
    """Judge intervals on new rows, or else on the held-out calibration rows."""
    fitted = source.fitted
    if is_held_out(source, newdata):
        forecast = fitted.forecast(None)
        outcomes = _judged(
            fitted, fitted.scored, forecast, fitted.scored_y, fitted.scored_positions, question
        )
        return Evaluation(fitted.frame, outcomes, fitted.scored.rows.clusters)

    frame = frame_of(source, newdata)
    parts: list[Outcomes] = []
    for batch in batches(source, frame, question.unseen):
        is_last = batch.start + len(batch.frame) == len(frame)
        # It is an error only if no batch at all has a response.
        if (parts or not is_last) and not _has_responses(fitted, batch):
            continue
        cases, y = fitted.reader.read_labelled(batch.frame, batch.cases)
        if repeats(cases, y, fitted.cases, fitted.y):
            warn(
                "These are rows that the fit has seen, so the figures flatter it. Give new rows, "
                "or none: evaluate() then judges each fitted row by a model that did not see it."
            )
        positions = batch.start + np.flatnonzero(cases.complete)
        parts.append(_judged(fitted, cases, source.forecast(cases), y, positions, question))
    outcomes = Outcomes.joined(parts)
    return Evaluation(frame, outcomes, _clusters_in(frame, fitted.call.cluster, outcomes.positions))


def _has_responses(fitted: Fitted, batch: Batch) -> bool:
    y = fitted.design.response(batch.frame)
    return not np.isnan(y[batch.cases.complete]).all()


def _clusters_in(frame: pd.DataFrame, column: Any, positions: Ints) -> Ints | None:
    if column is None or column not in frame.columns:
        return None
    codes = read_labels(frame, column).codes[positions].astype(np.intp)
    # A row without a cluster is one of its own.
    return np.where(codes < 0, codes.max() + 1 + np.arange(len(codes)), codes)


def _judged(
    fitted: Fitted, cases: Cases, forecast: Forecast, y: Floats, positions: Ints, question: Question
) -> Outcomes:
    units = question.units
    kind = units.kind(question.interval)
    bounds = reported_bounds(fitted, forecast, cases, question.alpha, kind)
    covered = bounds.covers(y)
    bounds = units.bounds(bounds)
    y = units.measured(y)

    crps = np.full(len(y), np.nan)
    if forecast.rule.has_distribution:
        crps = units.crps(forecast, y)
        if lacking := int(np.sum(np.broadcast_to(forecast.atoms.total, len(y)) == 0)):
            warn(
                f"The mean CRPS leaves out {lacking:,} of {len(y):,} rows, which have no "
                "distribution, as their group has no other calibration row."
            )
    error = y - units.measured(forecast.atoms.centre)
    return Outcomes(
        positions=positions,
        covered=covered,
        width=bounds.widths,
        interval_score=interval_scores(bounds, y, question.alpha),
        crps=crps,
        error=np.full(len(y), np.nan) if fitted.family.fit_is_label else error,
    )


def interval_scores(bounds: Bounds, y: Floats, alpha: Fraction) -> Floats:
    """Width plus a penalty for a miss. Labels without an order all lie 1 apart."""
    if isinstance(bounds, LabelSets):
        return bounds.widths - 1 + 2 / float(alpha) * ~bounds.covers(y)
    return coverage.interval_scores(bounds.lower, bounds.upper, y, float(alpha))


class Averages:
    """Means within groups of rows. Where rows come in clusters, each cluster counts once."""

    def __init__(self, rows: int, clusters: Ints | None, groups: Grouping | None = None) -> None:
        groups = groups or Grouping(np.zeros(rows, dtype=np.intp), pd.Index(["all"]))
        present = np.bincount(groups.codes, minlength=len(groups.names)) > 0
        self.names = groups.names[present]
        self._codes = (np.cumsum(present) - 1)[groups.codes]
        self.rows = np.bincount(self._codes)
        self.has_clusters = clusters is not None
        self._weights = np.ones(rows)
        if clusters is not None:
            cells = pd.factorize(clusters.astype(np.int64) * len(self.names) + self._codes)[0]
            self._weights /= np.bincount(cells)[cells]
        # The rows, or else the clusters.
        self.independent = np.bincount(self._codes, self._weights).round()

    def of(self, values: Floats) -> Floats:
        """The mean in each group of the values that are not NaN."""
        known = ~np.isnan(values)
        totals = np.bincount(self._codes, np.where(known, values, 0.0) * self._weights)
        with np.errstate(invalid="ignore"):
            return totals / np.bincount(self._codes, known * self._weights)

    def coverage_table(self, covered: Mask, **others: Floats) -> pd.DataFrame:
        """The counts, the coverage with its limits, and the means of other values."""
        columns = {"n": self.rows}
        if self.has_clusters:
            columns["clusters"] = self.independent.astype(np.intp)
        share = self.of(covered)
        lower, upper = coverage.exact_limits((share * self.independent).round(9), self.independent)
        columns["coverage"] = share
        columns["coverage_lower"] = np.minimum(lower, share)
        columns["coverage_upper"] = np.maximum(upper, share)
        columns |= {name: self.of(values) for name, values in others.items()}
        return pd.DataFrame(columns, self.names)


def tabulate(
    outcomes: Outcomes, clusters: Ints | None, groups: Grouping | None = None
) -> pd.DataFrame:
    """The table of `evaluate`."""
    return Averages(len(outcomes.covered), clusters, groups).coverage_table(
        outcomes.covered,
        width=outcomes.width,
        interval_score=outcomes.interval_score,
        crps=outcomes.crps,
    )


def mean_with_error(values: Floats, clusters: Ints | None) -> tuple[float, float]:
    """The mean over rows or over clusters, and its standard error."""
    if clusters is not None:
        codes = pd.factorize(clusters)[0]
        values = np.bincount(codes, values) / np.bincount(codes)
    if len(values) < 2:
        return float(values[0]) if len(values) else np.nan, np.nan
    with np.errstate(invalid="ignore"):
        return float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values)))
