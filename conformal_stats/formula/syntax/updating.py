"""A new formula that is written in terms of an old one, as `. ~ . + x` is."""

from collections.abc import Sequence

from conformal_stats.formula.syntax.terms import RightSide
from conformal_stats.formula.syntax.tokens import Token, check_text, split_sides, tokenize
from conformal_stats.formula.syntax.tree import has_operator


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
