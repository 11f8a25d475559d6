"""A design with penalties, rewritten as a mixed model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import blocks
from conformal_stats.core.learners.penalised.cholesky import (
    ByLevel,
    CholeskyFactor,
    EffectsShape,
    by_grouping,
)
from conformal_stats.core.linalg.basis import ALIAS_TOLERANCE, CONSTANT_WITHIN, find_basis
from conformal_stats.core.request import (
    Grouping,
    Penalty,
    Ridge,
    Smooth,
    groupings_among,
    is_nested,
)
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, listing

# --------------------------------------------------------------------------------------------------
# The design Z of the random effects, which is sparse, and its order of elimination.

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

    def scaled(self, roots: Sequence[Floats]) -> "RandomDesign":
        """The design ZΛ of standard normal effects, given each grouping's block of Λ."""
        pairs = zip(self.effects, roots, strict=True)
        effects = [replace(each, slopes=each.slopes @ root) for each, root in pairs]
        return RandomDesign(effects, self.nested)

    def row_variances(self, factor: CholeskyFactor) -> Floats:
        """The diagonal of Z A⁻¹ Zᵀ, where A has this factor."""
        if isinstance(factor, ByLevel):
            (effects,) = self.effects
            slopes = effects.slopes.T
            inverses = factor.inverses.take(effects.codes, axis=2)
            return np.sum(inverses * slopes * slopes[:, None], axis=(0, 1))
        pieces = blocks(self.matrix.shape[0], self.places[-1].stop)
        return np.concatenate([factor.forms([self.matrix[block]])[0, 0] for block in pieces])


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


# --------------------------------------------------------------------------------------------------
# A design with penalties, rewritten as a mixed model whose coordinates have comparable units.
#
# The coordinates are the effects of each grouping's levels, and then the dense ones: first the
# directions that no penalty touches, and then those of the smooths and of ridge.

_LEAST_RATIO = 1e-14
_TINY = 1e-300


class _Part(NamedTuple):
    """A penalty's directions among its `columns`, and the values `z` of the `penalised` ones."""

    columns: Ints
    free: Floats
    penalised: Floats
    z: Floats
    roughness: Floats


@dataclass(frozen=True, eq=False)
class MixedDesign:
    """The `random` design, and the dense one: z = (x − centre) @ transform.

    `roughness` has a line for each strength λ, so that the prior precisions of the dense
    coordinates are λ @ roughness. At λ = 1 the best informed of them is shrunk by half, and at
    the `middling` strengths a typical one is. `owners` marks each penalty's dense coordinates.
    """

    random: RandomDesign
    z: Floats
    centre: Floats
    transform: Floats
    free_rank: int
    roughness: Floats
    middling: Floats
    owners: dict[str, Ints]

    @property
    def size(self) -> int:
        return self.random.size + self.z.shape[1]

    @cached_property
    def is_penalised(self) -> Mask:
        return self.roughness.sum(axis=0) > 0

    def combine(self, coordinates: Floats) -> Floats:
        """The linear predictor, without any offset."""
        cut = self.random.size
        values = self.z @ coordinates[cut:]
        return values + self.random.matrix @ coordinates[:cut] if cut else values

    def sums(self, values: Floats) -> Floats:
        """The design's transpose times some columns."""
        sums = self.z.T @ values
        return np.concatenate([self.random.transposed @ values, sums]) if self.random.size else sums


def mixed_design(rows: Rows, penalties: Sequence[Penalty], precisions: Floats) -> MixedDesign:
    """Rewrite the design from these rows alone. Their rough `precisions` set the units."""
    x = rows.x
    width = x.shape[1]
    weights = rows.weighted(np.ones(len(x)))
    shares = weights / weights.sum()
    centre = np.zeros(width)
    if width and (x[:, 0] == 1).all():
        centre[1:] = shares @ x[:, 1:]

    def centred(columns: Ints) -> Floats:
        values = x.T.take(columns, axis=0).T
        values -= centre[columns]
        return values

    parts = {}
    is_plain = np.ones(width, bool)
    for penalty in penalties:
        if not isinstance(penalty, Grouping):
            if isinstance(penalty, Smooth):
                part = _smooth(penalty, centred(penalty.columns))
            else:
                part = _ridge(penalty, centred(penalty.columns), centre[penalty.columns], shares)
            parts[penalty.name] = part
            is_plain[part.columns] = False

    plain = np.flatnonzero(is_plain)
    directions = [_embedded(np.eye(len(plain)), plain, width)]
    directions += [_embedded(part.free, part.columns, width) for part in parts.values()]
    free = np.hstack(directions)
    # The basis sees the columns uncentred, so as to tell which of them vary by rounding alone.
    basis = find_basis(x @ free, rows.weights)
    sources = np.repeat(np.arange(len(directions)), [each.shape[1] for each in directions])

    transforms = [free @ basis.transform]
    used = np.flatnonzero(free.any(axis=1))
    columns = [centred(used) @ transforms[0][used]]
    count = basis.rank + sum(part.z.shape[1] for part in parts.values())
    roughness = [np.empty((0, count))]
    owners = {}
    start = basis.rank
    for source, (name, part) in enumerate(parts.items(), 1):
        places = start + np.arange(part.z.shape[1])
        transforms.append(_embedded(part.penalised, part.columns, width))
        columns.append(part.z)
        roughness.append(_embedded(part.roughness.T, places, count).T)
        owners[name] = np.append(np.flatnonzero(sources[basis.kept] == source), places)
        start += len(places)
    z = np.vstack([each.T for each in columns]).T
    scaled, middling = _in_units(np.vstack(roughness), _sums_of_squares(z, precisions))
    return MixedDesign(
        random=random_design(rows, penalties, precisions),
        z=z,
        centre=centre,
        transform=np.hstack(transforms),
        free_rank=basis.rank,
        roughness=scaled,
        middling=middling,
        owners=owners,
    )


def _smooth(smooth: Smooth, centred: Floats) -> _Part:
    is_rough = smooth.roughness.any(axis=0)
    penalised = smooth.directions[:, is_rough]
    return _Part(
        columns=smooth.columns,
        free=smooth.directions[:, ~is_rough],
        penalised=penalised,
        z=centred @ penalised,
        roughness=smooth.roughness[:, is_rough],
    )


def _ridge(ridge: Ridge, centred: Floats, centre: Floats, shares: Floats) -> _Part:
    """Standardise the features. One that does not vary has no effect."""
    z = (ridge.features.T @ centred.T).T
    variances = _sums_of_squares(z, shares) - (shares @ z) ** 2
    spreads = np.sqrt(_sums_of_squares(centred, shares))
    directions = ridge.features.toarray()
    rounding = (CONSTANT_WITHIN * np.abs(centre) + ALIAS_TOLERANCE * spreads) @ np.abs(directions)
    factors = np.sqrt(ridge.variances / np.where(variances > rounding**2, variances, np.inf))
    z *= factors
    directions *= factors
    if z.shape[1] > len(z):
        # The coefficients lie in the span of the rows.
        span, triangle = np.linalg.qr(z.T)
        z = triangle.T
        directions = directions @ span
    # A constant column may be the intercept by another name.
    free = np.eye(len(ridge.columns))[:, np.ptp(centred, axis=0) == 0]
    return _Part(ridge.columns, free, directions, z, np.ones((1, z.shape[1])))


def _sums_of_squares(columns: Floats, weights: Floats) -> Floats:
    return np.einsum("i,ij,ij->j", weights, columns, columns)


def _in_units(roughness: Floats, information: Floats) -> tuple[Floats, Floats]:
    """Rescale each line of roughness, and give its middling strength."""
    is_informed = (roughness > 0) & (information > _TINY)
    ratios = np.where(is_informed, information / np.maximum(roughness, _TINY), 1.0)
    units = np.where(is_informed.any(axis=1), ratios.max(axis=1, initial=0, where=is_informed), 1)
    logs = np.log(np.maximum(ratios / units[:, None], _LEAST_RATIO)).sum(axis=1, where=is_informed)
    return roughness * units[:, None], np.exp(logs / np.maximum(is_informed.sum(axis=1), 1))


def _embedded(directions: Any, places: Ints, count: int) -> Floats:
    whole = np.zeros((count, directions.shape[1]))
    whole[places] = directions
    return whole
