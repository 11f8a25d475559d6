"""Rows at a new level of a random term, which are calibrated by leaving out whole levels."""

from dataclasses import replace
from itertools import compress

import numpy as np

from conformal_stats.arrays import Ints, Mask
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.distribution.rank_rule import Rule
from conformal_stats.core.methods.base import Method
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.penalties import Grouping, is_nested
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, held_warnings, listing

# In place of a grouping's number, for rows whose levels were all fitted.
_KNOWN = -1


class NewLevels:
    """For each grouping, the fit's method run again with its levels as clusters.

    `by_rows` is the fit's own calibration. The others are made when a row first needs them.
    """

    def __init__(self, groupings: list[Grouping], method: Method, by_rows: Calibration) -> None:
        self.groupings = groupings
        self.method = method
        self.by_rows = by_rows
        self._by_levels: dict[int, Calibration] = {}

    def are_new(self, rows: Rows) -> Mask:
        """A column for each grouping."""
        return rows.roles["levels"] < 0

    def distribution(self, rows: Rows, rule: Rule) -> Distribution:
        are_new = self.are_new(rows)
        if not are_new.any():
            return self.by_rows.distribution(rows, rule)
        rule.require_distribution("a new level of a random term")
        patterns, pattern_of = np.unique(are_new, axis=0, return_inverse=True)
        places = np.array([self._to_leave_out(pattern) for pattern in patterns])

        def atoms_of(by_rows: Calibration) -> Atoms:
            def make(place: int, picks: Ints) -> Atoms:
                if place == _KNOWN:
                    return by_rows.atoms(rows.take(picks))
                by_levels = self._calibration(place)
                if by_rows is not self.by_rows:
                    by_levels = by_levels.rescored(by_rows.score)
                return by_levels.atoms(rows.take(picks))

            return GroupedAtoms(places[pattern_of.ravel()], make)

        distribution = self.by_rows.distribution(rows, rule, atoms_of)
        distribution.units_name = "fitted levels of the random term"
        return distribution

    def _is_nested(self, inner: Grouping, outer: Grouping) -> bool:
        return is_nested(inner.levels(self.by_rows.rows), outer.levels(self.by_rows.rows))

    def _to_leave_out(self, is_new: Mask) -> int:
        """The grouping whose levels, when left out, are new in just the groupings that a row is."""
        if not is_new.any():
            return _KNOWN
        new = list(compress(self.groupings, is_new))
        for outer in new:
            if [each for each in self.groupings if self._is_nested(each, outer)] == new:
                return outer.place
        raise ConformalError(
            f"Some rows are at new levels of just {listing([each.group for each in new])}, and no "
            "level that could be left out of the fitted rows is like that, so they cannot be "
            "calibrated. Check that a new group does not reuse a nested label, or keep only one "
            "grouping."
        )

    def _calibration(self, place: int) -> Calibration:
        if place not in self._by_levels:
            levels = self.groupings[place].levels(self.by_rows.rows)
            rows = self.by_rows.rows.with_roles(clusters=levels)
            method = self.method.for_clusters(len(np.unique(levels)))
            # A loaded fit holds the estimators of its own folds, which saw these levels.
            method = replace(method, learner=method.learner.afresh())
            with held_warnings():
                calibration = method.calibrate(rows, self.by_rows.y, method.partition(rows))
            self._by_levels[place] = calibration
        return self._by_levels[place]
