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

from conformal_stats.data.columns import as_datetimes
from conformal_stats.data.levels import bare_array

State = dict[str, Any]


def pack_frame(frame: pd.DataFrame) -> State:
    """Return a frame as plain state."""
    return {
        "names": _plain(frame.columns.tolist()),
        "columns": [_pack_array(column) for _, column in frame.items()],
        "index": _pack_index(frame.index),
        "corner": _plain([frame.columns.name])[0],
    }


def unpack_frame(state: State) -> pd.DataFrame:
    """Rebuild a frame that gives the same designs, and has the same index."""
    index = _unpack_index(state["index"])
    columns = {i: _unpack_array(column) for i, column in enumerate(state["columns"])}
    frame = pd.DataFrame(columns, index=pd.RangeIndex(len(index)))
    # Set afterwards, since names and row labels may repeat.
    frame.columns = pd.Index(state["names"], name=state.get("corner"), tupleize_cols=False)
    frame.index = index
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
        # The label of a category whose rows were filtered out must not give them away.
        used = values.remove_unused_categories()
        categories = _pack_array(pd.Series(used.categories))
        return "category", np.array(used.codes), categories, bool(dtype.ordered)
    if isinstance(dtype, pd.PeriodDtype):
        return "period", values.astype(np.int64), str(dtype)
    if isinstance(dtype, pd.IntervalDtype):
        left = _pack_array(pd.Series(values.left))
        right = _pack_array(pd.Series(values.right))
        return "interval", left, right, values.closed
    if dtype.kind == "M":
        return _pack_dates(as_datetimes(values))
    if dtype.kind == "m":
        return "plain", pd.TimedeltaIndex(values).to_numpy()
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return "plain", column.to_numpy()
    if dtype.kind == "f":
        return "plain", column.to_numpy(float, na_value=np.nan)
    if dtype.kind in "iub":
        plain: Any = {"i": np.int64, "u": np.uint64, "b": bool}[dtype.kind]
        return "nullable", column.to_numpy(plain, na_value=plain(0)), column.isna().to_numpy()
    return _pack_labels(values)


def _pack_dates(dates: pd.DatetimeIndex) -> tuple[Any, ...]:
    if dates.tz is None:
        return "plain", dates.to_numpy()
    # By name where it has one, since pandas has changed its library of time zones.
    zone = getattr(dates.tz, "key", None) or getattr(dates.tz, "zone", None) or dates.tz
    return "zoned", dates.tz_convert(None).to_numpy(), zone


def _pack_labels(values: Any) -> tuple[Any, ...]:
    codes, distinct = pd.factorize(values)
    codes = codes.astype(np.min_scalar_type(-len(distinct) - 1))
    labels = np.asarray(distinct, object).tolist()
    if values.dtype != object and pd.api.types.is_string_dtype(values.dtype):
        return "coded", codes, labels, "text"
    return "coded", codes, _plain(labels), "object"


def _unpack_array(state: tuple[Any, ...]) -> pd.Series:
    match state:
        case "category", codes, categories, ordered:
            values = pd.Categorical.from_codes(codes, pd.Index(_unpack_array(categories)), ordered)
        case "period", ordinals, dtype:
            values = pd.arrays.PeriodArray(ordinals, dtype=pd.api.types.pandas_dtype(dtype))
        case "interval", left, right, closed:
            values = pd.arrays.IntervalArray.from_arrays(
                _unpack_array(left), _unpack_array(right), closed
            )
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
    return {name: _unpack_constant(packed) for name, packed in state.items()}


def _unpack_constant(state: tuple[Any, ...]) -> Any:
    match state:
        case "module", name:
            return importlib.import_module(name)
        case "frame", frame:
            return unpack_frame(frame)
        case "series", frame, name:
            return unpack_frame(frame)[0].rename(name)
        case "index", index:
            return _unpack_index(index)
    return state[1]
