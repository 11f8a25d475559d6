"""Which rows belong together: the series that the user names, and the units that a formula does."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints, Mask
from conformal_stats.errors import ConformalError
from conformal_stats.reading.roles import LabelRole, check_column_name

MISSING = -1
UNSEEN = -2
# A panel has at least this share of rows at a time that another row of their series has too.
_LEAST_SHARED = 0.05
# Factors tell such rows apart if they leave no more than this share of them.
_MOST_LEFT = 0.1


def series_columns(series: Any, time: Hashable) -> tuple[Hashable, ...]:
    """The columns that `series` names."""
    if series is None:
        return ()
    names = tuple(dict.fromkeys(series)) if isinstance(series, list | tuple) else (series,)
    for name in names:
        check_column_name("series", name)
    if not names or time in names:
        raise ConformalError(
            f"series={series!r} is not valid. Name the columns that tell the series apart, "
            "without that of `time`."
        )
    return names


@dataclass(frozen=True, eq=False)
class Panel:
    """Numbers the tracks: each combination of the `series` columns and then the `units` ones."""

    series: tuple[Hashable, ...]
    units: tuple[Hashable, ...]
    labels: list[LabelRole]
    # The fitted combinations of the labels' codes, each as one number, in order.
    keys: Ints

    @classmethod
    def learn(
        cls,
        frame: pd.DataFrame,
        series: tuple[Hashable, ...],
        factors: Sequence[Hashable],
        times: pd.Index,
        usable: Mask,
    ) -> "Panel":
        """`factors` are those of the formula, which may tell apart rows that share a time."""
        labels = {name: LabelRole.learn(frame, name) for name in series}
        cells = pd.DataFrame({-1: pd.factorize(times)[0][usable]})
        for number, role in enumerate(labels.values()):
            cells[-2 - number] = role.read(frame).values[usable]
        units: tuple[Hashable, ...] = ()
        shared = cells.duplicated().sum() if factors else 0
        if shared >= max(2, _LEAST_SHARED * len(cells)):
            candidates = [LabelRole.learn(frame, name) for name in factors]
            codes = [role.read(frame).values[usable] for role in candidates]
            chosen = [candidates[i] for i in _telling_apart(cells, codes, _MOST_LEFT * shared)]
            units = tuple(role.column for role in chosen)
            labels |= dict(zip(units, chosen, strict=True))
        panel = cls(series, units, list(labels.values()), np.zeros(1, dtype=np.intp))
        keys = panel._keys(frame)
        return cls(series, units, panel.labels, np.unique(keys[usable & (keys >= 0)]))

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return self.series + self.units

    def _keys(self, frame: pd.DataFrame) -> Ints:
        keys = np.zeros(len(frame), dtype=np.intp)
        is_missing = np.zeros(len(frame), dtype=bool)
        is_unseen = np.zeros(len(frame), dtype=bool)
        for role in self.labels:
            codes, known = role.read(frame)
            keys = keys * len(role.levels) + codes
            is_missing |= ~known
            is_unseen |= codes < 0
        return np.select([is_missing, is_unseen], [MISSING, UNSEEN], keys)

    def tracks(self, frame: pd.DataFrame) -> Ints:
        """The track of each row, or else `MISSING` or `UNSEEN`."""
        keys = self._keys(frame)
        tracks = pd.Index(self.keys).get_indexer(keys)
        return np.where((tracks < 0) & (keys != MISSING), UNSEEN, tracks)

    def series_of(self, tracks: Ints) -> Ints:
        units = math.prod(len(role.levels) for role in self.labels[len(self.series) :])
        return np.unique(self.keys // units, return_inverse=True)[1][tracks]


def _telling_apart(cells: pd.DataFrame, factors: list[Ints], most_left: float) -> list[int]:
    """The fewest factors, by number, that tell apart the rows of a cell, or [] if none can."""

    def suffice(chosen: list[int]) -> bool:
        parts = pd.DataFrame({i: factors[i] for i in chosen}, cells.index)
        return bool(cells.join(parts).duplicated().sum() <= most_left)

    chosen = list(range(len(factors)))
    if not suffice(chosen):
        return []
    for number in sorted(chosen, key=lambda i: factors[i].max()):
        others = [i for i in chosen if i != number]
        if suffice(others):
            chosen = others
    return chosen
