"""How much each row counts among the scores: 1, its share of a cluster, or its survey weight.

References
----------
Lee, Barber and Willett (2023), "Distribution-free inference with hierarchical data", arXiv
2306.06342.
Wieczorek (2023), "Design-based conformal prediction", Survey Methodology 49.
"""

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.rows import Rows


class Masses:
    """Those of the `scored` rows, which are None if all are 1, and those of new rows."""

    of_calibration_rows: Floats | None = None

    def __init__(self, rows: Rows, scored: Ints) -> None:
        clusters = None if rows.clusters is None else rows.clusters[scored]
        if "sampling" in rows.roles:
            weights = self.of_calibration_rows = rows.roles["sampling"][scored]
            units = np.arange(len(scored)) if clusters is None else clusters
            # A new row stands for its whole cluster, which is taken to be of the typical size.
            self._size = float(np.average(np.bincount(units)[units], weights=weights))
            self._largest = float(np.bincount(units, weights).max())
        elif clusters is not None:
            groups = None if rows.groups is None else rows.groups[scored]
            self.of_calibration_rows = cluster_masses(clusters, groups)

    def of_new_rows(self, new: Rows) -> float | Floats:
        """A row without a survey weight gets the largest."""
        if "sampling" not in new.roles:
            return 1.0
        return np.nan_to_num(new.roles["sampling"] * self._size, nan=self._largest)


def cluster_masses(clusters: Ints, groups: Ints | None) -> Floats:
    """One over the number of rows in each row's cluster, or in its part of the row's group."""
    if groups is not None:
        clusters = clusters.astype(np.int64) * (groups.max() + 1) + groups
    _, codes, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    return 1 / sizes[codes]
