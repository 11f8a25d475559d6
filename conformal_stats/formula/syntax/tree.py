"""The right side of a formula as a tree of operators, with a variable's text at each leaf."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from conformal_stats.errors import ConformalError
from conformal_stats.formula.limits import MOST_DEPTH
from conformal_stats.formula.syntax.tokens import Token, quote, syntax_error

PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4, "^": 5, "**": 5}
_LOGIC = {"<", ">", "<=", ">=", "==", "!=", "&", "&&", "!", "and", "or", "not", "in"}
_BARS = ("|", "||")
# Within one pair of brackets, the tree can go down once for each precedence.
_MOST_TREE_DEPTH = 6 * MOST_DEPTH


@dataclass(frozen=True)
class FormulaPiece:
    """The text of one variable, such as `x` or `log(x)`. Spacing and quoting do not count."""

    key: tuple[str, ...]
    text: str = field(compare=False)
    tokens: tuple[Token, ...] = field(compare=False)

    @classmethod
    def cut(cls, formula: str, tokens: Sequence[Token]) -> "FormulaPiece":
        """Make a piece of neighbouring tokens."""
        key = tuple(quote(token.name) if token.is_name else token.text for token in tokens)
        if len(key) == 4 and key[:2] == ("Q", "(") and tokens[2].kind == "string":
            key = (quote(key[2][1:-1]),)
        return cls(key, formula[tokens[0].start : tokens[-1].end], tuple(tokens))

    def is_call_of(self, function: str) -> bool:
        """Tell whether the whole piece is one call of this function."""
        if self.key[:2] != (function, "("):
            return False
        return all(token.depth > self.tokens[0].depth for token in self.tokens[2:-1])

    @property
    def is_offset(self) -> bool:
        return self.key[:2] == ("offset", "(")

    @property
    def is_random_effect(self) -> bool:
        return self.key[0] == "(" and _bar(self.tokens) is not None

    @property
    def halves(self) -> tuple[Sequence[Token], Token, Sequence[Token]]:
        """What a random term has before its bar, the bar, and what it has after."""
        bar = _bar(self.tokens)
        assert bar is not None
        return self.tokens[1:bar], self.tokens[bar], self.tokens[bar + 1 : -1]

    @property
    def group(self) -> str:
        """The column of a piece `(1 | g)`, which as a variable stands for that column's labels."""
        return self.tokens[3].name


def _bar(bracket: Sequence[Token]) -> int | None:
    """The place of the bar of a random term."""
    depth = bracket[0].depth + 1
    bars = (i for i, token in enumerate(bracket) if token.text in _BARS and token.depth == depth)
    return next(bars, None)


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """An operator with its operands. A sign has nothing on its left."""

    operator: Token
    left: "FormulaPiece | Operation | None"
    right: "FormulaPiece | Operation"


def has_operator(tokens: Sequence[Token]) -> bool:
    """Tell whether a formula's operator stands outside all brackets."""
    return any(_ends_piece(token, depth=0) for token in tokens)


def _ends_piece(token: Token, depth: int) -> bool:
    return token.depth < depth or (token.depth == depth and token.text in PRECEDENCE)


class Parser:
    """Reads the tokens of a right side from left to right."""

    def __init__(self, formula: str, tokens: Sequence[Token]) -> None:
        # The columns that hold the groups of random terms.
        self.groups: set[str] = set()
        self._formula = formula
        self._tokens = tokens
        self._next = 0

    def tree(self) -> FormulaPiece | Operation:
        """Read all the tokens."""
        if not self._tokens:
            problem = "Put predictors, or 1 for none, after '~'"
            raise syntax_error(self._formula, len(self._formula), problem)
        tree = self._operation(tighter_than=0, depth=0)
        if self._next < len(self._tokens):
            raise self._gap()
        return tree

    def _peek(self) -> str:
        return self._tokens[self._next].text if self._next < len(self._tokens) else ""

    def _take(self) -> Token:
        self._next += 1
        return self._tokens[self._next - 1]

    def _error(self, position: int, problem: str) -> ConformalError:
        token = self._tokens[min(position, len(self._tokens) - 1)]
        return syntax_error(self._formula, token.start, problem)

    def _gap(self) -> ConformalError:
        problem = "A term or an operator is missing here. Put arithmetic inside I()"
        return self._error(self._next, problem)

    def _operation(self, tighter_than: int, depth: int) -> FormulaPiece | Operation:
        """Read operands for as long as the operators between them bind tightly enough."""
        if depth > _MOST_TREE_DEPTH:
            problem = f"The formula is nested over {MOST_DEPTH} deep. Simplify it"
            raise self._error(self._next, problem)
        tree = self._operand(depth)
        while PRECEDENCE.get(self._peek(), 0) > tighter_than:
            operator = self._take()
            tree = Operation(operator, tree, self._operation(PRECEDENCE[operator.text], depth + 1))
        return tree

    def _operand(self, depth: int) -> FormulaPiece | Operation:
        text = self._peek()
        if text in ("+", "-"):
            sign = self._take()
            return Operation(sign, None, self._operation(PRECEDENCE[text], depth + 1))
        if text in PRECEDENCE or text in (")", ""):
            raise self._gap()
        if text != "(":
            return self._piece()
        bracket = self._bracket()
        if _bar(bracket) is not None:
            piece = FormulaPiece.cut(self._formula, bracket)
            self.groups.update(token.name for token in piece.halves[2] if token.is_name)
            self._next += len(bracket)
            return piece
        self._take()
        tree = self._operation(tighter_than=0, depth=depth + 1)
        if self._peek() != ")":
            raise self._gap()
        self._take()
        return tree

    def _bracket(self) -> Sequence[Token]:
        """Return the tokens from the next bracket to the one that closes it."""
        last = self._next + 1
        while self._tokens[last].depth > self._tokens[self._next].depth:
            last += 1
        return self._tokens[self._next : last + 1]

    def _piece(self) -> FormulaPiece:
        tokens = self._tokens
        first = self._next
        depth = self._take().depth
        while self._next < len(tokens) and not _ends_piece(tokens[self._next], depth):
            self._next += 1
        outer = {tokens[i].text: i for i in range(first, self._next) if tokens[i].depth == depth}
        for bar in outer.keys() & _BARS:
            problem = "Put a random term in brackets, as (1 | g). For a logical 'or', use I()"
            raise self._error(outer[bar], problem)
        if not outer.keys() & _LOGIC or self._next - first == 1:
            return FormulaPiece.cut(self._formula, tokens[first : self._next])
        # R would take the whole sum around a comparison for its operands, so it needs brackets.
        if first == 0 or tokens[first - 1].text != "(" or self._peek() != ")":
            raise self._error(first, "Put this comparison inside I(), as in I(x > 0)")
        return FormulaPiece.cut(self._formula, tokens[first - 1 : self._next + 1])
