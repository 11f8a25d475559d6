"""What a penalised fit knows of its plain coefficients, with the penalties taken as priors.

References
----------
Kuznetsova, Brockhoff and Christensen (2017), "lmerTest package: tests in linear mixed effects
models", Journal of Statistical Software 82, section 2.
"""

from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.fit import RowInformation
from conformal_stats.core.learners.penalised.cholesky import by_grouping
from conformal_stats.core.learners.penalised.reml import Reml
from conformal_stats.core.learners.penalised.reweighting import Optimum

_DIFFERENCE = 1e-3
# A direction of the variances that has less information than this is left out, as at a boundary.
_LEAST_INFORMATION = 1e-4
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def covariance_root(reml: Reml) -> Floats:
    """R, where R Rᵀ is the covariance of the dense coordinates over the scale."""
    return reml.prior.deviations[:, None] * reml.solution.dense.root.T


class Satterthwaite:
    """The degrees of freedom of the chi-squared law that a contrast's estimated variance is near.

    `lines` turn the dense coordinates into the tested coefficients.
    """

    def __init__(self, reml: Reml, lines: Floats) -> None:
        self.reml = reml
        root = covariance_root(reml)
        # All tests lie in this span, so only its part of each covariance is kept.
        self.span = np.linalg.qr((lines @ root).T)[0]
        self.lines = np.linalg.solve(root.T, self.span).T

    @cached_property
    def _changes(self) -> Floats:
        """The relative change in the covariance, for one standard error of each parameter.

        The parameters are first turned so that their estimates are independent.
        """
        reml = self.reml.turned(self.reml.equations)
        information = []
        slopes = []
        for step in _DIFFERENCE * np.eye(len(reml.parameters)):
            below = reml.moved(-step)
            above = reml.moved(step)
            information.append((below.gradient - above.gradient) / (2 * _DIFFERENCE))
            slopes.append((self._covariance(above) - self._covariance(below)) / (2 * _DIFFERENCE))
        values, vectors = np.linalg.eigh(np.add(information, np.transpose(information)) / 2)
        is_known = values > _LEAST_INFORMATION
        return np.tensordot(vectors[:, is_known] / np.sqrt(values[is_known]), slopes, (0, 0))

    def _covariance(self, point: Reml) -> Floats:
        root = self.lines @ covariance_root(point)
        return root @ root.T * (point.solution.scale / self.reml.solution.scale)

    def __call__(self, contrasts: Floats) -> float:
        """For several contrasts, those of the F law that has the mean of their average t²."""
        equations = self.reml.equations
        inside = self.span.T @ contrasts
        variances = np.sum(np.einsum("ic,aic->ac", inside, self._changes @ inside) ** 2, axis=0)
        if equations.scale is None:
            variances += 2 / equations.residual_rows
        # Beyond a million, t is normal.
        degrees = 2 / np.maximum(variances, 2e-6)
        if degrees.min() <= 2:
            return float(degrees[0]) if len(degrees) == 1 else 2.0
        return float(2 + 1 / np.mean(1 / (degrees - 2)))


def by_row(optimum: Optimum, gradients: Floats, clusters: Ints | None) -> RowInformation:
    """Each row's part, once the random effects have taken theirs out of the dense columns.

    The prior of a level's effects counts as data too, and goes with one of the level's rows.
    """
    solution = optimum.reml.solution
    design = solution.equations.design
    random = design.random
    whitened = design.combine(solution.prior.times(solution.dense_root))
    terms = whitened * gradients[:, None]
    roots = [whitened * np.sqrt(solution.equations.weights)[:, None]]
    directions = by_grouping(solution.dense_root, random.shapes)
    estimates = by_grouping(solution.spherical, random.shapes)
    for each, lines, spherical in zip(random.effects, directions, estimates, strict=True):
        bearers = _one_row_of_each(each.codes, clusters)
        terms[bearers] -= np.sum(lines * spherical, axis=0)
        for line in lines:
            roots.append(np.zeros_like(whitened))
            roots[-1][bearers] = line
    return RowInformation(terms, np.stack(roots, axis=1))


def _one_row_of_each(levels: Ints, clusters: Ints | None) -> Ints:
    """Where levels cross the clusters, those rows are spread evenly over the clusters."""
    order = np.lexsort([levels] if clusters is None else [clusters, levels])
    sizes = np.bincount(levels)
    shares = _GOLDEN_RATIO * np.arange(len(sizes)) % 1
    return order[sizes.cumsum() - sizes + (shares * sizes).astype(int)]
