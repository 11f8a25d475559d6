"""From data frames to rows: the formula, and all that is read beside it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import Family
from conformal_stats.core.penalties import Penalty, Ridge
from conformal_stats.core.rows import Rows
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.formula import Coded, FormulaDesign, learn_design
from conformal_stats.reading.call import Call
from conformal_stats.reading.cases import Cases
from conformal_stats.reading.events import Events
from conformal_stats.reading.penalties import penalties_of
from conformal_stats.reading.roles import ROLES, SIDE_FORMULAS, Reading, Role
from conformal_stats.reading.trials import BoundTrials


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads any table as the fitted one was read.

    `family` is the call's, fitted to its response. `sides` and `roles` are keyed by argument.
    """

    call: Call
    family: Family
    design: FormulaDesign
    sides: dict[str, FormulaDesign]
    roles: dict[str, Role]

    def read(self, frame: pd.DataFrame, unseen: str = "error") -> Cases:
        """Read new rows. If `unseen` is "nan", one that cannot be predicted is incomplete."""
        coded = self.design.code(frame, unseen)
        sides = {name: design.code(frame, unseen) for name, design in self.sides.items()}
        roles = [role for role in self.roles.values() if role.is_in_new_rows]
        readings = {role: role.read_new(frame) for role in roles}
        return assemble(frame.index, coded, sides, readings, self.family)

    def extended(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The fitted table as the formulas read it."""
        for role in self.roles.values():
            frame = role.extended(frame)
        return frame

    def read_labelled(
        self, frame: pd.DataFrame, cases: Cases, *, new_labels: bool = False
    ) -> tuple[Cases, Floats]:
        """Keep the cases that have a response, and return those responses.

        With `new_labels`, a label that no fitted row had is coded −1.
        """
        y = self.design.response(frame, new_labels)
        cases = cases.narrowed(~np.isnan(y))
        if len(cases.rows) == 0:
            raise ConformalError(
                f"No row has both the response {self.design.response_name!r} and all predictors."
            )
        for role in self.roles.values():
            if role.is_in_responses:
                rows = role.attach(cases.rows, role.read(frame).values[cases.complete])
                cases = replace(cases, rows=rows)
        if self.design.labels is None:
            self.check_response(y[cases.complete], cases)
        return cases, y[cases.complete]

    def check_response(self, y: Floats, cases: Cases) -> None:
        wrong, needed = self.family.impossible(y, cases.rows)
        if wrong.any():
            other = "the family" if self.call.bounds is None else "the family or `bounds`"
            raise ConformalError(
                f"The {self.family.name} family needs {needed}, but "
                f"{self.design.response_name!r} has others in {name_rows(cases.labels, wrong)}. "
                f"Correct them, or change {other}."
            )

    @property
    def roles_of_new_rows(self) -> list[Role]:
        """Those that every new row must have."""
        roles = self.roles.values()
        return [role for role in roles if role.is_in_new_rows and not role.is_optional]

    @property
    def designs(self) -> list[FormulaDesign]:
        return [self.design, *self.sides.values()]

    @property
    def predictors(self) -> list[Any]:
        """Every column that a prediction reads."""
        in_formulas = [name for design in self.designs for name in design.predictors]
        beside = [name for role in self.roles_of_new_rows for name in role.columns]
        return list(dict.fromkeys(in_formulas + beside))

    @property
    def numeric_predictors(self) -> set[Any]:
        """The predictors that are read as numbers, and by nothing as labels."""
        names = {name for design in self.designs for name in design.numeric_predictors}
        for role in self.roles_of_new_rows:
            names = names.union(role.columns) if role.is_numeric else names - set(role.columns)
        return names

    @property
    def fixed_labels(self) -> set[Any]:
        """The predictors of which every new row must have a label that was fitted."""
        terms = [
            term for design in self.designs for term in design.terms if not term.is_random_effect
        ]
        names = {name for term in terms for name in term.predictors}
        names.update(name for role in self.roles_of_new_rows for name in role.columns)
        return names - self.numeric_predictors

    @property
    def columns(self) -> list[Any]:
        """Every column that the fit reads."""
        beside = [name for role in self.roles.values() for name in role.columns]
        return list(dict.fromkeys([*self.design.response_columns, *self.predictors, *beside]))

    @property
    def constants(self) -> dict[str, Any]:
        return {name: value for design in self.designs for name, value in design.constants.items()}

    @cached_property
    def penalties(self) -> tuple[Penalty, ...]:
        has_ridge = isinstance(self.call.penalty, str) and self.call.penalty == Ridge.name
        return penalties_of(self.design, has_ridge=has_ridge)

    @property
    def is_by_class(self) -> bool:
        """Whether `by` names the response, so that each label is covered on its own."""
        return "by" in self.call.columns and "by" not in self.roles

    def expanded_call(self) -> Call:
        """The call with every dot in its formulas written out."""
        formulas: dict[str, Any] = {name: side.expanded for name, side in self.sides.items()}
        return replace(self.call, formula=self.design.expanded, **formulas)


class Learned(NamedTuple):
    """A reader, with the rows that it was learned from and their responses."""

    reader: Reader
    cases: Cases
    y: Floats


def learn_reader(
    call: Call,
    frame: pd.DataFrame,
    scope: Mapping[str, Any],
    usable: Mask | None = None,
    reserved: tuple[Hashable, ...] = (),
) -> Learned:
    """Learn a call's designs and roles from the `usable` rows. A dot leaves out `reserved`."""
    family = call.family.for_arguments(call.given)
    roles = {}
    for name, column in call.columns.items():
        roles[name] = ROLES[name].learn(frame, column).for_call(call, frame, scope)
        frame = roles[name].extended(frame)
    readings = {role: role.read(frame) for role in roles.values()}
    usable = np.ones(len(frame), dtype=bool) if usable is None else usable
    for reading in readings.values():
        usable = usable & reading.known
    reserved += tuple(name for role in roles.values() for name in role.reserved)

    # Each formula is learned from the rows that are complete in all of them.
    while True:
        design, coded = learn_design(
            call.formula,
            frame,
            scope,
            response=family.response_kind,
            reserved=reserved,
            usable=usable,
            penalties=True,
        )
        usable = coded.complete
        sides = {}
        coded_sides = {}
        for name, formula in call.side_formulas.items():
            side = learn_side(formula, frame, scope, design, reserved, usable, name)
            sides[name], coded_sides[name] = side
            usable = coded_sides[name].complete
        if np.array_equal(usable, coded.complete):
            break

    if family.has_labels and "by" in roles and roles["by"].columns == design.response_columns:
        del roles["by"]
    for name, role in roles.items():
        _refuse_response(design, role.columns, name)
    if design.has_trials:
        family = call.family.for_arguments(call.given | {"trials": True})
        roles["trials"] = BoundTrials(design.response_name, design)
    if family.is_censored:
        roles["events"] = Events(design.response_name, design)
    roles = {name: role.settled(frame, usable) for name, role in roles.items()}
    readings = {role: readings.get(role) or role.read(frame) for role in roles.values()}

    reader = Reader(call, family.for_labels(design.labels), design, sides, roles)
    cases = assemble(frame.index, coded, coded_sides, readings, family)
    assert coded.y is not None
    reader.check_response(coded.y, cases)
    return Learned(reader, cases, coded.y)


def learn_side(
    formula: str,
    frame: pd.DataFrame,
    scope: Mapping[str, Any],
    main: FormulaDesign,
    reserved: tuple[Hashable, ...],
    usable: Mask,
    argument: str,
) -> tuple[FormulaDesign, Coded]:
    """Learn a one-sided formula, which may not see the response of the `main` one."""
    reserved += main.response_columns
    design, coded = learn_design(
        formula, frame, scope, response=None, reserved=reserved, usable=usable, argument=argument
    )
    _refuse_response(main, design.predictors, argument)
    return design, coded


def _refuse_response(main: FormulaDesign, columns: tuple[Any, ...], argument: str) -> None:
    """A part of the response may be known, as a rate's denominator is, but never all of it."""
    is_part = main.status_name is not None and set(main.response_columns) & set(columns)
    known = {*main.predictors, *columns}
    if is_part or (main.response_columns and set(main.response_columns) <= known):
        raise ConformalError(
            f"`{argument}` uses the response {main.response_name!r}, which new rows lack. "
            "Use predictors only."
        )


def within(coded: Coded, complete: Mask) -> Rows:
    """The coded rows that are also `complete`."""
    rows = Rows(coded.matrix, coded.offset, roles=coded.roles)
    kept = complete[coded.complete]
    return rows if kept.all() else rows.take(kept)


def assemble(
    index: pd.Index,
    coded: Coded,
    sides: dict[str, Coded],
    readings: dict[Role, Reading],
    family: Family,
) -> Cases:
    """Put together the rows that are complete in every formula and role."""
    complete = coded.complete
    for side in sides.values():
        complete = complete & side.complete
    for reading in readings.values():
        complete = complete & reading.known
    rows = within(coded, complete)
    for name, side in sides.items():
        side_rows = within(side, complete)
        keys = SIDE_FORMULAS[name]
        parts: dict[str, Floats | None] = {keys.design_key: side_rows.x}
        if keys.offset_key is not None:
            parts[keys.offset_key] = side_rows.offset
        elif side_rows.offset is not None:
            raise ConformalError(f"`{name}` has no use for an offset. Leave it out.")
        rows = rows.with_roles(**parts)
    for role, reading in readings.items():
        rows = role.attach(rows, reading.values[complete])
    return Cases(index, complete, family.completed(rows))
