"""Pickles that outlive the code: a format version, a kind, and a plain state.

A pickle names `restore` and nothing else in this package, so that name must never move. States
hold builtins, numpy arrays, other stored results, and the user's own functions and estimators.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from conformal_stats.errors import ConformalError, held_warnings
from conformal_stats.storage.migrations import MIGRATIONS

FORMAT = 2
# How to rebuild each kind of result from its state.
KINDS: dict[str, Callable[[dict[str, Any]], Any]] = {}


def restore(version: int, kind: str, state: dict[str, Any]) -> Any:
    """Rebuild a stored result."""
    if version > FORMAT or kind not in KINDS:
        raise ConformalError(
            f"This {kind} was saved in format {version}, by a newer conformal_stats. "
            f"This one reads formats up to {FORMAT}: upgrade it."
        )
    for earlier in range(version, FORMAT):
        state = MIGRATIONS[earlier](kind, state)
    # Its warnings were given when it was first made.
    with held_warnings():
        return KINDS[kind](state)


class Stored:
    """An immutable result that pickles as a plain state."""

    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls._kind = kind
            KINDS[kind] = cls._from_state

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (FORMAT, self._kind, self._state())

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"A {type(self).__name__} cannot be changed. Make a new one.")
        super().__setattr__(name, value)
