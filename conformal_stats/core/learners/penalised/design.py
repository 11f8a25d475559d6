"""A design with penalties, rewritten as a mixed model whose coordinates have comparable units.

The coordinates are the effects of each grouping's levels, and then the dense ones: first the
directions that no penalty touches, and then those of the smooths and of ridge.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.learners.penalised.levels import RandomDesign, random_design
from conformal_stats.core.linalg.basis import ALIAS_TOLERANCE, CONSTANT_WITHIN, find_basis
from conformal_stats.core.penalties import Grouping, Penalty, Ridge, Smooth
from conformal_stats.core.rows import Rows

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
