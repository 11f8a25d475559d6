"""The package's error and warning, and how they reach the user."""

import difflib
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
T = TypeVar("T")

_pending: ContextVar[list[str] | None] = ContextVar("pending_warnings", default=None)


class ConformalError(ValueError):
    """Input that cannot be used. The message names the cause and the way out.

    Examples
    --------
    >>> try:
    ...     cs.conformal("y ~ x", {"x": [1, 2, 3], "y": [2, 4, 7]}, method="bootstrap")
    ... except cs.ConformalError as error:
    ...     print(error)
    method='bootstrap' is not known. Use 'jackknife+', 'split', 'cv+'...
    """


class ConformalWarning(UserWarning):
    """A result that is right but may surprise, such as an unbounded interval.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=cs.ConformalWarning):
    ...     cs.conformal("y ~ 1", {"y": [2, 4, 7]}).predict()["upper"].tolist()
    [inf, inf, inf]
    """


def user_frame() -> tuple[FrameType, int]:
    """Return the nearest frame outside the package, and its stack level from the caller."""
    frame = sys._getframe(1)
    level = 1
    inside = ("conformal_stats", "functools")
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in inside:
        frame = frame.f_back
        level += 1
    return frame, level


def warn(message: str) -> None:
    """Warn at the user's line, once per public call."""
    pending = _pending.get()
    if pending is None:
        warnings.warn(message, ConformalWarning, stacklevel=user_frame()[1])
    elif message not in pending:
        pending.append(message)


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Collect the package's warnings instead of showing them.

    A refit holds its own, since the main fit has already said all there is to say.
    """
    messages: list[str] = []
    token = _pending.set(messages)
    try:
        yield messages
    finally:
        _pending.reset(token)


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a call that users make: each of its warnings shows once, when it returns."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with held_warnings() as messages:
            result = function(*args, **kwargs)
        for message in messages:
            warn(message)
        return result

    return wrapper


def check_count(argument: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ConformalError(f"{argument}={value!r} is not valid. Give a whole number from 1 up.")


def check_flags(**flags: Any) -> None:
    """Python would take any text for True, even "no"."""
    for argument, value in flags.items():
        if not isinstance(value, bool | np.bool_ | Integral | None):
            raise ConformalError(f"{argument}={value!r} is not valid. Give True or False.")


def check_probability(argument: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1:
        is_percent = isinstance(value, Real) and 1 < float(value) < 100
        example = f"{float(value) / 100:g}" if is_percent else "0.95"
        raise ConformalError(
            f"{argument}={value!r} is not valid. Give a number between 0 and 1, such as {example}."
        )


def listing(items: Sequence[Any], last: str = "and", most: int = 5) -> str:
    """Join items as a sentence does, counting those past `most`."""
    shown = [repr(str(item)) if isinstance(item, str) else str(item) for item in items[:most]]
    if len(items) > most:
        return f"{', '.join(shown)} and {len(items) - most:,} more"
    return f"{', '.join(shown[:-1])} {last} {shown[-1]}" if len(shown) > 1 else "".join(shown)


def did_you_mean(name: object, known: Iterable[object]) -> str:
    """Return a sentence with the nearest known names, or nothing if none is near."""
    folded = {str(item).strip().casefold(): item for item in known}
    near = difflib.get_close_matches(str(name).strip().casefold(), folded, n=3)
    return f" Did you mean {listing([folded[key] for key in near], 'or')}?" if near else ""


def check_choice(argument: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`, else raise an error that shows them."""
    if isinstance(value, str) and value in choices:
        return value
    valid = listing(list(choices), "or", most=20)
    raise ConformalError(f"{argument}={value!r} is not known. Use {valid}.")
