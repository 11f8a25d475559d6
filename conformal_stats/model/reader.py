"""From data frames to rows: the formula, and the columns that are read beside it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.rows import Rows, take
from conformal_stats.data.columns import read_labels, read_positive
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.formula import Coded, Design, learn_design
from conformal_stats.model.call import Call
from conformal_stats.storage.packing import pack_frame, unpack_frame


@dataclass(frozen=True, eq=False)
class Cases:
    """A user's rows: all their labels, and arrays for those that are complete."""

    index: pd.Index
    complete: Mask
    rows: Rows
    extras: dict[str, Floats] = field(default_factory=dict)

    @cached_property
    def labels(self) -> pd.Index:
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
        full, index = {name: self.expand(each) for name, each in columns.items()}, self.index.view()
        if any(values.dtype == object for values in full.values()):
            return pd.DataFrame(full, index)
        return pd.DataFrame(np.array(list(full.values())).T, index, list(full), copy=False)

    def _among_complete(self, index: pd.Index, complete: Mask, picks: Ints) -> "Cases":
        extras = {name: take(values, picks) for name, values in self.extras.items()}
        return Cases(index, complete, self.rows.take(picks), extras)

    def take(self, positions: Ints) -> "Cases":
        complete = self.complete[positions]
        picks = positions[complete]
        if len(self.rows) < len(self.index):
            picks = np.cumsum(self.complete)[picks] - 1
        return self._among_complete(self.index[positions], complete, picks)

    def narrowed(self, usable: Mask) -> "Cases":
        """Count further rows as incomplete."""
        if usable[self.complete].all():
            return self
        picks = np.flatnonzero(usable[self.complete])
        return self._among_complete(self.index, self.complete & usable, picks)

    def with_extras(self, **extras: Floats) -> "Cases":
        return replace(self, extras=self.extras | extras)

    def state(self) -> dict[str, Any]:
        rows = {field.name: getattr(self.rows, field.name) for field in fields(self.rows)}
        index = pack_frame(pd.DataFrame(index=self.index))
        return {"index": index, "complete": self.complete, "rows": rows, "extras": self.extras}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Cases":
        index = unpack_frame(state["index"]).index
        return cls(index, state["complete"], Rows(**state["rows"]), state["extras"])


def within(coded: Coded, complete: Mask) -> Rows:
    """The coded rows that are also `complete`."""
    rows, kept = Rows(coded.x, coded.offset), complete[coded.complete]
    return rows if kept.all() else rows.take(kept)


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads any table as the fitted one was read. `groups` are the levels of `by`."""

    call: Call
    design: Design
    spread: Design | None
    groups: pd.Index | None

    @classmethod
    def learn(
        cls,
        call: Call,
        frame: pd.DataFrame,
        scope: Mapping[str, Any],
        usable: Mask | None = None,
        reserved: tuple[Hashable, ...] = (),
    ) -> tuple["Reader", Cases, Floats]:
        """Learn the designs, and return them with the fitted rows and their responses."""
        groups = None if call.by is None else read_labels(frame, call.by).categories
        beside, known = _read_beside(call, frame, groups)
        usable = known if usable is None else usable & known
        reserved += tuple(name for name in (call.exposure, call.weights) if name is not None)
        kind = "binary" if call.family.is_binomial else "numeric"

        def learn_mean(usable: Mask) -> tuple[Design, Coded]:
            return learn_design(
                call.formula, frame, scope, response=kind, reserved=reserved, usable=usable
            )

        (design, coded), spread, spread_coded = learn_mean(usable), None, None
        if call.scale is not None:
            spread, spread_coded = learn_side(
                call.scale, frame, scope, design, reserved, coded.complete, "scale"
            )
            if not np.array_equal(spread_coded.complete, coded.complete):
                design, coded = learn_mean(spread_coded.complete)
        for argument in ("exposure", "weights", "by"):
            _refuse_response(design, (getattr(call, argument),), argument)
        reader = cls(call, design, spread, groups)
        cases = _assemble(frame.index, coded, spread_coded, beside, known)
        assert coded.y is not None
        reader.check_response(coded.y, cases)
        return reader, cases, coded.y

    def read(self, frame: pd.DataFrame) -> Cases:
        spread = None if self.spread is None else self.spread.code(frame)
        coded = self.design.code(frame)
        return _assemble(frame.index, coded, spread, *_read_beside(self.call, frame, self.groups))

    def read_labelled(self, frame: pd.DataFrame, cases: Cases) -> tuple[Cases, Floats]:
        """Keep the cases that have a response, and return those responses."""
        y = self.design.response(frame)
        cases = cases.narrowed(~np.isnan(y))
        if len(cases.rows) == 0:
            raise ConformalError(
                f"No row has both the response {self.design.response_name!r} and all predictors."
            )
        self.check_response(y[cases.complete], cases)
        return cases, y[cases.complete]

    def check_response(self, y: Floats, cases: Cases) -> None:
        family = self.call.family
        wrong, needed = family.impossible(y)
        if wrong.any():
            raise ConformalError(
                f"The {family.name} family needs {needed}, but {self.design.response_name!r} has "
                f"others in {name_rows(cases.labels, wrong)}. Correct them, or change the family."
            )

    @property
    def predictors(self) -> list[Any]:
        """Every column that a prediction reads."""
        beside = (self.call.exposure, self.call.weights, self.call.by)
        spread = () if self.spread is None else self.spread.predictors
        names = [*self.design.predictors, *spread, *(n for n in beside if n is not None)]
        return list(dict.fromkeys(names))

    @property
    def columns(self) -> list[Any]:
        return list(dict.fromkeys([*self.design.response_columns, *self.predictors]))

    @property
    def constants(self) -> dict[str, Any]:
        return self.design.constants | ({} if self.spread is None else self.spread.constants)


def learn_side(
    formula: str,
    frame: pd.DataFrame,
    scope: Mapping[str, Any],
    main: Design,
    reserved: tuple[Hashable, ...],
    usable: Mask,
    argument: str,
) -> tuple[Design, Coded]:
    """Learn a one-sided formula, which may not see the response of the `main` one."""
    reserved += main.response_columns
    design, coded = learn_design(
        formula, frame, scope, response=None, reserved=reserved, usable=usable, argument=argument
    )
    _refuse_response(main, design.predictors, argument)
    return design, coded


def _refuse_response(main: Design, columns: tuple[Any, ...], argument: str) -> None:
    """A part of the response may be known, as a rate's denominator is, but never all of it."""
    if main.response_columns and set(main.response_columns) <= {*main.predictors, *columns}:
        raise ConformalError(
            f"`{argument}` uses the response {main.response_name!r}, which new rows lack. "
            "Use predictors only."
        )


def _read_beside(
    call: Call, frame: pd.DataFrame, groups: pd.Index | None
) -> tuple[dict[str, Floats], Mask]:
    columns, known = {}, np.ones(len(frame), dtype=bool)
    for argument, name in (("exposure", call.exposure), ("weights", call.weights)):
        if name is not None:
            columns[argument] = read_positive(frame, name, argument)
            known &= ~np.isnan(columns[argument])
    if groups is not None:
        labels = read_labels(frame, call.by)
        columns["groups"] = np.append(groups.get_indexer(labels.categories), -1)[labels.codes]
        known &= labels.codes >= 0
    return columns, known


def _assemble(
    index: pd.Index, coded: Coded, spread: Coded | None, beside: dict[str, Floats], known: Mask
) -> Cases:
    complete = coded.complete & known
    parts: dict[str, Any] = {}
    if spread is not None:
        complete &= spread.complete
        spread_rows = within(spread, complete)
        parts = {"spread_x": spread_rows.x, "spread_offset": spread_rows.offset}
    rows = within(coded, complete)
    parts |= {name: values[complete] for name, values in beside.items()}
    if "exposure" in parts:
        parts["offset"] = rows.plus_offset(np.log(parts.pop("exposure")))
    return Cases(index, complete, replace(rows, **parts) if parts else rows)
