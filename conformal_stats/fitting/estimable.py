"""Which new rows a fit can predict at all."""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import blocks
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.penalties import Grouping
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError, listing
from conformal_stats.fitting.cautions import is_saturated
from conformal_stats.formula.design.learned import UNSEEN_ADVICE
from conformal_stats.matrices import Matrix, columns_at
from conformal_stats.reading.cases import Cases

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
