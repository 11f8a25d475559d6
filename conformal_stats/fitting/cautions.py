"""What a fit refuses or warns of: guarantees that are void, and rows that it cannot predict."""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import blocks
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.methods.base import Calibration, Method
from conformal_stats.core.request import Grouping
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError, listing, warn
from conformal_stats.formula import FormulaDesign, quote
from conformal_stats.formula.design import UNSEEN_ADVICE
from conformal_stats.matrices import Matrix, columns_at
from conformal_stats.reading.reader import Cases, Learned, Reader, repeats

# --------------------------------------------------------------------------------------------------
# What is refused or warned of when a fit is made, because its guarantee would mislead.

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


# --------------------------------------------------------------------------------------------------
# Which new rows a fit can predict at all.

# A relation holds to this share of the size of its terms, and to this much of their origin.
_TOLERANCE = 1e-6
_ARITHMETIC_ERROR = 1e-12


@dataclass(frozen=True, eq=False)
class Aliases:
    """The linear relations that tie a design's aliased `columns` to its others in the fitted rows.

    Each is a column of `relations`, whose product with a centred row is 0. A new row that breaks
    one, as in an empty cell of an interaction, would get a prediction that depends on the coding.
    """

    columns: Ints
    centre: Floats
    relations: Floats
    # How far the fitted rows themselves are from each relation.
    noise: Floats

    @classmethod
    def of(cls, x: Matrix, free: Mask) -> "Aliases":
        """Find the relations among the columns that are `free` of any penalty."""
        part = x if free.all() else columns_at(x, np.flatnonzero(free))
        basis = find_basis(part)
        aliased = np.setdiff1d(np.arange(part.shape[1]), basis.kept)
        products = np.zeros((basis.rank, len(aliased)))
        for block in blocks(*part.shape) if len(aliased) else ():
            centred = part[block][:, aliased] - basis.centre[aliased]
            products += basis.whiten(part[block]).T @ centred
        columns = np.flatnonzero(free)[aliased]
        relations = np.zeros((x.shape[1], len(aliased)))
        relations[free] = -basis.transform @ products / len(x)
        relations[columns, np.arange(len(columns))] = 1.0
        centre = np.zeros(x.shape[1])
        centre[free] = basis.centre
        noise = np.zeros(len(columns))
        for block in blocks(*x.shape) if len(aliased) else ():
            noise = np.maximum(noise, np.abs((x[block] - centre) @ relations).max(axis=0))
        return cls(columns, centre, relations, noise)

    def broken_by(self, x: Matrix) -> tuple[Mask, Ints]:
        """Mark the rows that break a relation, and list the aliased columns at fault."""
        is_broken = np.zeros(len(x), dtype=bool)
        at_fault = np.zeros(len(self.columns), dtype=bool)
        sizes = np.abs(self.relations)
        floor = 10 * self.noise + _ARITHMETIC_ERROR * (np.abs(self.centre) @ sizes)
        for block in blocks(*x.shape) if len(self.columns) else ():
            centred = x[block] - self.centre
            allowed = floor + _TOLERANCE * (np.abs(centred) @ sizes)
            breaks = np.abs(centred @ self.relations) > allowed
            is_broken[block] = breaks.any(axis=1)
            at_fault |= breaks.any(axis=0)
        return is_broken, self.columns[at_fault]


class Estimability:
    """Finds the new rows whose mean a calibration's learner cannot estimate."""

    def __init__(self, calibration: Calibration, names: list[str]) -> None:
        self.fit = calibration.fit
        self.names = names
        self.aliases = _aliases_of(calibration)

    def checked(self, cases: Cases, unseen: str) -> Cases:
        """Raise for such rows or, if `unseen` is "nan", count them as incomplete."""
        if self.aliases is not None:
            is_broken, columns = self.aliases.broken_by(cases.rows.matrix)
            names = listing([self.names[column] for column in columns])
            cause = (
                f"the fitted rows never show the effect of {names} on its own, as with an empty "
                "cell of an interaction, or a column that was constant"
            )
            cases = _without(cases, is_broken, cause, unseen)
        cause = "they lie past the pole of the inverse link, which the log link does not have"
        return _without(cases, self.fit.has_no_mean(cases.rows), cause, unseen)


def _aliases_of(calibration: Calibration) -> Aliases | None:
    x = calibration.rows.matrix
    fit = calibration.fit
    learner = calibration.learner
    free = np.ones(x.shape[1], dtype=bool)
    for penalty in learner.request.penalties:
        if not isinstance(penalty, Grouping):
            free[penalty.columns] = False
    if fit.basis is not None and fit.basis.rank == x.shape[1]:
        return None
    # Nearly every row would break a relation of a saturated design, of which the fit has warned.
    if learner.is_regularised or is_saturated(x):
        return None
    return Aliases.of(x, free)


def _without(cases: Cases, is_wrong: Mask, cause: str, unseen: str) -> Cases:
    if not is_wrong.any():
        return cases
    if unseen == "nan":
        return cases.keeping(~is_wrong)
    raise ConformalError(
        f"The mean cannot be estimated in {name_rows(cases.labels, is_wrong)}: {cause}. "
        f"Change the formula. {UNSEEN_ADVICE}"
    )
