"""Coverage along a formula, `by="~ terms"`, after Gibbs, Cherian and Candès (2025)."""

from dataclasses import dataclass
from fractions import Fraction
from weakref import WeakKeyDictionary

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import blocks
from conformal_stats.choices import Choice
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.ranks import Side, Sign, Tail
from conformal_stats.core.request import BY_FORMULA
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.base import RULES, FitRule, ends_at

# --------------------------------------------------------------------------------------------------
# The simplex method for many quantile regressions that differ in one linear term.
#
# Each problem is to minimise Σ ρ_τ(sᵢ − zᵢᵀβ) − tiltᵀβ over β, where ρ_τ is the pinball loss. A
# vertex is a plane through as many rows as z has columns, and those rows are its basis. All the
# problems start from one vertex and pivot together, among the rows that lie nearest to it.

# Stands for a row's position where there is no such row.
NO_ROW = -1
_CANDIDATES_PER_COLUMN = 10
_GROWTH = 3
# A row whose fitted value moves less than this along an edge of unit length is parallel to it.
_PARALLEL = 1e-9
# Up to this many rows, the first vertex is sought among all of them at once.
_FEW_ROWS = 2000


def slope_tolerance(rows: int) -> float:
    """The most by which rounding changes a slope of the objective."""
    return 1e-10 + 1e-14 * rows


@dataclass(frozen=True, eq=False)
class Optima:
    """The basis at which each problem ended. It is an optimum only where `is_bounded`."""

    bases: Ints
    is_bounded: Mask


class Vertex:
    """A plane through the `basis` rows. `z` is whitened, and no further score lies on the plane.

    The rows are kept in rising order of their `distances`: the least change in β that takes the
    plane across them. `sides` is 1 above the plane, −1 below it, and 0 in the basis.
    """

    def __init__(self, z: Floats, scores: Floats, level: float, basis: Ints) -> None:
        self.inverse = np.linalg.inv(z[basis])
        residuals = scores - z @ np.linalg.solve(z[basis], scores[basis])
        residuals[basis] = 0.0
        distances = np.abs(residuals) / np.maximum(np.linalg.norm(z, axis=1), 1e-100)
        distances[basis] = np.arange(-len(basis), 0)
        self.order = np.argsort(distances)
        self.ranks = np.empty_like(self.order)
        self.ranks[self.order] = np.arange(len(z))
        self.distances = distances[self.order]
        self.z = z[self.order]
        self.residuals = residuals[self.order]
        self.sides = np.where(self.residuals < 0, -1.0, 1.0)
        self.sides[: len(basis)] = 0.0
        # Minus the loss's gradient, with each basic row halfway between its two slopes.
        self.descent = np.sum(self.z.T * (level - 0.5 + self.sides / 2), axis=1)

    def minimise(self, tilts: Floats, removed: Ints | None = None) -> Optima:
        """Solve a problem for each row of `tilts`, without the row `removed` if that is given."""
        count, width = tilts.shape
        descents = self.descent + tilts
        removed = np.full(count, NO_ROW) if removed is None else self.ranks[removed]
        bases = np.empty((count, width), int)
        is_bounded = np.empty(count, bool)
        pending = np.arange(count)
        candidates = _CANDIDATES_PER_COLUMN * (width + 1)
        while len(pending):
            candidates = min(candidates, len(self.z))
            is_final = np.ones(len(pending), bool)
            for block in blocks(len(pending), 4 * max(candidates, width**2), "Pivoting"):
                problems = pending[block]
                found = _Descent(self, candidates, descents[problems], removed[problems]).run()
                bases[problems] = found.bases
                is_bounded[problems] = found.is_bounded
                if candidates < len(self.z):
                    is_final[block] = self._holds_for_all(found, candidates, removed[problems])
            pending = pending[~is_final]
            candidates *= _GROWTH
        return Optima(self.order[bases], is_bounded)

    def side_of(self, rows: Ints) -> Floats:
        return self.sides[self.ranks[rows]]

    def _holds_for_all(self, found: Optima, candidates: int, removed: Ints) -> Mask:
        """Mark the optima that leave every row beyond the candidates on its side."""
        moves = np.linalg.solve(self.z[found.bases], self.residuals[found.bases, None])[..., 0]
        reach = np.searchsorted(self.distances, np.linalg.norm(moves, axis=1), side="right")
        holds = found.is_bounded.copy()
        start = candidates
        while len(doubtful := np.flatnonzero(holds & (reach > start))):
            near = slice(start, start + min(start, 4096))
            after = self.residuals[near] - moves[doubtful] @ self.z[near].T
            has_crossed = after * self.sides[near] < 0
            has_crossed &= start + np.arange(after.shape[1]) != removed[doubtful, None]
            holds[doubtful] = ~has_crossed.any(axis=1)
            start = near.stop
        return holds


class _Descent:
    """Some problems on their way down from a vertex. Each array has a row per unsolved one."""

    def __init__(self, start: Vertex, candidates: int, descents: Floats, removed: Ints) -> None:
        count, width = descents.shape
        self.z = start.z[:candidates]
        self.residuals = start.residuals[:candidates]
        self.tolerance = slope_tolerance(len(start.z))
        self.problems = np.arange(count)
        self.removed = removed
        self.bases = np.tile(np.arange(width), (count, 1))
        self.inverses = np.tile(start.inverse, (count, 1, 1))
        # A removed row has no kink, so the plane passes it freely, as it does a basic row.
        self.sides = start.sides[:candidates] * (np.arange(candidates) != removed[:, None])
        self.fixed_descents = descents - self.sides @ self.z / 2

    def run(self) -> Optima:
        optima = Optima(self.bases.copy(), np.ones(len(self.bases), bool))
        while len(self.problems):
            descents = self.fixed_descents + self.sides @ self.z / 2
            falls = (descents[:, None, :] @ self.inverses)[:, 0]
            kinks = 0.5 * (self.bases != self.removed[:, None])
            gains = np.abs(falls) - kinks
            # Of the edges that lead down, take the steepest.
            lengths = np.sqrt(np.einsum("pij,pij->pj", self.inverses, self.inverses))
            leaving = np.where(gains > self.tolerance, gains / lengths, 0.0).argmax(axis=1)
            gain = _pick(gains, leaving)
            direction = np.sign(_pick(falls, leaving))

            goes_on = gain > self.tolerance
            optima.bases[self.problems[~goes_on]] = self.bases[~goes_on]
            self._keep(goes_on)
            is_stopped = self._pivot(leaving[goes_on], direction[goes_on], gain[goes_on])
            optima.is_bounded[self.problems[~is_stopped]] = False
            self._keep(is_stopped)
        return optima

    def _keep(self, kept: Mask) -> None:
        if kept.all():
            return
        self.problems = self.problems[kept]
        self.removed = self.removed[kept]
        self.bases = self.bases[kept]
        self.inverses = self.inverses[kept]
        self.sides = self.sides[kept]
        self.fixed_descents = self.fixed_descents[kept]

    def _pivot(self, leaving: Ints, direction: Floats, gain: Floats) -> Mask:
        """Follow each edge for as long as it leads down. Mark those that some row stopped."""
        each = np.arange(len(leaving))
        edges = self.inverses[each, :, leaving]
        moves = (self.inverses @ self.residuals[self.bases, None])[..., 0]
        distances = np.abs(self.residuals - moves @ self.z.T)
        speeds = (edges * direction[:, None]) @ self.z.T
        speeds *= self.sides
        speeds *= speeds > _PARALLEL * np.linalg.norm(edges, axis=1, keepdims=True)
        # The row that the plane meets first has the greatest speed over distance.
        closing_rates = speeds / (distances + 1e-200)

        entering = self._cross(closing_rates, speeds, gain - self.tolerance)
        is_stopped = entering != NO_ROW
        left = self.bases[each, leaving]
        self.sides[each, left] = -direction * (left != self.removed)
        self.sides[each, entering] = 0.0
        self.bases[each, leaving] = entering

        weights = (self.z[entering, None, :] @ self.inverses)[:, 0]
        edges /= np.where(is_stopped, weights[each, leaving], 1.0)[:, None]
        weights[each, leaving] -= 1.0
        self.inverses -= edges[:, :, None] * weights[:, None, :]
        return is_stopped

    def _cross(self, closing_rates: Floats, speeds: Floats, gain: Floats) -> Ints:
        """Pass rows until their speeds use up the gain, and return the row at which they do."""
        entering = closing_rates.argmax(axis=1)
        # Mostly the first row does, and nothing needs sorting.
        far = np.flatnonzero(_pick(speeds, entering) < gain)
        order = np.argsort(-closing_rates[far], axis=1)
        is_passed = np.cumsum(speeds[far[:, None], order], axis=1) < gain[far, None]
        entering[far] = np.where(is_passed[:, -1], NO_ROW, _pick(order, is_passed.argmin(axis=1)))
        problems, places = np.nonzero(is_passed)
        self.sides[far[problems], order[problems, places]] *= -1
        return entering


def _pick(matrix: Floats, columns: Ints) -> Floats:
    """One entry from each row."""
    return matrix[np.arange(len(matrix)), columns]


def quantile_vertex(z: Floats, scores: Floats, level: float) -> Vertex:
    """The vertex of the plain quantile regression, found on ever larger shares of the rows."""
    from scipy.linalg import qr

    width = z.shape[1]
    basis = qr(z.T, mode="r", pivoting=True)[1][:width]
    strides = [1]
    while len(z) > _FEW_ROWS * strides[0]:
        strides.insert(0, 5 * strides[0])
    for stride in strides:
        is_chosen = np.arange(len(z)) % stride == 0
        is_chosen[basis] = True
        chosen = np.flatnonzero(is_chosen)
        start = Vertex(z[chosen], scores[chosen], level, np.searchsorted(chosen, basis))
        basis = chosen[start.minimise(np.zeros((1, width))).bases[0]]
    return Vertex(z, scores, level, basis)


# --------------------------------------------------------------------------------------------------
# Cutoffs that cover along a formula, after Gibbs, Cherian and Candès (2023).
#
# The cutoff of level τ at a row with terms φ is the least φᵀβ among the β that minimise
# Σ ρ_τ(sᵢ − φᵢᵀβ) − τ φᵀβ. Where nothing minimises that, it is infinite.

# Tied scores are parted by about this share of a typical one, so that every pivot makes progress.
# That only chooses among bases: cutoffs come from the scores as they were.
_JITTER = 1e-10
# A row lies outside the span of others if they miss a column by this share of its size.
_OUTSIDE_SPAN = 1e-6
_ARITHMETIC_ERROR = 1e-11


class ConditionalCutoffs:
    """The cutoffs of one level, from calibration rows with the terms `x` and these `scores`."""

    def __init__(self, x: Floats, scores: Floats, level: float) -> None:
        self.scores = scores
        self.level = level
        self.basis = find_basis(x)
        self.z = self.basis.whiten(x)
        self.loadings = self.z.T @ (x - self.basis.centre) / len(x)
        # A slightly weaker tilt picks, among the minimisers, the one with the least cutoff.
        self.reluctance = 100 * slope_tolerance(len(x))
        sizes = np.abs(scores[scores != 0])
        typical = np.median(sizes) if len(sizes) else 1.0
        noise = np.random.default_rng(0).uniform(-1, 1, len(scores))
        parted = scores + _JITTER * (typical + np.abs(scores)) * noise
        self.vertex = quantile_vertex(self.z, parted, level)

    def at(self, x: Floats) -> Floats:
        """The cutoffs of new rows."""
        distinct, copies = _distinct_rows(x)
        z = self.basis.whiten(distinct)
        inside = self._in_span(distinct, z)
        optima = self.vertex.minimise((self.level - self.reluctance) * z[inside])
        cutoffs = np.full(len(distinct), np.inf)
        cutoffs[inside] = self._heights(z[inside], optima)
        return cutoffs[copies]

    def held_out(self) -> Floats:
        """The cutoff of each calibration row, from the others."""
        everyone = np.arange(len(self.z))
        # To tilt by a row is to count it as above the plane, wherever the plane goes.
        lifts = (1 - self.vertex.side_of(everyone)) / 2 - self.reluctance
        optima = self.vertex.minimise(lifts[:, None] * self.z, removed=everyone)
        return self._heights(self.z, optima)

    def _in_span(self, x: Floats, z: Floats) -> Mask:
        """Mark the rows that keep each linear relation that holds among the calibration rows."""
        aliased = np.setdiff1d(np.arange(x.shape[1]), self.basis.kept)
        centred = x[:, aliased] - self.basis.centre[aliased]
        missed = np.abs(centred - z @ self.loadings[:, aliased])
        allowed = _OUTSIDE_SPAN * (self.basis.spread[aliased] + np.abs(centred))
        allowed += _ARITHMETIC_ERROR * np.abs(self.basis.centre[aliased])
        return (missed <= allowed).all(axis=1)

    def _heights(self, z: Floats, optima: Optima) -> Floats:
        """The height of each row's own plane at that row."""
        heights = np.empty(len(z))
        for block in blocks(len(z), z.shape[1] ** 2):
            bases = optima.bases[block]
            scores = self.scores[bases]
            shares = np.linalg.solve(self.z[bases].transpose(0, 2, 1), z[block, :, None])[..., 0]
            # A row with the terms of a basic row gets exactly its score, so that ties stay ties.
            whole = shares.round()
            shares = np.where(np.abs(shares - whole) < _ARITHMETIC_ERROR, whole, shares)
            heights[block] = np.sum(shares * scores, axis=1)
        return np.where(optima.is_bounded, heights, np.inf)


def _distinct_rows(x: Floats) -> tuple[Floats, Ints]:
    """The distinct rows of a matrix, and the position of each row among them."""
    as_bytes = np.ascontiguousarray(x).view(f"V{x.itemsize * x.shape[1]}")[:, 0]
    _, firsts, copies = np.unique(as_bytes, return_index=True, return_inverse=True)
    return x[firsts], copies


# --------------------------------------------------------------------------------------------------
# The rule behind `by="~ terms"`: each row gets its own cutoff, from a quantile regression.
#
# References
# ----------
# Gibbs, Cherian and Candès (2023), "Conformal prediction with conditional guarantees", arXiv
# 2305.12616.

_ALTERNATIVE = 'For groups, give `by` a column. For even coverage along x, use scale="auto".'


@RULES.register
class ConditionalRule(FitRule):
    """Gives each row the cutoff of a quantile regression of the scores on the terms of `by`."""

    name = "conditional"
    chosen_by = (Choice.BY_FORMULA,)
    precedence = 4
    arguments = (BY_FORMULA,)
    default_method = "split"
    intervals_only = (
        "A formula as `by` gives intervals only, and does not combine with {asked}. " + _ALTERNATIVE
    )
    cause_of_unbounded = "too few calibration rows are like them in the terms of `by`"
    cause_of_crossing = "the terms of `by` lie outside the calibration rows'"

    def __init__(self, calibration: Calibration) -> None:
        super().__init__(calibration)
        self._regressions: dict[tuple[Fraction, Side, Sign], ConditionalCutoffs] = {}
        # Both ends of a symmetric interval have the same cutoff.
        self._half_widths: WeakKeyDictionary[Atoms, dict[Fraction, Floats]] = WeakKeyDictionary()

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        assert isinstance(atoms, FixedAtoms)
        assert isinstance(tail, Fraction)
        if sign is Sign.KEPT:
            cutoffs = self._cutoffs(atoms, rows, tail, side, sign)
        else:
            known = self._half_widths.setdefault(atoms, {})
            if tail not in known:
                known[tail] = self._cutoffs(atoms, rows, tail, Side.UPPER, Sign.POSITIVE)
            cutoffs = np.maximum(known[tail], 0.0)
        return ends_at(atoms.map, cutoffs, side)

    def _cutoffs(
        self, atoms: FixedAtoms, rows: Rows | None, tail: Fraction, side: Side, sign: Sign
    ) -> Floats:
        key = (tail, side, sign)
        if key not in self._regressions:
            terms = self.calibration.rows.roles["by_x"][self.calibration.scored]
            scores = side * atoms.pool.signed(sign)
            self._regressions[key] = ConditionalCutoffs(terms, scores, float(1 - tail))
        regression = self._regressions[key]
        return regression.held_out() if rows is None else regression.at(rows.roles["by_x"])
