"""What a call asks for, and what the parts that answer it have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from conformal_stats.core.families.family import Family
from conformal_stats.core.penalties import Grouping, Penalty, Recoding, groupings_among
from conformal_stats.errors import ConformalError, listing

# The names under which a request holds `by`, where that is not a column of groups.
BY_FORMULA = "by=<formula>"
BY_CLASS = "by=<response>"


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
    # For `scale="auto"`: the design's columns in a coding that no baseline changes.
    recoding: Recoding | None = None

    @property
    def groupings(self) -> list[Grouping]:
        return groupings_among(self.penalties)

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
    # Of the parts of one kind that claim a call, the highest serves it.
    precedence: ClassVar[int] = 0


P = TypeVar("P", bound=Part)


def strongest(claimants: Sequence[type[P]]) -> type[P]:
    """The part whose claim comes first. Equal claims are an error, so no import order decides."""
    highest = max(part.precedence for part in claimants)
    best = [part for part in claimants if part.precedence == highest]
    if len(best) > 1:
        raise ConformalError(
            f"{listing([part.name for part in best])} have an equal claim to this call. "
            "Narrow the `claims` of one, or give it a higher `precedence`."
        )
    return best[0]
