"""What a call asks for, and what the parts that answer it have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import Family

# The names under which a request holds `by`, where that is not a column of groups.
BY_FORMULA = "by=<formula>"
BY_CLASS = "by=<response>"


class Penalty(NamedTuple):
    """A term's quadratic penalty: `matrix` acts on the coefficients of its `columns`."""

    name: str
    columns: slice
    matrix: Floats


@dataclass(frozen=True, eq=False)
class Request:
    """A call without its tables.

    `arguments` holds those that were given. One that was given row by row is an array over the
    complete rows. `seed` is the user's, or else one drawn for a random procedure, or else 0.
    """

    family: Family
    arguments: Mapping[str, Any] = field(default_factory=dict)
    penalties: tuple[Penalty, ...] = ()
    seed: int = 0
    # Whether means near 0 get a floor, and spreads are shrunk. Fits stored in format 1 had neither.
    guards: bool = True

    def has(self, argument: str) -> bool:
        return argument in self.arguments

    def get(self, argument: str, default: Any = None) -> Any:
        return self.arguments.get(argument, default)


class Part:
    """A learner, score, method or rule: one of the choices that make up a procedure."""

    name: ClassVar[str]
    # The arguments that it uses. An argument that no part of a procedure uses is an error.
    arguments: tuple[str, ...] = ()
    # The method that it asks for, where the user names none.
    default_method: str | None = None
    # Whether it needs a seed, which is then drawn if need be, and shown.
    is_random: bool = False
