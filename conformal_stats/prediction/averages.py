"""Means over rows that may come in groups and clusters, and may have weights."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core import coverage

_ALL = pd.Index(["all"])


class GroupCodes(NamedTuple):
    """A code for each row, and the names that the codes stand for."""

    codes: Ints
    names: pd.Index


class Averages:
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
        limits = coverage.exact_limits(hits, self.effective)
        columns["coverage_lower"], columns["coverage_upper"] = limits
        return columns | {name: self.of(values) for name, values in others.items()}

    def table(self, columns: dict[str, Floats]) -> pd.DataFrame:
        # A view, so that naming one table's index leaves the next one's alone.
        return pd.DataFrame(columns, self.names.view())


def mean_with_error(
    values: Floats, clusters: Ints | None, weights: Floats | None = None
) -> tuple[float, float]:
    """The mean as `Averages` takes it, and its standard error."""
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
