"""Jackknife+ atoms of the quantile score.

The search runs on the `angle` of each probability. On that scale, the fit without a row moves
no probability by more than the distance between its law and the full fit's.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, row_lengths
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.moving import CROWDED, MovingAtoms, products, weighted_select
from conformal_stats.core.atoms.pool import Pool, Window
from conformal_stats.core.laws.base import CountLaw, Place, angle, score_at
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import MovedScores
from conformal_stats.core.scores.quantile.moves import LeftOutLaws, Sensitivity

_WIDEST_ANGLE = 0.5


class MovedQuantiles(MovedScores):
    """The quantile score under jackknife+."""

    def __init__(self, left_out: LeftOutLaws) -> None:
        self.left_out = left_out
        self.held = left_out.held

    def search_pool(self, scored: Pool) -> Pool:
        sizes = None if scored.sizes is None else angle(scored.sizes)
        return Pool(
            positions=scored.positions,
            scores=angle(scored.scores),
            slack=self.left_out.slack,
            masses=scored.masses,
            clusters=scored.clusters,
            sizes=sizes,
        )

    def atoms(self, new: Rows, scored: Pool, pool: Pool, own: float | Floats) -> Atoms:
        return QuantileAtoms(self.left_out, scored, new, pool, own)


@dataclass(frozen=True, eq=False)
class AngleMap(ScoreMap):
    """A law, with angles for its scores."""

    law: CountLaw

    def response(self, scores: Floats | float) -> Floats:
        return self.law.response(score_at(np.asarray(scores)))

    def threshold(self, y: Floats | float) -> Floats:
        return angle(self.law.threshold(y))


class QuantileAtoms(MovingAtoms):
    """Atom i is the quantile at score i, of the law under the fit without row i.

    `scored` holds the normal scores of all calibration rows, and `pool` the angles of some.
    """

    def __init__(
        self, left_out: LeftOutLaws, scored: Pool, new: Rows, pool: Pool, own: float | Floats
    ) -> None:
        self.left_out = left_out
        self.scored = scored
        self.z, self.eta = left_out.coded(new)
        self.law = left_out.law_at(self.eta, new, left_out.least_floor)
        super().__init__(AngleMap(self.law.fit, self.law), pool, own)
        self.determinants = (self.eta, self.z, *self.law.arrays())

    @cached_property
    def _lengths(self) -> Floats:
        return row_lengths(self.z)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        with np.errstate(over="ignore", invalid="ignore"):
            return self.left_out.sensitivity(self.law, self.eta, self._lengths)

    @cached_property
    def reach(self) -> Floats:  # type: ignore[override]
        left_out = self.left_out
        with np.errstate(over="ignore", invalid="ignore"):
            by_move = self._sensitivity.to_eta * self._lengths
            by_dispersion = self._sensitivity.to_dispersion / left_out.dispersion_weight
            reach = np.maximum(by_move, by_dispersion) + self._sensitivity.fixed / left_out.shortest
            # Rows that reach most atoms may as well share one window.
            return np.where(reach * left_out.shortest < _WIDEST_ANGLE, reach, np.inf)

    def _laws(self, rows: Ints, picks: Ints) -> CountLaw:
        """The laws of some rows under some leave-out fits, shaped as for `values`."""
        positions = self.pool.positions[picks]
        return self._moved_laws(rows, positions, self._eta_changes(rows, positions))

    def _eta_changes(self, rows: Ints, positions: Ints) -> Floats:
        return products(self.z, rows, self.left_out.moves, positions)

    def _moved_laws(self, rows: Ints, positions: Ints, eta_changes: Floats) -> CountLaw:
        left_out = self.left_out
        laws = self.law[rows].moved_to(left_out.family.mean(eta_changes + self.eta[rows]))
        return replace(
            laws, dispersion=left_out.dispersions[positions], floor=left_out.floors[positions]
        )

    def _scores(self, picks: Ints, sign: Sign) -> Floats:
        return self.scored.signed(sign, self.pool.positions[picks])

    def values(self, rows: Ints, picks: Ints, side: Side, sign: Sign) -> Floats:
        return self._laws(rows, picks).response(self._scores(picks, sign))

    def lie_below(self, rows: Ints, picks: Ints, y: Floats, limits: Floats, side: Side) -> Mask:
        """Most pairs are decided by the distance between the laws, and the rest by one cdf."""
        positions = self.pool.positions.take(picks)
        eta_changes = self._eta_changes(rows, positions)
        to_eta, to_dispersion, fixed = (each.take(rows) for each in self._sensitivity)
        with np.errstate(over="ignore", invalid="ignore"):
            radius = fixed + to_eta * np.abs(eta_changes)
            radius += to_dispersion * self.left_out.dispersion_changes.take(positions)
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
        """Most rows need no atom: all the scores that theirs can have lie on one step."""
        picks = window.picks
        remaining = masses - window.mass_below
        lower, upper = self.pool.limits(np.fmin(self.reach[rows].max(), 1e300), picks, sign)
        lowest = self._past(lower[None], picks, remaining.min(keepdims=True))
        highest = self._past(upper[None], picks, remaining.max(keepdims=True))
        middle = self._past(self._scores(picks, sign)[None], picks, remaining[:1])
        place = self.law[rows].place(np.broadcast_to(middle, len(rows)))
        found = place.value
        unsure = np.flatnonzero(~place.holds(lowest, highest))
        if min(len(unsure), len(picks)) > CROWDED:
            # Moves can be long in directions that matter to few rows, as under separation.
            agreed = self._agreed(rows[unsure], picks, remaining[unsure], sign)
            unsure = unsure[agreed != found[unsure]]
        for block in blocks(len(unsure), 4 * len(picks), "Ranking"):
            some = unsure[block]
            near = place.take(some)
            found[some] = self._select_closely(rows[some], picks, remaining[some], sign, near)
        return found

    def _agreed(self, rows: Ints, picks: Ints, masses: Floats, sign: Sign) -> Floats:
        """The quantile that a row's laws all give the score past its mass, or else NaN."""
        positions = self.pool.positions[picks]
        own = self._scores(picks, sign)[None]
        scores = np.empty(len(rows))
        low = self.eta[rows]
        high = self.eta[rows]
        for block in blocks(len(rows), len(picks), "Ranking"):
            scores[block] = self._past(own, picks, masses[block])
            changes = self._eta_changes(rows[block, None], positions)
            low[block] += changes.min(axis=1, initial=0)
            high[block] += changes.max(axis=1, initial=0)
        law = self.law[rows]
        return law.agreed_response(self.left_out.corners(law, low, high, positions), scores)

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
