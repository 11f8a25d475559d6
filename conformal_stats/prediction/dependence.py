"""The test of whether scores depend on a variable, which the audit and homeostasis share.

Misses are too rare to test: 200 rows have 10 at 95%. So the test is of the scores.

1. The scores become normal scores z, by their ranks. z shows a centre that moves, and z² a spread.
2. A number enters by its rank share u on (−1, 1), and by u². A factor enters by its levels.
3. The score test of 1 on 2 is χ². Holm's method adjusts it over the variables.

References
----------
Brown and Forsythe (1974), "Robust tests for the equality of variances", Journal of the American
Statistical Association 69.
Holm (1979), "A simple sequentially rejective multiple test procedure", Scandinavian Journal of
Statistics 6.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.core.rows import Rows
from conformal_stats.data.columns import TimeKind, read_array, to_levels
from conformal_stats.data.frames import column_values
from conformal_stats.data.levels import Levels
from conformal_stats.display.summary import number
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.reading.reader import Reader

# --------------------------------------------------------------------------------------------------
# Variables as the test sees them: numbers by their ranks, and factors by their levels.

# Levels with fewer rows are pooled, and so are all but the commonest.
FEWEST_IN_LEVEL = 10
_MOST_LEVELS = 100
# Numbers that the fit reads as labels count as labels here too, up to this many.
_MOST_CODES = 100
FEWEST_IN_PART = 20
MISSING = "(missing)"

# A table, and the positions of the rows that count.
TableRows = tuple[pd.DataFrame, Ints]


def rank_shares(values: Floats) -> Floats:
    """Each value's mid-rank, as a share between 0 and 1."""
    count = len(values)
    order = values.argsort()
    ordered = values[order]
    is_tied = ordered[1:] == ordered[:-1]
    ranks = np.arange(0.5, count)
    if is_tied.any():
        edges = np.flatnonzero(np.concatenate([[True], ~is_tied, [True]]))
        ranks = np.repeat((edges[:-1] + edges[1:]) / 2, np.diff(edges))
    shares = np.empty(count)
    shares[order] = ranks / count
    return shares


@dataclass(frozen=True, eq=False)
class Number:
    """A numeric variable, with NaN where it is missing. Times are in days."""

    name: Any
    values: Floats
    time_kind: TimeKind | None = None

    @classmethod
    def rounded(cls, name: str, values: Floats) -> "Number":
        """For computed values, of which rounding error must not part equal ones."""
        bulk = np.abs(values[thinned(len(values), 100)])
        step = 2.0 ** (np.frexp(np.median(bulk) if len(bulk) else 0.0)[1] - 33)
        return cls(name, np.round(values / step) * step)

    def take(self, picks: Ints) -> "Number":
        return replace(self, values=self.values[picks])

    @cached_property
    def is_missing(self) -> Mask:
        return np.isnan(self.values)

    @cached_property
    def features(self) -> Floats:
        """A line each for u and u², and one that marks any missing values."""
        is_missing = self.is_missing
        if not is_missing.any():
            u = 2 * rank_shares(self.values) - 1
            return np.array([u, u * u])
        u = np.zeros(len(is_missing))
        u[~is_missing] = 2 * rank_shares(self.values[~is_missing]) - 1
        return np.array([u, u * u, is_missing * (is_missing.sum() >= FEWEST_IN_LEVEL)])

    def sums(self, terms: Floats) -> Floats:
        """Σ term · feature, for each line of `terms` and each feature."""
        return terms @ self.features.T

    def sums_by(self, clusters: Ints, terms: Floats) -> Floats:
        """The same for one line of terms, within each cluster."""
        return np.transpose([np.bincount(clusters, terms * line) for line in self.features])

    def products(self, weights: Floats) -> Floats:
        """Σ weight · feature · featureᵀ."""
        return self.sums(self.features * weights)

    def parts(self, most: int = 5) -> Ints:
        """Number each row's fifth, or its part of fewer if rows are few. Missing ones come last."""
        count = min(max(len(self.values) // FEWEST_IN_PART, 1), most)
        parts = ((self.features[0] + 1) * (count / 2)).astype(np.intp)
        parts[self.is_missing] = count
        return parts

    def describe(self, is_in_part: Mask) -> str:
        values = self.values.compress(is_in_part)
        ends = np.array([values.min(), values.max()])
        if np.isnan(ends[0]):
            return MISSING
        shown = ends if self.time_kind is None else self.time_kind.show(ends)
        least, most = map(number, shown) if isinstance(shown, np.ndarray) else shown.astype(str)
        return str(least) if least == most else f"{least} to {most}"


@dataclass(frozen=True, eq=False)
class Factor:
    """A variable of `labels`, the last of which is for missing values. Features mark the levels."""

    name: Any
    codes: Ints
    labels: Sequence[Any]

    def take(self, picks: Ints) -> "Factor":
        return replace(self, codes=self.codes[picks])

    @property
    def is_missing(self) -> Mask:
        return self.codes == len(self.labels) - 1

    @cached_property
    def counts(self) -> Ints:
        return np.bincount(self.codes, minlength=len(self.labels))

    @cached_property
    def common(self) -> Ints:
        """The levels that are not pooled."""
        commonest = np.argsort(-self.counts, kind="stable")[:_MOST_LEVELS]
        return np.sort(commonest[self.counts[commonest] >= FEWEST_IN_LEVEL])

    def _pooled(self, place_of_pool: int) -> Ints:
        places = np.full(len(self.labels), place_of_pool)
        places[self.common] = np.arange(len(self.common))
        return places[self.codes]

    @cached_property
    def _cells(self) -> Ints:
        """The feature that marks each row. A pool too small to test joins the commonest level."""
        counts = self.counts[self.common]
        is_small = len(counts) > 0 and len(self.codes) - counts.sum() < FEWEST_IN_LEVEL
        return self._pooled(int(counts.argmax()) if is_small else len(counts))

    def sums(self, terms: Floats) -> Floats:
        return np.array([np.bincount(self._cells, line) for line in terms])

    def sums_by(self, clusters: Ints, terms: Floats) -> Floats:
        width = self._cells.max() + 1
        cells = clusters * width + self._cells
        return np.bincount(cells, terms, (clusters.max() + 1) * width).reshape(-1, width)

    def products(self, weights: Floats) -> Floats:
        return np.diag(np.bincount(self._cells, weights))

    def parts(self) -> Ints:
        return self._pooled(len(self.common))

    def describe(self, is_in_part: Mask) -> str:
        code = self.codes[is_in_part.argmax()]
        return str(self.labels[code]) if code in self.common else "(a rare level)"


Variable = Number | Factor


def read_variable(reader: Reader, name: Any, *samples: TableRows) -> Variable:
    """Read one column of some tables, with their rows stacked."""
    arrays = [column_values(frame, name)[rows] for frame, rows in samples]
    readings = [read_array(array, name) for array in arrays]
    if not any(isinstance(reading.values, Levels) for reading in readings):
        values = np.concatenate([reading.values for reading in readings])
        is_code = name not in reader.numeric_predictors and name in reader.predictors
        if not is_code or len(pd.unique(readings[0].values)) > _MOST_CODES:
            return Number(name, values, readings[0].time_kind)
    factors = [to_levels(array, name) for array in arrays]
    labels = list(dict.fromkeys(label for factor in factors for label in factor.labels))
    codes = np.concatenate([factor.positions_in(labels, unseen=-1) for factor in factors])
    return Factor(name, np.where(codes < 0, len(labels), codes), [*labels, MISSING])


def fitted_variable(fitted: FittedCall, *samples: Rows) -> Variable:
    """The full fit's value at some rows, without random effects, which hold a row's own error."""
    fits = []
    for rows in samples:
        if "levels" in rows.roles:
            rows = rows.with_roles(levels=np.full_like(rows.roles["levels"], -1))
        fits.append(fitted.calibration.model.locate(rows).fit)
    values = np.concatenate(fits)
    if fitted.family.fit_is_label:
        return Factor("fitted label", values.astype(np.intp), [*fitted.design.labels, MISSING])
    return Number.rounded("fitted value", values)


def fit_shows_errors(fitted: FittedCall) -> bool:
    """Whether a fitted row's value gives its error away, in the full fit as in the held-out one."""
    return fitted.call.learner is not None or fitted.call.penalty is not None


# --------------------------------------------------------------------------------------------------
# The test of whether scores depend on a variable.


class ChiSquared(NamedTuple):
    """A statistic, with its degrees of freedom."""

    statistic: float
    df: int

    @classmethod
    def of(cls, vector: Floats, covariance: Floats, scale: Floats | float) -> "ChiSquared":
        """Test that a vector's mean is 0, ignoring directions that are tiny beside `scale`."""
        variances, directions = np.linalg.eigh(covariance / np.outer(scale, scale))
        kept = variances > 1e-9
        components = (vector / scale) @ directions[:, kept]
        return cls(float(components**2 @ (1 / variances[kept])), len(components))

    @property
    def pvalue(self) -> float:
        from scipy.special import chdtrc

        return float(chdtrc(self.df, self.statistic)) if self.df else 1.0


class Dependence(NamedTuple):
    """The evidence that the `centre` and the `spread` of the scores move along a variable."""

    centre: ChiSquared
    spread: ChiSquared

    @property
    def both(self) -> ChiSquared:
        centre, spread = self
        return ChiSquared(centre.statistic + spread.statistic, centre.df + spread.df)


def holm(tests: list[Dependence]) -> Floats:
    """The tests' p-values, adjusted so that they hold all at once."""
    pvalues = np.array([test.both.pvalue for test in tests])
    order = np.argsort(pvalues, kind="stable")
    adjusted = np.empty(len(pvalues))
    adjusted[order] = np.maximum.accumulate(pvalues[order] * np.arange(len(pvalues), 0, -1))
    return np.minimum(adjusted, 1.0)


@dataclass(frozen=True, eq=False)
class ScoreTest:
    """Tests some rows' `scores` along any variable. They are compared within any `groups`.

    `inflation` multiplies the variance of a trend in a number's u, or in a factor's levels.
    """

    scores: Floats
    clusters: Ints | None = None
    weights: Floats | None = None
    groups: Ints | None = None
    inflation: float = 1.0

    def along(self, variable: Variable, of_centre: Floats | float = 1.0) -> Dependence:
        """`of_centre` is a further inflation, for the centre's trend in each feature."""
        return Dependence(*self._tests(variable, self._normal_terms, [of_centre, 1.0]))

    def size_along(self, variable: Variable) -> ChiSquared:
        """Test the spread alone, by the distances from the median, as Brown and Forsythe do.

        Where errors are skewed, z² answers to a small change of centre too, and these do not.
        """
        return self._tests(variable, self._size_terms, [1.0])[0]

    @cached_property
    def _weights(self) -> Floats:
        return (
            np.ones(len(self.scores))
            if self.weights is None
            else self.weights / self.weights.mean()
        )

    @cached_property
    def _normal_terms(self) -> Floats:
        from scipy.special import ndtri

        if self.groups is None:
            z = ndtri(rank_shares(self.scores))
        else:
            by_group = pd.Series(self.scores).groupby(self.groups)
            z = ndtri(((by_group.rank() - 0.5) / by_group.transform("size")).to_numpy())
        weights = self._weights
        centre = _standardised(z, weights)
        # Ties and weights can correlate z² with z.
        spread = _standardised(z * z - centre * np.mean(weights * centre * z * z), weights)
        return np.array([centre, spread, np.ones(len(z)), weights]) * weights

    @cached_property
    def _size_terms(self) -> Floats:
        if self.groups is None:
            sizes = np.abs(self.scores - np.median(self.scores))
        else:
            scores = pd.Series(self.scores)
            distances = (scores - scores.groupby(self.groups).transform("median")).abs()
            sizes = (
                (distances / distances.groupby(self.groups).transform("mean")).fillna(1).to_numpy()
            )
        # No outlier should decide.
        sizes = np.minimum(sizes, np.quantile(sizes, 0.99, method="lower"))
        weights = self._weights
        return np.array([_standardised(sizes, weights), np.ones(len(sizes)), weights]) * weights

    def _tests(
        self, variable: Variable, terms: Floats, inflations: list[Floats | float]
    ) -> list[ChiSquared]:
        """`terms` has a line for each weighted target, then the weights, and then their squares."""
        *trends, totals, of_squares = variable.sums(terms)
        means = totals / len(self.scores)
        if self.clusters is None:
            cross = np.outer(of_squares - means * terms[-1].sum() / 2, means)
            covariances = [variable.products(terms[-1]) - cross - cross.T] * len(trends)
        else:
            covariances = [self._sandwich(variable, line, means) for line in terms[:-2]]
        scale = np.sqrt(len(self.scores))
        is_straight = (np.arange(len(means)) == 0) | isinstance(variable, Factor)
        shared = np.where(is_straight, self.inflation, 1.0)
        return [
            ChiSquared.of(trend / np.sqrt(shared * inflation), covariance, scale)
            for trend, covariance, inflation in zip(trends, covariances, inflations, strict=True)
        ]

    @cached_property
    def _cluster_codes(self) -> Ints:
        return pd.factorize(self.clusters)[0]

    def _sandwich(self, variable: Variable, terms: Floats, means: Floats) -> Floats:
        """The covariance of Σ term · (feature − mean), from its part in each cluster."""
        parts = variable.sums_by(self._cluster_codes, terms)
        parts -= np.outer(np.bincount(self._cluster_codes, terms), means)
        return parts.T @ parts


def _standardised(values: Floats, weights: Floats) -> Floats:
    centred = values - weights @ values / len(values)
    variance = weights @ (centred * centred) / len(values)
    return centred / np.sqrt(variance) if variance > 1e-12 else np.zeros(len(values))
