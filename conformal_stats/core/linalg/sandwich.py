"""Cluster-robust covariance with a correction for few clusters: CR2, and its degrees of freedom.

All is in coordinates where the information matrix is I, and H is one cluster's part of it.

References
----------
Binder (1983), "On the variances of asymptotically normal estimators from complex surveys",
International Statistical Review 51.
Bell and McCaffrey (2002), "Bias reduction in standard errors for linear regression with
multi-stage samples", Survey Methodology 28.
Pustejovsky and Tipton (2018), "Small-sample methods for cluster-robust variance estimation and
hypothesis testing in fixed effects models", Journal of Business and Economic Statistics 36.
"""

import numpy as np

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.core.linalg.leverage import NEAR_ONE, Groups

# The degrees of freedom hardly depend on how many contrasts are tested, so a few stand for many.
_MOST_CONTRASTS = 12


class ClusterSandwich:
    """From each row's `gradients`, and the `roots` of its information: rows by lines by columns."""

    def __init__(self, gradients: Floats, roots: Floats, clusters: Ints) -> None:
        groups = Groups(clusters, len(clusters))
        _, lines, width = roots.shape
        # Some clusters of equal size, with the eigenvalues and the eigenvectors of each one's H.
        self._batches = []
        sums = []
        for _, rows in groups.batches(np.arange(len(groups)), lines * width):
            stacked = roots[rows].reshape(len(rows), -1, width)
            _, singular_values, vectors = np.linalg.svd(stacked, full_matrices=False)
            leverages = singular_values**2
            self._batches.append((leverages, vectors))
            total = gradients[rows].sum(axis=1)[..., None]
            sums.append(total + _times(vectors, _inflation(leverages) - 1, total))
        # The covariance is `root @ root.T`.
        self.root = np.transpose(np.linalg.qr(np.concatenate(sums)[..., 0], mode="r"))

    def degrees(self, contrasts: Floats) -> float:
        """Those of the Wishart law whose variance is that of some orthonormal contrasts' estimate.

        For one contrast they are Satterthwaite's.
        """
        contrasts = contrasts[:, thinned(contrasts.shape[1], _MOST_CONTRASTS)]
        count = contrasts.shape[1]
        own = []
        shared = []
        for leverages, vectors in self._batches:
            inflation = _inflation(leverages)
            own.append(contrasts.T @ _times(vectors, leverages * inflation**2, contrasts))
            shared.append(_times(vectors, leverages * inflation, contrasts))
        # Cluster g's term of the estimate has the covariance own[g] − shared[g]ᵀ shared[g], and
        # with that of cluster h it has −shared[g]ᵀ shared[h].
        pulls = np.concatenate(shared)
        alone = pulls.swapaxes(1, 2) @ pulls
        variance = _wishart_variance(np.concatenate(own) - alone) - _wishart_variance(alone)
        for first in range(count):
            across = np.tensordot(pulls[..., first], pulls, (0, 0))
            variance += np.sum(across**2) + np.sum(across * across.swapaxes(0, 1))
        expected = np.trace(np.concatenate(own).sum(axis=0) - alone.sum(axis=0)) / count
        return float(count * (count + 1) * expected**2 / variance) if variance > 0 else np.nan


def survey_root(gradients: Floats, units: Ints) -> Floats:
    """A root of the covariance for `units` that were sampled with replacement (Binder 1983)."""
    totals = np.column_stack([np.bincount(units, column) for column in gradients.T])
    totals -= totals.mean(axis=0)
    return np.transpose(np.linalg.qr(totals, mode="r")) * np.sqrt(len(totals) / (len(totals) - 1))


def _inflation(leverages: Floats) -> Floats:
    """The eigenvalues of (I − H)^(−½). It has 0 where a cluster alone holds the information."""
    return np.where(leverages < 1 - NEAR_ONE, np.maximum(1 - leverages, NEAR_ONE) ** -0.5, 0.0)


def _times(vectors: Floats, values: Floats, columns: Floats) -> Floats:
    """Multiply some columns by each matrix that has these eigenvectors and eigenvalues."""
    return vectors.swapaxes(1, 2) @ (values[..., None] * (vectors @ columns))


def _wishart_variance(covariances: Floats) -> float:
    """The total variance of the entries of Σ v vᵀ, for independent normal vectors v."""
    traces = np.trace(covariances, axis1=1, axis2=2)
    return float(np.sum(covariances**2) + traces @ traces)
