"""Rows at a new level of a random intercept, which are calibrated by leaving out whole levels."""

import numpy as np

from conformal_stats.arrays import Ints, Mask
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.distribution.rank_rule import Rule
from conformal_stats.core.methods.base import Method
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, held_warnings, listing
from conformal_stats.formula import Term

# In place of a term's number, for rows whose levels were all fitted.
_KNOWN = -1


class NewLevels:
    """For each random term, the fit's method run again with that term's levels as clusters.

    `by_rows` is the fit's own calibration. The others are made when a row first needs them.
    """

    def __init__(self, terms: list[Term], method: Method, by_rows: Calibration) -> None:
        self.terms = terms
        self.method = method
        self.by_rows = by_rows
        self._by_levels: dict[int, Calibration] = {}

    def are_new(self, rows: Rows) -> Mask:
        """A column for each term. A row at a new level has none of the term's dummies."""
        return np.column_stack([~rows.x[:, term.columns].any(axis=1) for term in self.terms])

    def distribution(self, rows: Rows, rule: Rule) -> Distribution:
        are_new = self.are_new(rows)
        if not are_new.any():
            return self.by_rows.distribution(rows, rule)
        rule.require_distribution("a new level of a random intercept")
        patterns, pattern_of = np.unique(are_new, axis=0, return_inverse=True)
        terms = np.array([self._term_to_leave_out(pattern) for pattern in patterns])

        def atoms_of(by_rows: Calibration) -> Atoms:
            def make(term: int, picks: Ints) -> Atoms:
                if term == _KNOWN:
                    return by_rows.atoms(rows.take(picks))
                by_levels = self._calibration(term)
                if by_rows is not self.by_rows:
                    by_levels = by_levels.rescored(by_rows.score)
                return by_levels.atoms(rows.take(picks))

            return GroupedAtoms(terms[pattern_of.ravel()], make)

        distribution = self.by_rows.distribution(rows, rule, atoms_of)
        distribution.units_name = "fitted levels of the random intercept"
        return distribution

    def _levels(self, term: int) -> Ints:
        return self.by_rows.rows.x[:, self.terms[term].columns].argmax(axis=1)

    def _is_nested(self, inner: int, outer: int) -> bool:
        """Whether each level of one term lies within a single level of another."""
        inner_levels = self._levels(inner)
        pairs = np.unique(np.column_stack([inner_levels, self._levels(outer)]), axis=0)
        return len(pairs) == len(np.unique(inner_levels))

    def _term_to_leave_out(self, is_new: Mask) -> int:
        """The term whose levels, when left out, are new in just the terms that a row is."""
        if not is_new.any():
            return _KNOWN
        for term in np.flatnonzero(is_new).tolist():
            if all(self._is_nested(other, term) == new for other, new in enumerate(is_new)):
                return term
        groups = [term.group for term, new in zip(self.terms, is_new, strict=True) if new]
        raise ConformalError(
            f"Some rows are at new levels of just {listing(groups)}, and no level that could be "
            "left out of the fitted rows is like that, so they cannot be calibrated. Check that a "
            "new group does not reuse a nested label, or keep only one random intercept."
        )

    def _calibration(self, term: int) -> Calibration:
        if term not in self._by_levels:
            levels = self._levels(term)
            rows = self.by_rows.rows.with_roles(clusters=levels)
            method = self.method.for_clusters(len(np.unique(levels)))
            # The fit has already said all there is to say.
            with held_warnings():
                calibration = method.calibrate(rows, self.by_rows.y, method.partition(rows))
            self._by_levels[term] = calibration
        return self._by_levels[term]
