"""From data frames to rows: the formula, and all that is read beside it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.core.families.family import Family
from conformal_stats.core.maps import PerRow
from conformal_stats.core.request import Grouping, Penalty, Recoding, Ridge, Smooth
from conformal_stats.core.rows import Rows
from conformal_stats.data.frames import name_rows, positions_in
from conformal_stats.errors import ConformalError
from conformal_stats.formula import Coded, FormulaDesign, learn_design
from conformal_stats.formula.other_codings import with_all_levels
from conformal_stats.reading.call import Call
from conformal_stats.reading.roles import ROLES, SIDE_FORMULAS, BoundTrials, Events, Reading, Role
from conformal_stats.storage.packing import pack_frame, unpack_frame

# --------------------------------------------------------------------------------------------------
# A user's rows, with their labels, as the core's arrays.


@lru_cache(maxsize=64)
def _header(*names: str) -> pd.Index:
    """Making an index of text takes longer than predicting a row."""
    return pd.Index(names)


@dataclass(frozen=True, eq=False)
class Weighing(PerRow):
    """What a shifted fit knows of new rows, beside their design."""

    # The target's density over the source's.
    ratio: Floats
    # Whose weights rank each row, where the calibration rows' weights differ by fold.
    fold: Ints | None = None
    # For `debias`: the design of the scores' model, and which rows are the target's own.
    score_x: Floats | None = None
    in_target: Mask | None = None


@dataclass(frozen=True, eq=False)
class Cases:
    """The `index` of all of a table's rows, and arrays for those that are `complete`."""

    index: pd.Index
    complete: Mask
    rows: Rows
    weighing: Weighing | None = None

    @cached_property
    def labels(self) -> pd.Index:
        """The index of the complete rows."""
        return self.index if len(self.rows) == len(self.index) else self.index[self.complete]

    def expand(self, values: Floats) -> Floats:
        """Give every row a value, with NaN where it is incomplete."""
        if len(values) == len(self.index):
            return values
        full = np.full(len(self.index), np.nan, dtype=np.result_type(values.dtype, float))
        full[self.complete] = values
        return full

    def series(self, values: Floats, name: str) -> pd.Series:
        # A view, so that naming the result's index leaves the user's alone.
        return pd.Series(self.expand(values), self.index.view(), name=name, copy=False)

    def table(self, columns: dict[str, Floats]) -> pd.DataFrame:
        full = {name: self.expand(values) for name, values in columns.items()}
        index = self.index.view()
        if any(values.dtype != float for values in full.values()):
            return pd.DataFrame(full, index)
        # One block of floats is built many times faster than a column at a time.
        return pd.DataFrame(
            np.array(list(full.values())).T, index, _header(*full).view(), copy=False
        )

    def _among_complete(self, index: pd.Index, complete: Mask, picks: Ints) -> "Cases":
        weighing = None if self.weighing is None else self.weighing[picks]
        return Cases(index, complete, self.rows.take(picks), weighing)

    def take(self, positions: Ints) -> "Cases":
        """Pick among all rows, by position."""
        complete = self.complete[positions]
        picks = positions[complete]
        if len(self.rows) < len(self.index):
            picks = np.cumsum(self.complete)[picks] - 1
        return self._among_complete(self.index[positions], complete, picks)

    def narrowed(self, usable: Mask) -> "Cases":
        """Count the rows that are not `usable` as incomplete too."""
        if usable[self.complete].all():
            return self
        picks = np.flatnonzero(usable[self.complete])
        return self._among_complete(self.index, self.complete & usable, picks)

    def keeping(self, kept: Mask) -> "Cases":
        """The same as `narrowed`, for a mask over the complete rows alone."""
        usable = np.ones(len(self.index), dtype=bool)
        usable[self.complete] = kept
        return self.narrowed(usable)

    def state(self) -> dict[str, Any]:
        rows = self.rows
        return {
            "index": pack_frame(pd.DataFrame(index=self.index)),
            "complete": self.complete,
            "rows": {"x": rows.x, "offset": rows.offset, "weights": rows.weights},
            "roles": dict(rows.roles),
            "extras": {} if self.weighing is None else dict(vars(self.weighing)),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Cases":
        index = unpack_frame(state["index"]).index
        parts = state["rows"]
        rows = Rows(parts["x"], parts["offset"], parts["weights"], state["roles"])
        weighing = Weighing(**state["extras"]) if state["extras"] else None
        return cls(index, state["complete"], rows, weighing)


# --------------------------------------------------------------------------------------------------
# A formula's penalised terms, as the core takes them.


def penalties_of(design: FormulaDesign, *, has_ridge: bool) -> tuple[Penalty, ...]:
    ridge = [Ridge(*with_all_levels(design))] if has_ridge else []
    return (*_smooths(design), *ridge, *groupings_of(design))


def _smooths(design: FormulaDesign) -> list[Smooth]:
    smooths = []
    for term in design.terms:
        start = term.columns.start
        for directions, roughness, suffix in term.penalties:
            columns = start + np.arange(len(directions))
            smooths.append(Smooth(term.name + suffix, columns, directions, roughness))
            start += len(columns)
    return smooths


def groupings_of(design: FormulaDesign) -> list[Grouping]:
    groupings = []
    start = 0
    for place, grouping in enumerate(design.groupings):
        terms = {}
        width = 0
        for name, layout in grouping.layouts.items():
            terms[name] = slice(width, width + len(layout.names))
            width += len(layout.names)
        columns = slice(start, start + width)
        groupings.append(Grouping(grouping.name, len(grouping.cells), place, columns, terms))
        start += width
    return groupings


def recoding_of(design: FormulaDesign) -> Recoding | None:
    """That of all columns, or None if no factor is among them."""
    from scipy import sparse

    columns, matrix, shares = with_all_levels(design)
    if (shares == 1).all():
        return None
    every = sparse.eye_array(len(design.names), format="csc")
    smooths = [column for smooth in _smooths(design) for column in smooth.columns]
    whole = sparse.hstack([every[:, columns] @ matrix, every[:, smooths]], format="csc")
    return Recoding(whole, np.append(shares, np.ones(len(smooths))))


# --------------------------------------------------------------------------------------------------
# From data frames to rows: the formula, and all that is read beside it.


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
        scope = roles[name].scoped(scope)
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


# --------------------------------------------------------------------------------------------------
# Whether some rows are others again, which would make a fit look better than it is.

_ROWS_COMPARED = 1000
# Matches by value count as repeats if chance gives as many less often than this, and if they
# exceed what it gives by this share of the rows.
_CHANCE = 1e-4
_EXCESS = 0.05


def repeats(new: Cases, y: Floats, old: Cases, old_y: Floats) -> bool:
    """Match the new rows with the old: in order, by label, and by their values alone."""
    guesses = [positions_in(old.labels, new.labels)]
    if len(y) == len(old_y):
        guesses.append(np.arange(len(y)))
    if any(
        _match_at(positions, new.rows.predictors, y, old.rows.predictors, old_y)
        for positions in guesses
    ):
        return True
    sample = thinned(len(y), _ROWS_COMPARED)
    return _match_beyond_chance(new.rows.predictors[sample], y[sample], old.rows.predictors, old_y)


def _match_at(positions: Ints, x: Floats, y: Floats, old_x: Floats, old_y: Floats) -> bool:
    """Whether each new row equals the old one at its position, where it has one."""
    shared = np.flatnonzero(positions >= 0)
    if len(shared) == 0 or not np.array_equal(y[shared], old_y[positions[shared]]):
        return False
    sample = shared[:_ROWS_COMPARED]
    # A few whole numbers can agree by chance, and so can a run of one value.
    are_many = len(shared) >= 20 or (len(shared) == len(old_y) and np.ptp(x[sample], axis=0).any())
    is_telling = (are_many and np.ptp(y[shared]) > 0) or (y[sample] % 1).any()
    return bool(is_telling and np.allclose(x[sample], old_x[positions[sample]]))


def _match_beyond_chance(x: Floats, y: Floats, old_x: Floats, old_y: Floats) -> bool:
    """Whether too many new rows equal an old row that is the only one of its kind.

    Of fresh rows that equal at most one old row, the share that equal one is about the same as
    among the old rows themselves, each set against the others (Good and Turing's estimate).
    """
    if not pd.Series(old_y).isin(y).any():
        return False
    predictors = hash_rows(x, np.zeros(len(x), dtype=np.uint64))
    old_predictors = hash_rows(old_x, np.zeros(len(old_x), dtype=np.uint64))
    tally = pd.Series(hash_rows(old_y[:, None], old_predictors)).value_counts(sort=False)
    copies = tally.reindex(np.unique(hash_rows(y[:, None], predictors)), fill_value=0)
    matched = int((copies == 1).sum())
    compared = int((copies <= 1).sum())
    # The two rows of a pair are one piece of evidence, so pairs are set against half the singles.
    pairs = int((tally == 2).sum())
    old_compared = pairs + int((tally == 1).sum()) // 2
    if matched == 0 or matched / compared < pairs / max(old_compared, 1) + _EXCESS:
        return False
    # This import is slow, and fresh rows seldom get so far.
    from scipy.stats import hypergeom

    pvalue = hypergeom.sf(matched - 1, compared + old_compared, matched + pairs, compared)
    if pvalue >= _CHANCE:
        return False
    return not _have_fresh_responses(predictors, y, old_predictors, old_y)


def _have_fresh_responses(predictors: Ints, y: Floats, old_predictors: Ints, old_y: Floats) -> bool:
    """Whether the same units were measured again, so that responses agree by chance alone."""
    response_of = pd.Series(old_y, old_predictors)
    response_of = response_of[~response_of.index.duplicated(keep=False)]
    before = response_of.reindex(predictors).to_numpy()
    # The commonest response agrees too easily to tell.
    is_telling = ~np.isnan(before) & (y != pd.Series(old_y).mode()[0])
    return bool(is_telling.any() and np.mean(before[is_telling] == y[is_telling]) < 0.9)


def hash_rows(matrix: Floats, keys: Ints) -> Ints:
    """Mix each row's values into its key."""
    for column in matrix.T:
        # Single precision hides the rounding by which one batch differs from another.
        with np.errstate(over="ignore"):
            bits = (column + 0.0).astype(np.float32).view(np.uint32)
        keys = (keys ^ (keys >> np.uint64(29)) ^ bits) * np.uint64(0x9E3779B97F4A7C15)
    return keys
