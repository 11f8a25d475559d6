"""Pickles that outlive the code: a format version, a kind, and a plain state.

A result's pickle names `restore` and nothing else in this package, so that name must never move.
States hold builtins, numpy arrays, other stored results, and the user's functions and estimators.
Only `fit.model`, which statsmodels pickles, names other modules: see `migrations`.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.errors import ConformalError, held_warnings, listing, warn
from conformal_stats.storage.migrations import migrated

FORMAT = 4
# Stored answers must come out again to this share of their size.
_AGREEMENT = 1e-6
# A pickle holds answers for this many rows.
ANSWERED_ROWS = 8
# A few numbers that a result gives, by name.
Answers = dict[str, Floats]
# How to rebuild each kind of result from its state.
KINDS: dict[str, Callable[[dict[str, Any]], Any]] = {}


def restore(version: int, kind: str, state: dict[str, Any]) -> Any:
    """Rebuild a stored result."""
    if version > FORMAT or kind not in KINDS:
        raise ConformalError(
            f"The {kind} came in format {version}, from a newer conformal_stats. "
            f"This one reads formats up to {FORMAT}: upgrade it."
        )
    state, changes = migrated(version, kind, state)
    # Its own warnings were given when it was first made.
    with held_warnings():
        result = KINDS[kind](state)
        changes += result._changes_since(version) if isinstance(result, Stored) else []
        if "answers" in state:
            changes += _differences(state["answers"], result._answers())
    if changes:
        warn(
            f"The {kind}, saved in format {version}, will not answer quite as before. "
            f"{' '.join(changes)} All rows and choices are kept. The changelog says more."
        )
    return result


def _differences(stored: Answers, found: Answers) -> list[str]:
    """Name the stored answers that have not come out again."""
    differing = []
    for name, before in stored.items():
        now = found.get(name, before)
        size = np.abs(before[np.isfinite(before)]).max(initial=0)
        allowed = _AGREEMENT * size + 1e-12
        if now.shape != before.shape or not np.allclose(now, before, 0, allowed, equal_nan=True):
            differing.append(name)
    if not differing:
        return []
    return [f"Computed again, its {listing(differing)} differ from those that it stored."]


class Stored:
    """An immutable result that pickles as a plain state."""

    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls._kind = kind
            KINDS[kind] = cls._from_state

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _answers(self) -> Answers:
        """Some of what loading computes again, so that it can tell if that has changed."""
        return {}

    def _changes_since(self, version: int) -> list[str]:
        """Changes since a format that only the loaded result, and not its call, can tell of."""
        return []

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**state)

    def __reduce__(self) -> tuple[Any, ...]:
        with held_warnings():
            answers = self._answers()
        return restore, (
            FORMAT,
            self._kind,
            self._state() | ({"answers": answers} if answers else {}),
        )

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"A {type(self).__name__} cannot be changed. Make a new one.")
        super().__setattr__(name, value)
