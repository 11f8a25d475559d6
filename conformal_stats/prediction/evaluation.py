"""How intervals did on rows with known responses: row by row, and on average."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.distribution import Bounds, Distribution
from conformal_stats.core.maps import PerRow
from conformal_stats.core.ranks import INTERVALS
from conformal_stats.core.scores.labels import LabelSets
from conformal_stats.data.columns import read_labels
from conformal_stats.errors import ConformalError, warn
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.source import Batch, Source, batches, frame_of, is_held_out
from conformal_stats.prediction.intervals import IntervalBuilder
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import Cases, repeats

# --------------------------------------------------------------------------------------------------
# How well intervals did on rows with known responses.


def exact_limits(covered: Floats, n: Floats, confidence: float = 0.95) -> tuple[Floats, Floats]:
    """Clopper–Pearson limits for a proportion."""
    from scipy.special import betaincinv

    tail = (1 - confidence) / 2
    lower = np.where(covered > 0, betaincinv(np.maximum(covered, 1), n - covered + 1, tail), 0.0)
    upper = np.where(covered < n, betaincinv(covered + 1, np.maximum(n - covered, 1), 1 - tail), 1)
    return lower, upper


def interval_widths(lower: Floats, upper: Floats, discrete: bool) -> Floats:
    """The lengths of intervals, or the sizes of discrete sets."""
    return upper - lower + discrete


def interval_scores(lower: Floats, upper: Floats, y: Floats, alpha: float) -> Floats:
    return upper - lower + 2 / alpha * (np.maximum(lower - y, 0) + np.maximum(y - upper, 0))


def plainly_short(covered: Floats, n: Floats, level: float) -> Mask:
    """Mark the groups whose coverage misses the level by more than chance, and by enough."""
    upper = exact_limits(covered, n, 1 - 0.02 / len(n))[1]
    return (upper < level) & (covered / n < level - (1 - level) / 3)


# --------------------------------------------------------------------------------------------------
# Means over rows that may come in groups and clusters, and may have weights.

_ALL = pd.Index(["all"])


class GroupCodes(NamedTuple):
    """A code for each row, and the names that the codes stand for."""

    codes: Ints
    names: pd.Index


class GroupMeans:
    """Means within groups of rows. Without `weights`, each cluster or else row counts once."""

    def __init__(
        self,
        rows: int,
        clusters: Ints | None,
        groups: GroupCodes | None = None,
        weights: Floats | None = None,
    ) -> None:
        self.names = _ALL
        self.rows = np.array([rows])
        self._codes = None
        if groups is not None:
            counts = np.bincount(groups.codes, minlength=len(groups.names))
            self.names = groups.names[counts > 0]
            self.rows = counts[counts > 0]
            self._codes = (np.cumsum(counts > 0) - 1)[groups.codes]
        self._weights = weights
        self.clusters = None
        # The total weight of each row's cluster within its group, or else the row's own.
        totals = weights
        if clusters is not None:
            cells = clusters.astype(np.int64) * len(self.names)
            cells = pd.factorize(cells if self._codes is None else cells + self._codes)[0]
            shares = 1 / np.bincount(cells)[cells]
            self.clusters = self._sums(shares).round().astype(np.intp)
            self._weights = shares if weights is None else weights
            totals = np.bincount(cells, self._weights)[cells]
        self._total = self.rows if self._weights is None else self._sums(self._weights)
        # As many equal and independent rows would give a mean as precise (Kish 1965).
        self.effective = self.rows
        if totals is not None:
            self.effective = (self._total**2 / (self._weighted_sums(totals) + 1e-300)).round(9)

    def _sums(self, values: Floats) -> Floats:
        if self._codes is None:
            return values.sum(keepdims=True)
        return np.bincount(self._codes, values)

    def _weighted_sums(self, values: Floats) -> Floats:
        return self._sums(values if self._weights is None else values * self._weights)

    def of(self, values: Floats) -> Floats:
        """The mean in each group of the values that are not NaN."""
        with np.errstate(invalid="ignore"):
            means = self._weighted_sums(values) / self._total
            if not np.isnan(means).any():
                return means
            known = ~np.isnan(values)
            return self._weighted_sums(np.where(known, values, 0.0)) / self._weighted_sums(known)

    def columns(self, covered: Mask, **others: Floats) -> dict[str, Floats]:
        """The counts, the coverage with its limits, and the means of other values."""
        columns = {"n": self.rows}
        if self.clusters is not None:
            columns["clusters"] = self.clusters
        # Weights that add up to a whole number do so only to rounding.
        hits = (self.of(covered) * self.effective).round(9)
        with np.errstate(invalid="ignore"):
            columns["coverage"] = hits / self.effective
        limits = exact_limits(hits, self.effective)
        columns["coverage_lower"], columns["coverage_upper"] = limits
        return columns | {name: self.of(values) for name, values in others.items()}

    def table(self, columns: dict[str, Floats]) -> pd.DataFrame:
        # A view, so that naming one table's index leaves the next one's alone.
        return pd.DataFrame(columns, self.names.view())


def mean_with_error(
    values: Floats, clusters: Ints | None, weights: Floats | None = None
) -> tuple[float, float]:
    """The mean as `GroupMeans` takes it, and its standard error."""
    units = np.arange(len(values)) if clusters is None else pd.factorize(clusters)[0]
    sizes = np.bincount(units)
    if len(sizes) == 0:
        return np.nan, np.nan
    shares = 1 / sizes[units] if weights is None else weights
    shares = shares / shares.sum()
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = shares @ values
        deviations = np.bincount(units, shares * (values - mean))
        variance = deviations @ deviations * np.divide(len(sizes), len(sizes) - 1)
    return float(mean), float(np.sqrt(variance)) if len(sizes) > 1 else np.nan


# --------------------------------------------------------------------------------------------------
# How intervals did on rows with known responses: row by row, and on average.


@dataclass(frozen=True, eq=False)
class Outcomes(PerRow):
    """How each of some rows fared. `positions` say where they are in their table."""

    positions: Ints
    covered: Mask
    width: Floats
    interval_score: Floats
    # NaN where there is no distribution.
    crps: Floats
    # The response less the fit.
    error: Floats
    # NaN where the row has none.
    weight: Floats

    @property
    def weights(self) -> Floats | None:
        # A batch may have needed no weights, where another did.
        return None if np.isnan(self.weight).all() else np.nan_to_num(self.weight, nan=1.0)


class Question(NamedTuple):
    """What intervals are to be judged, and in what units."""

    alpha: Fraction
    units: Units
    interval: str | None = None
    unseen: str = "error"
    # Censored times are judged no further than this.
    follow_up: float = np.inf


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
        groups = GroupCodes(codes[known], labels.categories.rename(by))
        return tabulate(self.outcomes[known], clusters, groups)


def evaluate(source: Source, newdata: Any, question: Question) -> Evaluation:
    """Judge intervals on new rows, or else on the held-out calibration rows."""
    fitted = source.fitted
    judge = _Judge(fitted, question)
    if is_held_out(source, newdata):
        distribution = fitted.distribution(None)
        outcomes = judge.outcomes(
            fitted.scored, distribution, fitted.scored_y, fitted.scored_positions
        )
        judge.warn()
        return Evaluation(fitted.frame, outcomes, fitted.scored.rows.clusters)

    frame = fitted.written_out(frame_of(source, newdata))
    parts: list[Outcomes] = []
    for batch in batches(source, frame, question.unseen):
        is_last = batch.start + len(batch.frame) == len(frame)
        # It is an error only if no batch at all has a response.
        if (parts or not is_last) and not _has_responses(fitted, batch):
            continue
        cases, y = fitted.reader.read_labelled(batch.frame, batch.cases, new_labels=True)
        if repeats(cases, y, fitted.cases, fitted.y):
            warn(
                "These are rows that the fit has seen, so the figures flatter it. Give new rows, "
                "or none: evaluate() then judges each fitted row by a model that did not see it, "
                "as predict() and distribution() do."
            )
        positions = batch.start + np.flatnonzero(cases.complete)
        parts.append(judge.outcomes(cases, source.distribution(cases), y, positions))
    judge.warn()
    outcomes = parts[0] if len(parts) == 1 else Outcomes.joined(parts, (), np.concatenate)
    if fitted.call.sampling is not None and fitted.call.sampling in frame.columns:
        outcomes = outcomes[~np.isnan(outcomes.weight)]
    return Evaluation(frame, outcomes, clusters_in(frame, fitted.call.cluster, outcomes.positions))


def _has_responses(fitted: FittedCall, batch: Batch) -> bool:
    y = fitted.design.response(batch.frame, new_labels=True)
    return not np.isnan(y[batch.cases.complete]).all()


def clusters_in(frame: pd.DataFrame, column: Any, positions: Ints) -> Ints | None:
    if column is None or column not in frame.columns:
        return None
    codes = read_labels(frame, column).codes[positions].astype(np.intp)
    # A row without a cluster is one of its own.
    return np.where(codes < 0, codes.max() + 1 + np.arange(len(codes)), codes)


class _Judge:
    """Finds the outcomes of some batches of rows, and then warns of them all."""

    def __init__(self, fitted: FittedCall, question: Question) -> None:
        self.fitted = fitted
        self.question = question
        kind = question.units.kind(question.interval)
        self._intervals = IntervalBuilder(fitted, question.alpha, kind)
        self._rows = 0
        self._rows_without_atoms = 0

    def outcomes(
        self, cases: Cases, distribution: Distribution, y: Floats, positions: Ints
    ) -> Outcomes:
        units = self.question.units
        follow_up = min(distribution.follow_up, self.question.follow_up)
        observed = replace(distribution, follow_up=follow_up).observed(cases.rows, y)
        bounds = observed.judged(self._intervals.report(distribution, cases))
        covered = bounds.covers(observed.y)
        bounds = units.bounds(bounds)
        y = units.measured(observed.y)
        self._rows += len(y)
        # A single bound has all of α in its tail.
        sides = INTERVALS[self.question.interval or distribution.usual_kind].sides
        scores = scores_of_bounds(bounds, y, self.question.alpha * 2 / len(sides))
        if units.labels is not None and (is_new_label := y < 0).any():
            # It has no place among the others, so it is 1 away from any set.
            scores[is_new_label] = bounds.widths[is_new_label] - 1 + 2 / float(self.question.alpha)
            y = np.where(is_new_label, np.nan, y) if self.fitted.family.is_ordered else y

        unknown = np.broadcast_to(np.nan, len(y))
        crps = unknown
        if distribution.rule.has_distribution:
            is_whole = observed.ceiling == np.inf
            crps = (
                units.crps(distribution, y) if is_whole else distribution.crps(y, observed.capped)
            )
            totals = np.broadcast_to(distribution.atoms.total, len(y))
            self._rows_without_atoms += int(np.count_nonzero(totals == 0))
        error = y - units.measured(observed.capped(distribution.fit))
        return Outcomes(
            positions=positions,
            covered=covered,
            width=bounds.widths,
            interval_score=scores,
            crps=crps,
            error=unknown if self.fitted.family.fit_is_label else error,
            weight=unknown if observed.weights is None else observed.weights,
        )

    def warn(self) -> None:
        self._intervals.warn()
        if self._rows_without_atoms:
            warn(
                f"The mean CRPS leaves out {self._rows_without_atoms:,} of {self._rows:,} rows, "
                "which have no distribution, as their group has no other calibration row."
            )


def scores_of_bounds(bounds: Bounds, y: Floats, alpha: Fraction) -> Floats:
    """Width plus a penalty for a miss. Labels without an order all lie 1 apart."""
    if isinstance(bounds, LabelSets):
        return bounds.widths - 1 + 2 / float(alpha) * ~bounds.covers(y)
    return interval_scores(bounds.lower, bounds.upper, y, float(alpha))


def averaged(outcomes: Outcomes, averages: GroupMeans) -> dict[str, Floats]:
    """The columns of `evaluate`."""
    return averages.columns(
        outcomes.covered,
        width=outcomes.width,
        interval_score=outcomes.interval_score,
        crps=outcomes.crps,
    )


def tabulate(
    outcomes: Outcomes, clusters: Ints | None, groups: GroupCodes | None = None
) -> pd.DataFrame:
    """The table of `evaluate`."""
    averages = GroupMeans(len(outcomes.covered), clusters, groups, outcomes.weights)
    return averages.table(averaged(outcomes, averages))
