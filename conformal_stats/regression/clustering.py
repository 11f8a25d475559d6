"""A notice for rows that come in clusters which the fit was not told of."""

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.display.numbers import percent
from conformal_stats.fitting.fitted import Fitted

_LEAST_CLUSTERS = 10
_MOST_ROWS = 20_000
_MOST_COLUMNS = 200
# The chance of a false notice, over all columns.
_SIZE = 0.001
# With less of the scores' variance between clusters than this, coverage hardly suffers.
_LEAST_SHARE = 0.05
_TREND_BINS = 50
_CLUSTERS_PER_BIN = 20


def notice_of_clusters(fitted: Fitted) -> str:
    """Name the unused column of repeated labels, if any, that best explains the scores."""
    if fitted.scored.rows.clusters is not None:
        return ""
    positions = fitted.scored_positions[:_MOST_ROWS]
    used = set(fitted.reader.columns)
    unused = [name for name in fitted.frame.columns if name not in used][:_MOST_COLUMNS]
    candidates = {}
    for name in unused:
        column = fitted.frame[name]
        if isinstance(column, pd.Series) and _may_hold_labels(column):
            candidates[name] = column.iloc[positions]
    if not candidates:
        return ""

    scores = _normal_scores(fitted.calibration.scores[:_MOST_ROWS])
    size = _SIZE / len(candidates)
    shares = {name: _explained(column, scores, size) for name, column in candidates.items()}
    name = max(shares, key=shares.__getitem__)
    if shares[name] < _LEAST_SHARE:
        return ""
    return (
        f"Rows that share a value of {name!r} have like scores: it explains "
        f"{percent(shares[name], 2)} of their variance, and the fit does not use it. If new rows "
        f"will have new values of it, coverage may fall well short: use cluster={name!r}. "
        "Otherwise, add it to the formula."
    )


def _may_hold_labels(column: pd.Series) -> bool:
    kinds = ("string", "categorical", "integer", "mixed-integer")
    return pd.api.types.infer_dtype(column.iloc[:100], skipna=True) in kinds


def _normal_scores(scores: Floats) -> Floats:
    from scipy.special import ndtri
    from scipy.stats import rankdata

    return ndtri(rankdata(scores) / (len(scores) + 1))


def _explained(column: pd.Series, scores: Floats, size: float) -> float:
    """The intraclass correlation of the scores, or 0 unless a test of this size finds one."""
    from scipy.special import fdtrc

    is_number = pd.api.types.is_numeric_dtype(column)
    codes = pd.factorize(column if is_number else column.astype("string"), sort=is_number)[0]
    scores = scores[codes >= 0]
    codes = codes[codes >= 0]
    counts = np.bincount(codes)
    if np.count_nonzero(counts > 1) < _LEAST_CLUSTERS:
        return 0.0
    means = np.bincount(codes, scores) / counts
    if is_number and _is_a_quantity(means, counts):
        return 0.0
    if is_number:
        # A trend along the numbers is no cluster effect, as with days of follow-up.
        bins = codes * min(_TREND_BINS, len(counts) // _CLUSTERS_PER_BIN + 1) // len(counts)
        scores = scores - (np.bincount(bins, scores) / np.bincount(bins))[bins]
        means = np.bincount(codes, scores) / counts
    between_df = len(counts) - 1
    within_df = len(scores) - len(counts)
    between = counts @ (means - scores.mean()) ** 2 / between_df
    within = np.sum((scores - means[codes]) ** 2) / within_df
    if between <= within or fdtrc(between_df, within_df, between / (within + 1e-300)) > size:
        return 0.0
    return float((between - within) / (between + (counts.mean() - 1) * within))


def _is_a_quantity(means: Floats, counts: Ints) -> bool:
    """Whether numbers look unlike ids: one is very common, or neighbours have like means."""
    if counts.max() > counts.sum() / 4:
        return True
    deviations = (means - np.average(means, weights=counts)) * np.sqrt(counts)
    return bool(deviations[1:] @ deviations[:-1] > 0.5 * deviations @ deviations)
