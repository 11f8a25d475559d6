"""A design with quadratic penalties, rewritten as a mixed model.

In the new coordinates, the directions that no penalty touches are whitened, and each penalty is
a plain sum of squares. The widest set of dummies is kept as codes, since its Gram is diagonal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.request import Penalty
from conformal_stats.core.rows import Rows, take

# The name of the penalty that ridge adds to those of the formula's terms.
RIDGE = "ridge"
# The owner of coordinates that have no penalty.
FREE = 0
_ROUNDING = 1e-14


@dataclass(frozen=True, eq=False)
class Eigenpenalty:
    """A penalty on `columns`: 0 along `free`, and the sum of squares along `penalised`."""

    name: str
    columns: Ints
    free: Floats
    penalised: Floats


@dataclass(frozen=True, eq=False)
class Dummies:
    """A penalised set of dummies. `codes` counts them from 1, with 0 for a row that has none."""

    name: str
    columns: slice
    codes: Ints

    @property
    def count(self) -> int:
        return self.columns.stop - self.columns.start

    def sums(self, values: Floats) -> Floats:
        return np.bincount(self.codes, values, self.count + 1)[1:]

    def spread_over_rows(self, effects: Floats) -> Floats:
        return np.append(0.0, effects)[self.codes]


@dataclass(frozen=True, eq=False)
class PenalisedRows:
    """Rows whose design holds only the `dense` columns of the whole: all but the `dummies`."""

    rows: Rows
    dense: Ints
    dummies: Dummies | None
    penalties: tuple[Eigenpenalty, ...]

    @property
    def width(self) -> int:
        return len(self.dense) + (0 if self.dummies is None else self.dummies.count)

    def take(self, picks: Ints) -> "PenalisedRows":
        dummies = self.dummies
        if dummies is not None:
            dummies = replace(dummies, codes=take(dummies.codes, picks))
        return replace(self, rows=self.rows.take(picks), dummies=dummies)


def penalised_rows(rows: Rows, penalties: Sequence[Penalty]) -> PenalisedRows:
    """Do the work that fits to any of these rows have in common."""
    dummies = _widest_dummies(rows.x, penalties)
    x = rows.x
    dense = np.arange(x.shape[1])
    if dummies is not None:
        dense = np.delete(dense, dummies.columns)
        x = x[:, dense]
        penalties = [penalty for penalty in penalties if penalty.name != dummies.name]
    return PenalisedRows(
        rows=Rows(x, offset=rows.offset, weights=rows.weights),
        dense=dense,
        dummies=dummies,
        penalties=tuple(_diagonalised(penalty, dense) for penalty in penalties),
    )


def _widest_dummies(x: Floats, penalties: Sequence[Penalty]) -> Dummies | None:
    effects = [penalty for penalty in penalties if penalty.is_random_effect]
    if not effects:
        return None
    widest = max(effects, key=lambda penalty: len(penalty.matrix))
    codes = x[:, widest.columns] @ np.arange(1.0, len(widest.matrix) + 1)
    return Dummies(widest.name, widest.columns, codes.astype(int))


def _diagonalised(penalty: Penalty, dense: Ints) -> Eigenpenalty:
    values, vectors = np.linalg.eigh(penalty.matrix)
    is_penalised = values > _ROUNDING * len(values) * values[-1]
    return Eigenpenalty(
        name=penalty.name,
        columns=np.searchsorted(dense, penalty.columns.start) + np.arange(len(values)),
        free=vectors[:, ~is_penalised],
        penalised=vectors[:, is_penalised] / np.sqrt(values[is_penalised]),
    )


@dataclass(frozen=True, eq=False)
class MixedDesign:
    """The design z = (x − centre) @ transform, followed by the dummies.

    `owners` gives each coordinate's penalty: `FREE`, or its place in `names` counted from 1. The
    free ones come first. `free_counts` is the number of them that each penalty's term has.
    """

    z: Floats
    centre: Floats
    transform: Floats
    dummies: Dummies | None
    owners: Ints
    names: tuple[str, ...]
    free_counts: Ints

    @property
    def free_rank(self) -> int:
        return int(np.count_nonzero(self.owners == FREE))

    def combine(self, coordinates: Floats) -> Floats:
        width = self.z.shape[1]
        values = self.z @ coordinates[:width]
        if self.dummies is not None:
            values += self.dummies.spread_over_rows(coordinates[width:])
        return values


def mixed_design(data: PenalisedRows, has_ridge: bool) -> MixedDesign:
    """Rewrite the design from these rows alone."""
    x = data.rows.x
    width = x.shape[1]
    weights = data.rows.weighted(np.ones(len(x)))
    shares = weights / weights.sum()
    centre = np.zeros(width)
    if width and (x[:, 0] == 1).all():
        centre[1:] = shares @ x[:, 1:]
    centred = x - centre

    is_plain = np.ones(width, bool)
    for penalty in data.penalties:
        is_plain[penalty.columns] = False
    penalties = list(data.penalties)
    if has_ridge:
        penalties.append(_ridge(centred, centre, shares, is_plain))
        is_plain[penalties[-1].columns] = False

    directions = [np.eye(width)[:, is_plain]]
    directions += [_embedded(each.free, each.columns, width) for each in penalties]
    sources = np.repeat(np.arange(len(directions)), [each.shape[1] for each in directions])
    free = np.hstack(directions)
    # The basis sees the columns uncentred, so as to tell which of them vary by rounding alone.
    basis = find_basis(x @ free, data.rows.weights)
    parts = [free @ basis.transform]
    parts += [_embedded(each.penalised, each.columns, width) for each in penalties]
    transform = np.hstack(parts)

    names = [each.name for each in penalties]
    counts = [part.shape[1] for part in parts]
    if data.dummies is not None:
        names.append(data.dummies.name)
        counts.append(data.dummies.count)
    return MixedDesign(
        z=_transformed(centred, transform),
        centre=centre,
        transform=transform,
        dummies=data.dummies,
        owners=np.repeat(np.arange(len(counts)), counts),
        names=tuple(names),
        free_counts=np.bincount(sources[basis.kept], minlength=len(counts))[1:],
    )


def _ridge(centred: Floats, centre: Floats, shares: Floats, is_plain: Mask) -> Eigenpenalty:
    """The sum of the squared coefficients of the plain columns that vary, once standardised."""
    squares = shares @ centred**2
    variances = squares - (shares @ centred) ** 2
    varies = variances > 100 * _ROUNDING * squares + (_ROUNDING * centre) ** 2
    columns = np.flatnonzero(is_plain & varies)
    factors = 1 / np.sqrt(variances[columns])
    if len(columns) <= len(centred):
        directions = np.diag(factors)
    else:
        # The coefficients lie in the span of the rows.
        directions = factors[:, None] * np.linalg.qr((centred[:, columns] * factors).T)[0]
    return Eigenpenalty(RIDGE, columns, np.empty((len(columns), 0)), directions)


def _transformed(x: Floats, transform: Floats) -> Floats:
    """The product x @ transform, which may overwrite x."""
    factors = transform.diagonal()
    # Ridge alone only rescales the columns.
    if len(factors) == len(transform) and np.count_nonzero(transform) == np.count_nonzero(factors):
        return np.multiply(x, factors, out=x)
    return (transform.T @ x.T).T


def _embedded(directions: Floats, columns: Ints, width: int) -> Floats:
    whole = np.zeros((width, directions.shape[1]))
    whole[columns] = directions
    return whole
