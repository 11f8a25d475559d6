"""A whole formula, read against the names of a table's columns."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

from conformal_stats.errors import ConformalError, listing
from conformal_stats.formula.expressions import Expression, columns_of
from conformal_stats.formula.left_side import LeftSide, read_left_side
from conformal_stats.formula.limits import check_length
from conformal_stats.formula.terms import RightSide, split_sides


@dataclass(frozen=True)
class Parsed:
    response: LeftSide | None
    # The variables of the terms, and then the offsets.
    variables: tuple[Expression, ...]
    offsets: int
    # Positions in `variables`. The intercept is the empty term.
    terms: tuple[tuple[int, ...], ...]
    removed: tuple[Expression, ...]
    expanded: str
    warnings: tuple[str, ...]


@functools.lru_cache(maxsize=64)
def parse(
    formula: str,
    names: tuple[Hashable, ...],
    reserved: tuple[Hashable, ...],
    two_sided: bool,
    argument: str,
) -> Parsed:
    """Read a formula. Nothing here depends on the values, so the result is kept."""
    left, right = split_sides(formula)
    if two_sided and not left:
        raise ConformalError(f"{argument}={formula!r} needs a response, as in 'y ~ x'.")
    if left and not two_sided:
        raise ConformalError(f"{argument}={formula!r} must be one-sided, as in '~ x + z'.")
    columns = {str(name): name for name in names}
    response = read_left_side(formula, left, columns) if left else None
    outcome = response.columns if response else ()
    dot = [text for text, name in columns.items() if name not in outcome and name not in reserved]
    side = RightSide(formula, right, dot)
    position = {piece: i for i, piece in enumerate(side.used)}
    variables = tuple(Expression(piece, columns) for piece in position)
    if response and response.is_revealed_by(columns_of(*variables)):
        raise ConformalError(
            f"The response {listing(outcome)} is also on the right of '~', but new rows will not "
            "have it. Remove it from the predictors."
        )
    expanded = f"{response.text} ~ {side}" if response else f"~ {side}"
    check_length(expanded, "With its terms written out, the formula")
    terms = [tuple(position[piece] for piece in term) for term in side.terms]
    return Parsed(
        response,
        variables,
        len(side.offsets),
        ((), *terms) if side.intercept else tuple(terms),
        tuple(Expression(piece, columns) for piece in side.mentioned if piece not in position),
        expanded,
        tuple(side.warnings),
    )
