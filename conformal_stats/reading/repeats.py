"""Whether some rows are others again, which would make a fit look better than it is."""

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.data.values import positions_in
from conformal_stats.reading.cases import Cases

_ROWS_COMPARED = 1000
# Matches by value count as repeats if chance gives as many less often than this, and if they
# exceed what it gives by this share of the rows.
_CHANCE = 1e-4
_EXCESS = 0.05


def repeats(new: Cases, y: Floats, old: Cases, old_y: Floats) -> bool:
    """Match the new rows with the old: in order, by label, and by their values alone."""
    guesses = [positions_in(old.labels, new.labels)]
    if len(y) == len(old_y):
        guesses.append(np.arange(len(y)))
    if any(
        _match_at(positions, new.rows.predictors, y, old.rows.predictors, old_y)
        for positions in guesses
    ):
        return True
    sample = thinned(len(y), _ROWS_COMPARED)
    return _match_beyond_chance(new.rows.predictors[sample], y[sample], old.rows.predictors, old_y)


def _match_at(positions: Ints, x: Floats, y: Floats, old_x: Floats, old_y: Floats) -> bool:
    """Whether each new row equals the old one at its position, where it has one."""
    shared = np.flatnonzero(positions >= 0)
    if len(shared) == 0 or not np.array_equal(y[shared], old_y[positions[shared]]):
        return False
    sample = shared[:_ROWS_COMPARED]
    # A few whole numbers can agree by chance, and so can a run of one value.
    are_many = len(shared) >= 20 or (len(shared) == len(old_y) and np.ptp(x[sample], axis=0).any())
    is_telling = (are_many and np.ptp(y[shared]) > 0) or (y[sample] % 1).any()
    return bool(is_telling and np.allclose(x[sample], old_x[positions[sample]]))


def _match_beyond_chance(x: Floats, y: Floats, old_x: Floats, old_y: Floats) -> bool:
    """Whether too many new rows equal an old row that is the only one of its kind.

    Of fresh rows that equal at most one old row, the share that equal one is about the same as
    among the old rows themselves, each set against the others (Good and Turing's estimate).
    """
    if not pd.Series(old_y).isin(y).any():
        return False
    predictors = hash_rows(x, np.zeros(len(x), dtype=np.uint64))
    old_predictors = hash_rows(old_x, np.zeros(len(old_x), dtype=np.uint64))
    tally = pd.Series(hash_rows(old_y[:, None], old_predictors)).value_counts(sort=False)
    copies = tally.reindex(np.unique(hash_rows(y[:, None], predictors)), fill_value=0)
    matched = int((copies == 1).sum())
    compared = int((copies <= 1).sum())
    # The two rows of a pair are one piece of evidence, so pairs are set against half the singles.
    pairs = int((tally == 2).sum())
    old_compared = pairs + int((tally == 1).sum()) // 2
    if matched == 0 or matched / compared < pairs / max(old_compared, 1) + _EXCESS:
        return False
    # This import is slow, and fresh rows seldom get so far.
    from scipy.stats import hypergeom

    pvalue = hypergeom.sf(matched - 1, compared + old_compared, matched + pairs, compared)
    if pvalue >= _CHANCE:
        return False
    return not _have_fresh_responses(predictors, y, old_predictors, old_y)


def _have_fresh_responses(predictors: Ints, y: Floats, old_predictors: Ints, old_y: Floats) -> bool:
    """Whether the same units were measured again, so that responses agree by chance alone."""
    response_of = pd.Series(old_y, old_predictors)
    response_of = response_of[~response_of.index.duplicated(keep=False)]
    before = response_of.reindex(predictors).to_numpy()
    # The commonest response agrees too easily to tell.
    is_telling = ~np.isnan(before) & (y != pd.Series(old_y).mode()[0])
    return bool(is_telling.any() and np.mean(before[is_telling] == y[is_telling]) < 0.9)


def hash_rows(matrix: Floats, keys: Ints) -> Ints:
    """Mix each row's values into its key."""
    for column in matrix.T:
        # Single precision hides the rounding by which one batch differs from another.
        with np.errstate(over="ignore"):
            bits = (column + 0.0).astype(np.float32).view(np.uint32)
        keys = (keys ^ (keys >> np.uint64(29)) ^ bits) * np.uint64(0x9E3779B97F4A7C15)
    return keys
