"""The algebra of a formula's right side: which variables enter, and in which products."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from conformal_stats.errors import ConformalError
from conformal_stats.formula.limits import MOST_COLUMNS
from conformal_stats.formula.syntax.tokens import Token, quote, syntax_error, tokenize
from conformal_stats.formula.syntax.tree import FormulaPiece, Operation, Parser

# Products of products can take long to find few terms, so the work has a bound of its own.
_MOST_WORK = 100 * MOST_COLUMNS
_NOT_GROUPS = (
    "Put columns of groups after the bar, as in (1 | g), (1 | a/b) or (1 | a:b). "
    "For a logical 'or', use I()"
)

# The variables that one term multiplies.
Product = tuple[FormulaPiece, ...]


@dataclass
class _Sum:
    """Distinct terms, and whether the intercept was added, removed, or not mentioned."""

    terms: dict[frozenset[FormulaPiece], Product] = field(default_factory=dict)
    intercept: bool | None = None

    def add(self, terms: Iterable[Product]) -> None:
        for term in terms:
            self.terms.setdefault(frozenset(term), term)
            if len(self.terms) > MOST_COLUMNS:
                raise _too_many_terms()

    @property
    def offsets(self) -> list[Product]:
        return [term for term in self.terms.values() if term[0].is_offset]


def _too_many_terms() -> ConformalError:
    return ConformalError(
        f"The formula expands to too many terms: the limit is {MOST_COLUMNS:,} columns. "
        "Use fewer variables, or interactions of a lower order."
    )


def piece_of(text: str) -> FormulaPiece:
    return FormulaPiece.cut(text, tokenize(text))


def _text(term: Product) -> str:
    return ":".join(piece.text for piece in term)


def _joined(terms: Iterable[Product]) -> Product:
    """Multiply all the variables of several terms."""
    return tuple(piece for term in terms for piece in term)


class RightSide:
    """A right side with its operators worked out. `dot` holds the columns that `.` stands for."""

    def __init__(self, formula: str, tokens: Sequence[Token], dot: Sequence[str]) -> None:
        # Every variable as it was first written, even if it is removed again.
        self.mentioned: dict[FormulaPiece, FormulaPiece] = {}
        self.warnings: list[str] = []
        # Each random term, in its one spelling, with its slopes and the columns of its groups.
        self.random: dict[FormulaPiece, tuple[RightSide, list[str]]] = {}
        self._formula = formula
        self._work = 0
        parser = Parser(formula, tokens)
        tree = parser.tree()
        self._dot = [name for name in dot if name not in parser.groups]
        total = self._expand(tree)
        for term in total.terms.values():
            _check_random_is_alone(term)
        # R's order: main effects, then interactions of two, and so on. Random terms go last.
        terms = sorted(total.terms.values(), key=lambda term: (term[0].is_random_effect, len(term)))
        self.intercept = total.intercept is not False
        self.terms = [term for term in terms if not term[0].is_offset]
        self.offsets = [term[0] for term in total.offsets]
        self.used = dict.fromkeys([*_joined(self.terms), *self.offsets])

    def __str__(self) -> str:
        parts = [] if self.intercept else ["0"]
        parts += [_text(term) for term in self.terms]
        parts += [piece.text for piece in self.offsets]
        return " + ".join(parts) or "1"

    @functools.cached_property
    def _dot_pieces(self) -> list[FormulaPiece]:
        return [piece_of(quote(name)) for name in self._dot]

    def _expand(self, tree: FormulaPiece | Operation) -> _Sum:
        # A loop down the left operands, since a long sum would be too deep for recursion.
        chain = []
        leftmost: FormulaPiece | Operation | None = tree
        while isinstance(leftmost, Operation):
            chain.append(leftmost)
            leftmost = leftmost.left
        total = _Sum() if leftmost is None else self._leaf(leftmost)
        for operation in reversed(chain):
            if operation.operator.text in ("^", "**"):
                self._power(total, operation)
            else:
                self._combine(total, operation.operator, self._expand(operation.right))
        return total

    def _leaf(self, piece: FormulaPiece) -> _Sum:
        if piece.text in ("0", "1"):
            return _Sum(intercept=piece.text == "1")
        if piece.tokens[0].kind == "number" and len(piece.tokens) == 1:
            problem = "A number is not a term. Put arithmetic inside I(), as I(2*x)"
            raise self._error(piece.tokens[0], problem)
        pieces = self._dot_pieces if piece.text == "." else [piece]
        if piece.is_random_effect:
            pieces = self._random_terms(piece)
        self._spend(2 * len(pieces))
        total = _Sum()
        total.add((self.mentioned.setdefault(each, each),) for each in pieces)
        return total

    def _random_terms(self, piece: FormulaPiece) -> list[FormulaPiece]:
        """As in lme4, (x || a/b) is (1 | a) + (0 + x | a) + (1 | a:b) + (0 + x | a:b)."""
        left, bar, right = piece.halves
        if not left or not right:
            raise self._error(bar, "A random term needs both sides of its bar, as in (1 | g)")
        slopes = RightSide(self._formula, left, dot=())
        groups = RightSide(self._formula, right, dot=())
        self.warnings += slopes.warnings
        if slopes.offsets or slopes.random or not (slopes.intercept or slopes.terms):
            raise self._error(bar, "Put 1 or predictors before the bar, as in (1 + x | g)")
        if groups.offsets or not groups.terms:
            raise self._error(right[0], _NOT_GROUPS)
        texts = [str(slopes)]
        if bar.text == "||":
            texts = ["1"] * slopes.intercept + [f"0 + {_text(term)}" for term in slopes.terms]
        pieces = []
        for term in groups.terms:
            columns = [self._column_of_groups(each) for each in term]
            for text in texts:
                pieces.append(piece_of(f"({text} | {':'.join(map(quote, columns))})"))
                self.random[pieces[-1]] = RightSide(text, tokenize(text), dot=()), columns
        return pieces

    def _column_of_groups(self, piece: FormulaPiece) -> str:
        is_factor = any(map(piece.is_call_of, ("factor", "as.factor", "C")))
        tokens = piece.tokens[2:-1] if is_factor else piece.tokens
        if len(tokens) != 1 or not tokens[0].is_name:
            raise self._error(piece.tokens[0], _NOT_GROUPS)
        return tokens[0].name

    def _combine(self, total: _Sum, operator: Token, right: _Sum) -> None:
        if operator.text == "-":
            for key in right.terms:
                total.terms.pop(key, None)
        elif operator.text == "+":
            total.add(right.terms.values())
        else:
            self._cross(total, operator, right)
        if right.intercept is not None:
            total.intercept = not right.intercept if operator.text == "-" else right.intercept

    def _cross(self, total: _Sum, operator: Token, right: _Sum) -> None:
        """Work out `:`, `*`, `/` or `%in%`. Offsets are kept, and never crossed."""
        lefts = self._crossable(total, operator)
        rights = self._crossable(right, operator)
        if operator.text == "/":
            lefts = [_joined(lefts)]
        if operator.text == "%in%":
            rights = [_joined(rights)]
        if operator.text in (":", "%in%"):
            total.terms = {frozenset(term): term for term in total.offsets}
        total.add(right.terms.values() if operator.text == "*" else right.offsets)
        total.add(self._products(lefts, rights))

    def _power(self, total: _Sum, operation: Operation) -> None:
        operator = operation.operator
        exponent = operation.right.text if isinstance(operation.right, FormulaPiece) else ""
        if not (exponent.isdecimal() and len(exponent) < 10 and int(exponent)):
            problem = "'^' crosses terms and needs a whole number. For a power write I(x^0.5)"
            raise self._error(operator, problem)
        base = self._crossable(total, operator)
        if len(base) == 1:
            term = _text(base[0])
            power = f"{term}{operator.text}{exponent}"
            self.warnings.append(
                f"In a formula, {power} is just {term}, as in R. For the power, write I({power})."
            )
        newest = base
        for _ in range(min(int(exponent), len(base)) - 1):
            known = len(total.terms)
            total.add(self._products(base, newest))
            newest = list(total.terms.values())[known:]

    def _crossable(self, side: _Sum, operator: Token) -> list[Product]:
        self._spend(len(side.terms))
        terms = [term for term in side.terms.values() if not term[0].is_offset]
        if not terms:
            problem = f"{operator.text!r} crosses variables, not 0, 1 or an offset. Use '+', or I()"
            raise self._error(operator, problem)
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

    def _error(self, token: Token, problem: str) -> ConformalError:
        return syntax_error(self._formula, token.start, problem)


def _check_random_is_alone(term: Product) -> None:
    if len(term) > 1 and any(piece.is_random_effect for piece in term):
        raise ConformalError(
            f"{_text(term)!r} crosses a random term with another variable. For a slope in each "
            "group, write (x | g)."
        )
