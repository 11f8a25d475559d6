"""Atoms whose order changes with x, searched without the matrix of new rows by scores."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, row_products
from conformal_stats.blocks import CELLS, blocks, members
from conformal_stats.core.atoms import crps
from conformal_stats.core.atoms.base import PooledAtoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.pool import Window, by_magnitude, rank_among, running_total
from conformal_stats.core.families.family import Support
from conformal_stats.core.maps import LocationScale
from conformal_stats.core.ranks import Side, Sign

# --------------------------------------------------------------------------------------------------
# Atoms whose order changes with x, searched without the matrix of new rows by calibration rows.
#
# In score units, atom i of a new row lies within reach(row) · slack(i) of score i. Only the few
# atoms whose range meets the point of interest are computed, so the answers are exact.

# With more candidates than this the scores are probably tied, and so may the new rows be.
CROWDED = 128
# Rows share a window if the masses that they seek are within this many atoms of each other.
_ATOMS_PER_WINDOW = 16
# They also share one that has no more atoms than this, over all of them.
_FEW_CELLS = 15_000
_PARTS_PER_STAGE = 8
_FEW_ROWS = 5000
# A class that spans this many powers of 2 holds every reach.
_ALL_POWERS = 2000


class MovingAtoms(PooledAtoms):
    """Atoms near where `map` would put the scores. A subclass says exactly where, in `values`."""

    reach: Floats
    # Arrays with one entry per new row, such that rows which agree in all have the same atoms.
    determinants: tuple[Floats, ...]

    @abstractmethod
    def values(self, rows: Ints, picks: Ints, side: Side, sign: Sign) -> Floats:
        """The atoms `picks` of the pool: a matrix for a column of `rows`, else pair by pair."""

    def matrix(self, rows: Ints, side: Side = Side.MIDDLE) -> Floats:
        return self.values(rows[:, None], np.arange(self.count), side, Sign.KEPT)

    def at(self, rows: Ints, picks: Ints) -> Floats:
        pairs = rows.repeat(picks.shape[1]), picks.ravel()
        return self.values(*pairs, Side.MIDDLE, Sign.KEPT).reshape(picks.shape)

    def first_past(self, mass: int | Floats, side: Side, sign: Sign) -> Floats:
        found = np.empty(len(self.centre))
        masses = np.full(len(found), mass)
        for rows, window in self.windows(mass, sign):
            if len(window.picks) > CROWDED and self._has_ties(rows):
                distinct, repeat = self._distinct(rows, masses)
                found[rows] = self.select(distinct, window, masses[distinct], side, sign)[repeat]
            else:
                found[rows] = self.select(rows, window, masses[rows], side, sign)
        return found

    @cached_property
    def _by_reach(self) -> list[tuple[float, Ints]]:
        """Among few rows, one wide window is cheaper than several narrow ones."""
        count = len(self.reach)
        if count * self.count <= CELLS // 8:
            return list(by_magnitude(self.reach, powers=_ALL_POWERS))
        return list(by_magnitude(self.reach, powers=2 if count <= _FEW_ROWS else 1))

    def windows(self, mass: int | Floats, sign: Sign) -> Iterator[tuple[Ints, Window]]:
        """Yield sets of rows, each with the atoms that can be its first past `mass`."""
        pool = self.pool
        if pool.masses is None:
            for reach, rows in self._by_reach:
                yield rows, pool.window(int(mass), sign, reach)
            return
        masses = np.broadcast_to(mass, len(self.centre))
        shared = pool.whole_window()
        for reach, rows in self._by_reach:
            shared = pool.narrowed(shared, np.min(mass), np.max(mass), sign, reach)
            yield from self._by_mass(rows, shared, masses, sign, reach)

    def _by_mass(
        self, rows: Ints, window: Window, masses: Floats, sign: Sign, reach: float
    ) -> Iterator[tuple[Ints, Window]]:
        """Divide rows by the mass that they seek, in stages, so that few sorts are long."""
        pool = self.pool
        least_width = _ATOMS_PER_WINDOW * pool.total / len(pool)
        width = max(least_width, np.ptp(masses[rows]) / _PARTS_PER_STAGE)
        for _, batch in members((masses[rows] / width).astype(np.intp)):
            part = rows[batch]
            narrow = pool.narrowed(window, masses[part].min(), masses[part].max(), sign, reach)
            if width == least_width or len(part) * len(narrow.picks) <= _FEW_CELLS:
                yield part, narrow
            else:
                yield from self._by_mass(part, narrow, masses, sign, reach)

    def select(self, rows: Ints, window: Window, masses: Floats, side: Side, sign: Sign) -> Floats:
        """Compute a window's atoms, and find each row's first past its mass."""
        found = np.empty(len(rows))
        for block in blocks(len(rows), len(window.picks) + 8, "Ranking"):
            atoms = self.values(rows[block, None], window.picks, side, sign)
            if self.pool.masses is None:
                rank = int(masses[0] - window.mass_below)
                atoms.partition(rank, axis=1)
                found[block] = atoms[:, rank]
            else:
                remaining = masses[block] - window.mass_below
                found[block] = weighted_select(atoms, self.pool.masses[window.picks], remaining)
        return found

    def below(self, rows: Ints, y: Floats, side: Side = Side.MIDDLE) -> Floats:
        return self.masses_below(rows, y[None], side)[0]

    def straddle(self, rows: Ints, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        mass_below, mass_at_or_below = self.masses_below(rows, np.array([low, high]), Side.MIDDLE)
        return mass_below, mass_at_or_below

    def masses_below(self, rows: Ints, y: Floats, side: Side) -> Floats:
        """The mass below each line of `y`. Its lines are close, and in increasing order."""
        if len(rows) * self.count <= CELLS // 8:
            return self.count_all(rows, y, side)
        limits = self.map.rows(rows).threshold(y)
        thresholds = limits[0]
        order = np.argsort(thresholds)
        # Equal questions are neighbours now, and need one answer.
        is_tied = thresholds[order[1:]] == thresholds[order[:-1]]
        if is_tied.any():
            is_tied &= (y[:, order[1:]] == y[:, order[:-1]]).all(axis=0)
            is_tied = self._alike(rows[order[1:]], rows[order[:-1]], is_tied)
        is_fresh = np.append(True, ~is_tied)
        fresh = order[is_fresh]
        answers = np.empty((len(y), len(fresh)))
        for block in blocks(len(fresh), 32, "Counting"):
            asked = fresh[block]
            answers[:, block] = self._count_near(rows[asked], y[:, asked], limits[:, asked], side)
        masses = np.empty(y.shape)
        masses[:, order] = answers[:, np.cumsum(is_fresh) - 1]
        return masses

    def count_all(self, rows: Ints, y: Floats, side: Side) -> Floats:
        masses = np.empty(y.shape)
        for block in blocks(len(rows), self.count, "Counting"):
            is_below = self.matrix(rows[block], side) < y[:, block, None]
            if self.pool.masses is None:
                masses[:, block] = is_below.sum(axis=2)
            else:
                masses[:, block] = is_below @ self.pool.masses
        return masses

    def _count_near(self, rows: Ints, y: Floats, limits: Floats, side: Side) -> Floats:
        """In each class of atoms, only a run of scores around `limits`, those of y, is in doubt."""
        runs = self.pool.runs_in_doubt(limits[0], limits[-1], self.reach[rows])
        masses = np.tile(runs.mass_below, (len(y), 1))
        in_doubt = runs.lengths.sum(axis=1)

        crowded = in_doubt > (self.count / 10 if len(y) == 1 else 8 * CROWDED)
        if len(y) == 1 and crowded.any():
            masses[:, crowded] = self.count_all(rows[crowded], y[:, crowded], side)
        elif crowded.any():
            # Scores that tie between two values are in no doubt for either alone.
            each_line = zip(y[:, crowded], limits[:, crowded], strict=True)
            masses[:, crowded] = [
                self._count_near(rows[crowded], values[None], scores[None], side)[0]
                for values, scores in each_line
            ]
        in_doubt[crowded] = 0

        for asked in self._batches_in_doubt(in_doubt):
            picks = self.pool.picks_in(runs.starts[asked], runs.lengths[asked])
            counts = in_doubt[asked]
            lines = y[:, asked].repeat(counts, axis=1), limits[:, asked].repeat(counts, axis=1)
            weighed = self.lie_below(rows[asked].repeat(counts), picks, *lines, side)
            if self.pool.masses is not None:
                weighed = weighed * self.pool.masses[picks]
            firsts = counts.cumsum() - counts
            masses[:, asked] += np.add.reduceat(weighed, firsts, axis=1, dtype=float)
        return masses

    def _batches_in_doubt(self, lengths: Ints) -> list[Ints]:
        """Cut the rows that have atoms in doubt into batches that fit the cache."""
        doubtful = np.flatnonzero(lengths)
        if len(doubtful) == 0:
            return []
        pairs = 2 * CELLS // sum(values[0].size for values in self.determinants)
        cuts = np.flatnonzero(np.diff(lengths[doubtful].cumsum() // pairs)) + 1
        return np.split(doubtful, cuts)

    def lie_below(self, rows: Ints, picks: Ints, y: Floats, limits: Floats, side: Side) -> Mask:
        """Whether each row's atom is below each line of `y`, whose thresholds are `limits`."""
        return self.values(rows, picks, side, Sign.KEPT) < y

    def _has_ties(self, rows: Ints) -> bool:
        sample = self.centre[rows[:2000]]
        return len(np.unique(sample)) < len(sample)

    def _alike(self, rows: Ints, others: Ints, among: Mask) -> Mask:
        """Mark the pairs of new rows, `among` those marked, that have the same atoms."""
        alike = among.copy()
        pairs = np.flatnonzero(among)
        for values in self.determinants:
            differs = values.take(rows[pairs], axis=0) != values.take(others[pairs], axis=0)
            alike[pairs[np.nonzero(differs)[0]]] = False
        return alike

    def _distinct(self, rows: Ints, masses: Floats) -> tuple[Ints, Ints]:
        """Pick one of each set of rows with the same question, and say which stands for each."""
        order = np.lexsort((self.reach[rows], self.centre[rows]))
        ordered = rows[order]
        is_tied = (np.diff(self.centre[ordered]) == 0) & (np.diff(masses[ordered]) == 0)
        is_fresh = np.append(True, ~self._alike(ordered[1:], ordered[:-1], is_tied))
        repeat = np.empty(len(rows), dtype=np.intp)
        repeat[order] = np.cumsum(is_fresh) - 1
        return ordered[is_fresh], repeat


def weighted_select(atoms: Floats, masses: Floats, sought: Floats) -> Floats:
    """In each row of a matrix, the least atom at which the cumulative mass exceeds `sought`."""
    order = np.argsort(atoms, axis=1)
    cumulative = masses[order].cumsum(axis=1)
    ranks = np.count_nonzero(cumulative[:, :-1] <= sought[:, None], axis=1)
    each = np.arange(len(atoms))
    return atoms[each, order[each, ranks]]


def products(of_rows: Floats, rows: Ints, of_atoms: Floats, picks: Ints) -> Floats:
    """Dot products of rows with atoms, shaped as `MovingAtoms.values` asks."""
    left = of_rows.take(rows.ravel(), axis=0)
    right = of_atoms.take(picks, axis=0)
    return left @ right.T if rows.ndim == 2 else row_products(left, right)


# --------------------------------------------------------------------------------------------------
# Moving atoms whose drift from their scores is nearly linear, which gives fast averages.

# Atoms that differ by less than this share of their size differ by rounding alone.
_SAME_ATOM = 1e-13
# The most by which atoms that pass each other may change a CRPS, in mean absolute scores.
_REORDERING = 1e-5


class DriftingAtoms(MovingAtoms):
    """Moving atoms under a location-scale score. `is_linear` says that `drift` is exact."""

    map: LocationScale
    is_linear = False

    @abstractmethod
    def drift(self) -> tuple[Floats, Floats]:
        """U and V such that, to first order, atom i of row j is at score i + U[i] · V[j]."""

    def select(self, rows: Ints, window: Window, masses: Floats, side: Side, sign: Sign) -> Floats:
        """Under a perfect fit every atom is in the window, and any one of them will do."""
        if len(window.picks) > CROWDED:
            with np.errstate(over="ignore", invalid="ignore"):
                lower, upper = self.pool.limits(self.reach[rows].max(), window.picks, sign)
                spans = self.map.unit[rows] * (upper.max() - lower.min())
            if (spans <= _SAME_ATOM * np.abs(self.centre[rows])).all():
                return self.values(rows[:, None], window.picks[:1], side, sign)[:, 0]
        return super().select(rows, window, masses, side, sign)

    @property
    def has_closed_average(self) -> bool:
        return self.is_linear

    def average(self) -> Floats:
        if not self.is_linear and len(self.centre) * self.count <= crps.EXACT_CELLS // 10:
            return self.listed_average()
        of_atoms, of_rows = self.drift()
        mean_score = self.pool.mean(self.pool.scores) + of_rows @ self.pool.mean(of_atoms.T)
        return self.map.response(mean_score)

    def quick_crps(self, y: Floats, support: Support) -> Floats:
        """With the atoms left in their scores' order, the CRPS is linear in their drift."""
        if len(y) * self.count <= crps.EXACT_CELLS:
            return super().quick_crps(y, support)
        # In the order of their scores, the rows' searches stay in the cache.
        rows = np.argsort(self.map.threshold(y))
        unmoved = FixedAtoms(self.map.rows(rows), self.pool)
        floor, ceiling = unmoved.edges(support[rows])
        t = unmoved.map.threshold(y[rows])
        shares = np.diff(self.pool.cumulative()) / self.total
        change = self._change_by_drift(rows, shares, t, floor, ceiling)
        found = unmoved.quick_crps(y[rows], support[rows]) + self.map.unit[rows] * change
        points = [point for point in (t, floor, ceiling) if point is not None]
        values = np.empty(len(y))
        values[rows] = np.where(
            self._keeps_its_order(self.reach[rows], shares, points), found, np.nan
        )
        return values

    def _change_by_drift(
        self, rows: Ints, shares: Floats, t: Floats, floor: Floats | None, ceiling: Floats | None
    ) -> Floats:
        """Twice Σ share · drift · (1{score > t} − mid-rank), over scores inside the support."""
        of_atoms, of_rows = self.drift()
        order = self.pool.order()
        mid_ranks = shares.cumsum() - shares / 2

        def sum_below(weights: Floats, limits: Floats | None) -> Floats:
            """For each row, Σ weight · drift over the scores under its limit, or over all."""
            if limits is None:
                by_pick = np.empty(self.count)
                by_pick[order] = weights
                return (of_rows @ (by_pick @ of_atoms))[rows]
            ranks = rank_among(self.pool.ordered(), limits)
            sums = np.zeros(len(rows))
            for asked, totals in _partial_sums(of_atoms, order, weights, ranks):
                sums[asked] = row_products(totals, of_rows.take(rows[asked], axis=0))
            return sums

        change = sum_below(shares * (1 - mid_ranks), ceiling) - sum_below(shares, t)
        if floor is not None:
            change += sum_below(shares * mid_ranks, floor)
        return 2 * change

    def _keeps_its_order(self, reach: Floats, shares: Floats, points: list[Floats]) -> Mask:
        """Mark the rows whose CRPS hardly changes as atoms pass each other, or one of `points`."""
        is_sure = np.zeros(len(reach), dtype=bool)
        if not np.isfinite(self.pool.slack).all():
            return is_sure
        allowed = _REORDERING * np.abs(self.pool.scores - np.median(self.pool.scores)).mean()
        for bound, _ in by_magnitude(reach):
            # What holds at one reach holds at every shorter one.
            rows = np.flatnonzero((reach < bound) & ~is_sure)
            if len(rows) >= 20:
                error = self._reordering_error(bound, shares, [point[rows] for point in points])
                is_sure[rows] = error <= allowed
        return is_sure

    def _reordering_error(self, reach: float, shares: Floats, points: list[Floats]) -> Floats:
        lower, upper = self.pool.limits(reach, self.pool.order())
        by_lower = np.argsort(lower)
        by_upper = np.argsort(upper)
        starts = lower[by_lower]
        stops = upper[by_upper]
        share_begun = running_total(shares[by_lower])[starts.searchsorted(upper, "right")]
        share_ended = running_total(shares[by_upper])[stops.searchsorted(lower)]
        movement = shares * (upper - lower) / 2
        error = movement @ (share_begun - share_ended - shares)
        begun = running_total(movement[by_lower])
        ended = running_total(movement[by_upper])
        for t in points:
            error = error + 2 * (begun[rank_among(starts, t)] - ended[rank_among(stops, t)])
        return error


def _partial_sums(
    terms: Floats, order: Ints, weights: Floats, counts: Ints
) -> Iterator[tuple[Ints, Floats]]:
    """For each count k, add up the first k weighted rows of `terms`, taken in `order`.

    It yields some positions in `counts` with their sums, a block at a time, so that the sums stay
    in the cache. Counts of 0 are left out.
    """
    by_count = np.argsort(counts, kind="stable")
    ordered = counts[by_count]
    carried = np.zeros(terms.shape[1])
    for block in blocks(*terms.shape):
        totals = terms.take(order[block], axis=0) * weights[block, None]
        totals[0] += carried
        np.cumsum(totals, axis=0, out=totals)
        carried = totals[-1]
        first, last = ordered.searchsorted([block.start, block.stop], "right")
        yield by_count[first:last], totals.take(ordered[first:last] - block.start - 1, axis=0)
