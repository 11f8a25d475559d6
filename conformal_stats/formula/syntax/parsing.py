"""A whole formula, read against the names of a table's columns."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from conformal_stats.errors import ConformalError, listing
from conformal_stats.formula.limits import check_length
from conformal_stats.formula.syntax.expressions import Compiler, Expression, columns_of
from conformal_stats.formula.syntax.left_side import LeftSide, read_left_side
from conformal_stats.formula.syntax.terms import RightSide, piece_of
from conformal_stats.formula.syntax.tokens import quote, split_sides
from conformal_stats.formula.syntax.tree import FormulaPiece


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
