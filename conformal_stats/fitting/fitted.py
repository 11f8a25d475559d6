"""A formula fitted to data, with its held-out scores."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.core.families.family import Family
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.methods.base import Method
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.procedure import Procedure
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.rules.base import FitRule
from conformal_stats.core.scores.base import Score
from conformal_stats.data.columns import read_counts
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.cautions import (
    check_cluster_is_no_label,
    check_label_count,
    check_saturation,
    check_separate_rows,
    warn_of_fit,
)
from conformal_stats.fitting.choosing import settle
from conformal_stats.fitting.estimable import Estimability
from conformal_stats.fitting.new_levels import NewLevels
from conformal_stats.fitting.saving import call_from_state, call_state
from conformal_stats.fitting.table import FittedTable
from conformal_stats.formula import FormulaDesign
from conformal_stats.reading.call import Call
from conformal_stats.reading.cases import Cases
from conformal_stats.reading.counts import originals
from conformal_stats.reading.partition import own_calibration, own_folds
from conformal_stats.reading.reader import Learned, Reader, learn_reader
from conformal_stats.reading.scope import FitScope
from conformal_stats.storage import ANSWERED_ROWS, Answers


@dataclass(frozen=True, eq=False)
class Fitted:
    """A formula fitted to data, with its held-out scores. Every result looks into one."""

    # The formula as the user typed it.
    formula: str
    # The fit's own copy of `data`, and the same with any copies and separate calibration rows.
    data: pd.DataFrame
    frame: pd.DataFrame
    reader: Reader
    cases: Cases
    scope: FitScope
    procedure: Procedure
    calibration: Calibration
    rule: FitRule

    @property
    def call(self) -> Call:
        return self.reader.call

    @property
    def design(self) -> FormulaDesign:
        return self.reader.design

    @property
    def family(self) -> Family:
        return self.reader.family

    @property
    def method(self) -> Method:
        return self.procedure.method

    @property
    def learner(self) -> Learner:
        return self.procedure.method.learner

    @property
    def score(self) -> Score:
        return self.procedure.method.score

    @property
    def fit(self) -> Fit:
        """The learner's fit to all fitting rows."""
        return self.calibration.fit

    @property
    def response(self) -> str:
        return str(self.design.response_name)

    @property
    def y(self) -> Floats:
        """The responses of the complete rows."""
        return self.calibration.y

    @cached_property
    def response_range(self) -> float:
        return float(np.ptp(self.y))

    def names(self, columns: Ints) -> list[str]:
        return [self.design.names[column] for column in columns]

    @property
    def is_linear(self) -> bool:
        """Whether the learner is a plain GLM."""
        return self.fit.basis is not None

    @cached_property
    def fitting(self) -> Sample:
        """The rows that the learner saw, with their responses."""
        return self.calibration.sample()

    @property
    def fitting_positions(self) -> Ints:
        """Where the fitting rows are in `frame`."""
        return np.flatnonzero(self.cases.complete)[self.calibration.fitting]

    @property
    def scored_positions(self) -> Ints:
        """Where the calibration rows are in `frame`."""
        return np.flatnonzero(self.cases.complete)[self.calibration.scored]

    @cached_property
    def scored(self) -> Cases:
        """The calibration rows. Where they are all complete rows, so are the others, as NaN."""
        scored = self.calibration.scored
        if np.array_equal(scored, np.arange(len(self.y))):
            return self.cases
        return self.cases.take(self.scored_positions)

    @property
    def scored_y(self) -> Floats:
        return self.y[self.calibration.scored]

    @property
    def learns_nothing(self) -> bool:
        """Whether the formula is an offset alone, and the score needs no fitting either."""
        return not self.design.names and self.is_linear and self.calibration.model.has_fixed_unit

    @cached_property
    def new_levels(self) -> NewLevels | None:
        """What calibrates new levels of random terms, where the fit itself does not."""
        groupings = self.learner.request.groupings
        rows = self.cases.rows
        if not groupings or rows.clusters is not None or "times" in rows.roles:
            return None
        return NewLevels(groupings, self.method, self.calibration)

    @cached_property
    def estimability(self) -> Estimability:
        return Estimability(self.calibration, self.design.names)

    def read(self, frame: pd.DataFrame, unseen: str = "error") -> Cases:
        """Read new rows. One that cannot be estimated is treated as an unseen level is."""
        cases = self.reader.read(frame, unseen)
        return self.estimability.checked(cases, unseen)

    def distribution(self, rows: Rows | None) -> Distribution:
        """The distributions at new rows, or else the held-out ones of the calibration rows."""
        if rows is not None and self.new_levels is not None:
            return self.new_levels.distribution(rows, self.rule)
        return self.calibration.distribution(rows, self.rule)

    def check_question(self, asked: str) -> None:
        """Raise if the fit cannot answer a call such as "`monitor`"."""
        self.method.check_question(asked)
        for role in self.reader.roles.values():
            if asked in role.refused_questions:
                raise ConformalError(f"{asked} does not combine with {role.description}.")

    def written_out(self, frame: pd.DataFrame) -> pd.DataFrame:
        """New rows, each as often as its frequency says, if they have the fit's column of those."""
        frequency = self.call.frequency
        if frequency is None or frequency not in frame.columns:
            return frame
        counts = read_counts(frame, frequency, "frequency")
        is_missing = np.isnan(counts)
        if is_missing.any():
            raise ConformalError(
                f"frequency={frequency!r} is missing in {name_rows(frame.index, is_missing)}. "
                "Fill it in, or leave those rows out."
            )
        return frame.take(originals(counts, frequency))

    def state(self, also: tuple[Any, ...] = ()) -> dict[str, Any]:
        """The plain state, with the fit's columns and those named in `also`."""
        state = call_state(self.reader, self.data, also)
        return state | {
            "shown": self.formula,
            "lost": [*self.scope.lost, *state["lost"]],
            "partition": self.calibration.partition,
            "trained": self.calibration.trained,
            "draws": self.calibration.draws,
        }

    def answers(self, rows: Rows | None) -> Answers:
        """A few numbers that would show a change in the learner, the score, or rows' intervals."""
        calibration = self.calibration
        sample = thinned(len(calibration.scores), ANSWERED_ROWS)
        answers = {
            "scores": calibration.scores[sample],
            "predictions": calibration.held.fit[sample],
        }
        if rows is not None:
            bounds = self.distribution(rows).interval(Fraction(1, 2), None)
            answers["intervals"] = np.array([bounds.lower, bounds.upper])
        return answers


def carry_out(
    call: Call,
    data: pd.DataFrame,
    scope: Mapping[str, Any],
    *,
    lost: tuple[Any, ...] = (),
    optional: Collection[str] = (),
) -> Fitted:
    """Check a call and fit it, on data that the caller cannot change.

    `optional` arguments are dropped if the call's method has no use for them.
    """
    call = replace(
        call.checked(),
        calibration=own_calibration(call.calibration, data.index),
        folds=own_folds(call.folds, data.index),
    )
    table = FittedTable.of(call, data)
    learned = learn_reader(call, table.frame, scope)
    settled, procedure = settle(learned.reader, learned.cases.complete, table, optional)
    if isinstance(call.calibration, pd.DataFrame):
        if settled.calibration is None:
            return carry_out(settled, data, scope, lost=lost)
        check_separate_rows(learned, int(np.sum(~table.is_separate)))
    if len(learned.y) < 2:
        raise ConformalError("Only one row is complete, and a fit needs at least two.")
    check_cluster_is_no_label(learned.reader)
    check_saturation(learned.cases.rows.matrix, procedure.method)
    check_label_count(procedure.method, learned.cases.rows.width)
    partition = procedure.method.partition(learned.cases.rows)
    learned = learned._replace(reader=replace(learned.reader, call=settled))
    fitted = _calibrated(learned, procedure, partition, data, table.frame, lost)
    warn_of_fit(fitted.calibration, fitted.design)
    return fitted


def restore_fitted(state: dict[str, Any]) -> Fitted:
    """Learn again all that a stored state leaves out."""
    call, data, scope = call_from_state(state)
    table = FittedTable.of(call, data)
    learned = learn_reader(call, table.frame, scope)
    _, procedure = settle(learned.reader, learned.cases.complete, table)
    procedure = procedure.with_trained(state["trained"])
    partition = state["partition"]
    if partition is None:
        # Its method may have changed to one that divides the rows.
        partition = procedure.method.partition(learned.cases.rows)
    fitted = _calibrated(learned, procedure, partition, data, table.frame, tuple(state["lost"]))
    fitted.calibration.stored_draws = state["draws"]
    return replace(fitted, formula=state["shown"])


def _calibrated(
    learned: Learned,
    procedure: Procedure,
    partition: Ints | None,
    data: pd.DataFrame,
    frame: pd.DataFrame,
    lost: tuple[Any, ...],
) -> Fitted:
    calibration = procedure.method.calibrate(learned.cases.rows, learned.y, partition)
    return Fitted(
        formula=learned.reader.call.formula,
        data=data,
        frame=learned.reader.extended(frame),
        reader=learned.reader,
        cases=learned.cases,
        scope=FitScope(learned.reader.constants, lost),
        procedure=procedure,
        calibration=calibration,
        rule=procedure.rule(calibration),
    )
