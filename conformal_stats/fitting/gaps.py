"""Rows with gaps: each pattern of missing predictors gets a fit without them.

Where enough fitted rows have the very same pattern, they alone calibrate it. They are then
exchangeable with the new rows, whatever made the gaps.

References
----------
Fletcher Mercaldo and Blume (2020), "Missing data and prediction: the pattern submodel",
Biostatistics 21.
Zaffran, Dieuleveut, Josse and Romano (2023), "Conformal prediction with missing values",
International Conference on Machine Learning.
"""

from collections.abc import Hashable
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Mask
from conformal_stats.blocks import members, progress
from conformal_stats.core.distribution import Distribution
from conformal_stats.core.ranks import rows_needed
from conformal_stats.data.columns import missing_in
from conformal_stats.data.frames import stack_frames
from conformal_stats.errors import ConformalError, check_choice, held_warnings, listing, warn
from conformal_stats.fitting.fitted import FittedCall, fit_call
from conformal_stats.fitting.source import HasSource, Source, source_of
from conformal_stats.formula import FormulaDesign, quote, update_formula
from conformal_stats.formula.scope import ACCEPTED_KEY
from conformal_stats.formula.variables import InputTable
from conformal_stats.reading.call import Call
from conformal_stats.reading.reader import Cases
from conformal_stats.storage.packing import pack_frame, unpack_frame

# The column that marks the rows of one pattern.
_MARK = "has these gaps"
# In place of a pattern's number, for a row that the fit itself predicts.
_NO_GAPS = -1


def with_gaps(source: Source, missing: Any, alpha: Fraction) -> Source:
    """The source that the argument `missing` asks for, for intervals that miss at most `alpha`."""
    if check_choice("missing", missing, ("nan", "refit")) == "nan":
        return source
    source.fitted.check_question("missing=")
    if not source.has_held_out:
        raise ConformalError(
            'missing="refit" does not combine with a shifted fit, whose ratio needs every '
            "predictor. Predict those rows with the fit itself."
        )
    return GapSource(source.fitted, alpha)


class Refit(NamedTuple):
    """The fit for one pattern, with the new rows that have it, as that fit reads them."""

    fitted: FittedCall
    cases: Cases
    pattern: Mask


class GapSource(Source):
    """Reads a table once. Each row's role "gaps" then holds its refit, and its place there."""

    # The refits serve all rows of a table.
    links_rows = True
    # A held-out row is complete, so there would be nothing to refit.
    has_held_out = False
    need_of_rows = 'missing="refit" needs `newdata`. Give the rows that have gaps.'

    def __init__(self, fitted: FittedCall, alpha: Fraction) -> None:
        super().__init__(fitted)
        self.alpha = alpha
        self.refits: list[Refit] = []

    def read(self, frame: pd.DataFrame, unseen: str = "error") -> Cases:
        gaps = self._gaps_in(frame)
        has_gaps = gaps.any(axis=1) & ~self.fitted.read(frame, "nan").complete
        stood_in = self.fitted.read(self._with_stand_ins(frame, has_gaps), unseen)
        # A row that also lacks its exposure, say, stays incomplete.
        has_gaps &= stood_in.complete

        positions = np.flatnonzero(has_gaps)
        patterns, pattern_of = np.unique(gaps[positions], axis=0, return_inverse=True)
        places = np.full((len(frame), 2), _NO_GAPS)
        self.refits = []
        for number, rows in progress(members(pattern_of.ravel()), len(patterns), "Refitting"):
            fitted = self._fit_without(patterns[number])
            cases = fitted.read(frame.iloc[positions[rows]].assign(**{_MARK: True}), unseen)
            predicted = positions[rows][cases.complete]
            places[predicted, 0] = number
            places[predicted, 1] = np.arange(len(predicted))
            self.refits.append(Refit(fitted, cases, patterns[number]))
        self._warn_of_rare_patterns()

        cases = stood_in.narrowed(~has_gaps | (places[:, 0] != _NO_GAPS))
        return replace(cases, rows=cases.rows.with_roles(gaps=places[cases.complete]))

    def distribution(self, cases: Cases) -> Distribution:
        whole = self.fitted.distribution(cases.rows)
        numbers, places = cases.rows.roles["gaps"].T
        if (numbers == _NO_GAPS).all():
            return whole
        parts = {}
        for number, rows in members(numbers):
            if number == _NO_GAPS:
                parts[number] = self.fitted.distribution(cases.rows.take(rows))
            else:
                fitted, read, _ = self.refits[number]
                parts[number] = fitted.distribution(read.rows.take(places[rows]))
        return whole.in_parts(numbers, parts)

    @cached_property
    def _columns(self) -> list[Hashable]:
        """The predictors that a row can do without. It cannot without those of arguments."""
        reader = self.fitted.reader
        terms = [term for design in reader.designs for term in design.terms]
        in_terms = {name for term in terms for name in term.predictors}
        needed = {name for role in reader.roles_of_new_rows for name in role.columns}
        return [name for name in reader.predictors if name in in_terms - needed]

    def _gaps_in(self, frame: pd.DataFrame) -> Mask:
        """Mark the missing values, as the fit reads them, in a column for each of `_columns`."""
        designs = self.fitted.reader.designs
        table = InputTable(frame, {k: v for each in designs for k, v in each.inputs.items()})
        gaps = np.zeros((len(frame), len(self._columns)), dtype=bool)
        for place, name in enumerate(self._columns):
            gaps[:, place] = missing_in(table.values(name))
        return gaps

    def _with_stand_ins(self, frame: pd.DataFrame, has_gaps: Mask) -> pd.DataFrame:
        """Lend the rows with gaps a fitted row's predictors, so that the rest can be read."""
        if not has_gaps.any():
            return frame
        lender = self.fitted.frame.iloc[self.fitted.fitting_positions[:1]][self._columns]
        sources = np.where(has_gaps, 0, 1 + np.arange(len(frame)))
        lent = stack_frames(lender, frame[self._columns]).iloc[sources]
        frame = frame.copy(deep=False)
        for name in self._columns:
            frame[name] = lent[name].array
        return frame

    def _fit_without(self, pattern: Mask) -> FittedCall:
        """Fit without the terms that need the pattern's columns, on all rows that have the rest."""
        fitted = self.fitted
        lacking = set(compress(self._columns, pattern))
        sides = fitted.reader.sides
        formulas: dict[str, Any] = {
            name: formula_without(side, lacking) for name, side in sides.items()
        }
        formula = formula_without(fitted.design, lacking)
        call = replace(fitted.call, formula=formula, method=fitted.method.name, **formulas)

        needed = rows_needed(self.alpha / 2)
        if call.by is None and np.sum((self._fitted_gaps == pattern).all(axis=1)) >= needed:
            marked = replace(call, formula=f"{formula} + {quote(_MARK)}", by=_MARK)
            if isinstance(call.calibration, pd.DataFrame):
                marked = replace(marked, calibration=self._marked(call.calibration, pattern))
            if (own := self._fit_if_enough(marked, pattern, needed)) is not None:
                return own
        return self._fit(call, fitted.data)

    def _fit_if_enough(self, call: Call, pattern: Mask, needed: float) -> FittedCall | None:
        """The pattern's rows may lack a response, lie in few clusters, or serve to fit alone."""
        fitted = self._fit(call, self._marked(self.fitted.data, pattern))
        is_marked = fitted.frame[_MARK].to_numpy(bool)[fitted.scored_positions]
        clusters = fitted.scored.rows.clusters
        count = is_marked.sum() if clusters is None else len(np.unique(clusters[is_marked]))
        return fitted if count >= needed else None

    @cached_property
    def _fitted_gaps(self) -> Mask:
        """Those of the fitted table's rows that have a response."""
        frame = self.fitted.frame
        return self._gaps_in(frame)[~np.isnan(self.fitted.design.response(frame, new_labels=True))]

    def _marked(self, frame: pd.DataFrame, pattern: Mask) -> pd.DataFrame:
        return frame.assign(**{_MARK: (self._gaps_in(frame) == pattern).all(axis=1)})

    def _fit(self, call: Call, data: pd.DataFrame) -> FittedCall:
        whole = self.fitted
        with held_warnings():
            fitted = fit_call(call, data, whole.scope.constants | {ACCEPTED_KEY: True})
        if fitted.design.labels != whole.design.labels:
            raise ConformalError(
                f"The fitted rows with gaps have a label of {whole.response!r} that no complete "
                "row has. Merge it with another, or leave those rows out."
            )
        return fitted

    def _warn_of_rare_patterns(self) -> None:
        rare = [each for each in self.refits if each.fitted.call.by != _MARK]
        if not (count := sum(len(each.cases.rows) for each in rare)):
            return
        is_lacking = np.any([each.pattern for each in rare], axis=0)
        lacking = listing(list(compress(self._columns, is_lacking)), "or")
        cause = f"fewer than {rows_needed(self.alpha / 2):,} calibration rows have the same gaps"
        if self.fitted.call.by is not None:
            cause = "the fit has `by`"
        warn(
            f"{count:,} of the rows that lack {lacking} are calibrated on all rows, since {cause}. "
            "They are covered only if the gaps have nothing to do with the errors or with the "
            "missing values."
        )


def formula_without(design: FormulaDesign, lacking: set[Hashable]) -> str:
    """A design's formula, less the terms that read any of some columns.

    Intercepts take up the mean of what is lost: one for all rows, and one for each level of a
    random term that had one and still has its groups.
    """
    dropped = [term for term in design.terms if lacking & set(term.predictors)]
    layouts = {name: each for coder in design.groupings for name, each in coder.layouts.items()}
    changes = [f" - {term.text}" for term in dropped]
    if dropped and not design.has_intercept:
        changes.append(" + 1")
    for term in dropped:
        has_groups = term.is_random_effect and lacking.isdisjoint(term.groups)
        if has_groups and "Intercept" in layouts[term.name].names:
            changes.append(f" + (1 | {':'.join(map(quote, term.groups))})")
    return update_formula(design.expanded, "~ ." + "".join(changes))


class WithGaps(HasSource, kind="fit with gaps"):
    """A fit with its refits for one table, which is what a distribution of those rows stores."""

    def __init__(self, fit: HasSource, frame: pd.DataFrame, source: GapSource) -> None:
        self._fit = fit
        self._frame = frame[[name for name in frame if name in source.fitted.reader.columns]].copy()
        self._source = source

    def _answers(self) -> dict[str, Any]:
        return {}

    def _state(self) -> dict[str, Any]:
        assert isinstance(self._source, GapSource)
        return {"fit": self._fit, "rows": pack_frame(self._frame), "alpha": self._source.alpha}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "WithGaps":
        frame = unpack_frame(state["rows"])
        source = GapSource(source_of(state["fit"]).fitted, state["alpha"])
        source.read(frame, "nan")
        return cls(state["fit"], frame, source)
