"""A GLM's likelihood on a whitened design, with its derivatives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Mask, Picks
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.glm.dispersion import DispersionScore
from conformal_stats.core.learners.glm.row_terms import NUDGE, RowTerms, eta_scale, row_terms
from conformal_stats.core.rows import Rows
from conformal_stats.matrices import Matrix, SparseMatrix, weighted_gram


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A GLM's log likelihood, as a function of the coordinates of its linear predictor η.

    `rows.matrix` is the whitened design z. At the maximum, Σ z · gradients(η) = ridge ·
    coordinates. In arrays of η, the rows run along the last axis.
    """

    rows: Rows
    y: Floats
    family: Family
    ridge: Floats | float = 0.0

    @property
    def z(self) -> Matrix:
        return self.rows.matrix

    @cached_property
    def _terms(self) -> RowTerms:
        return row_terms(self.family, self.y)

    @property
    def response(self) -> Floats:
        """The response, nudged away from the edge of a discrete support."""
        return self._terms.response

    @cached_property
    def dispersion_score(self) -> DispersionScore:
        return DispersionScore(self.y, self.rows.weights)

    def eta(self, coordinates: Floats) -> Floats:
        return self.rows.plus_offset(self.z @ coordinates)

    def at_edge(self, eta: Floats) -> Mask:
        """Mark the rows whose fitted mean has run to an edge where responses can lie."""
        return self._terms.at_edge(eta)

    def eta_scale(self, eta: Floats) -> Floats | float:
        """The size of a change in η that is large: 1, unless η has the response's units."""
        return eta_scale(self.family, eta)

    def gradients(self, eta: Floats, picks: Picks = EVERY_ROW) -> Floats:
        """Each row's derivative of the log likelihood in η."""
        gradients = self._terms.gradients(eta, picks)
        if self.rows.weights is not None:
            gradients *= self.rows.weights[picks]
        return gradients

    def curvature(self, eta: Floats) -> Floats:
        """Each row's observed information on its η."""
        return self.rows.weighted(self._terms.curvatures(eta))

    def expected_curvature(self, eta: Floats) -> Floats:
        """Each row's Fisher information on its η."""
        return self.rows.weighted(self._terms.expected_curvatures(eta))

    def gram(self, weights: Floats) -> Floats:
        """Σ weight · z zᵀ."""
        if isinstance(self.z, SparseMatrix):
            return self.z.gram(weights)
        # Under separation, most rows have far less weight than the nudge gives any direction.
        sizes = np.abs(weights)
        is_negligible = sizes < NUDGE**2 * sizes.max(initial=0)
        if is_negligible.sum() < len(weights) / 4:
            return weighted_gram(self.z, weights)
        return weighted_gram(self.z[~is_negligible], weights[~is_negligible])

    def factor(self, eta: Floats) -> tuple[Floats, Floats]:
        """The Cholesky factor of an information matrix, and the curvatures that made it.

        It is the observed information if that is positive definite, and else the expected.
        """
        for curvature_at in (self.curvature, self.expected_curvature):
            curvature = curvature_at(eta)
            matrix = self.gram(curvature)
            matrix.flat[:: len(matrix) + 1] += self.ridge + 1e-16 * matrix.trace()
            try:
                return np.linalg.cholesky(matrix), curvature
            except np.linalg.LinAlgError:
                continue
        return np.eye(len(matrix)) * np.sqrt(matrix.trace() + 1e-300), curvature

    def loss(self, coordinates: Floats) -> float:
        """The penalised deviance."""
        return self.deviance(self.eta(coordinates)) + self.penalty(coordinates)

    def penalty(self, coordinates: Floats) -> float:
        return float((self.ridge * coordinates) @ coordinates)

    def deviance(self, eta: Floats) -> float:
        """Twice the shortfall from a perfect fit; infinite where a mean leaves the support."""
        deviance = self.rows.weighted(self._terms.deviances(eta)).sum()
        return float(deviance) if np.isfinite(deviance) else np.inf
