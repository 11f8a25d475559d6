"""A formula fitted to data, with its held-out scores: how it is made, stored and updated."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import compress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.choices import Choice, Choices, why_refused
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import GroupedAtoms
from conformal_stats.core.distribution import Distribution, Rule
from conformal_stats.core.families.family import FAMILIES, Family
from conformal_stats.core.learners.base import Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.methods.base import Calibration, Method
from conformal_stats.core.request import Grouping, is_nested
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.rules.base import FitRule
from conformal_stats.core.scores.base import Score
from conformal_stats.data.columns import read_counts
from conformal_stats.data.frames import as_frame, name_rows
from conformal_stats.errors import ConformalError, held_warnings, listing
from conformal_stats.fitting.cautions import (
    Estimability,
    check_cluster_is_no_label,
    check_label_count,
    check_saturation,
    check_separate_rows,
    warn_of_fit,
)
from conformal_stats.fitting.procedure import FittedTable, Procedure, settle
from conformal_stats.formula import FormulaDesign, means_all_columns, quote, update_formula
from conformal_stats.formula.scope import ACCEPTED_KEY
from conformal_stats.reading.call import (
    OPTIONS,
    Call,
    FitScope,
    carried_over,
    own_calibration,
    own_folds,
)
from conformal_stats.reading.reader import Cases, Learned, Reader, learn_reader
from conformal_stats.reading.roles import ROLES, SIDE_FORMULAS, check_copies, originals
from conformal_stats.storage import ANSWERED_ROWS, Answers
from conformal_stats.storage.packing import (
    pack_constants,
    pack_frame,
    unpack_constants,
    unpack_frame,
)

# --------------------------------------------------------------------------------------------------
# Rows at a new level of a random term, which are calibrated by leaving out whole levels.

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


# --------------------------------------------------------------------------------------------------
# A call and its data as plain state. Loading relearns whatever follows from them alone.

# The fields of a call that are stored as they are, under "arguments".
_PLAIN = [
    name for name in (*OPTIONS, "inference") if name not in ("scale", "calibration", "learner")
]


def call_state(reader: Reader, data: pd.DataFrame, also: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Keep the columns that the call uses, and those named in `also`."""
    call = reader.expanded_call()
    used = {*reader.columns, *also}
    kept = [name for name in data.columns if name in used]
    calibration = call.calibration
    if isinstance(calibration, pd.DataFrame):
        calibration = pack_frame(calibration[[name for name in kept if name in calibration]])
    return {
        "formula": call.formula,
        "scale": call.scale,
        "constants": pack_constants(reader.constants),
        "family": _family_state(call.family),
        "arguments": {name: getattr(call, name) for name in _PLAIN},
        "calibration": calibration,
        "learner": call.learner,
        "data": pack_frame(data[kept]),
        "lost": [str(name) for name in data.columns if name not in used],
    }


def call_from_state(state: dict[str, Any]) -> tuple[Call, pd.DataFrame, dict[str, Any]]:
    """Return the call, its data, and the constants of its formulas."""
    calibration = state["calibration"]
    call = Call(
        formula=state["formula"],
        family=_family_from_state(state["family"]),
        calibration=unpack_frame(calibration) if isinstance(calibration, dict) else calibration,
        scale=state["scale"],
        learner=state["learner"],
        **state["arguments"],
    )
    scope = unpack_constants(state["constants"]) | {ACCEPTED_KEY: True}
    return call, unpack_frame(state["data"]), scope


def _family_state(family: Family) -> dict[str, Any]:
    return {
        "name": family.name,
        "link": (family.link, family.link_parameter),
        "power": family.power,
        "excess": None if family.learns_dispersion else family.dispersion,
    }


def _family_from_state(state: dict[str, Any]) -> Family:
    link, parameter = state["link"]
    family = FAMILIES.named(state["name"])
    family = replace(family, link=link, link_parameter=parameter, power=state["power"])
    return family if state["excess"] is None else family.held_at(state["excess"])


# --------------------------------------------------------------------------------------------------
# A formula fitted to data, with its held-out scores.


@dataclass(frozen=True, eq=False)
class FittedCall:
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
        if not groupings or rows.clusters is not None or not self.method.scores_held_out_rows:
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

    @cached_property
    def choices(self) -> Choices:
        """Those of the call, and what has turned out in the fit."""
        request = self.method.request
        choices = dict(request.choices)
        if not self.is_linear and self.fit.coefficients is None:
            choices[Choice.NO_COEFFICIENTS] = self.fit.lack_of_coefficients
            if Choice.SERIES in choices:
                choices[Choice.SERIES_OF_THEIR_OWN] = self.fit.lack_of_coefficients
        if self.family.is_censored and not self.cases.rows.roles["events"].all():
            choices[Choice.CENSORED_ROWS] = Choice.CENSORED_ROWS.value
        is_plainly_mixed = (
            len(request.penalties) == len(request.groupings) == 1
            and self.family.is_least_squares
            and self.cases.rows.weights is None
        )
        if request.penalties and not is_plainly_mixed and Choice.LEARNER not in choices:
            terms = listing([penalty.name for penalty in request.penalties])
            choices[Choice.PENALISED_FIT] = f"{terms} in this {self.family.name} fit"
        return choices

    def check_question(self, question: str) -> None:
        """Raise if the table of what combines refuses a question, such as "confidence="."""
        if reason := why_refused(question, self.choices):
            raise ConformalError(reason)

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


def fit_call(
    call: Call,
    data: pd.DataFrame,
    scope: Mapping[str, Any],
    *,
    lost: tuple[Any, ...] = (),
    optional: Collection[str] = (),
) -> FittedCall:
    """Check a call and fit it, on data that the caller cannot change.

    `optional` arguments are dropped if the call's method has no use for them.
    """
    call = replace(
        call.checked(),
        calibration=own_calibration(call.calibration, data.index),
        folds=own_folds(call.folds, data.index),
    )
    if call.frequency is not None:
        check_copies(data, call.frequency, data.shape[1])
    table = FittedTable.of(call, data)
    learned = learn_reader(call, table.frame, scope)
    if call.frequency is not None:
        check_copies(data, call.frequency, learned.cases.rows.width)
    settled, procedure = settle(learned.reader, learned.cases.complete, table, optional)
    if isinstance(call.calibration, pd.DataFrame):
        if settled.calibration is None:
            return fit_call(settled, data, scope, lost=lost)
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


def restore_fitted(state: dict[str, Any]) -> FittedCall:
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
) -> FittedCall:
    calibration = procedure.method.calibrate(learned.cases.rows, learned.y, partition)
    return FittedCall(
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


# --------------------------------------------------------------------------------------------------
# Fitting again with some arguments changed.

# These belong to a method, so an inherited one is dropped where the new method has no use for it.
_OF_THE_METHOD = {"calibration", "folds", "n_jobs"}


def update(fitted: FittedCall, formula: str | None, arguments: dict[str, Any]) -> FittedCall:
    """Carry out the fit's call again. `arguments` are those of `conformal`, `data` included."""
    arguments = dict(arguments)
    new_data = arguments.pop("data", None)
    scope = fitted.scope if new_data is None else replace(fitted.scope, lost=())
    scope.check_columns(arguments.get(role) for role in ROLES)
    names = scope.for_formulas(*(arguments.get(side) for side in SIDE_FORMULAS), update=formula)
    if formula is not None:
        arguments["formula"] = update_formula(fitted.design.expanded, formula)
    call = _with_dots_fixed(fitted, arguments).updated(arguments)
    inherited = _OF_THE_METHOD - arguments.keys()
    data = fitted.data
    if new_data is not None:
        data = as_frame(new_data).copy()
        for name in inherited:
            value = carried_over(getattr(call, name), fitted.data.index, data.index, name)
            call = replace(call, **{name: value})
    return fit_call(call, data, names, lost=scope.lost, optional=inherited)


def _with_dots_fixed(fitted: FittedCall, arguments: dict[str, Any]) -> Call:
    """The fit's call, in which a dot keeps to the columns that it stood for at first."""
    call = fitted.reader.expanded_call()
    if not means_all_columns(fitted.formula):
        return replace(call, formula=fitted.formula)
    # A dot would have left out a column that is now given such a role.
    for name, role in ROLES.items():
        column = arguments.get(name)
        if role.is_reserved and isinstance(column, str) and column in fitted.design.predictors:
            call = replace(call, formula=update_formula(call.formula, f". ~ . - {quote(column)}"))
    return call


# --------------------------------------------------------------------------------------------------
# Costly facts of a fit that are worked out once, and last as long as the fit does.

T = TypeVar("T")


def once_per_fit(find: Callable[[FittedCall], T]) -> Callable[[FittedCall], T]:
    """Remember a function's answer for each fit. An answer that held its fit would never go."""
    answers: WeakKeyDictionary[FittedCall, T] = WeakKeyDictionary()

    @functools.wraps(find)
    def remembered(fitted: FittedCall) -> T:
        if fitted not in answers:
            answers[fitted] = find(fitted)
        return answers[fitted]

    return remembered
