"""Score maps: how a fitted model turns responses into scores at some rows, and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints
from conformal_stats.core.rows import take


@dataclass(frozen=True, eq=False)
class PerRow:
    """A record of arrays with one entry per row, which is indexed as each of them is.

    A field may also be another such record, or a value that all rows share.
    """

    def __getitem__(self, index: Any) -> Self:
        return self if index is EVERY_ROW else self.changed(lambda array: array[index])

    def rows(self, picks: Ints) -> Self:
        """Pick along the first axis, which is faster than indexing."""
        return self.changed(lambda array: _taken(array, picks, axis=0))

    def columns(self, picks: Ints) -> Self:
        """Pick along the second axis."""
        return self.changed(lambda array: _taken(array, picks, axis=1))

    def changed(self, change: Callable[[Floats], Floats]) -> Self:
        """The same record with each array changed."""
        values = []
        for value in self._values():
            if isinstance(value, PerRow):
                value = value.changed(change)
            elif isinstance(value, np.ndarray):
                value = change(value)
            values.append(value)
        return type(self)(*values)

    def arrays(self) -> Iterator[Floats]:
        for value in self._values():
            if isinstance(value, PerRow):
                yield from value.arrays()
            elif isinstance(value, np.ndarray):
                yield value

    def _values(self) -> list[Any]:
        return [getattr(self, name) for name in _field_names(type(self))]  # type: ignore[arg-type]

    @classmethod
    def joined(cls, records: Sequence[Self], lengths: Sequence[int], join: Callable) -> Self:
        """Make one record of several, by calling `join` on each field's arrays."""
        columns = ([getattr(record, field.name) for record in records] for field in fields(cls))
        return cls(*(_joined(values, lengths, join) for values in columns))


@cache
def _field_names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _is_constant(array: Floats) -> bool:
    """Whether it is one value, broadcast. Such an array is kept so, which spares its copies."""
    return array.size > 0 and not any(array.strides)


def _taken(array: Floats, picks: Ints, axis: int) -> Floats:
    if _is_constant(array):
        shape = list(array.shape)
        shape[axis] = len(picks)
        return np.broadcast_to(array.flat[0], shape)
    return take(array, picks) if axis == 0 else array.take(picks, axis=1)


def _joined(values: list[Any], lengths: Sequence[int], join: Callable) -> Any:
    first = values[0]
    if isinstance(first, PerRow):
        return first.joined(values, lengths, join)
    if isinstance(first, np.ndarray):
        return join(values)
    if all(value is first or value == first for value in values):
        return first
    return join([np.full(length, value) for value, length in zip(values, lengths, strict=True)])


class Piece(NamedTuple):
    """A range of scores over which a map is a line, whose slope at each row is `unit`."""

    least: float
    most: float
    unit: Floats


@dataclass(frozen=True, eq=False)
class ScoreMap(PerRow, ABC):
    """For each row, a rising map between scores and responses. `fit` is its prediction.

    Every method broadcasts its argument against the rows.
    """

    fit: Floats
    # Whether it gives whole numbers only, so that a range of scores shares each response.
    is_discrete: ClassVar[bool] = False
    # If not, as for labels, `threshold` need not rise with y, and only counts mean anything.
    is_ordered: ClassVar[bool] = True

    @abstractmethod
    def response(self, scores: Floats | float) -> Floats:
        """The responses that would get these scores."""

    @abstractmethod
    def threshold(self, y: Floats | float) -> Floats:
        """The score under which exactly the responses below y lie."""

    def score(self, y: Floats, draws: Floats | None = None) -> Floats:
        """The scores of observed responses. Uniform `draws` place a discrete one in its range."""
        return self.threshold(y)

    def just_past(self, y: Floats) -> Floats | None:
        """Values before the next response after each y, if a range of scores may share one."""
        return y + 0.5 if self.is_discrete else None

    def agreed_response(self, others: Self, scores: Floats) -> Floats:
        """The response that each row's columns of `others` all give. NaN where they may differ."""
        responses = others.response(scores[:, None])
        return np.where((responses == responses[:, :1]).all(axis=1), responses[:, 0], np.nan)

    def sizes(self, scores: Floats) -> Floats | None:
        """How extreme each row's score is, for symmetric sets, unless that is |score|."""
        return None

    @property
    def pieces(self) -> list[Piece]:
        """The lines that it is made of, if any. Each ends at the score 0 or runs through it."""
        return []


@dataclass(frozen=True, eq=False)
class LocationScale(ScoreMap):
    """The score (y − fit)/unit."""

    unit: Floats

    def response(self, scores: Floats | float) -> Floats:
        if self._has_unit_1:
            return self.fit + scores
        return self.fit + self.unit * scores

    def threshold(self, y: Floats | float) -> Floats:
        with np.errstate(over="ignore"):
            return y - self.fit if self._has_unit_1 else (y - self.fit) / self.unit

    @property
    def _has_unit_1(self) -> bool:
        return _is_constant(self.unit) and self.unit.flat[0] == 1

    @property
    def pieces(self) -> list[Piece]:
        return [Piece(-np.inf, np.inf, self.unit)]


@dataclass(frozen=True, eq=False)
class TwoSided(ScoreMap):
    """The score (y − centre)/unit, with a unit for each side of the centre."""

    centre: Floats
    lower_unit: Floats
    upper_unit: Floats

    def response(self, scores: Floats | float) -> Floats:
        return self.centre + scores * np.where(scores < 0, self.lower_unit, self.upper_unit)

    def threshold(self, y: Floats | float) -> Floats:
        errors = y - self.centre
        with np.errstate(over="ignore"):
            return errors / np.where(errors < 0, self.lower_unit, self.upper_unit)

    @property
    def pieces(self) -> list[Piece]:
        return [Piece(-np.inf, 0.0, self.lower_unit), Piece(0.0, np.inf, self.upper_unit)]


def interleaved(maps: Sequence[ScoreMap], positions: Sequence[Ints]) -> ScoreMap:
    """One map for all rows, from maps for the rows at each set of `positions`."""
    everyone = np.concatenate(positions)

    def in_place(arrays: list[Floats]) -> Floats:
        stacked = np.concatenate(arrays)
        placed = np.empty_like(stacked)
        placed[everyone] = stacked
        return placed

    return maps[0].joined(maps, [len(each) for each in positions], in_place)


def side_by_side(maps: Sequence[ScoreMap]) -> ScoreMap:
    """The maps of several models at the same rows, with a column for each model."""

    def as_columns(arrays: list[Floats]) -> Floats:
        first = arrays[0]
        if all(_is_constant(each) and each.flat[0] == first.flat[0] for each in arrays):
            return np.broadcast_to(first.flat[0], (len(first), len(arrays), *first.shape[1:]))
        # Each column stays in one piece, so that sums over the models run along long vectors.
        return np.moveaxis(np.array(arrays), 0, 1)

    return maps[0].joined(maps, [len(each.fit) for each in maps], as_columns)
