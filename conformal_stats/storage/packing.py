"""Tables and constants as plain state for pickles: builtins, stdlib values and numpy arrays.

This format is fixed: files that hold it must open in every later version.

A frame is ``{"names": [...], "columns": [array, ...], "index": index}``.

An index is ``{"names": [...], "range": (start, stop, step)}`` or
``{"names": [...], "levels": [array, ...]}``, with several levels for a MultiIndex.

An array is a tuple that starts with its kind:

- ``("plain", ndarray)``: numbers, booleans, naive times and durations
- ``("coded", codes, list of values, "text" or "object")``: the code −1 marks a missing value
- ``("nullable", ndarray, missing)``: integers or booleans, and the mask of missing ones
- ``("category", codes, array, ordered)``
- ``("zoned", ndarray in UTC, time zone)``
- ``("period", ordinals, dtype)``
- ``("interval", array, array, closed)``

Constants map each name to ``("module", name)``, ``("frame", frame)``,
``("series", frame, name)``, ``("index", index)`` or ``("value", object)``.
"""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.data.levels import bare_array

State = dict[str, Any]


def pack_frame(frame: pd.DataFrame) -> State:
    """Return a frame as plain state."""
    return {
        "names": _plain(frame.columns.tolist()),
        "columns": [_pack_array(column) for _, column in frame.items()],
        "index": _pack_index(frame.index),
    }


def unpack_frame(state: State) -> pd.DataFrame:
    """Rebuild a frame that gives the same designs, and has the same index."""
    index = _unpack_index(state["index"])
    columns = dict(enumerate(map(_unpack_array, state["columns"])))
    frame = pd.DataFrame(columns, index=pd.RangeIndex(len(index)))
    frame.columns, frame.index = pd.Index(state["names"], tupleize_cols=False), index
    return frame


def _pack_index(index: pd.Index) -> State:
    names = _plain(list(index.names))
    if isinstance(index, pd.RangeIndex):
        return {"names": names, "range": (index.start, index.stop, index.step)}
    levels = [pd.Series(index.get_level_values(i)) for i in range(index.nlevels)]
    return {"names": names, "levels": [_pack_array(level) for level in levels]}


def _unpack_index(state: State) -> pd.Index:
    if "range" in state:
        return pd.RangeIndex(*state["range"], name=state["names"][0])
    levels = [_unpack_array(level) for level in state["levels"]]
    if len(levels) > 1:
        return pd.MultiIndex.from_arrays(levels, names=state["names"])
    return pd.Index(levels[0], dtype=levels[0].dtype).rename(state["names"][0])


def _pack_array(column: pd.Series) -> tuple[Any, ...]:
    values = bare_array(column)
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = _pack_array(pd.Series(dtype.categories))
        return "category", np.array(values.codes), categories, bool(dtype.ordered)
    if isinstance(dtype, pd.PeriodDtype):
        return "period", values.asi8, str(dtype)
    if isinstance(dtype, pd.IntervalDtype):
        ends = [_pack_array(pd.Series(end)) for end in (values.left, values.right)]
        return "interval", *ends, values.closed
    if dtype.kind == "M":
        times = pd.DatetimeIndex(values)
        if times.tz is None:
            return "plain", times.to_numpy()
        # By name where it has one, since pandas has changed its library of time zones.
        zone = getattr(times.tz, "key", None) or getattr(times.tz, "zone", None) or times.tz
        return "zoned", times.tz_convert(None).to_numpy(), zone
    if dtype.kind == "m":
        return "plain", pd.TimedeltaIndex(values).to_numpy()
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return "plain", column.to_numpy()
    if dtype.kind == "f":
        return "plain", column.to_numpy(float, na_value=np.nan)
    if dtype.kind in "iub":
        plain: Any = {"i": np.int64, "u": np.uint64, "b": bool}[dtype.kind]
        return "nullable", column.to_numpy(plain, na_value=plain(0)), column.isna().to_numpy()
    codes, distinct = pd.factorize(values)
    text = pd.api.types.is_string_dtype(dtype) and not pd.api.types.is_object_dtype(dtype)
    codes = codes.astype(np.min_scalar_type(-len(distinct) - 1))
    labels = np.asarray(distinct, object).tolist()
    return "coded", codes, labels if text else _plain(labels), "text" if text else "object"


def _unpack_array(state: tuple[Any, ...]) -> pd.Series:
    match state:
        case "category", codes, categories, ordered:
            values = pd.Categorical.from_codes(codes, pd.Index(_unpack_array(categories)), ordered)
        case "period", ordinals, dtype:
            values = pd.arrays.PeriodArray(ordinals, dtype=pd.api.types.pandas_dtype(dtype))
        case "interval", left, right, closed:
            ends = _unpack_array(left), _unpack_array(right)
            values = pd.arrays.IntervalArray.from_arrays(*ends, closed)
        case "zoned", times, zone:
            values = pd.DatetimeIndex(times).tz_localize("UTC").tz_convert(zone)
        case "nullable", numbers, missing:
            values = pd.array(numbers)
            values[missing] = pd.NA
        case "coded", codes, labels, dtype:
            values = np.fromiter([*labels, None], object)[codes]
            return pd.Series(values, dtype=None if dtype == "text" else object)
        case _:
            values = state[1]
    return pd.Series(values)


def _plain(value: Any) -> Any:
    """Swap pandas' scalars for the standard library's, also inside containers."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, pd.Timestamp):
        return value.to_pydatetime(warn=False)
    if isinstance(value, pd.Timedelta):
        return value.to_pytimedelta()
    return None if value is pd.NA or value is pd.NaT else value


def pack_constants(constants: Mapping[str, Any]) -> State:
    """Return the caller's constants as plain state. Functions are left to pickle."""
    return {name: _pack_constant(value) for name, value in constants.items()}


def _pack_constant(value: Any) -> tuple[Any, ...]:
    if inspect.ismodule(value):
        return "module", value.__name__
    if isinstance(value, pd.DataFrame):
        return "frame", pack_frame(value)
    if isinstance(value, pd.Series):
        return "series", pack_frame(value.to_frame(0)), _plain(value.name)
    if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        return "index", _pack_index(value if isinstance(value, pd.Index) else pd.Index(value))
    return "value", _plain(value)


def unpack_constants(state: State) -> dict[str, Any]:
    """Rebuild the constants, importing the modules among them."""
    return {name: _UNPACK[kind](*parts) for name, (kind, *parts) in state.items()}


_UNPACK: dict[str, Any] = {
    "module": importlib.import_module,
    "frame": unpack_frame,
    "series": lambda frame, name: unpack_frame(frame)[0].rename(name),
    "index": _unpack_index,
    "value": lambda value: value,
}
