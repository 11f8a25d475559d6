"""Whether some rows are others again, which would make a fit look better than it is."""

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.data.values import positions_in
from conformal_stats.model.cases import Cases

_ROWS_COMPARED = 1000


def repeats(new: Cases, y: Floats, old: Cases, old_y: Floats) -> bool:
    """Match the rows by label where labels can tell, and also in order."""
    guesses = [np.arange(len(y))] if len(y) == len(old_y) else []
    for positions in [*guesses, positions_in(old.labels, new.labels)]:
        shared = np.flatnonzero(positions >= 0)
        if len(shared) == 0 or not np.array_equal(y[shared], old_y[positions[shared]]):
            continue
        sample = shared[:_ROWS_COMPARED]
        x = new.rows.x[sample]
        # A few whole numbers can agree by chance, and so can a run of one value.
        many = len(shared) >= 20 or (len(shared) == len(old_y) and np.ptp(x, axis=0).any())
        telling = (many and np.ptp(y[shared]) > 0) or (y[sample] % 1).any()
        if telling and np.allclose(x, old.rows.x[positions[sample]]):
            return True
    return False
