"""From a call and its complete rows to the procedure that answers it."""

from collections.abc import Collection
from dataclasses import replace

from conformal_stats.arrays import Mask
from conformal_stats.core.procedure import Procedure, choose
from conformal_stats.core.request import BY_CLASS, BY_FORMULA, Request
from conformal_stats.fitting.table import FittedTable
from conformal_stats.reading.call import OPTIONS, Call, resolve_seed
from conformal_stats.reading.penalties import recoding_of
from conformal_stats.reading.reader import Reader

# What these roles hold in the rows serves every procedure. Any other needs a part that uses it.
_FOR_EVERY_PROCEDURE = {"exposure", "weights", "frequency", "by"}


def settle(
    reader: Reader, complete: Mask, table: FittedTable | None = None, optional: Collection[str] = ()
) -> tuple[Call, Procedure]:
    """Choose and check the procedure, and draw a seed if it needs one.

    An argument that it cannot use is an error, or is dropped if it is `optional`. Without the
    `table`, the procedure cannot divide rows as the user asked.
    """
    call = reader.call
    request = _request(reader, call, complete, table)
    procedure = choose(request)
    procedure.check()
    for argument in sorted(request.arguments.keys() - procedure.arguments - _FOR_EVERY_PROCEDURE):
        if argument not in optional:
            raise procedure.refusal_of(argument)
        call = replace(call, **{argument: OPTIONS[argument]})
    if call.seed is None and procedure.is_random:
        call = replace(call, seed=resolve_seed(None))
    if call is not reader.call:
        procedure = choose(_request(reader, call, complete, table))
    return call, procedure


def _request(reader: Reader, call: Call, complete: Mask, table: FittedTable | None) -> Request:
    arguments = dict(call.given)
    if table is not None:
        arguments = {name: table.over_rows(value, complete) for name, value in arguments.items()}
    for role in reader.roles.values():
        arguments |= role.arguments(reader.design, complete)
    if "by" in reader.sides:
        arguments[BY_FORMULA] = arguments.pop("by")
    if reader.is_by_class:
        arguments[BY_CLASS] = arguments.pop("by")
    if reader.design.has_trials:
        arguments["trials"] = True
    recoding = recoding_of(reader.design) if call.scale == "auto" else None
    return Request(reader.family, arguments, reader.penalties, call.seed or 0, recoding)
