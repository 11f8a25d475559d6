"""A call and its data as plain state. Loading relearns whatever follows from them alone."""

from dataclasses import replace
from typing import Any

import pandas as pd

from conformal_stats.core.families.family import FAMILIES, Family
from conformal_stats.model.call import Call
from conformal_stats.model.reader import Reader
from conformal_stats.storage.packing import (
    pack_constants,
    pack_frame,
    unpack_constants,
    unpack_frame,
)

_PLAIN_ARGUMENTS = ("method", "score", "folds", "seed", "exposure", "weights", "by", "n_jobs")


def call_state(reader: Reader, data: pd.DataFrame, also: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Keep the columns that the call uses, and those named in `also`."""
    call, used = reader.call, {*reader.columns, *also}
    kept, calibration = [name for name in data.columns if name in used], call.calibration
    if isinstance(calibration, pd.DataFrame):
        calibration = pack_frame(calibration[[n for n in kept if n in calibration.columns]])
    return {
        "formula": reader.design.expanded,
        "scale": None if reader.spread is None else reader.spread.expanded,
        "constants": pack_constants(reader.constants),
        "family": _family_state(call.family),
        "arguments": {name: getattr(call, name) for name in _PLAIN_ARGUMENTS},
        "calibration": calibration,
        "learner": call.learner,
        "data": pack_frame(data[kept]),
        "lost": [str(name) for name in data.columns if name not in used],
    }


def call_from_state(state: dict[str, Any]) -> tuple[Call, pd.DataFrame, dict[str, Any]]:
    """Return the call, its data, and the constants of its formulas."""
    calibration = state["calibration"]
    call = Call(
        state["formula"],
        _family_from_state(state["family"]),
        calibration=unpack_frame(calibration) if isinstance(calibration, dict) else calibration,
        scale=state["scale"],
        learner=state["learner"],
        **state["arguments"],
    )
    return call, unpack_frame(state["data"]), unpack_constants(state["constants"])


def _family_state(family: Family) -> dict[str, Any]:
    excess = None if family.learns_excess else family.excess
    link = (family.link, family.link_parameter)
    return {"name": family.name, "link": link, "power": family.power, "excess": excess}


def _family_from_state(state: dict[str, Any]) -> Family:
    (link, parameter), excess = state["link"], state["excess"]
    family = replace(
        FAMILIES[state["name"]], link=link, link_parameter=parameter, power=state["power"]
    )
    return family if excess is None else family.held_at(excess)
