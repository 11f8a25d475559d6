"""The quantile score: a response's place in a working law, with its jackknife+ atoms."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, row_lengths, thinned
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.moving import CROWDED, MovingAtoms, products, weighted_select
from conformal_stats.core.atoms.pool import Pool, Window
from conformal_stats.core.laws.base import (
    ANGLE_PRECISION,
    CountLaw,
    Moments,
    Place,
    angle,
    floor_of_means,
    score_at,
)
from conformal_stats.core.learners.base import MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.learners.leave_out import LeaveOneOut
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.request import Request
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import SCORES, MovedScores, Score
from conformal_stats.core.scores.labels import label_score, scores_labels
from conformal_stats.core.scores.residual import Pearson, Residual, spread_rows
from conformal_stats.core.scores.survival import TimeScore
from conformal_stats.core.scores.working_model import (
    QuantileModel,
    common_dispersion,
    fit_trend,
    learn_two_parts,
    left_out_dispersions,
)

# --------------------------------------------------------------------------------------------------
# The working laws under the leave-out fits, and bounds on how far they are from the full fit's.

# A move that changes a typical linear predictor, or a typical law, by more than this gets no
# bound, as it would loosen the bound for all the others.
_LONGEST_BOUNDED_MOVE = 0.25


class Sensitivity(NamedTuple):
    """Bounds on the distance that the laws of some rows move under any one leave-out fit.

    That is `to_eta` times the change in the linear predictor, plus `to_dispersion` times the
    change in the dispersion, plus `fixed`.
    """

    to_eta: Floats
    to_dispersion: Floats
    fixed: Floats


class LeftOutLaws:
    """The working law under the fit without each row, or without its cluster."""

    held: CountLaw

    def __init__(self, model: QuantileModel, left_out: LeaveOneOut, rows: Rows, y: Floats) -> None:
        self.model = model
        self.fit = left_out.fit
        self.family = model.fit.family
        self.moves = left_out.moves
        z = self.fit.basis.cheapest_z(rows.matrix)
        eta = rows.plus_offset(z @ self.fit.coordinates)
        law = self.law_at(eta, rows, model.floor)
        self.eta_scale = float(np.median(np.abs(eta))) if self.family.has_power_link else 1.0

        groups = np.arange(len(y)) if left_out.groups is None else left_out.groups
        self.floors = floor_of_means(rows.width, len(y) - np.bincount(groups)[groups])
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
            moves = self.moves if left_out.groups is None else self.moves[firsts]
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
        z = self.fit.basis.whiten(rows.matrix)
        return z, rows.plus_offset(z @ self.fit.coordinates)

    def law_at(self, eta: Floats, rows: Rows, floor: Floats | float) -> CountLaw:
        law = self.family.working_law(self.family.mean(eta), rows)
        assert isinstance(law, CountLaw)
        return replace(law, dispersion=self.model.dispersion, floor=floor)

    def _measure(self, law: CountLaw, z: Floats, eta: Floats) -> None:
        """Find each move's length, with the dispersion weighed by what it does to typical laws."""
        root_information = law.root_information(law)
        slope = np.abs(law.moved_to(self.family.slope(eta)).fit)
        reach = float(np.median(root_information.mean * slope * row_lengths(z))) + 1e-12
        self.dispersion_weight = float(np.median(root_information.dispersion)) / reach + 1e-12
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

    def sensitivity(self, law: CountLaw, eta: Floats, length: Floats) -> Sensitivity:
        """That of some rows' laws, given their linear predictors and whitened lengths."""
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
            root_information = first.root_information(last)
            to_mean = np.maximum(to_mean, root_information.mean)
            if self.greatest_change > 0:
                to_dispersion = np.maximum(to_dispersion, root_information.dispersion)
        return Sensitivity(
            to_eta=to_mean * law.moved_to(slope).fit,
            to_dispersion=to_dispersion,
            fixed=to_mean * np.abs(most.mean - least.mean) + ANGLE_PRECISION,
        )

    def corners(self, law: CountLaw, low: Floats, high: Floats, positions: Ints) -> CountLaw:
        """A column for each extreme of some fits' laws, whose predictors run `low` to `high`."""
        own = np.append(self.dispersions[positions], self.model.dispersion)
        dispersions = {own.min(), own.max()}
        floors = {self.least_floor, self.greatest_floor}
        corners = list(product([low, high], dispersions, floors))
        etas = np.column_stack([eta for eta, _, _ in corners])
        return replace(
            law[:, None].moved_to(self.family.mean(etas)),
            dispersion=np.array([dispersion for _, dispersion, _ in corners]),
            floor=np.array([floor for _, _, floor in corners]),
        )


# --------------------------------------------------------------------------------------------------
# Jackknife+ atoms of the quantile score.
#
# The search runs on the `angle` of each probability. On that scale, the fit without a row moves
# no probability by more than the distance between its law and the full fit's.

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


# --------------------------------------------------------------------------------------------------
# The quantile score: a response's place in a working law, as a normal score.
#
# References
# ----------
# Chernozhukov, Wüthrich and Zhu (2021), "Distributional conformal prediction", Proceedings of the
# National Academy of Sciences 118.
# Dunn and Smyth (1996), "Randomized quantile residuals", Journal of Computational and Graphical
# Statistics 5.


@dataclass(frozen=True, eq=False)
class Quantile(Score):
    """The score of a family that has a `working_law`."""

    name = "quantile"
    uses_working_law = True
    needs_draws = True

    @property
    def arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("scale",) if self.request.family.has_dispersion else ()

    @property
    def follows_moves(self) -> bool:
        return not self.request.has("scale")

    def learn(self, learner: Learner, fit: Fit, sample: Sample, key: int = MAIN) -> QuantileModel:
        rows = sample.rows
        if not fit.family.has_dispersion:
            return QuantileModel(fit, float(floor_of_means(rows.width, len(rows))))
        return self.learn_around(fit, fit.mean(rows), rows, sample.y)

    def learn_around(self, fit: Fit, mean: Floats, rows: Rows, y: Floats) -> QuantileModel:
        """Learn the working law from some means of the fitting rows."""
        family = fit.family
        model = QuantileModel(fit, float(floor_of_means(rows.width, len(rows))))
        moments = model.law_at(mean, rows).moments(y)
        dispersion = family.dispersion if family.fits_dispersion else common_dispersion(moments)
        return self._with_trend(replace(model, dispersion=dispersion), moments, rows)

    def _with_trend(self, model: QuantileModel, moments: Moments, rows: Rows) -> QuantileModel:
        if not self.request.has("scale") or "spread_x" not in rows.roles:
            return model
        return replace(model, trend=fit_trend(spread_rows(rows), moments, model.dispersion))

    def follow(
        self, model: QuantileModel, moves: LeaveOneOut, rows: Rows, y: Floats
    ) -> MovedScores:
        return MovedQuantiles(LeftOutLaws(model, moves, rows, y))


class TwoPartQuantile(Quantile):
    """That of amounts with zeros. Each fit learns its own law, so none follows from a move."""

    @property
    def follows_moves(self) -> bool:
        return False

    def learn_around(self, fit: Fit, mean: Floats, rows: Rows, y: Floats) -> QuantileModel:
        model = learn_two_parts(fit, mean, rows, y)
        return self._with_trend(model, model.law_at(mean, rows).moments(y), rows)


def quantile_score(request: Request) -> Score:
    """The score that serves a call for the quantile score."""
    family = request.family
    if scores_labels(request):
        return label_score(request, Quantile.name)
    if family.is_censored:
        return TimeScore(request)
    if not family.has_working_law:
        # In a continuous law of one shape, places are in the order of Pearson's scores.
        return Pearson(request)
    if request.has("scale") and not family.has_dispersion and not request.has("score"):
        return Residual(request)
    return Quantile(request) if family.discrete else TwoPartQuantile(request)


def residual_score(request: Request) -> Score:
    """A label's residual is one less its fitted probability."""
    return label_score(request, Residual.name) if scores_labels(request) else Residual(request)


SCORES[Quantile.name] = quantile_score
SCORES[Residual.name] = residual_score
