"""What is refused or warned of when a fit is made, because its guarantee would mislead."""

import numpy as np

from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.methods.base import Method
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.errors import ConformalError, listing, warn
from conformal_stats.formula import FormulaDesign, quote
from conformal_stats.matrices import Matrix
from conformal_stats.reading.reader import Learned, Reader
from conformal_stats.reading.repeats import repeats

# With more independent columns than this share of the rows, leaving one row out changes the fit
# so much that coverage can fall far below the level.
_MOST_COLUMNS_PER_ROW = 0.9
_MOST_LABELS = 100
_MOST_ORDERED_LABELS = 500
_MOST_LABEL_COEFFICIENTS = 2000


def is_saturated(x: Matrix) -> bool:
    most = _MOST_COLUMNS_PER_ROW * len(x)
    return x.shape[1] > most and find_basis(x).rank > most


def check_saturation(x: Matrix, method: Method) -> None:
    """Refuse a design that nearly interpolates, or only warn if the user named the method."""
    request = method.request
    if method.learner.is_regularised or request.penalties or not is_saturated(x):
        return
    problem = (
        f"The formula has {find_basis(x).rank:,} independent columns for {len(x):,} rows, so it "
        "nearly interpolates them. Its intervals can cover far less than they claim, or be very "
        'wide. Use penalty="ridge", or fewer terms'
    )
    if not request.has("method"):
        raise ConformalError(f"{problem}. To fit it all the same, name a `method`.")
    warn(f"{problem}.")


def check_cluster_is_no_label(reader: Reader) -> None:
    """Refuse a cluster column that is also an ordinary factor, or `by`."""
    cluster = reader.call.cluster
    if cluster is not None and cluster in reader.fixed_labels:
        raise ConformalError(
            f"cluster={cluster!r} does not combine with {cluster!r} as an ordinary factor or as "
            "`by`, since new rows come from new clusters. For an effect of each cluster, write "
            f"(1 | {quote(cluster)}) in the formula, and leave out `cluster`."
        )


def check_separate_rows(learned: Learned, data_rows: int) -> None:
    """Refuse separate calibration rows that lack a column, or that repeat the fitting rows."""
    reader, cases, y = learned
    for name in reader.columns:
        if name not in reader.call.calibration.columns:
            raise ConformalError(f"`calibration` has no column {name!r}, which the fit uses.")
    old = cases.take(np.arange(data_rows))
    new = cases.take(np.arange(data_rows, len(cases.index)))
    old_y, new_y = np.split(y, [len(old.rows)])
    if len(old.rows) and repeats(new, new_y, old, old_y):
        raise ConformalError(
            "`calibration` repeats rows of `data`, whose scores would be too small to cover. "
            "Leave them out of `data`, or mark them: calibration=data.index.isin(labels)."
        )


def warn_of_fit(calibration: Calibration, design: FormulaDesign) -> None:
    fit = calibration.fit
    for caution in calibration.cautions(str(design.response_name)):
        warn(caution)
    saw_every_row = len(calibration.fitting) == len(calibration.y)
    if saw_every_row or fit.basis is None or fit.basis.rank == len(design.names):
        return
    lost = np.setdiff1d(find_basis(calibration.rows.matrix).kept, fit.basis.kept)
    if len(lost):
        warn(
            f"The fitting rows say nothing of {listing([design.names[i] for i in lost])}, as when "
            "a level falls wholly among the calibration rows. Those columns are dropped, and "
            'coverage holds. method="jackknife+" would use every row.'
        )


def check_label_count(method: Method, width: int) -> None:
    """Refuse a regression on so many labels that it would run for minutes."""
    family = method.request.family
    if not family.fit_is_label or method.request.has("learner"):
        return
    labels = int(family.highest) + 1
    most = _MOST_ORDERED_LABELS if family.is_ordered else _MOST_LABELS
    if labels > most:
        raise ConformalError(
            f"The response has {labels:,} labels, and the limit of the {family.name} family is "
            f"{most:,}. Merge rare labels, or use a family for numbers. An id is no response."
        )
    if not family.is_ordered and (labels - 1) * width > _MOST_LABEL_COEFFICIENTS:
        raise ConformalError(
            f"{labels:,} labels and {width:,} columns make more coefficients than the limit of "
            f"{_MOST_LABEL_COEFFICIENTS:,}. Merge labels, drop terms, or use a `learner`."
        )
