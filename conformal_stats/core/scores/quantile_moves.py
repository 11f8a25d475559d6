"""Jackknife+ atoms of the quantile score, and bounds on how far they stray from the scores.

The search runs on the `angle` of each probability. On that scale, the fit without a row moves
no probability by more than the distance between its law and the full fit's.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, row_lengths, thinned
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.moving import MovingAtoms, products, weighted_select
from conformal_stats.core.atoms.pool import Pool, Window
from conformal_stats.core.families.floor import floor_of_means
from conformal_stats.core.families.laws import ROUNDING, Law, Moments, Place, angle, score_at
from conformal_stats.core.families.laws_counts import NegativeBinomialLaw
from conformal_stats.core.families.laws_curves import GREATEST_MEAN, LEAST_MEAN, ROWS_WORTH_CURVES
from conformal_stats.core.learners.leave_one_out import LeaveOneOut
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import MovedScores
from conformal_stats.core.scores.quantile_dispersion import left_out_dispersions
from conformal_stats.core.scores.quantile_model import QuantileModel

# A move that changes a typical linear predictor, or a typical law, by more than this gets no
# bound, as it would loosen the bound for all the others.
_LONGEST_BOUNDED_MOVE = 0.25
_WIDEST_ANGLE = 0.5


class Sensitivity(NamedTuple):
    """Bounds on the distance that the laws of some rows move under any one leave-out fit.

    That is `to_eta` times the change in the linear predictor, plus `to_dispersion` times the
    change in the dispersion, plus `fixed`.
    """

    to_eta: Floats
    to_dispersion: Floats
    fixed: Floats


class MovedQuantiles(MovedScores):
    """The working law under the fit without each row, or without its cluster."""

    held: Law

    def __init__(self, model: QuantileModel, left_out: LeaveOneOut, rows: Rows, y: Floats) -> None:
        assert isinstance(model.fit, LinearFit)
        self.model = model
        self.fit = model.fit
        self.family = model.fit.family
        self.moves = left_out.moves
        z, eta = self.coded(rows)
        law = self.law_at(eta, rows, model.floor)
        self.eta_scale = float(np.median(np.abs(eta))) if self.family.has_power_link else 1.0

        groups = np.arange(len(y)) if left_out.groups is None else left_out.groups
        self.floors = floor_of_means(rows.x.shape[1], len(y) - np.bincount(groups)[groups])
        self.least_floor = float(self.floors.min())
        self.greatest_floor = float(self.floors.max())

        def moments_at(moved: Floats) -> Moments:
            return law.moved_to(self.family.mean(moved)).moments(y)

        if left_out.dispersion is not None:
            self.dispersions = left_out.dispersion
        elif self.family.fits_dispersion or not self.family.has_dispersion:
            self.dispersions = np.full(len(y), model.dispersion)
        else:
            _, firsts = np.unique(groups, return_index=True)
            moves = self.moves[firsts]
            self.dispersions = left_out_dispersions(
                moments_at, z, eta, moves, groups, self.eta_scale
            )
            self.dispersions = self.dispersions[groups]
        held = law.moved_to(self.family.mean(left_out.eta))
        self.held = replace(held, dispersion=self.dispersions, floor=self.floors)
        sample = thinned(len(y), 300)
        self._measure(law[sample], z[sample], eta[sample])

    def coded(self, rows: Rows) -> tuple[Floats, Floats]:
        """The whitened design of some rows, and their linear predictors."""
        z = self.fit.basis.whiten(rows.x)
        return z, rows.plus_offset(z @ self.fit.coordinates)

    def law_at(self, eta: Floats, rows: Rows, floor: Floats | float) -> Law:
        law = self.family.working_law(self.family.mean(eta), rows)
        return replace(law, dispersion=self.model.dispersion, floor=floor)

    def _measure(self, law: Law, z: Floats, eta: Floats) -> None:
        """Find each move's length, with the dispersion weighed by what it does to typical laws."""
        pace = law.pace(law)
        slope = np.abs(law.moved_to(self.family.slope(eta)).fit)
        reach = float(np.median(pace.mean * slope * row_lengths(z))) + 1e-12
        self.dispersion_weight = float(np.median(pace.dispersion)) / reach + 1e-12
        self.dispersion_changes = np.abs(self.dispersions - self.model.dispersion)
        self.slack = row_lengths(self.moves) + self.dispersion_changes * self.dispersion_weight
        effect = max(reach, np.sqrt(z.shape[1]) / self.eta_scale)
        is_long = ~(self.slack * effect <= _LONGEST_BOUNDED_MOVE)
        # Every atom has this much slack, which leaves room for errors that no move causes.
        self.shortest = float(np.median(self.slack)) / 4 + 1e-300
        self.slack = np.maximum(self.slack, self.shortest)
        self.longest = self.slack[~is_long].max(initial=0)
        self.greatest_change = self.dispersion_changes[~is_long].max(initial=0)
        self.slack[is_long] = np.inf
        self.dispersion_changes[is_long] = np.inf

    def search_pool(self, pool: Pool) -> Pool:
        self.pool = pool
        return Pool(
            positions=pool.positions,
            scores=angle(pool.scores),
            slack=self.slack,
            masses=pool.masses,
            clusters=pool.clusters,
            sizes=None if pool.sizes is None else angle(pool.sizes),
        )

    def atoms(self, new: Rows, pool: Pool, own: float | Floats) -> Atoms:
        return QuantileAtoms(self, new, pool, own)

    def sensitivity(self, law: Law, eta: Floats, length: Floats) -> Sensitivity:
        low = eta - length * self.longest
        high = eta + length * self.longest
        # The slope of every link is monotone, or peaks at 0.
        points = [low, high, np.clip(0, low, high)]
        slope = np.max([np.abs(self.family.slope(point)) for point in points], axis=0)

        dispersion = self.model.dispersion
        least = replace(law, dispersion=max(dispersion - self.greatest_change, 0.0))
        most = replace(law, dispersion=dispersion + self.greatest_change, floor=self.greatest_floor)
        to_mean = np.zeros(len(eta))
        to_dispersion = np.zeros(len(eta))
        for floor in {self.least_floor, self.greatest_floor}:
            first = replace(least.moved_to(self.family.mean(low)), floor=floor)
            last = replace(most.moved_to(self.family.mean(high)), floor=floor)
            pace = first.pace(last)
            to_mean = np.maximum(to_mean, pace.mean)
            if self.greatest_change > 0:
                to_dispersion = np.maximum(to_dispersion, pace.dispersion)
        return Sensitivity(
            to_eta=to_mean * law.moved_to(slope).fit,
            to_dispersion=to_dispersion,
            fixed=to_mean * np.abs(most.mean - least.mean) + ROUNDING,
        )


@dataclass(frozen=True, eq=False)
class AngleMap(ScoreMap):
    """A law, with angles for its scores."""

    law: Law

    def response(self, scores: Floats | float) -> Floats:
        return self.law.response(score_at(np.asarray(scores)))

    def threshold(self, y: Floats | float) -> Floats:
        return angle(self.law.threshold(y))


class QuantileAtoms(MovingAtoms):
    """Atom i is the quantile at score i, of the law under the fit without row i."""

    def __init__(self, moved: MovedQuantiles, new: Rows, pool: Pool, own: float | Floats) -> None:
        self.moved = moved
        self.z, self.eta = moved.coded(new)
        self.law = moved.law_at(self.eta, new, moved.least_floor)
        super().__init__(AngleMap(self.law.fit, self.law), pool, own)
        self.determinants = (self.eta, self.z, *self.law.arrays())

    @cached_property
    def _lengths(self) -> Floats:
        return row_lengths(self.z)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        with np.errstate(over="ignore", invalid="ignore"):
            return self.moved.sensitivity(self.law, self.eta, self._lengths)

    @cached_property
    def reach(self) -> Floats:  # type: ignore[override]
        moved = self.moved
        with np.errstate(over="ignore", invalid="ignore"):
            by_move = self._sensitivity.to_eta * self._lengths
            by_dispersion = self._sensitivity.to_dispersion / moved.dispersion_weight
            reach = np.maximum(by_move, by_dispersion) + self._sensitivity.fixed / moved.shortest
            # Rows that reach most atoms may as well share one window.
            return np.where(reach * moved.shortest < _WIDEST_ANGLE, reach, np.inf)

    def _laws(self, rows: Ints, picks: Ints) -> Law:
        """The laws of some rows under some leave-out fits, shaped as for `values`."""
        positions = self.pool.positions[picks]
        return self._moved_laws(rows, positions, self._eta_changes(rows, positions))

    def _eta_changes(self, rows: Ints, positions: Ints) -> Floats:
        return products(self.z, rows, self.moved.moves, positions)

    def _moved_laws(self, rows: Ints, positions: Ints, eta_changes: Floats) -> Law:
        moved = self.moved
        laws = self.law[rows].moved_to(moved.family.mean(eta_changes + self.eta[rows]))
        return replace(laws, dispersion=moved.dispersions[positions], floor=moved.floors[positions])

    def _scores(self, picks: Ints, sign: Sign) -> Floats:
        return self.moved.pool.signed(sign, self.pool.positions[picks])

    def values(self, rows: Ints, picks: Ints, side: Side, sign: Sign) -> Floats:
        return self._laws(rows, picks).response(self._scores(picks, sign))

    def lie_below(self, rows: Ints, picks: Ints, y: Floats, limits: Floats, side: Side) -> Mask:
        """Most pairs are decided by the distance between the laws, and the rest by one cdf."""
        positions = self.pool.positions.take(picks)
        eta_changes = self._eta_changes(rows, positions)
        to_eta, to_dispersion, fixed = (each.take(rows) for each in self._sensitivity)
        with np.errstate(over="ignore", invalid="ignore"):
            radius = fixed + to_eta * np.abs(eta_changes)
            radius += to_dispersion * self.moved.dispersion_changes.take(positions)
        gaps = self.pool.scores.take(picks) - limits
        is_below = gaps < 0
        # An unknown radius, which is NaN, leaves the pair in doubt.
        doubtful = np.flatnonzero(~(np.abs(gaps) > radius))
        pairs = doubtful % len(rows)
        laws = self._moved_laws(rows[pairs], positions[pairs], eta_changes[pairs])
        scores = self._scores(picks[pairs], Sign.KEPT)
        is_below.put(doubtful, scores < laws.threshold(y.take(doubtful)))
        return is_below

    def select(self, rows: Ints, window: Window, masses: Floats, side: Side, sign: Sign) -> Floats:
        remaining = masses - window.mass_below
        found = self._select_by_curves(rows, window.picks, remaining, sign)
        rest = np.flatnonzero(np.isnan(found))
        if len(rest):
            found[rest] = self._select_by_step(rows[rest], window.picks, remaining[rest], sign)
        return found

    def _select_by_curves(self, rows: Ints, picks: Ints, masses: Floats, sign: Sign) -> Floats:
        """Read large counts off curves. NaN for the rows that have none."""
        found = np.full(len(rows), np.nan)
        if not isinstance(self.law, NegativeBinomialLaw) or np.ndim(self.law.weights):
            return found
        means = self.law.fit[rows]
        large = np.flatnonzero((means > LEAST_MEAN) & (means < GREATEST_MEAN))
        if len(large) < ROWS_WORTH_CURVES:
            return found
        dispersions = self.moved.dispersions[self.pool.positions[picks]]
        curves = self.law.curves(dispersions, self._scores(picks, sign), means[large])
        for block in blocks(len(large), 4 * len(picks), "Ranking"):
            some = large[block]
            laws = self._laws(rows[some, None], picks)
            limits = curves.limits(laws.fit)
            lowest = self._past(limits.lower, picks, masses[some])
            highest = self._past(limits.upper, picks, masses[some])
            found[some] = np.ceil(lowest)
            unsure = np.flatnonzero(np.ceil(lowest) != np.ceil(highest))
            if len(unsure):
                is_below = limits.upper[unsure] < lowest[unsure, None]
                is_above = limits.lower[unsure] > highest[unsure, None]
                atoms = self._atoms_in_doubt(rows[some[unsure]], picks, sign, is_below, is_above)
                found[some[unsure]] = self._past(atoms, picks, masses[some[unsure]])
        return found

    def _select_by_step(self, rows: Ints, picks: Ints, remaining: Floats, sign: Sign) -> Floats:
        """Most rows need no atom: all the scores that theirs can have lie on one step."""
        lower, upper = self.pool.limits(np.fmin(self.reach[rows].max(), 1e300), picks, sign)
        lowest = self._past(lower[None], picks, remaining.min(keepdims=True))
        highest = self._past(upper[None], picks, remaining.max(keepdims=True))
        middle = self._past(self._scores(picks, sign)[None], picks, remaining[:1])
        place = self.law[rows].place(np.broadcast_to(middle, len(rows)))
        found = place.value
        unsure = np.flatnonzero(~place.holds(lowest, highest))
        for block in blocks(len(unsure), 4 * len(picks), "Ranking"):
            some = unsure[block]
            near = Place(place.value[some], place.below[some], place.through[some])
            found[some] = self._select_closely(rows[some], picks, remaining[some], sign, near)
        return found

    def _select_closely(
        self, rows: Ints, picks: Ints, masses: Floats, sign: Sign, near: Place
    ) -> Floats:
        """Bound each atom by its own law's distance, and compute those still in doubt."""
        radius = self.law[rows, None].radius(self._laws(rows[:, None], picks))
        angles = self.pool.signed(sign, picks)
        lower = angles - radius
        upper = angles + radius
        lowest = self._past(lower, picks, masses)
        highest = self._past(upper, picks, masses)
        found = near.value
        unsure = np.flatnonzero(~near.holds(lowest, highest))
        if len(unsure):
            is_below = upper[unsure] < lowest[unsure, None]
            is_above = lower[unsure] > highest[unsure, None]
            atoms = self._atoms_in_doubt(rows[unsure], picks, sign, is_below, is_above)
            found[unsure] = self._past(atoms, picks, masses[unsure])
        return found

    def _atoms_in_doubt(
        self, rows: Ints, picks: Ints, sign: Sign, is_below: Mask, is_above: Mask
    ) -> Floats:
        """A matrix of atoms, with infinities for those that are surely not the one sought."""
        atoms = np.where(is_below, -np.inf, np.inf)
        lines, columns = np.nonzero(~is_below & ~is_above)
        atoms[lines, columns] = self.values(rows[lines], picks[columns], Side.MIDDLE, sign)
        return atoms

    def _past(self, values: Floats, picks: Ints, masses: Floats) -> Floats:
        """In each row of a matrix, the least value at which the mass of its `picks` is passed."""
        if self.pool.masses is not None:
            return weighted_select(values, self.pool.masses[picks], masses)
        rank = int(masses[0])
        return np.partition(values, rank, axis=1)[:, rank]
