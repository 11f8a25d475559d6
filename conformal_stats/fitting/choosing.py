"""From a call and its complete rows to the procedure that answers it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Mask
from conformal_stats.core.procedure import Procedure, choose
from conformal_stats.core.request import BY_CLASS, BY_FORMULA, Request
from conformal_stats.reading.call import OPTIONS, Call, resolve_seed
from conformal_stats.reading.reader import Reader

# What these roles hold in the rows serves every procedure. Any other needs a part that uses it.
_FOR_EVERY_PROCEDURE = {"exposure", "weights", "by"}


def settle(
    reader: Reader, complete: Mask, optional: Collection[str] = ()
) -> tuple[Call, Procedure]:
    """Choose and check the procedure, and draw a seed if it needs one.

    An argument that it cannot use is an error, or is dropped if it is `optional`.
    """
    call = reader.call
    request = _request(reader, call, complete)
    procedure = choose(request)
    procedure.check()
    for argument in sorted(request.arguments.keys() - procedure.arguments - _FOR_EVERY_PROCEDURE):
        if argument not in optional:
            raise procedure.refusal_of(argument)
        call = replace(call, **{argument: OPTIONS[argument]})
    if call.seed is None and procedure.is_random:
        call = replace(call, seed=resolve_seed(None))
    if call is not reader.call:
        procedure = choose(_request(reader, call, complete))
    return call, procedure


def _request(reader: Reader, call: Call, complete: Mask) -> Request:
    arguments = {name: _over_rows(value, complete) for name, value in call.given.items()}
    for role in reader.roles.values():
        arguments |= role.arguments(reader.design, complete)
    if "by" in reader.sides:
        arguments[BY_FORMULA] = arguments.pop("by")
    if reader.is_by_class:
        arguments[BY_CLASS] = arguments.pop("by")
    if reader.design.has_trials:
        arguments["trials"] = True
    return Request(reader.family, arguments, reader.penalties, call.seed or 0)


def _over_rows(value: Any, complete: Mask) -> Any:
    """Reduce what was given row by row to the complete rows."""
    if isinstance(value, pd.DataFrame):
        # Separate calibration rows were put after the others.
        value = np.arange(len(complete)) >= len(complete) - len(value)
    is_per_row = isinstance(value, np.ndarray) and value.shape == complete.shape
    return value[complete] if is_per_row else value
