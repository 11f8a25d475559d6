"""The working laws under the leave-out fits, and bounds on how far they are from the full fit's."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, row_lengths, thinned
from conformal_stats.core.laws.base import ANGLE_PRECISION, CountLaw, Moments
from conformal_stats.core.laws.floor import floor_of_means
from conformal_stats.core.learners.leave_out.moves import LeaveOneOut
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.quantile.dispersion import left_out_dispersions
from conformal_stats.core.scores.quantile.model import QuantileModel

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
