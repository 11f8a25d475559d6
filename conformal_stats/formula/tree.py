"""A formula's text as tokens, and its right side as a tree of operators."""

import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from conformal_stats.errors import ConformalError
from conformal_stats.formula.limits import MOST_DEPTH, check_length

# --------------------------------------------------------------------------------------------------
# Formula text cut into tokens, and column names written as formula text.

# Anything outside ASCII counts as a letter, since \w leaves out the vowel signs of many scripts.
_LETTER = r"(?:[A-Za-z_]|[^\x00-\x7f\s])"
_TOKEN = re.compile(
    rf"""(?P<quoted>`(?:[^`\\]|\\.)*`)
    |(?P<string>r?(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'))
    |(?P<number>(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?)
    |(?P<name>\.*{_LETTER}(?:{_LETTER}|[0-9.])*)
    |(?P<symbol>%in%|%/%|%%|\*\*|//|&&|\|\||[<>=!]=|\S)""",
    re.VERBOSE | re.DOTALL,
)
CLOSER_OF = {"(": ")", "[": "]", "{": "}"}
_STRAY = {
    "`": "A backtick is never closed",
    '"': "A quote is never closed",
    "'": "A quote is never closed",
    "#": "Put a column name that holds '#' in backticks",
    "$": "Name the column alone, without its table and '$'",
}


class Token(NamedTuple):
    """A name, a quoted name, a string, a number or a symbol, and where it stands."""

    kind: str
    text: str
    start: int
    end: int
    # How many brackets enclose it. A bracket does not enclose itself.
    depth: int

    @property
    def is_name(self) -> bool:
        return self.kind in ("name", "quoted")

    @property
    def name(self) -> str:
        """The text, without the backticks of a quoted name."""
        return re.sub(r"\\([\\`])", r"\1", self.text[1:-1]) if self.kind == "quoted" else self.text


def quote(name: object) -> str:
    """Write any column name as formula text that is never code."""
    text = str(name)
    if text.isidentifier() and not keyword.iskeyword(text):
        return text
    return "`" + re.sub(r"([\\`])", r"\\\1", text) + "`"


def syntax_error(formula: str, position: int, problem: str) -> ConformalError:
    """Make an error that points into the formula."""
    start = max(position - 60, 0)
    shown = re.sub(r"\s", " ", formula[start : position + 30])
    return ConformalError(f"{problem}.\n    {shown}\n    {' ' * (position - start)}^")


def tokenize(formula: str) -> list[Token]:
    """Cut a formula into tokens, checking its length and its brackets."""
    check_length(formula, "The formula")
    tokens: list[Token] = []
    unclosed: list[int] = []
    for match in _TOKEN.finditer(formula):
        text = match.group()
        start = match.start()
        if text in _STRAY:
            raise syntax_error(formula, start, _STRAY[text])
        is_in_slice = bool(unclosed) and formula[unclosed[-1]] == "["
        if formula.startswith("::", start) and tokens and not is_in_slice:
            problem = f"Functions need no package's name here. Leave out '{tokens[-1].text}::'"
            raise syntax_error(formula, tokens[-1].start, problem)
        if text in CLOSER_OF.values():
            expected = CLOSER_OF[formula[unclosed.pop()]] if unclosed else None
            if text != expected:
                problem = f"This {text!r} closes nothing. Check the brackets"
                raise syntax_error(formula, start, problem)
        tokens.append(Token(str(match.lastgroup), text, start, match.end(), len(unclosed)))
        if text in CLOSER_OF:
            unclosed.append(start)
            if len(unclosed) > MOST_DEPTH:
                problem = f"The formula is nested over {MOST_DEPTH} deep. Compute a column instead"
                raise syntax_error(formula, start, problem)
    if unclosed:
        raise syntax_error(formula, unclosed[-1], "This bracket is never closed")
    return tokens


def check_text(formula: object, argument: str) -> str:
    """Return the formula if it is text."""
    if not isinstance(formula, str):
        raise ConformalError(
            f"{argument} must be text such as 'y ~ x + z' or '~ x', not {type(formula).__name__}."
        )
    return formula


class Sides(NamedTuple):
    """The tokens on each side of a formula's '~'."""

    left: list[Token]
    right: list[Token]


def split_sides(formula: str) -> Sides:
    """Cut a formula at its '~'."""
    tokens = tokenize(formula)
    tildes = [i for i, token in enumerate(tokens) if token.text == "~" and not token.depth]
    if len(tildes) != 1:
        position = tokens[tildes[1]].start if tildes else 0
        raise syntax_error(formula, position, "A formula needs exactly one '~', as in 'y ~ x'")
    return Sides(tokens[: tildes[0]], tokens[tildes[0] + 1 :])


# --------------------------------------------------------------------------------------------------
# The right side of a formula as a tree of operators, with a variable's text at each leaf.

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
            problem = (
                "A formula has one part, so there are no instruments or parts for zeros after a "
                "bar. For an effect of each group, add factor(g), or a random term in brackets, as "
                "(1 | g). For a logical 'or', use I()"
            )
            raise self._error(outer[bar], problem)
        if not outer.keys() & _LOGIC or self._next - first == 1:
            return FormulaPiece.cut(self._formula, tokens[first : self._next])
        # R would take the whole sum around a comparison for its operands, so it needs brackets.
        if first == 0 or tokens[first - 1].text != "(" or self._peek() != ")":
            raise self._error(first, "Put this comparison inside I(), as in I(x > 0)")
        return FormulaPiece.cut(self._formula, tokens[first - 1 : self._next + 1])
