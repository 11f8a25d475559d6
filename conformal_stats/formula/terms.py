"""The algebra of a formula's right side: which variables enter, and in which products.

patsy parses the operators. Its own evaluator recurses once per term and cannot be stopped while
a product explodes, so the tree is expanded here.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from patsy import Origin, PatsyError, infix_parser
from patsy.infix_parser import Operator, ParseNode

from conformal_stats.errors import ConformalError
from conformal_stats.formula.limits import MOST_COLUMNS, MOST_DEPTH
from conformal_stats.formula.tokens import Token, quote, syntax_error, tokenize

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4, "^": 5, "**": 5}
_OPERATORS = [Operator(symbol, 2, rank) for symbol, rank in _PRECEDENCE.items()]
_OPERATORS += [Operator("+", 1, 1), Operator("-", 1, 1)]
_BRACKETS = {"(": infix_parser.Token.LPAREN, ")": infix_parser.Token.RPAREN}
_LOGIC = {"<", ">", "<=", ">=", "==", "!=", "&", "&&", "!", "and", "or", "not", "in"}
# Products of products can take long to find few terms, so the work has a bound of its own.
_MOST_WORK = 100 * MOST_COLUMNS


@dataclass(frozen=True)
class Piece:
    """The text of one variable, such as `x` or `log(x)`. Spacing and quoting do not count."""

    key: tuple[str, ...]
    text: str = field(compare=False)
    tokens: tuple[Token, ...] = field(compare=False)

    @classmethod
    def cut(cls, formula: str, tokens: Sequence[Token]) -> "Piece":
        key = tuple(quote(t.name) if t.kind in ("name", "quoted") else t.text for t in tokens)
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
    def is_random(self) -> bool:
        return self.key[:3] == ("(", "1", "|")


Product = tuple[Piece, ...]


@dataclass
class _Sum:
    terms: dict[frozenset[Piece], Product] = field(default_factory=dict)
    intercept: bool | None = None

    def add(self, terms: Iterable[Product]) -> None:
        for term in terms:
            self.terms.setdefault(frozenset(term), term)
            if len(self.terms) > MOST_COLUMNS:
                raise _too_many_terms()


def _too_many_terms() -> ConformalError:
    return ConformalError(
        f"The formula expands to too many terms: the limit is {MOST_COLUMNS:,} columns. "
        "Use fewer variables, or interactions of a lower order."
    )


class RightSide:
    """A right side with its operators worked out, and its terms in R's order."""

    def __init__(self, formula: str, tokens: Sequence[Token], dot: Sequence[str]) -> None:
        self.mentioned: dict[Piece, Piece] = {}
        self.warnings: list[str] = []
        self._formula, self._dot, self._work = formula, dot, 0
        self._groups: set[str] = set()
        if not tokens:
            raise syntax_error(formula, len(formula), "Put predictors, or 1 for none, after '~'")
        try:
            tree = infix_parser.infix_parse(self._operands(tokens), _OPERATORS, ["piece"])
        except PatsyError as error:
            problem = "A term or an operator is missing here. Put arithmetic inside I()"
            raise syntax_error(formula, error.origin.start, problem) from None
        total = self._expand(tree, 0)
        for term in total.terms.values():
            _check_random_is_alone(term)
        self.intercept = total.intercept is not False
        terms = sorted(total.terms.values(), key=lambda term: (term[0].is_random, len(term)))
        self.terms = [term for term in terms if not term[0].is_offset]
        self.offsets = [term[0] for term in terms if term[0].is_offset]
        self.used = dict.fromkeys([*(p for term in self.terms for p in term), *self.offsets])

    def __str__(self) -> str:
        parts = [":".join(piece.text for piece in term) for term in self.terms]
        parts += [piece.text for piece in self.offsets]
        return " + ".join(parts if self.intercept else ["0", *parts]) or "1"

    @functools.cached_property
    def _dot_pieces(self) -> list[Piece]:
        texts = [quote(name) for name in self._dot if name not in self._groups]
        return [Piece.cut(text, tokenize(text)) for text in texts]

    def _operands(self, tokens: Sequence[Token]) -> Iterator[infix_parser.Token]:
        """Group the tokens into operators, brackets and the pieces between them."""
        first = 0
        while first < len(tokens):
            token, stop = tokens[first], first + 1
            origin = Origin(self._formula, token.start, token.end)
            if bracket := _bracket_with_bar(tokens, first):
                stop = first + len(bracket)
                yield infix_parser.Token("piece", origin, self._random_piece(bracket))
            elif token.text in _PRECEDENCE or token.text in _BRACKETS:
                yield infix_parser.Token(_BRACKETS.get(token.text, token.text), origin)
            else:
                while stop < len(tokens) and not _ends_piece(tokens[stop], token.depth):
                    stop += 1
                yield infix_parser.Token("piece", origin, self._piece(tokens, first, stop))
            first = stop

    def _random_piece(self, bracket: Sequence[Token]) -> Piece:
        """Read `(1 | g)`, the one random effect that can be fitted."""
        piece = Piece.cut(self._formula, bracket)
        if not piece.is_random:
            problem = (
                "Random slopes are not supported, only a random intercept such as (1 | g). "
                "For a slope in each group write x:g, and for a logical 'or' use I()"
            )
            raise syntax_error(self._formula, bracket[1].start, problem)
        group = bracket[3:-1]
        if len(group) != 1 or group[0].kind not in ("name", "quoted"):
            problem = (
                "The groups of a random intercept must be one column, of numbers or labels. "
                "For nested groups, join the two labels in a new column"
            )
            raise syntax_error(self._formula, bracket[3].start, problem)
        self._groups.add(group[0].name)
        return piece

    def _piece(self, tokens: Sequence[Token], first: int, stop: int) -> Piece:
        outer = {t.text: t.start for t in tokens[first:stop] if t.depth == tokens[first].depth}
        for bar in outer.keys() & {"|", "||"}:
            problem = "Put a random intercept in brackets, as (1 | g). For a logical 'or', use I()"
            raise syntax_error(self._formula, outer[bar], problem)
        if outer.keys() & _LOGIC and stop - first > 1:
            # R would take the whole sum around a comparison for its operands.
            first, stop = first - 1, stop + 1
            if first < 0 or [t.text for t in tokens[first : stop : stop - first - 1]] != ["(", ")"]:
                problem = "Put this comparison inside I(), as in I(x > 0)"
                raise syntax_error(self._formula, tokens[first + 1].start, problem)
        return Piece.cut(self._formula, tokens[first:stop])

    def _expand(self, node: ParseNode, depth: int) -> _Sum:
        if depth > 6 * MOST_DEPTH:
            raise self._error(node, f"The formula is nested over {MOST_DEPTH} deep. Simplify it")
        chain = []
        while len(node.args) == 2:
            chain.append(node)
            node = node.args[0]
        if node.args:
            total = _Sum()
            chain.append(node)
        else:
            total = self._leaf(node)
        for link in reversed(chain):
            if link.type in ("^", "**"):
                self._power(total, link)
            else:
                self._combine(total, link, self._expand(link.args[-1], depth + 1))
        return total

    def _leaf(self, node: ParseNode) -> _Sum:
        piece, total = node.token.extra, _Sum()
        if piece.text in ("0", "1"):
            total.intercept = piece.text == "1"
        elif piece.tokens[0].kind == "number" and len(piece.tokens) == 1:
            raise self._error(node, "A number is not a term. Put arithmetic inside I(), as I(2*x)")
        else:
            pieces = self._dot_pieces if piece.text == "." else [piece]
            self._spend(2 * len(pieces))
            total.add((self.mentioned.setdefault(piece, piece),) for piece in pieces)
        return total

    def _combine(self, total: _Sum, link: ParseNode, right: _Sum) -> None:
        if link.type == "-":
            for key in right.terms:
                total.terms.pop(key, None)
        elif link.type == "+":
            total.add(right.terms.values())
        else:
            lefts, rights = self._crossable(total, link), self._crossable(right, link)
            if link.type == "/":
                lefts = [tuple(piece for term in lefts for piece in term)]
            elif link.type == "%in%":
                rights = [tuple(piece for term in rights for piece in term)]
            if link.type in (":", "%in%"):
                total.terms = {key: t for key, t in total.terms.items() if t[0].is_offset}
            total.add(t for t in right.terms.values() if link.type == "*" or t[0].is_offset)
            total.add(self._products(lefts, rights))
        if right.intercept is not None:
            total.intercept = right.intercept != (link.type == "-")

    def _power(self, total: _Sum, link: ParseNode) -> None:
        exponent = "" if link.args[1].args else link.args[1].token.extra.text
        if not (exponent.isdecimal() and len(exponent) < 10 and int(exponent)):
            problem = "'^' crosses terms and needs a whole number. For a power write I(x^0.5)"
            raise self._error(link, problem)
        base = newest = self._crossable(total, link)
        if len(base) == 1:
            term = ":".join(piece.text for piece in base[0])
            self.warnings.append(
                f"In a formula, {term}{link.type}{exponent} is just {term}, as in R. "
                f"For the power, write I({term}{link.type}{exponent})."
            )
        for _ in range(min(int(exponent), len(base)) - 1):
            known = len(total.terms)
            total.add(self._products(base, newest))
            newest = list(total.terms.values())[known:]

    def _crossable(self, side: _Sum, link: ParseNode) -> list[Product]:
        self._spend(len(side.terms))
        terms = [term for term in side.terms.values() if not term[0].is_offset]
        if not terms:
            problem = f"{link.type!r} crosses variables, not 0, 1 or an offset. Use '+', or I()"
            raise self._error(link, problem)
        return terms

    def _products(self, lefts: list[Product], rights: list[Product]) -> Iterator[Product]:
        for left in lefts:
            for right in rights:
                self._spend(len(left) + len(right))
                yield tuple(dict.fromkeys(left + right))

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise _too_many_terms()

    def _error(self, node: ParseNode, problem: str) -> ConformalError:
        return syntax_error(self._formula, node.token.origin.start, problem)


def _bracket_with_bar(tokens: Sequence[Token], first: int) -> Sequence[Token]:
    """Return the bracket that opens at `first` if a '|' divides it, and else no tokens."""
    if tokens[first].text != "(":
        return []
    inner_depth = tokens[first].depth + 1
    has_bar = False
    last = first + 1
    while tokens[last].depth >= inner_depth:
        if tokens[last].depth == inner_depth and tokens[last].text in ("|", "||"):
            has_bar = True
        last += 1
    return tokens[first : last + 1] if has_bar else []


def _check_random_is_alone(term: Product) -> None:
    if len(term) > 1 and any(piece.is_random for piece in term):
        text = ":".join(piece.text for piece in term)
        raise ConformalError(
            f"{text!r} crosses a random intercept with another variable, and random slopes are "
            "not supported. Add (1 | g) as a term of its own."
        )


def _ends_piece(token: Token, depth: int) -> bool:
    return token.depth < depth or (token.depth == depth and token.text in _PRECEDENCE)


def split_sides(formula: str) -> tuple[list[Token], list[Token]]:
    """Return the tokens on each side of the formula's '~'."""
    tokens = tokenize(formula)
    tildes = [i for i, token in enumerate(tokens) if token.text == "~" and not token.depth]
    if len(tildes) != 1:
        position = tokens[tildes[1]].start if tildes else 0
        raise syntax_error(formula, position, "A formula needs exactly one '~', as in 'y ~ x'")
    return tokens[: tildes[0]], tokens[tildes[0] + 1 :]


def left_side(formula: str, tokens: Sequence[Token]) -> Piece:
    """Return the response, which must be one variable."""
    piece = Piece.cut(formula, tokens)
    if any(_ends_piece(token, 0) for token in tokens):
        raise ConformalError(
            f"The response must be one variable, and {piece.text!r} is not. For arithmetic write "
            f"I({piece.text}); put a column name that holds such signs in backticks."
        )
    return piece


def check_text(formula: object, argument: str) -> str:
    """Return the formula if it is text."""
    if not isinstance(formula, str):
        raise ConformalError(
            f"{argument} must be text such as 'y ~ x + z' or '~ x', not {type(formula).__name__}."
        )
    return formula


def update_formula(old_expanded: str, new: str) -> str:
    """Put each side of the old formula in place of the dots on that side of the new, as R does."""
    left, right = split_sides(check_text(new, "formula"))
    old_left, old_right = split_sides(old_expanded)
    old = RightSide(old_expanded, old_right, ())
    response = old_expanded[: old_left[-1].end].strip() if old_left else ""
    if left:
        response = _fill_dots(new, left, response)
    if all(token.text != "." for token in right):
        return f"{response} ~ {_fill_dots(new, right, '')}".strip()
    text = _fill_dots(new, right, f"({old})")
    side = RightSide(text, tokenize(text), ())
    # The fit must still see a power that does nothing, and a misspelt name that was "removed".
    strays = [p.text for p in side.mentioned if p not in side.used and p not in old.used]
    return " - ".join([f"{response} ~ {text if side.warnings else side}".strip(), *strays])


def is_update(formula: str) -> bool:
    """Whether a formula leaves its response to an older one, as `. ~ . + x` and `~ x` do."""
    left = split_sides(formula)[0]
    return not left or any(token.text == "." for token in left)


def means_all_columns(formula: str) -> bool:
    return any(token.text == "." for token in split_sides(formula)[1])


def _fill_dots(formula: str, tokens: Sequence[Token], filling: str) -> str:
    parts, end = [], tokens[0].start if tokens else 0
    for token in tokens:
        parts += [formula[end : token.start], filling if token.text == "." else token.text]
        end = token.end
    return "".join(parts)
