"""The kinds of penalised term, as the core sees them.

Rows carry their random effects in two roles: "levels" has a column of codes for each grouping,
with −1 for a new level, and "slopes" has the columns that the effects multiply.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError

_MOST_DUMMIES = 5000


@dataclass(frozen=True, eq=False)
class Smooth:
    """Its `columns` have the coefficients `directions @ c`, and the penalty λ @ roughness @ c².

    `roughness` has a line for each strength λ.
    """

    name: str
    columns: Ints
    directions: Floats
    roughness: Floats

    @property
    def widths(self) -> dict[str, int]:
        return {self.name: len(self.columns)}


@dataclass(frozen=True, eq=False)
class Ridge:
    """The `columns` times the sparse matrix `features` are standardised, and then penalised.

    Their coefficients have prior variances in the ratios of `variances`.
    """

    columns: Ints
    features: Any
    variances: Floats

    name: ClassVar[str] = "ridge"

    @property
    def widths(self) -> dict[str, int]:
        return {self.name: len(self.columns)}


@dataclass(frozen=True, eq=False)
class Grouping:
    """The random effects of the `count` levels of one `group`, such as g or a:b.

    `place` is its column of the levels, and `columns` are its slopes. `terms` divides those, by
    name, into sets that are independent of each other.
    """

    group: str
    count: int
    place: int
    columns: slice
    terms: dict[str, slice]

    @property
    def name(self) -> str:
        return " + ".join(self.terms)

    @property
    def widths(self) -> dict[str, int]:
        """The number of effects of each term."""
        return {name: self.count * (term.stop - term.start) for name, term in self.terms.items()}

    def levels(self, rows: Rows) -> Ints:
        return rows.roles["levels"][:, self.place]

    def slopes(self, rows: Rows) -> Floats:
        return rows.roles["slopes"][:, self.columns]


class Recoding(NamedTuple):
    """A design times the sparse `matrix` has a dummy for every level of each factor.

    A new column's `share` is what it has of a degree of freedom: 2/3 for one dummy of three.
    """

    matrix: Any
    shares: Floats


Penalty: TypeAlias = Smooth | Ridge | Grouping


def groupings_among(penalties: Sequence[Penalty]) -> list[Grouping]:
    return [penalty for penalty in penalties if isinstance(penalty, Grouping)]


def is_nested(inner: Ints, outer: Ints) -> bool:
    """Whether the rows of each inner level all have one outer level."""
    outer_of = np.empty(inner.max() + 1, dtype=outer.dtype)
    outer_of[inner] = outer
    return bool((outer_of[inner] == outer).all())


def with_dummies(rows: Rows, groupings: Sequence[Grouping]) -> Rows:
    """Give each random effect a column of the design, for a learner that knows of no levels."""
    if not groupings:
        return rows
    count = sum(sum(grouping.widths.values()) for grouping in groupings)
    if count > _MOST_DUMMIES:
        raise ConformalError(
            f"This call needs a column for each random effect. There are {count:,}, and the limit "
            f"is {_MOST_DUMMIES:,}. Leave out the `learner`, or give `ratio` as a formula."
        )
    parts = [rows.x]
    for grouping in groupings:
        dummies = grouping.levels(rows)[:, None] == np.arange(grouping.count)
        parts += [dummies * slope[:, None] for slope in grouping.slopes(rows).T]
    return replace(rows, matrix=np.hstack(parts))
