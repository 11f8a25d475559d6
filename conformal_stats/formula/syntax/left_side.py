"""The left side of a formula: one variable, `cbind(successes, failures)` or `Surv(...)`."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from conformal_stats.errors import ConformalError
from conformal_stats.formula.syntax.expressions import Compiler, Expression, columns_of
from conformal_stats.formula.syntax.tokens import Token, check_text, split_sides
from conformal_stats.formula.syntax.tree import FormulaPiece, has_operator


@dataclass(frozen=True)
class LeftSide:
    """The response as it is written."""

    text: str
    label: str
    # One expression, the successes and the failures, or the time and any status.
    parts: tuple[Expression, ...]
    # The column that drops out of successes + failures, as `dead` from cbind(dead, n - dead).
    cancelled: Hashable | None = None
    is_censored: bool = False

    @property
    def has_trials(self) -> bool:
        return len(self.parts) == 2 and not self.is_censored

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return columns_of(*self.parts)

    def is_revealed_by(self, predictors: Collection[Hashable]) -> bool:
        """Tell whether a row that has these columns would already have its response."""
        if self.cancelled is not None:
            return self.cancelled in predictors
        # A change score may be adjusted for its baseline, so only a whole part counts.
        parts = [set(columns_of(part)) for part in self.parts]
        return any(columns and columns <= set(predictors) for columns in parts)


class _Argument(NamedTuple):
    name: str | None
    value: FormulaPiece


def has_censored_response(formula: str) -> bool:
    left = split_sides(formula).left if "Surv" in check_text(formula, "formula") else ()
    return bool(left) and FormulaPiece.cut(formula, left).is_call_of("Surv")


def read_left_side(formula: str, tokens: Sequence[Token], compiler: Compiler) -> LeftSide:
    """Read the tokens before the '~'."""
    piece = FormulaPiece.cut(formula, tokens)
    if piece.is_call_of("Surv"):
        parts = tuple(map(compiler.compile, _time_and_status(piece, _arguments(formula, tokens))))
        return LeftSide(piece.text, parts[0].label, parts, is_censored=True)
    if not piece.is_call_of("cbind"):
        expression = _one_variable(piece, compiler)
        return LeftSide(piece.text, expression.label, (expression,))
    arguments = _arguments(formula, tokens)
    if len(arguments) != 2:
        raise ConformalError(
            "cbind() takes the successes and the failures, as in cbind(dead, n - dead). "
            "For several responses, make one fit for each."
        )
    successes, failures = (argument.value for argument in arguments)
    parts = (compiler.compile(successes), compiler.compile(failures))
    cancelled = None
    if _is_subtracted(successes, failures):
        cancelled = compiler.columns.get(successes.tokens[0].name)
    elif _is_subtracted(failures, successes):
        cancelled = compiler.columns.get(failures.tokens[0].name)
    return LeftSide(piece.text, piece.text, parts, cancelled)


def _one_variable(piece: FormulaPiece, compiler: Compiler) -> Expression:
    """Compile the response. Bare arithmetic is read as in R, if it is on one column."""
    if has_operator(piece.tokens):
        named = {token.name for token in piece.tokens if token.is_name}
        if len(named & compiler.columns.keys()) != 1 or piece.text in compiler.columns:
            raise ConformalError(
                f"The response must be one variable, and {piece.text!r} is not. For arithmetic "
                f"write I({piece.text}); put a column name that holds such signs in backticks."
            )
    return compiler.compile(piece)


def _arguments(formula: str, tokens: Sequence[Token]) -> list[_Argument]:
    """Cut a call into its arguments. A call with an empty one has none."""
    values: list[list[Token]] = [[]]
    names: dict[int, str] = {}
    for token in tokens[2:-1]:
        if token.text == "," and token.depth == 1:
            values.append([])
        elif token.text == "=" and token.depth == 1:
            names[len(values) - 1] = "".join(each.text for each in values[-1])
            values[-1].clear()
        else:
            values[-1].append(token)
    if not all(values):
        return []
    pieces = (FormulaPiece.cut(formula, value) for value in values)
    return [_Argument(names.get(place), piece) for place, piece in enumerate(pieces)]


def _time_and_status(call: FormulaPiece, arguments: list[_Argument]) -> list[FormulaPiece]:
    """Match the arguments of Surv() as R does. The status may be left out."""
    named = {name: value for name, value in arguments if name is not None}
    unnamed = [value for name, value in arguments if name is None]
    kind = named.pop("type").text.strip("'\"") if "type" in named else "right"
    if kind != "right" or len(named) + len(unnamed) > 2:
        what = "start and stop times" if kind in ("right", "counting") else f"{kind} censoring"
        raise ConformalError(
            f"{call.text} has {what}, and only right censoring from time 0 is supported. "
            "Write Surv(time, status), with one row for each subject."
        )
    parts = [named.pop("time")] if "time" in named else []
    parts += unnamed
    if not parts or named.keys() - {"event", "time2"}:
        raise ConformalError("Surv() takes a time and a status, as in Surv(time, status == 2).")
    return parts + list(named.values())


def _is_subtracted(name: FormulaPiece, difference: FormulaPiece) -> bool:
    """Tell whether `difference` is some total less one bare name."""
    if len(name.tokens) > 1 or difference.key[-2:] != ("-", name.key[0]):
        return False
    total = difference.key[:-2]
    ends_in_operator = not total or total[-1] in ("*", "/", "^", "**", "-")
    return not ends_in_operator and name.key[0] not in total
