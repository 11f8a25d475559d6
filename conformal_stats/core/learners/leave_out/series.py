"""A Taylor series of a GLM's gradient, which stands in for its exact sum over all rows.

Let a move change row j's linear predictor by u, and the dispersion by a. The row's derivative of
the log likelihood is then a sum of terms c[k, m] · uᵏ aᵐ. Those of degree k ≤ 1 add up to vectors
and matrices. Those of degree 2 add up to a tensor.
"""

from functools import cached_property
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Ints, quadratic_forms, row_lengths, row_products
from conformal_stats.blocks import blocks
from conformal_stats.core.learners.leave_out.equations import Equations
from conformal_stats.matrices import column_products, sparse_if_faster, weighted_gram

# Derivatives come from the polynomial through these points, at this spacing in η.
_POINTS = np.arange(-3, 4)
_SPACING = 0.03
_DEGREES = 4
_INTERPOLATION = np.linalg.inv(np.vander(_POINTS, increasing=True))[:_DEGREES]
# A row at the edge of the support stays there while its η changes by less than this share.
_EDGE_MARGIN = 0.1


class TaylorCoefficients:
    """Each row's coefficients c[k, m], and the sums of those with k ≤ 1."""

    def __init__(self, equations: Equations) -> None:
        self.equations = equations
        problem = equations.problem
        dispersion = equations.dispersion
        self._step = _SPACING * problem.eta_scale(equations.eta)
        powers = 1 if dispersion is None else 4
        # By the power of a, the degree in u, and the row, with u in steps.
        self._table = np.empty((powers, _DEGREES, len(equations.eta)))
        steps = np.broadcast_to(self._step, len(equations.eta))
        for block in blocks(len(equations.eta), 4 * len(_POINTS)):
            eta = equations.eta[block] + np.outer(_POINTS, steps[block])
            values = problem.gradients(eta, block)
            self._table[0, :, block] = _INTERPOLATION @ values
            if dispersion is not None:
                # As a function of a, the negative binomial's gradient is a geometric series.
                ratios = -dispersion.log_variance_slope(eta)
                for power in range(1, powers):
                    values *= ratios
                    self._table[power, :, block] = _INTERPOLATION @ values
        # Rows at the edge have no terms past the linear one.
        self._table[:, 2:, equations.at_edge] = 0.0

        self.gradient = problem.gradients(equations.eta) @ equations.z
        self.hessian = sparse_if_faster(-problem.gram(problem.curvature(equations.eta)))
        self.constant: dict[int, Floats] = {}
        self.linear: dict[int, Floats] = {}
        if dispersion is not None:
            self.constant = {power: self.of(0, power) @ equations.z for power in (1, 2, 3)}
            self.linear = {
                power: sparse_if_faster(problem.gram(self.of(1, power))) for power in (1, 2)
            }

    def of(self, degree: int, power: int = 0) -> Floats:
        """c[degree, power] for each row."""
        return self._table[power, degree] / self._step**degree

    @cached_property
    def edge_moments(self) -> Floats | None:
        """A quadratic form in the move. While it is under 1, no row leaves the edge."""
        equations = self.equations
        if not equations.at_edge.any():
            return None
        margins = _EDGE_MARGIN * equations.eta[equations.at_edge]
        at_edge = equations.problem.rows.take(equations.at_edge)
        return sparse_if_faster(weighted_gram(at_edge.matrix, 1 / margins**2))


class QuadraticSeries:
    """The gradient of all rows to the second degree in the move, with an estimate of the rest.

    It comes from a tensor, so that the cost of a move is free of the rows. The tensor has a line
    for each of the `pairs` of columns that are ever both nonzero.
    """

    def __init__(self, equations: Equations, pairs: tuple[Ints, Ints]) -> None:
        self.coefficients = coefficients = TaylorCoefficients(equations)
        self.equations = equations
        self.first, self.second = pairs
        self.width = len(self.first)
        # Single precision is ample for the quadratic terms, in coordinates that are well scaled.
        self.is_sparse = equations.sparse is not None
        self.dtype: Any = np.float64 if self.is_sparse else np.float32
        # The columns are divided by this unit, and u by the other, to stay within its range.
        self.column_unit = 1.0 if self.is_sparse else float(np.median(equations.norms)) or 1.0
        self.eta_unit = float(np.mean(equations.problem.eta_scale(equations.eta)))
        omitted = [(3, 0)]
        if equations.dispersion is not None:
            omitted += [(3, 1), (2, 2)]
        self._omitted_moments = {}
        for degree, power in omitted:
            sizes = np.abs(coefficients.of(degree, power)) * equations.norms ** (degree - 1)
            self._omitted_moments[degree, power] = sparse_if_faster(equations.problem.gram(sizes))
        powers = [0] if equations.dispersion is None else [0, 1]
        build = self._sparse_tensor if self.is_sparse else self._dense_tensor
        # A pair of different columns stands for both of its orders.
        orders = np.where(self.first == self.second, 1, 2).astype(self.dtype)[:, None]
        self.tensors = [build(self._scaled(power)) * orders for power in powers]

    def _scaled(self, power: int) -> Floats:
        """The quadratic coefficients, for the columns and the u that are divided by their units."""
        unit = self.column_unit * self.eta_unit**2
        return (self.coefficients.of(2, power) * unit).astype(self.dtype)

    def total(self, moves: Floats) -> Floats:
        """The gradient of all rows, after each of some moves."""
        equations = self.equations
        coefficients = self.coefficients
        slopes = equations.to_columns(moves) * (self.column_unit / self.eta_unit)
        quadratic = self._quadratic_terms(slopes.astype(self.dtype))
        shift = moves[:, : equations.rank]
        total = shift @ coefficients.hessian
        total += coefficients.gradient
        total += equations.from_columns(quadratic[0])
        if equations.dispersion is None:
            return total

        change = moves[:, -1]
        score = np.polynomial.polynomial.polyval(change, equations.dispersion.score_series)
        mixed = {(0, power): term[None] for power, term in coefficients.constant.items()}
        mixed |= {(1, power): shift @ term for power, term in coefficients.linear.items()}
        mixed[2, 1] = equations.from_columns(quadratic[1])
        for (degree, power), term in mixed.items():
            lower = change ** (power - 1)
            total += term * (lower * change)[:, None]
            # Both equations are derivatives of one term of the log likelihood.
            score += row_products(shift, term) * lower * (power / (degree + 1))
        return np.column_stack([total, score])

    def error(self, moves: Floats) -> Floats:
        """An estimate of the error in a linear predictor: a bound on the next terms, inflated."""
        equations = self.equations
        shift = moves[:, : equations.rank]
        distance = row_lengths(shift)
        change = np.abs(moves[:, -1])
        estimate = np.zeros(len(moves))
        for (degree, power), moments in self._omitted_moments.items():
            estimate += quadratic_forms(shift, moments) * distance ** (degree - 2) * change**power
        estimate *= equations.reach
        length = equations.length(moves)
        if equations.dispersion is not None:
            estimate += (equations.dispersion.sensitivity * change) ** 3 * length
        # The derivatives may grow along the move.
        estimate *= np.exp(length)
        edge_moments = self.coefficients.edge_moments
        if edge_moments is not None:
            estimate[~(quadratic_forms(shift, edge_moments) < 1)] = np.inf
        return estimate

    def _sparse_tensor(self, weights: Floats) -> Any:
        from scipy import sparse

        columns = self.equations.columns
        places = self.first + columns.shape[1] * self.second
        entries_per_row = np.diff(columns.indptr).max()
        parts = []
        for block in blocks(len(weights), int(entries_per_row) ** 2):
            part = columns[block]
            products = column_products(part, part)[:, places]
            parts.append(products.T @ part.multiply(weights[block, None]))
        return sparse.csr_array(sum(parts))

    def _dense_tensor(self, weights: Floats) -> Floats:
        """Sum the entries whose three indices rise, and fill in the rest by symmetry."""
        z = self.equations.columns
        rank = z.shape[1]
        cube = np.zeros((rank, rank, rank), self.dtype)
        for block in blocks(len(z), min(2 * rank, 64), "Expanding the likelihood"):
            columns = np.ascontiguousarray(z[block].T / self.column_unit, self.dtype)
            for middle, weighted in enumerate(columns * weights[block]):
                earlier = columns[: middle + 1] * weighted
                cube[middle, : middle + 1, middle:] += earlier @ columns[middle:].T
        first = self.first[:, None]
        second = self.second[:, None]
        third = np.arange(rank)
        middle_index = np.clip(third, first, second)
        return cube[middle_index, np.minimum(first, third), np.maximum(second, third)]

    def _quadratic_terms(self, slopes: Floats) -> list[Floats]:
        """Their sums over the rows, by the power of a, for moves along the scaled columns."""
        columns = np.ascontiguousarray(slopes.T)
        products = columns[self.first]
        products *= columns[self.second]
        return [products.T @ tensor for tensor in self.tensors]


def column_pairs(equations: Equations) -> tuple[Ints, Ints]:
    """The pairs of columns, first ≤ second, that are both nonzero in some row."""
    if equations.sparse is None:
        first, second = np.triu_indices(equations.rank)
    else:
        sizes = abs(equations.columns)
        first, second = np.nonzero(np.triu((sizes.T @ sizes).toarray()))
    return first, second
