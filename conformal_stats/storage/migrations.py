"""Steps that bring a stored state from each earlier format to the next."""

from collections.abc import Callable
from typing import Any

State = dict[str, Any]

# Where each kind of result keeps its call, if not at the top of its state.
_PLACE_OF_CALL = {"shifted fit": "fit", "homeostasis": "fit", "treatment effects": "call"}


def _to_format_2(kind: str, state: State) -> State:
    if kind == "fit":
        return _call_in_format_2(state)
    if kind in _PLACE_OF_CALL:
        place = _PLACE_OF_CALL[kind]
        return state | {place: _call_in_format_2(state[place])}
    return state


def _call_in_format_2(call: State) -> State:
    """Name the score that was the default then, and leave off the guards that came later."""
    score = call["arguments"]["score"]
    if score is None:
        score = "residual" if call["family"]["name"] == "binomial" else "pearson"
    arguments = call["arguments"] | {"score": score, "guards": False}
    return call | {"arguments": arguments}


# By the format that each step starts from.
MIGRATIONS: dict[int, Callable[[str, State], State]] = {1: _to_format_2}
