"""A GLM's equations, solved without each group of rows in turn, many groups at once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import (
    Floats,
    Ints,
    Mask,
    Picks,
    quadratic_forms,
    row_lengths,
    row_products,
)
from conformal_stats.blocks import blocks, progress
from conformal_stats.core.learners.likelihood import Likelihood, count_term, maximise, mean_term
from conformal_stats.core.linalg.basis import Downdate, Groups, along, summed
from conformal_stats.matrices import (
    Matrix,
    SparseMatrix,
    column_products,
    lengths_of_rows,
    rows_at,
    sparse_if_faster,
    weighted_gram,
)

# --------------------------------------------------------------------------------------------------
# A GLM's likelihood equations near their solution, as functions of a move away from it.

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


# --------------------------------------------------------------------------------------------------
# A Taylor series of a GLM's gradient, which stands in for its exact sum over all rows.
#
# Let a move change row j's linear predictor by u, and the dispersion by a. The row's derivative of
# the log likelihood is then a sum of terms c[k, m] · uᵏ aᵐ. Those of degree k ≤ 1 add up to vectors
# and matrices. Those of degree 2 add up to a tensor.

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


# --------------------------------------------------------------------------------------------------
# Solve a GLM's equations without each group of rows in turn, many groups at once.
#
# Each group iterates against the information matrix of all rows, less its own part. The gradient of
# all rows comes first from a Taylor series. Groups for which its error may matter go on to the
# exact
# sum.

# The error allowed in a leave-out linear predictor, once for the series and once for the
# iteration. Few rows or groups can afford far less.
TOLERANCE = 4e-7
SMALL_DATA_TOLERANCE = 1e-11
SMALL_DATA = 300
_LOOSEST_TOLERANCE = 1e-4
_MOST_ITERATIONS = 40
# Steps that shrink more slowly than this are not converging.
_SLOWEST_RATE = 0.8
# The error of a series is seldom less than this share of its estimate.
_SHARE_OF_ESTIMATE = 1e-3
# A series repays its making where the rows times the groups are at least this many.
_MANY_TERMS = 300_000
_FEW_GROUPS = 50


@dataclass(frozen=True, eq=False)
class _Batch:
    """Groups of one size, with their rows, those rows' design, and their downdates."""

    groups: Ints
    rows: Ints
    z: Floats
    downdate: Downdate

    def take(self, picks: Picks) -> "_Batch":
        return _Batch(
            self.groups[picks], self.rows[picks], self.z[picks], self.downdate.take(picks)
        )


class _Iterate(NamedTuple):
    """Some groups' moves, and the step that led to each."""

    moves: Floats
    step: Floats

    def take(self, picks: Picks) -> "_Iterate":
        return _Iterate(self.moves[picks], self.step[picks])


class Deletions:
    """The move that leaves out each group. `ranks_lost` counts the ranks that go with each."""

    def __init__(self, equations: Equations, groups: Groups, ranks_lost: Ints) -> None:
        self.equations = equations
        self.groups = groups
        self.ranks_lost = ranks_lost
        self.moves = np.zeros((len(groups), equations.size))
        is_small = len(equations.eta) <= SMALL_DATA or len(groups) <= _FEW_GROUPS
        wanted = SMALL_DATA_TOLERANCE if is_small else TOLERANCE
        self._first_total = equations.total_at_rest()
        # Under separation, rounding leaves the full fit itself less sure than that.
        rounding = equations.reach * row_lengths(self._first_total[:, : equations.rank])[0]
        self.tolerance = max(wanted, min(10 * rounding, _LOOSEST_TOLERANCE))
        # The slowest rate at which each group's steps have shrunk.
        self._rates = np.zeros(len(groups))

    def solve(self, chosen: Ints) -> Ints:
        """Find the moves of some groups. Return those that are left to be refitted."""
        pending = chosen
        for gradient in self._gradients(len(chosen)):
            unsettled = [pending[:0]]
            for groups, rows in self.groups.batches(pending, self.equations.size, gradient.width):
                unsettled.append(groups[~self._settle(self._batch(groups, rows), gradient)])
            pending = np.concatenate(unsettled)
            if len(pending) == 0:
                break
        self.moves[pending] = 0.0
        keeps_rank = self.ranks_lost[pending] == 0
        for group in progress(pending[keeps_rank], keeps_rank.sum(), "Refitting"):
            self._maximise_without(group)
        return pending[~keeps_rank]

    def _gradients(self, count: int) -> Iterator[QuadraticSeries | Equations]:
        """The ways to find the gradient of all rows, from the cheapest to the exact."""
        equations = self.equations
        rows = len(equations.eta)
        if count > _FEW_GROUPS and count * rows > _MANY_TERMS and equations.rank > 0:
            pairs = column_pairs(equations)
            # The tensor must cost less to make, and to use, than passes over the rows.
            if len(pairs[0]) < min(rows / 2, 5 * count):
                yield QuadraticSeries(equations, pairs)
        yield equations

    def _batch(self, groups: Ints, rows: Ints) -> _Batch:
        z = rows_at(self.equations.z, rows)
        curvature = np.maximum(self.equations.curvature[rows], 0.0)
        return _Batch(groups, rows, z, Downdate.of(z, curvature, self.ranks_lost[groups]))

    def _settle(self, batch: _Batch, gradient: QuadraticSeries | Equations) -> Mask:
        """Improve the moves of a batch, and mark those that are now within the tolerance."""
        moves = self.moves.take(batch.groups, axis=0)
        fresh = np.flatnonzero(row_lengths(moves) == 0)
        if len(fresh) == len(moves):
            moves = self._step(batch, moves, self._first_total)
        elif len(fresh):
            moves[fresh] = self._step(batch.take(fresh), moves[fresh], self._first_total)
        remaining = self._iterate(batch, moves, gradient)
        # A group that went astray starts afresh with the next gradient.
        astray = np.isinf(remaining)
        moves[astray] = 0.0
        self._rates[batch.groups[astray]] = 0.0
        self.moves[batch.groups] = moves
        error = gradient.error(moves) * batch.downdate.magnification
        # Only the exact sum settles moves that are long enough for rounding to matter.
        if gradient is self.equations:
            error += self._rounding(batch, moves)
        return (remaining <= self.tolerance) & (error <= self.tolerance)

    def _iterate(
        self, batch: _Batch, moves: Floats, gradient: QuadraticSeries | Equations
    ) -> Floats:
        """Improve `moves` in place. Return how far each has still to go, or ∞ if it diverged."""
        remaining = np.full(len(moves), np.inf)
        active = np.arange(len(moves))
        current = moves
        previous = None
        previous_size = self.equations.length(moves)
        tolerance = np.full(len(moves), self.tolerance)
        for _ in range(_MOST_ITERATIONS):
            step = self._step(batch, current, gradient.total(current))
            latest = _Iterate(current + step, step)
            moves[active] = latest.moves
            size = self.equations.length(step)
            rate = np.fmax(self._rates[batch.groups], size / previous_size)
            self._rates[batch.groups] = rate
            # What is left after a step is about the step times the rate of contraction.
            left = 4 * size * np.minimum(rate, 1.0)
            is_done = left <= tolerance[active]
            remaining[active[is_done]] = left[is_done]
            goes_on = np.flatnonzero(~is_done & (size < _SLOWEST_RATE * previous_size))
            if len(goes_on) == 0:
                break
            batch = batch.take(goes_on)
            active = active[goes_on]
            latest = latest.take(goes_on)
            if previous is None:
                current = latest.moves
                # A series that is too short for a group only prepares it for the exact sum.
                error = gradient.error(current)
                tolerance[active] = np.maximum(self.tolerance, _SHARE_OF_ESTIMATE * error)
            else:
                current = self._extrapolate(previous.take(goes_on), latest)
            previous = latest
            previous_size = size[goes_on]
        return remaining

    def _extrapolate(self, previous: _Iterate, latest: _Iterate) -> Floats:
        """Anderson's secant step: the blend of two iterates whose own step would be least."""
        rank = self.equations.rank
        change = (latest.step - previous.step)[:, :rank]
        share = row_products(change, latest.step[:, :rank]) / row_lengths(change) ** 2
        return latest.moves - np.nan_to_num(share)[:, None] * (latest.moves - previous.moves)

    def _own_eta(self, batch: _Batch, moves: Floats) -> Floats:
        """The linear predictors of each group's rows, after its own move."""
        return self.equations.eta[batch.rows] + along(batch.z, moves[:, : self.equations.rank])

    def _step(self, batch: _Batch, moves: Floats, total: Floats) -> Floats:
        """One step for each group, given the gradient of all rows at its present move."""
        gradients, mean_terms = self.equations.terms(self._own_eta(batch, moves), moves, batch.rows)
        rest = total[:, : self.equations.rank] - summed(batch.z, gradients)
        step = batch.downdate.solve(rest)
        dispersion = self.equations.dispersion
        if dispersion is None or mean_terms is None:
            return step

        # The dispersion takes its step after the coordinates, which then allow for it.
        alpha = dispersion.after(moves)
        score = dispersion.score
        own = mean_terms + score.weights[batch.rows] * count_term(score.y[batch.rows], alpha)
        share_left = 1 - batch.rows.shape[1] / len(score.y)
        change = total[:, -1] - own.sum(axis=1) - step @ dispersion.cross
        change /= share_left * dispersion.information
        change = np.maximum(change, -alpha[:, 0])
        return np.column_stack([step - np.outer(change, dispersion.cross), change])

    def _rounding(self, batch: _Batch, moves: Floats) -> Floats:
        """The error from taking a group's own terms out of the total, as they may grow huge."""
        equations = self.equations
        gradients = equations.problem.gradients(self._own_eta(batch, moves), batch.rows)
        own = (np.abs(gradients) * equations.norms[batch.rows]).sum(axis=1)
        return np.finfo(float).eps * own * equations.reach

    def _maximise_without(self, group: int) -> None:
        """Run Newton's method on the other rows, from the fit to all of them."""
        equations = self.equations
        problem = equations.problem
        others = np.flatnonzero(self.groups.codes != group)
        rows = replace(problem.rows, offset=equations.eta).take(others)
        rest = replace(problem, rows=rows, y=problem.y[others])
        solution = maximise(rest, np.zeros(equations.rank))
        self.moves[group, : equations.rank] = solution.coordinates
        self.moves[group, equations.rank :] = solution.dispersion - problem.family.dispersion
