"""A GLM's likelihood equations near their solution, as functions of a move away from it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Picks, row_lengths
from conformal_stats.blocks import blocks
from conformal_stats.core.learners.glm.dispersion import mean_term
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.matrices import Matrix, SparseMatrix, lengths_of_rows, sparse_if_faster

_TILE_ROWS = 1024


class Equations:
    """The gradient of the log likelihood, in coordinates where the information matrix is I.

    A move is a row of `size` numbers: the change in the `rank` coordinates and then, if the
    family learns it, that in the dispersion. To save memory, the design is rewritten in place.
    `columns` is the design in its cheapest form: z itself, or else its sparse factor.
    """

    # `total` should get as many moves at a time as fit the cache, at this many cells each.
    width = 512

    def __init__(self, problem: Likelihood, eta: Floats) -> None:
        self.eta = eta
        self.rank = problem.rows.width
        self.size = self.rank + problem.family.learns_dispersion
        # A move times the transpose of `to_basis` is in the coordinates of the basis.
        self.z, self.to_basis, self.curvature = _standardised(problem, eta)
        self.problem = replace(problem, rows=replace(problem.rows, matrix=self.z))
        self.sparse = self.z if isinstance(self.z, SparseMatrix) else None
        self.columns: Any = self.z if self.sparse is None else self.sparse.columns
        # Sums run over this many rows at a time, which is many beside the columns of the result.
        height = max(_TILE_ROWS, 4 * self.rank)
        tiles = [slice(start, start + height) for start in range(0, len(eta), height)]
        self._tiles = [(tile, self.columns[tile]) for tile in tiles]

        self.norms = lengths_of_rows(self.z)
        self.at_edge = problem.at_edge(eta)
        # A move of length 1 changes no linear predictor that matters by more than the reach.
        scaled = self.norms / np.mean(problem.eta_scale(eta))
        self.reach = float(scaled.min() if self.at_edge.all() else scaled[~self.at_edge].max())
        self.dispersion = DispersionEquation(self.problem, eta) if self.size > self.rank else None

    def to_columns(self, moves: Floats) -> Floats:
        """Turn moves into coefficients of `columns`."""
        moves = moves[:, : self.rank]
        return moves if self.sparse is None else self.sparse.to_columns(moves)

    def from_columns(self, sums: Floats) -> Floats:
        """Turn weighted sums of the rows of `columns` into those of z."""
        return sums if self.sparse is None else self.sparse.from_columns(sums)

    def terms(self, eta: Floats, moves: Floats, picks: Picks) -> tuple[Floats, Floats | None]:
        """Some rows' derivatives in η and, but for their count terms, in the dispersion.

        `eta` holds their linear predictors, with one line for each move.
        """
        if self.dispersion is None:
            return self.problem.gradients(eta, picks), None
        return self.dispersion.terms(eta, self.dispersion.after(moves), picks)

    def total_at_rest(self) -> Floats:
        """The gradient of all rows before any move, as one row. It is 0 but for rounding."""
        total = self.problem.gradients(self.eta) @ self.z
        if self.dispersion is not None:
            total = np.append(total, self.dispersion.score_series[0])
        return total[None]

    def total(self, moves: Floats) -> Floats:
        """The exact gradient of all rows, after each of some moves."""
        coefficients = self.to_columns(moves)
        sums = np.zeros(coefficients.shape)
        total = np.zeros(moves.shape)
        for block, columns in self._tiles:
            for some in blocks(len(moves), columns.shape[0]):
                eta = coefficients[some] @ columns.T
                eta += self.eta[block]
                gradients, mean_terms = self.terms(eta, moves[some], block)
                sums[some] += gradients @ columns
                if mean_terms is not None:
                    total[some, -1] += mean_terms.sum(axis=1)
        total[:, : self.rank] = self.from_columns(sums)
        if self.dispersion is not None:
            total[:, -1] += self.dispersion.score.count_total(self.dispersion.after(moves))
        return total

    def error(self, moves: Floats) -> Floats:
        """The error that `total` causes in a linear predictor: none, as it is exact."""
        return np.zeros(len(moves))

    def length(self, moves: Floats) -> Floats:
        """A bound on how far each move changes any linear predictor or log variance."""
        length = self.reach * row_lengths(moves[:, : self.rank])
        if self.dispersion is not None:
            length += self.dispersion.sensitivity * np.abs(moves[:, -1])
        return length


class _Standardised(NamedTuple):
    """A design whose information matrix is I, the matrix that made it so, and its curvatures."""

    z: Matrix
    to_basis: Floats
    curvature: Floats


def _standardised(problem: Likelihood, eta: Floats) -> _Standardised:
    z = problem.z
    if isinstance(z, SparseMatrix):
        return _standardised_sparse(problem, z, eta)
    factor, curvature = problem.factor(eta)
    to_basis = np.linalg.inv(factor).T
    for block in blocks(*z.shape):
        z[block] = z[block] @ to_basis
    return _Standardised(z, to_basis, curvature)


def _standardised_sparse(problem: Likelihood, z: SparseMatrix, eta: Floats) -> _Standardised:
    """Factorise the emptiest columns first. With one wide factor, the result is mostly zeros."""
    from scipy.linalg import solve_triangular

    order = np.argsort(np.bincount(z.columns.indices), kind="stable")
    sizes = np.sqrt(z.columns.power(2).sum(axis=0))
    # It scales the columns to length 1, and puts them in that order.
    sorting = np.diag(1 / sizes)[:, order]
    rows = replace(problem.rows, matrix=SparseMatrix(z.columns, sorting))
    factor, curvature = replace(problem, rows=rows).factor(eta)
    transform = solve_triangular(factor, sorting.T, lower=True).T
    to_basis = np.linalg.solve(z.transform, transform)
    return _Standardised(SparseMatrix(z.columns, sparse_if_faster(transform)), to_basis, curvature)


class DispersionEquation:
    """The equation for the negative binomial's dispersion α, under the log link.

    `score_series` is its Taylor series in the change of α, with the means held still. `cross` is
    the information shared with the coordinates, and `information` what they leave for α alone.
    """

    def __init__(self, problem: Likelihood, eta: Floats) -> None:
        self.problem = problem
        self.score = problem.dispersion_score
        self.alpha = problem.family.dispersion
        mean = problem.family.mean(eta)
        # No log variance changes faster with α than this.
        self.sensitivity = 1 / (self.alpha + 1 / max(mean.max(), problem.y.max(), 1))
        step = 0.01 / self.sensitivity
        points = np.arange(-2, 3)
        scores = [self.score.total(mean, self.alpha + step * point) for point in points]
        series = np.polynomial.polynomial.polyfit(points, scores, 4) / step ** np.arange(5)
        self.score_series = series[:4]

        slope = self.log_variance_slope(eta)
        self.cross = (problem.gradients(eta) * slope) @ problem.z
        observed = -series[1] - self.cross @ self.cross
        expected = problem.rows.weighted(slope**2).sum() / 2
        self.information = observed if observed > 1e-3 * expected else expected

    def after(self, moves: Floats) -> Floats:
        """The dispersion after each move, as a column."""
        return self.alpha + moves[:, -1:]

    def log_variance_slope(self, eta: Floats) -> Floats:
        """The derivative of each row's log variance in α."""
        mean = self.problem.family.mean(eta)
        return mean / (1 + self.alpha * mean)

    def terms(self, eta: Floats, alpha: Floats, picks: Picks) -> tuple[Floats, Floats]:
        problem = self.problem
        mean = problem.family.mean(eta)
        mean_terms = mean_term(problem.y[picks], mean, alpha)
        gradients = problem.response[picks] - mean
        mean *= alpha
        mean += 1
        gradients /= mean
        if problem.rows.weights is not None:
            gradients *= problem.rows.weights[picks]
            mean_terms *= problem.rows.weights[picks]
        return gradients, mean_terms
