"""The left side of a formula: one variable, or `cbind(successes, failures)`."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from conformal_stats.errors import ConformalError
from conformal_stats.formula.syntax.expressions import Compiler, Expression, columns_of
from conformal_stats.formula.syntax.tokens import Token
from conformal_stats.formula.syntax.tree import FormulaPiece, has_operator


@dataclass(frozen=True)
class LeftSide:
    """The response as it is written."""

    text: str
    label: str
    # One expression, or the successes and the failures.
    parts: tuple[Expression, ...]
    # The column that drops out of successes + failures, as `dead` from cbind(dead, n - dead).
    cancelled: Hashable | None = None

    @property
    def has_trials(self) -> bool:
        return len(self.parts) == 2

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


def read_left_side(formula: str, tokens: Sequence[Token], compiler: Compiler) -> LeftSide:
    """Read the tokens before the '~'."""
    piece = FormulaPiece.cut(formula, tokens)
    if piece.is_call_of("Surv"):
        raise ConformalError(
            f"{piece.text} is a censored response, and censoring is not supported: a censored time "
            "is only a lower bound, so it cannot be scored. Leaving out the censored rows would "
            "bias the intervals downwards."
        )
    if not piece.is_call_of("cbind"):
        expression = _one_variable(piece, compiler)
        return LeftSide(piece.text, expression.label, (expression,))
    successes, failures = _arguments(formula, tokens)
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


def _arguments(formula: str, tokens: Sequence[Token]) -> list[FormulaPiece]:
    """Cut `cbind(a, b)` into a and b."""
    arguments: list[list[Token]] = [[]]
    for token in tokens[2:-1]:
        if token.text == "," and token.depth == 1:
            arguments.append([])
        elif token.text == "=" and token.depth == 1:
            # What came before is the argument's name, which says nothing.
            arguments[-1].clear()
        else:
            arguments[-1].append(token)
    if len(arguments) != 2 or not all(arguments):
        raise ConformalError(
            "cbind() takes the successes and the failures, as in cbind(dead, n - dead). "
            "For several responses, make one fit for each."
        )
    return [FormulaPiece.cut(formula, argument) for argument in arguments]


def _is_subtracted(name: FormulaPiece, difference: FormulaPiece) -> bool:
    """Tell whether `difference` is some total less one bare name."""
    if len(name.tokens) > 1 or difference.key[-2:] != ("-", name.key[0]):
        return False
    total = difference.key[:-2]
    ends_in_operator = not total or total[-1] in ("*", "/", "^", "**", "-")
    return not ends_in_operator and name.key[0] not in total
