"""Models for the spread of errors."""

from dataclasses import dataclass, replace

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.glm.fit import LinearFit
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.core.learners.glm.maximum import best_coordinates
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.rows import Rows

# Bounds on a spread, as a share of the typical one: some shapes run to 0 or overflow.
_LEAST = 1e-3
_MOST = 1e12
# For a level of n rows, the common spread counts as `_PRIOR_ROWS` / n further rows.
_PRIOR_ROWS = 30.0


@dataclass(frozen=True, eq=False)
class Spread:
    """The mean absolute error at x, as a multiple of `typical`."""

    model: LinearFit
    typical: float
    loss: float

    def at(self, rows: Rows) -> Floats:
        return self.typical * np.clip(self.model.mean(rows), _LEAST, _MOST)


def fit_spread(rows: Rows, errors: Floats, power: float = 0.0, *, shrink: bool = False) -> Spread:
    """Fit absolute errors by gamma regression, with spread^power linear in x (0: its log).

    If `shrink`, a spread that few rows inform stays near the common one.
    """
    sizes = np.abs(errors)
    typical = float(sizes.mean()) or 1.0
    sizes = np.maximum(sizes / typical, _LEAST)
    family = FAMILIES["gamma"]
    if power:
        family = replace(family, link="Power", link_parameter=power)
    basis = find_basis(rows.x)
    z = basis.whiten(rows.x)
    ridge: Floats | float = 0.0
    if shrink:
        ridge, rotation = np.linalg.eigh(_shrinkage(z, basis.leverages(z)))
        basis = replace(basis, transform=basis.transform @ rotation)
        z = z @ rotation
    problem = Likelihood(Rows(z, rows.offset), sizes, family, ridge)
    level = np.full(len(sizes), 1.0 if power else 0.0)
    start = basis.project(rows.x, level if rows.offset is None else level - rows.offset)
    coordinates, converged = best_coordinates(problem, start, tolerance=1e-5)
    model = LinearFit(basis, coordinates, family, converged)
    return Spread(model, typical, problem.loss(coordinates))


def _shrinkage(z: Floats, leverage: Floats) -> Floats:
    """The matrix of a penalty on each row's squared distance from the mean log spread.

    A row counts by its squared leverage. That holds back rare levels, whose residuals are few and
    too small, and leaves a trend along many rows almost free.
    """
    centred = z - z.mean(axis=0)
    return _PRIOR_ROWS * (centred.T * leverage**2) @ centred
