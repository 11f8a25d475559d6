"""Random effects as codes of levels, with the columns that the effects multiply."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.data.levels import Levels
from conformal_stats.errors import ConformalError
from conformal_stats.formula.design.coding import Layout, fill, lay_out, shape_of
from conformal_stats.formula.limits import MOST_SLOPES
from conformal_stats.formula.syntax.parsing import Parsed, RandomTerm


@dataclass(frozen=True, eq=False)
class GroupingCoder:
    """All random terms of one grouping, whose levels are the combinations of some `columns`."""

    columns: tuple[Hashable, ...]
    # The positions of those columns among the formula's variables, and the labels of each.
    variables: tuple[int, ...]
    labels: list[list[Any]]
    # For each level, its code in each column.
    cells: Ints
    # The slopes of each term, by its name.
    layouts: dict[str, Layout]

    @property
    def name(self) -> str:
        return ":".join(map(str, self.columns))

    @property
    def slope_names(self) -> list[str]:
        return [name for layout in self.layouts.values() for name in layout.names]

    @property
    def index(self) -> pd.Index:
        """The labels of the levels."""
        pairs = zip(self.labels, self.cells.T, strict=True)
        arrays = [pd.Index(labels, tupleize_cols=False)[codes] for labels, codes in pairs]
        index = pd.MultiIndex.from_arrays(arrays) if len(arrays) > 1 else arrays[0]
        return index.set_names(list(self.columns))

    @cached_property
    def _known(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_arrays(self.cells.T)

    def levels(self, values: Sequence[Any]) -> Ints:
        """Each row's level, or −1 for a new one."""
        codes = [values[variable].codes for variable in self.variables]
        if len(codes) == 1:
            return codes[0]
        return self._known.get_indexer(pd.MultiIndex.from_arrays(codes))


def learn_groupings(parsed: Parsed, values: Sequence[Any], rows: int) -> list[GroupingCoder]:
    """Gather the random terms by their groupings."""
    gathered: dict[frozenset[int], list[RandomTerm]] = {}
    for term in parsed.random:
        gathered.setdefault(frozenset(term.groups), []).append(term)
    labels = [expression.label for expression in parsed.variables]
    shapes = [shape_of(value) for value in values] if gathered else []
    groupings = []
    for terms in gathered.values():
        factors: list[Levels] = [values[variable] for variable in terms[0].groups]
        cells = np.arange(len(factors[0].labels))[:, None]
        if len(factors) > 1:
            combinations = pd.MultiIndex.from_arrays([factor.codes for factor in factors])
            cells = combinations.unique().sort_values().to_frame().to_numpy()
        grouping = GroupingCoder(
            columns=tuple(parsed.variables[i].column_names[0] for i in terms[0].groups),
            variables=terms[0].groups,
            labels=[factor.labels for factor in factors],
            cells=cells,
            layouts={term.name: lay_out(term.slopes, labels, shapes, rows) for term in terms},
        )
        if len(grouping.slope_names) > MOST_SLOPES:
            raise ConformalError(
                f"Each level of {grouping.name!r} has {len(grouping.slope_names)} random effects, "
                f"and the limit is {MOST_SLOPES}. For a factor f, write (1 | g/f) for (f | g)."
            )
        groupings.append(grouping)
    return groupings


def random_roles(
    groupings: Sequence[GroupingCoder], values: Sequence[Any], rows: int
) -> dict[str, Floats]:
    """A column of levels for each grouping, and the slopes of all."""
    if not groupings:
        return {}
    layouts = [layout for grouping in groupings for layout in grouping.layouts.values()]
    levels = [grouping.levels(values) for grouping in groupings]
    slopes = [fill(layout.blocks, values, rows).T for layout in layouts]
    return {"levels": np.array(levels, dtype=np.intp).T, "slopes": np.vstack(slopes).T}


def among_fitted(found: Levels, labels: list[Any], column: Hashable) -> Levels:
    """Code a column of groups by the fitted labels, with −1 for a new one."""
    codes = found.positions_in(labels, unseen=-1)
    new = [found.labels[code] for code in pd.unique(found.codes[codes < 0])]
    for is_text in {isinstance(label, str) for label in new}:
        others = {_converted(each): each for each in labels if isinstance(each, str) != is_text}
        for label in new if others else ():
            if isinstance(label, str) == is_text and _converted(label) in others:
                raise ConformalError(
                    f"{column!r} has {label!r} where the fitted rows had "
                    f"{others[_converted(label)]!r}, so it would count as a new level. Convert the "
                    "column to the type that it had when fitted."
                )
    return Levels(codes, labels)


def _converted(label: Any) -> Any:
    """What a label has in common with its spelling as text, or as a number or a date."""
    text = str(label).strip().removesuffix(" 00:00:00").casefold()
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text
