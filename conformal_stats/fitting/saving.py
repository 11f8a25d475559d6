"""A call and its data as plain state. Loading relearns whatever follows from them alone."""

from dataclasses import replace
from typing import Any

import pandas as pd

from conformal_stats.core.families.family import FAMILIES, Family
from conformal_stats.formula.design.scope import ACCEPTED_KEY
from conformal_stats.reading.call import OPTIONS, Call
from conformal_stats.reading.reader import Reader
from conformal_stats.storage.packing import (
    pack_constants,
    pack_frame,
    unpack_constants,
    unpack_frame,
)

# The fields of a call that are stored as they are, under "arguments".
_PLAIN = [
    name for name in (*OPTIONS, "inference") if name not in ("scale", "calibration", "learner")
]


def call_state(reader: Reader, data: pd.DataFrame, also: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Keep the columns that the call uses, and those named in `also`."""
    call = reader.expanded_call()
    used = {*reader.columns, *also}
    kept = [name for name in data.columns if name in used]
    calibration = call.calibration
    if isinstance(calibration, pd.DataFrame):
        calibration = pack_frame(calibration[[name for name in kept if name in calibration]])
    return {
        "formula": call.formula,
        "scale": call.scale,
        "constants": pack_constants(reader.constants),
        "family": _family_state(call.family),
        "arguments": {name: getattr(call, name) for name in _PLAIN},
        "calibration": calibration,
        "learner": call.learner,
        "data": pack_frame(data[kept]),
        "lost": [str(name) for name in data.columns if name not in used],
    }


def call_from_state(state: dict[str, Any]) -> tuple[Call, pd.DataFrame, dict[str, Any]]:
    """Return the call, its data, and the constants of its formulas."""
    calibration = state["calibration"]
    call = Call(
        formula=state["formula"],
        family=_family_from_state(state["family"]),
        calibration=unpack_frame(calibration) if isinstance(calibration, dict) else calibration,
        scale=state["scale"],
        learner=state["learner"],
        **state["arguments"],
    )
    scope = unpack_constants(state["constants"]) | {ACCEPTED_KEY: True}
    return call, unpack_frame(state["data"]), scope


def _family_state(family: Family) -> dict[str, Any]:
    return {
        "name": family.name,
        "link": (family.link, family.link_parameter),
        "power": family.power,
        "excess": None if family.learns_dispersion else family.dispersion,
    }


def _family_from_state(state: dict[str, Any]) -> Family:
    link, parameter = state["link"]
    family = FAMILIES.named(state["name"])
    family = replace(family, link=link, link_parameter=parameter, power=state["power"])
    return family if state["excess"] is None else family.held_at(state["excess"])
