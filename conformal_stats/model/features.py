"""What `ratio`, `propensity` and `debias` learn from: a formula's design, or the fit's own."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.estimators import own_estimator
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.formula import Design
from conformal_stats.model.reader import Cases, Reader, learn_side, within


def own_choice(choice: Any, argument: str) -> Any:
    """Check what odds come from: None, text, a function, or a classifier, which is cloned."""
    if choice is None or isinstance(choice, str) or is_function(choice):
        return choice
    if not hasattr(choice, "fit"):
        raise ConformalError(
            f"`{argument}` cannot be of type {type(choice).__name__}, since new rows need values "
            'too. If they are known, give a function of the rows, such as lambda rows: rows["w"]. '
            "To estimate them, give a one-sided formula or a classifier."
        )
    if not hasattr(choice, "predict_proba"):
        raise ConformalError(f"A classifier given as `{argument}` needs a predict_proba method.")
    return own_estimator(choice, argument)


def classifier_of(choice: Any) -> Any:
    return choice if hasattr(choice, "fit") else None


def is_function(choice: Any) -> bool:
    return callable(choice) and not hasattr(choice, "fit")


class Features:
    """`values` are those of the fitted `cases`. Without a formula, the fit's terms serve."""

    design: Design | None

    def __init__(
        self,
        choice: Any,
        argument: str,
        reader: Reader,
        fitted: tuple[pd.DataFrame, Cases],
        scope: Mapping[str, Any],
        reserved: tuple[Hashable, ...] = (),
    ) -> None:
        (frame, cases), self.design = fitted, None
        self.values = _own_terms(cases)
        if isinstance(choice, str):
            design, coded = learn_side(
                choice, frame, scope, reader.design, reserved, cases.complete, argument
            )
            if (missing := cases.complete & ~coded.complete).any():
                raise ConformalError(
                    f"`{argument}` lacks a value in {name_rows(frame.index, missing)} of the "
                    "fitted data. Fill them in, or fit without those rows."
                )
            self.design, self.values = design, coded.x

    @property
    def columns(self) -> tuple[Any, ...]:
        return () if self.design is None else self.design.predictors

    @property
    def constants(self) -> dict[str, Any]:
        return {} if self.design is None else self.design.constants

    def stored(self, choice: Any) -> Any:
        """The choice, as it must be given again to data with fewer columns."""
        return choice if self.design is None else self.design.expanded

    def read(self, frame: pd.DataFrame, cases: Cases) -> tuple[Cases, Floats]:
        """The new cases that have these features, and their values."""
        if self.design is None:
            return cases, _own_terms(cases)
        coded = self.design.code(frame)
        cases = cases.narrowed(coded.complete)
        return cases, within(coded, cases.complete).x


def _own_terms(cases: Cases) -> Floats:
    rows = cases.rows
    return rows.x if rows.offset is None else np.column_stack([rows.x, rows.offset])


class KnownRows:
    """Recognises rows by index label and values, so that a slice agrees with the whole."""

    def __init__(self, cases: Cases) -> None:
        self.codes, keys = pd.factorize(_keys(cases))
        self._keys = pd.Index(keys)

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, cases: Cases) -> Floats:
        """Each row's code among the known rows, or −1."""
        return self._keys.get_indexer(_keys(cases))


def _keys(cases: Cases) -> Floats:
    keys = pd.util.hash_pandas_object(cases.labels).to_numpy(copy=True)
    for column in cases.rows.x.T:
        # Single precision hides the rounding by which one batch differs from another.
        with np.errstate(over="ignore"):
            bits = (column + 0.0).astype(np.float32).view(np.uint32)
        keys = (keys ^ (keys >> np.uint64(29)) ^ bits) * np.uint64(0x9E3779B97F4A7C15)
    return keys
