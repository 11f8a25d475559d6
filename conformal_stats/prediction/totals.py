"""Totals of new rows that are drawn like the fitted ones."""

from collections.abc import Hashable, Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import members, progress
from conformal_stats.core.learners.glm.fit import LinearFit
from conformal_stats.core.learners.penalised.fit import PenalisedFit, RandomEffects
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import held_out_chances
from conformal_stats.core.totals import Chance, Floor, HeldOutErrors, Summands
from conformal_stats.data.columns import read_labels
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.prediction.units import Units

# A group with fewer fitted rows than this is taken as one more group like the others.
_FEWEST_OWN_ROWS = 5
# No row's unit is under this share of the mean one, so that no score is huge by its unit alone.
_LEAST_UNIT = 0.05
_STEP = 1e-5


class Totals:
    """A fit's held-out errors in the answer's `units`, ready for any new rows."""

    def __init__(self, fitted: Fitted, units: Units) -> None:
        self.fitted = fitted
        self.units = units
        calibration = fitted.calibration
        self.rows = fitted.scored.rows
        # All is worked in units of a typical response, so that no cube of an error overflows.
        self._size = float(np.abs(units.measured(fitted.scored_y)).mean()) or 1.0
        self.y = self._measured(fitted.scored_y)
        means = held_out_chances(calibration)[:, 1] if fitted.family.has_labels else None
        predictions, spreads = self._predicted(self.rows, calibration.held, means)
        # A count's units are its standard deviations. Only the ratios of any others matter.
        self._unit = 1.0 if fitted.family.discrete else float(spreads.mean()) or 1.0
        self._least_unit = _LEAST_UNIT * spreads.mean() or 1.0
        self.held = Summands(predictions, np.maximum(spreads, self._least_unit) / self._unit)

    def _measured(self, values: Floats) -> Floats:
        measured = self.units.measured(values)
        if not np.isfinite(measured).all():
            raise ConformalError(
                f"Some predictions of {self.units.name!r} are infinite, as 1 / y makes those that "
                "reach 0, so they have no total. Use log(y)."
            )
        return measured / self._size

    def _rates(self, means: Floats) -> Floats:
        """How fast the answer's units grow with the model's."""
        step = _STEP * (self.fitted.response_range or 1.0)
        return (self._measured(means + step) - self._measured(means)) / step

    def _predicted(self, rows: Rows, maps: ScoreMap, means: Floats | None) -> tuple[Floats, Floats]:
        """Predictions, and numbers in proportion to the spread of their errors."""
        family = self.fitted.fit.family
        means = maps.fit if means is None else means
        if maps.pieces and self.fitted.call.scale is not None:
            spreads = sum(piece.unit for piece in maps.pieces)
        else:
            trials = np.maximum(rows.roles.get("trials", 1.0), 1)
            precisions = 1.0 if rows.weights is None else rows.weights
            spreads = np.sqrt(trials * family.variance(means / trials) / precisions)
        return self._measured(means), spreads * np.abs(self._rates(means))

    def of_groups(
        self,
        frame: pd.DataFrame,
        rows: Rows,
        groups: Ints,
        by: Hashable,
        alpha: Fraction,
        seed: int,
    ) -> Floats:
        """A line for each group of some new rows: the total, and its lower and upper limit."""
        fitted = self.fitted
        means = fitted.fit.mean(rows) if fitted.family.has_labels else None
        predictions, spreads = self._predicted(rows, fitted.calibration.model.locate(rows), means)
        spreads = np.maximum(spreads, self._least_unit) / self._unit
        clusters = _new_clusters(fitted, frame, rows)
        fitted_groups = _fitted_groups(fitted, frame, by)
        own_rows = {} if fitted_groups is None else dict(members(fitted_groups))
        pulls = self._pulls(rows)
        chance = Chance(seed)
        lines = []
        for group, picks in progress(members(groups), groups.max() + 1, "Totals"):
            new_clusters = None if clusters is None else clusters[picks]
            old = own_rows.get(group, np.arange(0))
            old_clusters = self.rows.clusters
            if fitted_groups is None or len(old) < _FEWEST_OWN_ROWS:
                old = np.arange(len(self.y))
                if fitted_groups is not None:
                    old_clusters = fitted_groups
                    new_clusters = np.zeros(len(picks), dtype=np.intp)
            new = Summands(predictions[picks], spreads[picks], _numbered(new_clusters))
            pull = None if pulls is None else self._gradient(rows.take(picks), pulls[picks])
            lines.append(self._line(new, pull, old, old_clusters, alpha, chance))
        return self._size * np.array(lines)

    def _line(
        self,
        new: Summands,
        pull: list[Floats] | None,
        old: Ints,
        clusters: Ints | None,
        alpha: Fraction,
        chance: Chance,
    ) -> list[float]:
        """The total of some `new` rows from the errors of the `old` ones."""
        own_clusters = None if clusters is None else _numbered(clusters[old])
        held = Summands(self.held.predictions[old], self.held.units[old], own_clusters)
        errors = HeldOutErrors(held, self.y[old], self._floor(self.y[old]))
        new, ratios = errors.corrected(new)
        total = float(new.predictions.sum())
        if errors.count < 2:
            return [total, -np.inf, np.inf]
        calibration = self.fitted.calibration
        influences: Floats = np.zeros(len(calibration.y))
        influences[calibration.scored[old]] = ratios * errors.errors
        shared_variance = ratios**2 @ errors.unseen
        if pull is not None:
            assert self._own_pulls is not None
            offset = self._gradient(self.rows.take(old), ratios * self._own_pulls[old])
            gradient, *by_level = map(np.subtract, pull, offset)
            if self.fitted.is_linear:
                influences[calibration.fitting] += self._influences_on_coefficients @ gradient
            for sums, each in zip(by_level, self._random_effects, strict=True):
                shared_variance += np.einsum("la,lab,lb->", sums, each.uncertainty, sums)
        if calibration.rows.clusters is not None:
            influences = np.bincount(calibration.rows.clusters, influences)
        elif clusters is not None:
            influences = np.bincount(clusters, influences[calibration.scored])
        draws = errors.draws(new, influences, chance) + chance.skewed(shared_variance, 0.0)
        tail = float(alpha) / 2
        lower, upper = total + np.quantile(draws, [tail, 1 - tail])
        return [total, lower, upper]

    @cached_property
    def _everyones(self) -> Floor:
        errors = HeldOutErrors(self.held, self.y)
        spread = np.linalg.norm(errors.errors) / np.linalg.norm(self.held.units)
        return Floor(float(spread), errors.scores)

    def _floor(self, y: Floats) -> Floor | None:
        """Counts vary at least as their family says, and mostly tied amounts as all rows do."""
        if self.fitted.family.discrete:
            return self._everyones._replace(spread=min(self._everyones.spread, 1.0))
        is_mostly_tied = len(y) < len(self.y) and np.mean(y == np.median(y)) > 0.5
        return self._everyones if is_mostly_tied else None

    def _pulls(self, rows: Rows) -> Floats | None:
        """The slope of each prediction in its linear predictor, if the fit has one."""
        fit = self.fitted.fit
        if not isinstance(fit, LinearFit | PenalisedFit):
            return None
        eta = fit.eta(rows)
        family = fit.family
        return family.expected(family.slope(eta), rows) * self._rates(family.mean(eta))

    @property
    def _random_effects(self) -> Sequence[RandomEffects]:
        return self.fitted.fit.random if isinstance(self.fitted.fit, PenalisedFit) else ()

    def _gradient(self, rows: Rows, pulls: Floats) -> list[Floats]:
        """That of a total: in the coefficients, and in each grouping's effects by level."""
        gradients = [pulls @ rows.matrix]
        for each in self._random_effects:
            sums = np.zeros(each.effects.shape)
            np.add.at(sums, each.grouping.levels(rows), each.grouping.slopes(rows) * pulls[:, None])
            gradients.append(sums)
        return gradients

    @cached_property
    def _own_pulls(self) -> Floats | None:
        return self._pulls(self.rows)

    @cached_property
    def _influences_on_coefficients(self) -> Floats:
        """How far each fitting row moves the coefficient of each column."""
        fit = self.fitted.fit
        information = fit.information(self.fitted.fitting.rows, self.fitted.fitting.y)
        assert information is not None
        assert information.by_row is not None
        assert fit.coefficients is not None
        root = np.zeros((self.rows.width, information.root.shape[1]))
        root[fit.coefficients.columns] = information.root
        return information.by_row().gradients @ root.T


def _numbered(codes: Ints | None) -> Ints | None:
    return None if codes is None else pd.factorize(codes)[0]


def _new_clusters(fitted: Fitted, frame: pd.DataFrame, rows: Rows) -> Ints | None:
    if fitted.new_levels is not None and fitted.new_levels.are_new(rows).any():
        raise ConformalError(
            "`total` does not combine with a new level of a random term, whose rows err together. "
            "Fit with that grouping as `cluster`."
        )
    column = fitted.call.cluster
    if column is None:
        return None
    codes = read_labels(frame, column).codes if column in frame.columns else None
    if codes is None or (codes < 0).any():
        raise ConformalError(
            f"The rows of a cluster err together, so `total` needs {column!r} in every new row."
        )
    return codes


def _fitted_groups(fitted: Fitted, frame: pd.DataFrame, by: Hashable) -> Ints | None:
    """Each calibration row's group. The groups of the new rows come first, in their own order.

    It is None where the fitted rows say nothing of the groups, or where those are new clusters.
    """
    fitted.scope.check_columns([by])
    if by is None or by not in fitted.frame.columns or by == fitted.call.cluster:
        return None
    wanted = read_labels(frame, by).categories
    labels = read_labels(fitted.frame, by)
    codes = wanted.append(labels.categories.difference(wanted, sort=False)).get_indexer(
        labels.categories
    )
    return np.append(codes, len(codes) + len(wanted))[labels.codes[fitted.scored_positions]]
