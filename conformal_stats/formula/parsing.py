"""A whole formula, read against a table's columns: its terms, its left side, and its updates."""

import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from conformal_stats.errors import ConformalError, listing
from conformal_stats.formula.expressions import Compiler, Expression, columns_of
from conformal_stats.formula.limits import MOST_COLUMNS, check_length
from conformal_stats.formula.tree import (
    FormulaPiece,
    Operation,
    Parser,
    Token,
    check_text,
    has_operator,
    quote,
    split_sides,
    syntax_error,
    tokenize,
)

# --------------------------------------------------------------------------------------------------
# The algebra of a formula's right side: which variables enter, and in which products.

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


# --------------------------------------------------------------------------------------------------
# The left side of a formula: one variable, `cbind(successes, failures)` or `Surv(...)`.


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
    origin = named.pop("origin", None)
    if named.keys() - {"time", "time2", "event"} or not (unnamed or "time" in named):
        raise ConformalError("Surv() takes a time and a status, as in Surv(time, status == 2).")
    if kind != "right" or len(named) + len(unnamed) > 2:
        what = "start and stop times" if kind in ("right", "counting") else f"{kind} censoring"
        raise ConformalError(
            f"{call.text} has {what}, and only right censoring from time 0 is supported. "
            "Write Surv(time, status), with one row for each subject."
        )
    parts = [named.pop("time")] if "time" in named else []
    parts += [*unnamed, *named.values()]
    if origin is not None:
        subtracted = f"({origin.text})" if has_operator(origin.tokens) else origin.text
        moved = [f"{parts[0].text} - {subtracted}", *(part.text for part in parts[1:])]
        raise ConformalError(
            f"Surv() has no `origin` here. Subtract it, as in Surv({', '.join(moved)})."
        )
    return parts


def _is_subtracted(name: FormulaPiece, difference: FormulaPiece) -> bool:
    """Tell whether `difference` is some total less one bare name."""
    if len(name.tokens) > 1 or difference.key[-2:] != ("-", name.key[0]):
        return False
    total = difference.key[:-2]
    ends_in_operator = not total or total[-1] in ("*", "/", "^", "**", "-")
    return not ends_in_operator and name.key[0] not in total


# --------------------------------------------------------------------------------------------------
# A whole formula, read against the names of a table's columns.


class RandomTerm(NamedTuple):
    """A term such as `(x | g)`. Its `slopes` and `groups` hold positions among the variables."""

    name: str
    text: str
    slopes: tuple[tuple[int, ...], ...]
    groups: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Parsed:
    """A formula's variables and terms."""

    response: LeftSide | None
    # The variables of the terms, and then the offsets.
    variables: tuple[Expression, ...]
    offsets: int
    # Positions in `variables`. The intercept is the empty term.
    terms: tuple[tuple[int, ...], ...]
    random: tuple[RandomTerm, ...]
    # What was only taken away, as in `. - id`. It must still be spelt right.
    removed: tuple[Expression, ...]
    expanded: str
    warnings: tuple[str, ...]

    @functools.cached_property
    def predictors(self) -> tuple[Hashable, ...]:
        return columns_of(*self.variables)

    @functools.cached_property
    def outside_factors(self) -> tuple[Hashable, ...]:
        """The columns that enter some term other than through factor()."""
        names = []
        for expression in self.variables[: len(self.variables) - self.offsets]:
            for identifier, name in expression.columns.items():
                if identifier in expression.uses.outside_factors:
                    names.append(name)
        return tuple(dict.fromkeys(names))


@functools.lru_cache(maxsize=64)
def parse(
    formula: str,
    names: tuple[Hashable, ...],
    *,
    reserved: tuple[Hashable, ...],
    argument: str,
    is_two_sided: bool,
) -> Parsed:
    """Read a formula. Nothing here depends on the values, so the result is kept."""
    sides = split_sides(formula)
    if is_two_sided and not sides.left:
        raise ConformalError(f"{argument}={formula!r} needs a response, as in 'y ~ x'.")
    if sides.left and not is_two_sided:
        raise ConformalError(f"{argument}={formula!r} must be one-sided, as in '~ x + z'.")
    columns = {str(name): name for name in names}
    compiler = Compiler(columns)
    response = read_left_side(formula, sides.left, compiler) if sides.left else None
    not_in_dot = {*reserved, *response.columns} if response else set(reserved)
    dot = [text for text, name in columns.items() if name not in not_in_dot]

    side = RightSide(formula, sides.right, dot)
    pieces = dict.fromkeys(piece for each in side.used for piece in _variables(side, each))
    variables = tuple(map(compiler.compile, pieces))
    if response and response.is_revealed_by(columns_of(*variables)):
        raise ConformalError(
            f"The response {listing(response.columns)} is also on the right of '~', but new rows "
            "will not have it. Remove it from the predictors."
        )
    expanded = f"{response.text} ~ {side}" if response else f"~ {side}"
    check_length(expanded, "With its terms written out, the formula")
    position = {piece: i for i, piece in enumerate(pieces)}
    mentioned = [piece for each in side.mentioned for piece in _variables(side, each)]
    return Parsed(
        response=response,
        variables=variables,
        offsets=len(side.offsets),
        terms=_terms(side, position),
        random=tuple(
            _random_term(side, each, position) for each in side.used if each in side.random
        ),
        removed=tuple(compiler.compile(each) for each in mentioned if each not in position),
        expanded=expanded,
        warnings=tuple(side.warnings),
    )


def _labels_of(column: str) -> FormulaPiece:
    return piece_of(f"(1 | {quote(column)})")


def _variables(side: RightSide, piece: FormulaPiece) -> list[FormulaPiece]:
    """A random term brings the variables of its slopes, and the labels of its groups."""
    if piece not in side.random:
        return [piece]
    slopes, columns = side.random[piece]
    return [*slopes.used, *map(_labels_of, columns)]


def _terms(side: RightSide, position: dict[FormulaPiece, int]) -> tuple[tuple[int, ...], ...]:
    fixed = [term for term in side.terms if term[0] not in side.random]
    terms = [tuple(position[piece] for piece in term) for term in fixed]
    return ((), *terms) if side.intercept else tuple(terms)


def _random_term(
    side: RightSide, piece: FormulaPiece, position: dict[FormulaPiece, int]
) -> RandomTerm:
    slopes, columns = side.random[piece]
    groups = tuple(position[_labels_of(column)] for column in columns)
    name = f"({slopes} | {':'.join(columns)})"
    return RandomTerm(name, piece.text, _terms(slopes, position), groups)


# --------------------------------------------------------------------------------------------------
# A new formula that is written in terms of an old one, as `. ~ . + x` is.


def update_formula(old_expanded: str, new: str) -> str:
    """Put each side of the old formula in place of the dots on that side of the new, as R does."""
    new_sides = split_sides(check_text(new, "formula"))
    old_sides = split_sides(old_expanded)
    response = old_expanded[: old_sides.left[-1].end].strip() if old_sides.left else ""
    if len(new_sides.left) > 1 and has_operator(old_sides.left):
        response = f"({response})"
    if new_sides.left:
        response = _fill_dots(new, new_sides.left, response)
    if not _has_dot(new_sides.right):
        return f"{response} ~ {_fill_dots(new, new_sides.right, '')}".strip()

    old = RightSide(old_expanded, old_sides.right, dot=())
    filled = _fill_dots(new, new_sides.right, f"({old})")
    side = RightSide(filled, tokenize(filled), dot=())
    # The fit must still see a power that does nothing, and a misspelt name that was "removed".
    right = filled if side.warnings else str(side)
    for piece in side.mentioned:
        if piece not in side.used and piece not in old.used:
            right += f" - {piece.text}"
    return f"{response} ~ {right}".strip()


def is_update(formula: str) -> bool:
    """Tell whether a formula leaves its response to an older one, as `. ~ . + x` and `~ x` do."""
    left = split_sides(formula).left
    return not left or _has_dot(left)


def means_all_columns(formula: str) -> bool:
    """Tell whether the right side of a formula has a dot."""
    return _has_dot(split_sides(formula).right)


def _has_dot(tokens: Sequence[Token]) -> bool:
    return any(token.text == "." for token in tokens)


def _fill_dots(formula: str, tokens: Sequence[Token], filling: str) -> str:
    """Return the text of the tokens, spaced as it was, with `filling` for each dot."""
    parts = []
    end = tokens[0].start if tokens else 0
    for token in tokens:
        parts.append(formula[end : token.start])
        parts.append(filling if token.text == "." else token.text)
        end = token.end
    return "".join(parts)
