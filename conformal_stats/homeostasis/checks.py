"""The outcome of a statistical test, and the arithmetic that several tests share."""

from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.screening import SIZE

# Under this many independent rows, the tests cannot be trusted.
FEWEST_ROWS = 20


class Check(NamedTuple):
    """A test's outcome, which is NaN if it could not be run."""

    statistic: float = np.nan
    pvalue: float = np.nan

    @property
    def was_run(self) -> bool:
        return not np.isnan(self.pvalue)

    @property
    def passed(self) -> bool:
        return bool(self.pvalue > SIZE)

    @property
    def failed(self) -> bool:
        return bool(self.pvalue <= SIZE)


def chi_squared(vector: Floats, covariance: Floats, scale: Floats | None = None) -> Check:
    """Test that a vector's mean is 0, ignoring directions that are tiny beside `scale`."""
    from scipy.special import chdtrc

    if scale is None:
        scale = np.sqrt(covariance.diagonal()) + 1e-300
    variances, directions = np.linalg.eigh(covariance / scale / scale[:, None])
    kept = variances > 1e-9
    components = (vector / scale) @ directions[:, kept]
    statistic = float(np.sum(components**2 / variances[kept]))
    pvalue = float(chdtrc(kept.sum(), statistic)) if kept.any() else 1.0
    return Check(statistic, pvalue)


def independent_terms(terms: Floats, clusters: Ints | None) -> Floats:
    """The terms of a sum, added up within each cluster if there are clusters."""
    if clusters is None:
        return terms
    present = np.bincount(clusters) > 0
    totals = [np.bincount(clusters, column)[present] for column in np.atleast_2d(terms.T)]
    return np.transpose(totals)


def effective_rows(count: int, clusters: Ints | None) -> float:
    """How many independent rows these are worth, at the least: a cluster's may all be alike."""
    if clusters is None or count == 0:
        return float(count)
    sizes = np.bincount(clusters)
    return float(count**2 / (sizes @ sizes))
