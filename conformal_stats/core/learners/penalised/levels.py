"""The design Z of the random effects, which is sparse, and its order of elimination."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.penalised.cholesky import EffectsShape, by_grouping
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.penalties import Grouping, Penalty, groupings_among, is_nested
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, listing

# Effects that cannot be eliminated level by level take time as the cube of their number.
MOST_CROSSED_EFFECTS = 5000


@dataclass(frozen=True, eq=False)
class Effects:
    """A grouping in some rows: the levels that they have, and each row's place among those.

    Its `slopes` are its columns times `transform`. That gives the average level the information I
    within each term, and makes the fit the same for every origin and unit of a slope.
    """

    grouping: Grouping
    present: Ints
    codes: Ints
    transform: Floats
    slopes: Floats

    @classmethod
    def of(cls, grouping: Grouping, rows: Rows, precisions: Floats) -> "Effects":
        levels = grouping.levels(rows)
        is_present = np.bincount(levels, minlength=grouping.count) > 0
        slopes = grouping.slopes(rows)
        transform = np.zeros((slopes.shape[1], slopes.shape[1]))
        for term in grouping.terms.values():
            basis = find_basis(slopes[:, term], precisions)
            kept = term.start + basis.kept
            unit = np.sqrt(basis.total_weight / is_present.sum())
            transform[kept[:, None], kept] = basis.to_coefficients() / unit
        codes = is_present.cumsum()[levels] - 1
        return cls(grouping, np.flatnonzero(is_present), codes, transform, slopes @ transform)

    @property
    def shape(self) -> EffectsShape:
        return EffectsShape(len(self.transform), len(self.present))


@dataclass(frozen=True, eq=False)
class RandomDesign:
    """The groupings, of which the first `nested` are each nested in the next."""

    effects: list[Effects]
    nested: int

    @cached_property
    def shapes(self) -> list[EffectsShape]:
        return [each.shape for each in self.effects]

    @cached_property
    def size(self) -> int:
        return sum(shape.size for shape in self.shapes)

    @cached_property
    def places(self) -> list[slice]:
        """Each grouping's columns, among those of all groupings."""
        ends = list(accumulate((shape.columns for shape in self.shapes), initial=0))
        return list(map(slice, ends, ends[1:]))

    @cached_property
    def matrix(self) -> Any:
        from scipy import sparse

        places = []
        start = 0
        for each in self.effects:
            width, count = each.shape
            places.append(start + count * np.arange(width) + each.codes[:, None])
            start += width * count
        entries = np.hstack([each.slopes for each in self.effects])
        starts = entries.shape[1] * np.arange(len(entries) + 1)
        return sparse.csr_array(
            (entries.ravel(), np.hstack(places).ravel(), starts), (len(entries), self.size)
        )

    @cached_property
    def transposed(self) -> Any:
        return self.matrix.T

    def level_grams(self, weights: Floats) -> list[Floats]:
        """Each level's own part of ZᵀWZ, as an array of q by q by m for each grouping."""
        sums = [self.transposed @ (each.slopes * weights[:, None]) for each in self.effects]
        return [
            by_grouping(own, self.shapes)[place].swapaxes(1, 2) for place, own in enumerate(sums)
        ]


def random_design(rows: Rows, penalties: Sequence[Penalty], precisions: Floats) -> RandomDesign:
    effects = [Effects.of(each, rows, precisions) for each in groupings_among(penalties)]
    nested: list[Effects] = []
    crossed = []
    for each in sorted(effects, key=lambda each: -each.shape.levels):
        if not nested or is_nested(nested[-1].codes, each.codes):
            nested.append(each)
        else:
            crossed.append(each)
    _check_size(nested, crossed)
    return RandomDesign(nested + crossed, len(nested))


def _check_size(nested: list[Effects], crossed: list[Effects]) -> None:
    count = sum(each.shape.size for each in crossed)
    if count > MOST_CROSSED_EFFECTS:
        raise ConformalError(
            f"The levels of {listing([each.grouping.group for each in crossed])} cross those of "
            f"{nested[0].grouping.group!r}. They have {count:,} effects, and the limit for crossed "
            f"ones is {MOST_CROSSED_EFFECTS:,}. Merge rare levels, or leave out a term."
        )
