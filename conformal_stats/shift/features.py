"""What `ratio`, `propensity` and `debias` learn from: a formula's design, or the fit's own."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.penalties import Grouping, with_dummies
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.formula import FormulaDesign
from conformal_stats.reading.cases import Cases
from conformal_stats.reading.penalties import groupings_of
from conformal_stats.reading.reader import learn_side, within
from conformal_stats.reading.repeats import hash_rows


class Features:
    """The design of a one-sided formula, or else the fit's own terms.

    `values` are those of the fitted `cases`, which were read from `frame` by the `main` design.
    """

    design: FormulaDesign | None = None

    def __init__(
        self,
        formula: str | None,
        argument: str,
        *,
        main: FormulaDesign,
        frame: pd.DataFrame,
        cases: Cases,
        scope: Mapping[str, Any],
        reserved: tuple[Hashable, ...] = (),
    ) -> None:
        self.groupings = groupings_of(main)
        if formula is None:
            self._cases = cases
            return
        design, coded = learn_side(formula, frame, scope, main, reserved, cases.complete, argument)
        missing = cases.complete & ~coded.complete
        if missing.any():
            raise ConformalError(
                f"`{argument}` lacks a value in {name_rows(frame.index, missing)} of the "
                "fitted data. Fill them in, or fit without those rows."
            )
        self.design = design
        self.values = coded.x

    @cached_property
    def values(self) -> Floats:
        """The fit's own terms wait until they are needed, since its levels may be many."""
        return _own_terms(self._cases, self.groupings)

    @property
    def columns(self) -> tuple[Any, ...]:
        return () if self.design is None else self.design.predictors

    @property
    def constants(self) -> dict[str, Any]:
        return {} if self.design is None else self.design.constants

    def stored(self, choice: Any) -> Any:
        """The user's choice, as it must be given again to data with fewer columns."""
        return choice if self.design is None else self.design.expanded

    def read(
        self, frame: pd.DataFrame, cases: Cases, unseen: str = "error"
    ) -> tuple[Cases, Floats]:
        """The new cases that have these features, and their values."""
        if self.design is None:
            return cases, _own_terms(cases, self.groupings)
        coded = self.design.code(frame, unseen)
        cases = cases.narrowed(coded.complete)
        return cases, within(coded, cases.complete).x


def _own_terms(cases: Cases, groupings: list[Grouping]) -> Floats:
    rows = with_dummies(cases.rows, groupings)
    return rows.x if rows.offset is None else np.column_stack([rows.x, rows.offset])


class KnownRows:
    """Recognises rows by index label and values, so that a slice agrees with the whole."""

    def __init__(self, cases: Cases) -> None:
        self.codes, keys = pd.factorize(_keys(cases))
        self._keys = pd.Index(keys)

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, cases: Cases) -> Ints:
        """Each row's code among the known rows, or −1."""
        return self._keys.get_indexer(_keys(cases))


def _keys(cases: Cases) -> Ints:
    labels = pd.util.hash_pandas_object(cases.labels).to_numpy(copy=True)
    return hash_rows(cases.rows.predictors, labels)
