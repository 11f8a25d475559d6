"""The continuous ranked probability score, ∫ (F(t) − 1{y ≤ t})² dt, and the mean of atoms."""

from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms.base import PooledAtoms
from conformal_stats.core.atoms.pool import Pool, rank_among
from conformal_stats.core.families.family import Support
from conformal_stats.core.ranks import Sign

# --------------------------------------------------------------------------------------------------
# The closed form of the CRPS, for atoms that are a line of their scores.

# Atoms that move with x are sorted row by row up to this many in all.
EXACT_CELLS = 5 * 10**7
# Past that, a CRPS or a mean is off by at most this share of the mean distance from the atoms.
TOLERANCE = 0.025


class _StepFunction(NamedTuple):
    """A function's height between sorted scores, and its integral up to each of them."""

    heights: Floats
    integrals: Floats


class Integrals:
    """Running integrals of the distribution function of a pool's scores, from prefix sums.

    A `floor` or a `ceiling` is a score to which those beyond it are moved.
    """

    def __init__(self, pool: Pool) -> None:
        self.ordered = pool.ordered()
        self.cumulative = pool.cumulative()
        self.total = self.cumulative[-1]

    def _step_function(self, heights: Floats) -> _StepFunction:
        # Integrals start at the middle score, so that a far outlier swamps no digits.
        middle = len(self.ordered) // 2
        areas = heights[1:-1] * np.diff(self.ordered)
        before = -areas[:middle][::-1].cumsum()[::-1]
        return _StepFunction(heights, np.concatenate([before, [0.0], areas[middle:].cumsum()]))

    @cached_property
    def _under(self) -> _StepFunction:
        return self._step_function(self.cumulative)

    @cached_property
    def _over(self) -> _StepFunction:
        return self._step_function(self.total - self.cumulative)

    @cached_property
    def _product(self) -> _StepFunction:
        return self._step_function(self._under.heights * self._over.heights)

    def _integrate(self, t: Floats, *functions: _StepFunction) -> list[Floats]:
        rank = rank_among(self.ordered, t)
        knot = rank - (rank > len(self.ordered) // 2)
        past = t - self.ordered[knot]
        return [each.integrals[knot] + each.heights[rank] * past for each in functions]

    def _from(self, function: _StepFunction, floor: Floats | None) -> Floats:
        return function.integrals[0] if floor is None else self._integrate(floor, function)[0]

    def _to(self, function: _StepFunction, ceiling: Floats | None) -> Floats:
        return function.integrals[-1] if ceiling is None else self._integrate(ceiling, function)[0]

    def distance(
        self, t: Floats, floor: Floats | None = None, ceiling: Floats | None = None
    ) -> Floats:
        """Σ mass · |score − t|, for t between the floor and the ceiling."""
        under, over = self._integrate(t, self._under, self._over)
        return (under - self._from(self._under, floor)) + (self._to(self._over, ceiling) - over)

    def spread(self, floor: Floats | None = None, ceiling: Floats | None = None) -> Floats:
        """Σ over pairs of scores of their masses times their distance."""
        return self._to(self._product, ceiling) - self._from(self._product, floor)


# --------------------------------------------------------------------------------------------------
# The CRPS and the mean of any atoms, in any units, in time that is linear in the rows.
#
# Few atoms are listed. Of many, the distribution function is computed exactly on a grid, which
# brackets the atoms between its points. A row's grid is refined until its error is within
# `TOLERANCE`. A grid that holds every possible count has no error.

# A monotone function, which gives the units of the answer.
Convert = Callable[[Floats], Floats]

_FIRST_POINTS = 72
_REFINEMENT = 3
# Where an atom is a quantile that must be searched for, it costs this many times as much.
_SEARCH_COST = 100


class Cells(NamedTuple):
    """For each row, ranges that hold its atoms, in rising order, with the share up to each."""

    lows: Floats
    highs: Floats
    share_at_or_below: Floats

    @property
    def shares(self) -> Floats:
        return np.diff(self.share_at_or_below, axis=1, prepend=0.0)

    def distance(self, y: Floats) -> Floats:
        """At least this far, on average, do the atoms lie from y."""
        gaps = np.maximum(self.lows - y[:, None], y[:, None] - self.highs)
        return np.sum(self.shares * np.maximum(gaps, 0.0), axis=1)


class _Estimate(NamedTuple):
    """A value for each row, a bound on its error, and the distance that this is a share of."""

    values: Floats
    errors: Floats
    distances: Floats


def crps_of_atoms(
    atoms: PooledAtoms, support: Support, y: Floats, convert: Convert | None
) -> Floats:
    """That of each row's atoms, once they are moved to the nearest possible response."""
    values = np.full(len(y), np.nan)
    if convert is None and not support.discrete:
        inside = support.clip(y)
        values = atoms.quick_crps(inside, support) + np.abs(inside - y)

    def of_list(listed: Floats, masses: Floats | None, rows: Ints) -> Floats:
        return np.where(
            np.isinf(listed).any(axis=1), np.inf, crps_of_matrix(listed, masses, y[rows])
        )

    def of_cells(cells: Cells, rows: Ints) -> _Estimate:
        return _crps_of_cells(cells, y[rows])

    return _fill_in(values, atoms, support, convert, of_list, of_cells)


def mean_of_atoms(atoms: PooledAtoms, support: Support, convert: Convert | None) -> Floats:
    values = np.full(len(atoms.centre), np.nan)
    if convert is None and not support.discrete and atoms.has_closed_average:
        values = atoms.average()
        # Atoms outside the support would have to be moved first.
        if support.lowest > -np.inf:
            values[atoms.quantile(Fraction(0)) < support.lowest] = np.nan
        if np.any(support.highest < np.inf):
            values[atoms.quantile(Fraction(1)) > support.highest] = np.nan

    def of_list(listed: Floats, masses: Floats | None, rows: Ints) -> Floats:
        if masses is None:
            return listed.mean(axis=1)
        # An infinite value without mass adds nothing.
        return np.average(np.where(masses > 0, listed, 0.0), axis=1, weights=masses)

    def of_cells(cells: Cells, rows: Ints) -> _Estimate:
        shares = cells.shares
        means = np.sum(shares * (cells.lows + cells.highs), axis=1, where=shares > 0) / 2
        errors = np.sum(shares * (cells.highs - cells.lows), axis=1, where=shares > 0) / 2
        return _Estimate(means, errors, cells.distance(means))

    return _fill_in(values, atoms, support, convert, of_list, of_cells)


def _fill_in(
    values: Floats,
    atoms: PooledAtoms,
    support: Support,
    convert: Convert | None,
    of_list: Callable[[Floats, Floats | None, Ints], Floats],
    of_cells: Callable[[Cells, Ints], _Estimate],
) -> Floats:
    """Answer for the rows whose value is still NaN."""
    pending = np.flatnonzero(np.isnan(values))
    cost = 1 if atoms.map.pieces else _SEARCH_COST
    points = _FIRST_POINTS
    ends = None
    with np.errstate(invalid="ignore"):
        while points < atoms.count and len(pending) * atoms.count * cost > EXACT_CELLS:
            ends = ends or [
                support.nearest(atoms.quantile(Fraction(p)), atoms.centre) for p in (0, 1)
            ]
            for block in blocks(len(pending), points // 8, "Integrating"):
                rows = pending[block]
                cells = _cells(atoms, support, rows, ends[0][rows], ends[1][rows], points)
                found = of_cells(_converted(cells, convert), rows)
                is_sure = found.errors <= TOLERANCE * found.distances
                values[rows] = np.where(is_sure | np.isinf(found.values), found.values, np.nan)
            pending = pending[np.isnan(values[pending])]
            points *= _REFINEMENT
        for block in blocks(len(pending), atoms.count, "Listing atoms"):
            rows = pending[block]
            listed = support[rows, None].nearest(atoms.matrix(rows), atoms.centre[rows, None])
            listed = listed if convert is None else convert(listed)
            values[rows] = of_list(listed, atoms.masses_of(rows), rows)
    return values


def _cells(
    atoms: PooledAtoms, support: Support, rows: Ints, least: Floats, most: Floats, points: int
) -> Cells:
    """Cut the range of some rows' atoms, where the fit's own map puts a grid of ranks."""
    counts_all = support.discrete & (most - least < points)
    if counts_all.all():
        points = int((most - least).max()) + 1
    edges = least[:, None] + np.arange(points)
    spaced = rows[~counts_all]
    if len(spaced):
        # The ranks lie closer in the tails, where the atoms lie further apart.
        shares = (1 - np.cos(np.linspace(0, np.pi, points))) / 2
        masses = shares * atoms.pool.total * (1 - 1e-9)
        scores = atoms.pool.score_past(
            masses.astype(int) if atoms.pool.masses is None else masses, Sign.KEPT
        )
        guesses = atoms.map[spaced, None].response(scores)
        edges[~counts_all] = np.floor(guesses) if support.discrete else guesses
    # Many atoms may have been moved to the top of the support, so that is a cell of its own.
    last = most - (1 if support.discrete else 4 * support.tolerance(most, atoms.centre[rows]))
    edges = np.sort(edges.clip(least[:, None], np.maximum(last, least)[:, None]), axis=1)
    edges[:, 0] = least
    edges[:, -1] = most
    share_at_or_below = (edges == most[:, None]).astype(float)
    is_fresh = np.diff(edges, axis=1, prepend=-np.inf) > 0
    # Column by column, neighbouring questions have like scores, which speeds the searches.
    places, lines = np.nonzero((is_fresh & (share_at_or_below == 0)).T)
    limits = support.just_past(edges[lines, places], atoms.centre[rows[lines]])
    totals = np.broadcast_to(atoms.total, len(atoms.centre))[rows[lines]]
    share_at_or_below[lines, places] = atoms.below(rows[lines], limits) / totals
    lows = np.minimum(np.column_stack([least, edges[:, :-1] + support.discrete]), edges)
    return Cells(lows, edges, np.maximum.accumulate(share_at_or_below, axis=1))


def _converted(cells: Cells, convert: Convert | None) -> Cells:
    if convert is None:
        return cells
    lows = convert(cells.lows)
    highs = convert(cells.highs)
    if not (lows[:, 0] > highs[:, -1]).any():
        return Cells(lows, highs, cells.share_at_or_below)
    return Cells(highs[:, ::-1], lows[:, ::-1], cells.shares[:, ::-1].cumsum(axis=1))


def _crps_of_cells(cells: Cells, y: Floats) -> _Estimate:
    """Put each cell's atoms at its middle. An atom moves the CRPS at the rate 2 |F − 1{y ≤ t}|."""
    shares = cells.shares
    gaps = (cells.lows + cells.highs) / 2 - y[:, None]
    mid_ranks = cells.share_at_or_below - shares / 2
    values = 2 * np.sum(shares * gaps * ((gaps > 0) - mid_ranks), axis=1)
    below_y = np.where(cells.lows < y[:, None], mid_ranks, 0.0)
    above_y = np.where(cells.highs > y[:, None], 1 - mid_ranks, 0.0)
    errors = np.sum(shares * (cells.highs - cells.lows) * np.maximum(below_y, above_y), axis=1)
    is_infinite = np.isinf(cells.lows[:, 0]) | np.isinf(cells.highs[:, -1])
    return _Estimate(np.where(is_infinite, np.inf, values), errors, cells.distance(y))


def crps_of_matrix(atoms: Floats, masses: Floats | None, y: Floats) -> Floats:
    """From every atom of each row, as twice the mean pinball loss."""
    gaps = atoms - y[:, None]
    if masses is None:
        gaps.sort(axis=1)
        count = atoms.shape[1]
        ranked = gaps @ ((np.arange(count) + 0.5) / count)
        return 2 * (np.maximum(gaps, 0, out=gaps).sum(axis=1) - ranked) / count
    order = np.argsort(gaps, axis=1)
    gaps = np.take_along_axis(gaps, order, axis=1)
    shares = np.take_along_axis(np.broadcast_to(masses, atoms.shape), order, axis=1)
    shares /= shares.sum(axis=1, keepdims=True)
    mid_ranks = shares.cumsum(axis=1) - shares / 2
    return 2 * (shares * gaps * ((gaps > 0) - mid_ranks)).sum(axis=1)
