"""Steps that bring a stored state from each earlier format to the next.

A step names the defaults of its day, and rewrites formulas so that they mean what they meant.
"""

from collections.abc import Callable

from conformal_stats.storage.changes import changes_since_format_2
from conformal_stats.storage.old_formulas import in_todays_syntax, with_patsys_te
from conformal_stats.storage.old_levels import with_level_codes
from conformal_stats.storage.old_times import with_tracks
from conformal_stats.storage.packing import State, pack_frame, unpack_frame

# Where each kind of result keeps its call, if not at the top of its state.
_PLACE_OF_CALL = {
    "shifted fit": "fit",
    "homeostasis": "fit",
    "statsmodels formula": "fit",
    "treatment effects": "call",
}
# Format 2 marked constants with the format by whose rules their formulas were read.
_FORMAT_KEY = "<format>"
# Format 2 knew a table's kind by a column that only such tables have.
_KIND_OF_TABLE = {
    "martingale": "monitor",
    "covered": "backtest",
    "unbounded": "sensitivity",
    "widening": "importance",
    "interval_score": "comparison",
}


def migrated(version: int, kind: str, state: State) -> tuple[State, list[str]]:
    """The state in today's format, and a sentence for each way in which its answers change."""
    changes = []
    if version < 2:
        state = _with_call(kind, state, _call_in_format_2)
    if version < 3:
        changes = changes_since_format_2(state, _call_of(kind, state))
        state = _in_format_3(kind, state)
    return state, changes


def _call_of(kind: str, state: State) -> State | None:
    if kind == "fit":
        return state
    return state[_PLACE_OF_CALL[kind]] if kind in _PLACE_OF_CALL else None


def _with_call(kind: str, state: State, change: Callable[[State], State]) -> State:
    call = _call_of(kind, state)
    if call is None:
        return state
    return change(call) if kind == "fit" else state | {_PLACE_OF_CALL[kind]: change(call)}


def _call_in_format_2(call: State) -> State:
    """Name the score that was the default then. Format 2 marked such calls by `guards`."""
    score = call["arguments"]["score"]
    if score is None:
        score = "residual" if call["family"]["name"] == "binomial" else "pearson"
    return call | {"arguments": call["arguments"] | {"score": score, "guards": False}}


def _in_format_3(kind: str, state: State) -> State:
    if kind in ("shifted fit", "treatment effects"):
        call = _call_of(kind, state)
        assert call is not None
        state = _with_todays_formulas(state, ("ratio", "debias", "propensity"), call["data"])
    if "cases" in state:
        cases = _cases_in_format_3(state["cases"])
        if "source" in state:
            cases = with_level_codes(cases, state["source"]._fitted.design)
            cases = with_tracks(cases, state["source"]._fitted.calibration)
        state = state | {"cases": cases}
    if kind == "distribution":
        state = {"back_transform": False, "held_out": None} | state
    if kind == "table":
        names = state["frame"]["names"]
        kinds = (kind for column, kind in _KIND_OF_TABLE.items() if column in names)
        state = state | {"kind": next(kinds, "comparison")}
    return _with_call(kind, state, _call_in_format_3)


def _call_in_format_3(call: State) -> State:
    arguments = {name: value for name, value in call["arguments"].items() if name != "guards"}
    if call["family"]["name"] == "tweedie" and arguments["seed"] is None:
        # Its default method now has folds. They must be the same at each loading.
        arguments["seed"] = 0
    if isinstance(arguments.get("by"), str) and arguments["by"].lstrip().startswith("~"):
        arguments["by"] = with_patsys_te(arguments["by"])
    call = call | {"arguments": arguments, "draws": None}
    if _is_read_as_format_1(call):
        call = call | {"data": _with_numeric_response(call)}
    return _with_todays_formulas(call, ("formula", "scale"), call["data"])


def _is_read_as_format_1(state: State) -> bool:
    return state["constants"].get(_FORMAT_KEY, ("value", 1)) == ("value", 1)


def _with_todays_formulas(state: State, keys: tuple[str, ...], data: State) -> State:
    constants = {name: each for name, each in state["constants"].items() if name != _FORMAT_KEY}
    formulas = {key: state[key] for key in keys if isinstance(state.get(key), str)}
    if _is_read_as_format_1(state):
        formulas, constants = in_todays_syntax(formulas, constants, data)
    formulas = {key: with_patsys_te(formula) for key, formula in formulas.items()}
    return state | formulas | {"constants": constants}


def _with_numeric_response(call: State) -> State:
    """Format 1 read a category of numbers, as the response of a family for numbers, as those."""
    data = call["data"]
    response = call["formula"].partition("~")[0].strip().strip("`")
    if call["family"]["name"] == "binomial" or response not in data["names"]:
        return data
    place = data["names"].index(response)
    if data["columns"][place][0] != "category":
        return data
    frame = unpack_frame(data)
    frame.isetitem(place, frame.iloc[:, place].astype(float))
    return pack_frame(frame)


def _cases_in_format_3(cases: State) -> State:
    """Rows had a field for each role."""
    own = ("x", "offset", "weights")
    parts = cases["rows"]
    roles = {name: each for name, each in parts.items() if name not in own and each is not None}
    return cases | {"rows": {name: parts.get(name) for name in own}, "roles": roles}
