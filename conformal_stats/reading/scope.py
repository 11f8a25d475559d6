"""What formulas and functions can see when they are given to a fit that already exists."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.data.values import function_values
from conformal_stats.errors import ConformalError
from conformal_stats.formula import inherited_scope, means_all_columns


@dataclass(frozen=True, eq=False)
class FitScope:
    """The `constants` that a fit's formulas froze, and the columns that its pickle `lost`."""

    constants: dict[str, Any]
    lost: tuple[Any, ...] = ()

    def for_formulas(self, *formulas: object, update: object = None) -> Mapping[str, Any]:
        """The names for formulas typed now: the caller's, but frozen ones for all else.

        A dot in the `update` stands for the fit's terms, and in the `formulas` for all columns.
        """
        texts = [formula for formula in formulas if isinstance(formula, str)]
        text = " ".join([*texts, update if isinstance(update, str) else ""])
        for name in self.lost:
            is_named = re.search(rf"(?<![\w.]){re.escape(str(name))}(?![\w.(])", text)
            if is_named or any(map(means_all_columns, texts)):
                raise _lost_column(name)
        return inherited_scope(self.constants, text)

    def check_columns(self, names: Iterable[Any]) -> None:
        for name in names:
            if isinstance(name, str) and name in self.lost:
                raise _lost_column(name)

    def evaluate(self, function: Any, frame: pd.DataFrame, argument: str) -> Floats:
        """Call a user's function of a DataFrame, on a copy that it is free to change."""
        try:
            values = function(frame.copy())
        except (KeyError, AttributeError) as error:
            name = getattr(error, "name", None) or error.args[0]
            if name in self.lost and name not in frame.columns:
                raise _lost_column(name) from error
            raise
        return function_values(values, frame, argument)


def _lost_column(name: object) -> ConformalError:
    return ConformalError(
        f"This fit was loaded from a pickle, which holds only the columns that it uses, and "
        f"not {name!r}. Give it the whole data again, with fit.update(data=...)."
    )
