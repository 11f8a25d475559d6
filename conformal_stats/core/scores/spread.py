"""Models for the spread of errors."""

from dataclasses import dataclass, replace

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.basis import find_basis
from conformal_stats.core.learners.likelihood import Likelihood, newton
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.rows import Rows

# Bounds on a spread, as a share of the typical one: some shapes run to 0 or overflow.
_LEAST = 1e-3
_MOST = 1e12


@dataclass(frozen=True, eq=False)
class Spread:
    """The mean absolute error at x, as a multiple of `typical`."""

    model: LinearFit
    typical: float
    loss: float

    def at(self, rows: Rows) -> Floats:
        return self.typical * np.clip(self.model.mean(rows), _LEAST, _MOST)


def fit_spread(rows: Rows, errors: Floats, power: float = 0.0) -> Spread:
    """Fit absolute errors by gamma regression, with spread^power linear in x (0: its log)."""
    sizes = np.abs(errors)
    typical = float(sizes.mean()) or 1.0
    sizes = np.maximum(sizes / typical, _LEAST)
    family = FAMILIES["gamma"]
    if power:
        family = replace(family, link="Power", link_parameter=power)
    basis = find_basis(rows.x)
    problem = Likelihood(Rows(basis.whiten(rows.x), rows.offset), sizes, family)
    level = np.full(len(sizes), 1.0 if power else 0.0)
    start = basis.project(rows.x, level if rows.offset is None else level - rows.offset)
    coordinates, converged = newton(problem, start, tolerance=1e-5)
    model = LinearFit(basis, coordinates, family, converged)
    return Spread(model, typical, problem.loss(coordinates))
