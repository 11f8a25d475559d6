"""Brackets that make Python work out R's `:`, `%in%`, `%%` and `%/%` in R's order.

They bind more tightly than `*` and `/`, and less tightly than `^` and a sign.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from conformal_stats.formula.syntax.tokens import CLOSER_OF, Token

_SPECIAL = {"%in%", "%%", "%/%"}
_SIGNS = {"+", "-", "~"}
_TIGHTER = {"^", "**", "."}
_KEYWORDS = {"and", "or", "not", "in", "is", "if", "else", "for", "lambda"}


@dataclass
class Brackets:
    """What to write before and after tokens, by their positions, and which colons are ranges."""

    before: dict[int, str] = field(default_factory=dict)
    after: dict[int, str] = field(default_factory=dict)
    ranges: set[int] = field(default_factory=set)

    def enclose(self, first: int, last: int, function: str = "") -> None:
        self.before[first] = f"{function}( {self.before.get(first, '')}"
        self.after[last] = f"{self.after.get(last, '')} )"


def r_brackets(tokens: Sequence[Token]) -> Brackets:
    """Enclose each of R's own operators with its operands."""
    brackets = Brackets(ranges=_ranges(tokens))
    special = {i for i, token in enumerate(tokens) if token.text in _SPECIAL}
    _enclose_all(tokens, brackets, brackets.ranges, tighter=(), function="_range_")
    _enclose_all(tokens, brackets, special, tighter=brackets.ranges, function="")
    return brackets


def _ranges(tokens: Sequence[Token]) -> set[int]:
    """Find the colons that Python has no use for: those of no slice, dict or lambda."""
    ranges = set()
    openers = ["("]
    open_lambdas: list[int] = []
    for position, token in enumerate(tokens):
        if token.text in CLOSER_OF:
            openers.append(token.text)
        elif token.text in CLOSER_OF.values():
            openers.pop()
        elif token.text == "lambda":
            open_lambdas.append(token.depth)
        elif token.text == ":" and open_lambdas[-1:] == [token.depth]:
            open_lambdas.pop()
        elif token.text == ":" and openers[-1] == "(":
            ranges.add(position)
    return ranges


def _enclose_all(
    tokens: Sequence[Token],
    brackets: Brackets,
    operators: Collection[int],
    tighter: Collection[int],
    function: str,
) -> None:
    """Enclose operators of one precedence, which are worked out from left to right."""
    starts: dict[int, int] = {}
    for operator in sorted(operators):
        depth = tokens[operator].depth
        first = operator
        while first > 0 and _is_in_operand(tokens, first - 1, depth, tighter):
            first -= 1
        # After another such operator, the left operand is its whole result.
        starts[operator] = starts.get(first - 1, first)
        last = operator
        while last + 1 < len(tokens) and _is_in_operand(tokens, last + 1, depth, tighter):
            last += 1
        brackets.enclose(starts[operator], last, function)


def _is_in_operand(
    tokens: Sequence[Token], position: int, depth: int, tighter: Collection[int]
) -> bool:
    token = tokens[position]
    if token.depth != depth:
        return token.depth > depth
    if token.text in _SIGNS:
        return position == 0 or not _is_value_end(tokens[position - 1])
    if token.text in _TIGHTER or token.text in CLOSER_OF or position in tighter:
        return True
    return _is_value_end(token)


def _is_value_end(token: Token) -> bool:
    if token.kind == "symbol":
        return token.text in CLOSER_OF.values()
    return token.text not in _KEYWORDS
