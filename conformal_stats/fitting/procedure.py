"""From a call and its table to the learner, score, method and rule that answer it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints, Mask
from conformal_stats.choices import check_choices
from conformal_stats.core.learners.base import Learner, learner_for
from conformal_stats.core.methods.base import METHODS, Method
from conformal_stats.core.request import BY_CLASS, BY_FORMULA, Request, strongest
from conformal_stats.core.rules.base import RULES, FitRule
from conformal_stats.core.scores.base import SCALES, SCORES, Score
from conformal_stats.data.columns import read_counts
from conformal_stats.data.frames import stack_frames
from conformal_stats.errors import ConformalError, listing
from conformal_stats.reading.call import OPTIONS, Call, resolve_seed
from conformal_stats.reading.reader import Reader, recoding_of
from conformal_stats.reading.roles import originals

# --------------------------------------------------------------------------------------------------
# Choosing the learner, score, method and rule of a call, each from its registry.

_PLAIN_METHOD = "jackknife+"
_METHOD_WITH_FOLDS = "cv+"


@dataclass(frozen=True, eq=False)
class Procedure:
    """The parts that answer a call. The method holds the learner and the score."""

    method: Method
    rule: type[FitRule]

    @property
    def is_random(self) -> bool:
        method = self.method
        return method.is_random or method.learner.is_random or method.score.is_random

    @property
    def arguments(self) -> set[str]:
        """The arguments that some part of it uses."""
        method = self.method
        parts = (method, self.rule, method.learner, method.score, method.request.family)
        return {"method", "score"}.union(*(part.arguments for part in parts))

    def with_trained(self, trained: dict[int, Any]) -> "Procedure":
        """The same, with the estimators that a stored fit holds."""
        learner = replace(self.method.learner, trained=trained)
        return replace(self, method=replace(self.method, learner=learner))

    def check(self) -> None:
        self.method.learner.check()
        self.method.check()
        self.rule.check(self.method)

    def refusal_of(self, argument: str) -> ConformalError:
        """The error for an argument that no part uses."""
        method = self.method
        users = [
            name
            for name, kind in METHODS.items()
            if argument in kind(method.request, method.learner, method.score).arguments
        ]
        if not users:
            return ConformalError(
                f"`{argument}` does not combine with the {method.request.family.name} family, the "
                f"{method.score.name} score and this learner. Leave it out."
            )
        return ConformalError(
            f"method={method.name!r} cannot use `{argument}`, which is for "
            f"method={listing(users, 'or')}. Leave it out, or change the method."
        )


def choose(request: Request) -> Procedure:
    """The procedure that a call names, with defaults for the rest. It is not yet checked."""
    learner = learner_for(request)(request)
    score = _score(request)
    named = None
    if request.has("method"):
        named = METHODS.named(request.get("method"))(request, learner, score)
    rules = [rule for rule in RULES.values() if rule.claims(request, score, named)]
    rule = strongest(rules) if rules else FitRule
    method = named or _default_method(learner, score, rule)(request, learner, score)
    return Procedure(method, rule)


def _score(request: Request) -> Score:
    score = SCORES.named(request.get("score", request.family.default_score))(request)
    scale = request.get("scale")
    return SCALES[scale](score) if isinstance(scale, str) and scale in SCALES else score


def _default_method(learner: Learner, score: Score, rule: type[FitRule]) -> type[Method]:
    methods = [method for method in METHODS.values() if method.claims(learner.request)]
    if methods:
        return strongest(methods)
    for part in (rule, score, learner):
        if part.default_method is not None:
            return METHODS[part.default_method]
    is_cheap = learner.has_moves and score.follows_moves
    return METHODS[_PLAIN_METHOD if is_cheap else _METHOD_WITH_FOLDS]


# --------------------------------------------------------------------------------------------------
# The table that a call fits: its data, any separate calibration rows, and their copies.


class FittedTable(NamedTuple):
    """`lines` says where each row is among the `given` rows of `data`, or after them."""

    frame: pd.DataFrame
    lines: Ints
    given: int

    @classmethod
    def of(cls, call: Call, data: pd.DataFrame) -> Self:
        is_separate = isinstance(call.calibration, pd.DataFrame)
        frame = stack_frames(data, call.calibration) if is_separate else data
        if call.frequency is None:
            return cls(frame, np.arange(len(frame)), len(data))
        lines = originals(read_counts(frame, call.frequency, "frequency"), call.frequency)
        return cls(frame.take(lines), lines, len(data))

    @property
    def is_separate(self) -> Mask:
        """Mark the separate calibration rows."""
        return self.lines >= self.given

    def over_rows(self, value: Any, complete: Mask) -> Any:
        """An argument that was given row by row, for the complete rows. Others stay as they are."""
        if isinstance(value, pd.DataFrame):
            return self.is_separate[complete]
        is_per_row = isinstance(value, np.ndarray) and value.shape == (self.given,)
        return value[self.lines[complete]] if is_per_row else value


# --------------------------------------------------------------------------------------------------
# From a call and its complete rows to the procedure that answers it.

# What these roles hold in the rows serves every procedure. Any other needs a part that uses it.
_FOR_EVERY_PROCEDURE = {"exposure", "weights", "frequency", "by", "cov_type"}


def settle(
    reader: Reader, complete: Mask, table: FittedTable | None = None, optional: Collection[str] = ()
) -> tuple[Call, Procedure]:
    """Choose and check the procedure, and draw a seed if it needs one.

    An argument that it cannot use is an error, or is dropped if it is `optional`. Without the
    `table`, the procedure cannot divide rows as the user asked.
    """
    call = reader.call
    request = _request(reader, call, complete, table)
    check_choices(request.choices)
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
