"""Formulas of earlier formats, rewritten so that they keep their meaning under today's rules."""

from collections.abc import Collection
from typing import Any

import numpy as np

from conformal_stats.formula.functions.known import FACTOR_MAKERS, KNOWN, LEARNERS
from conformal_stats.formula.syntax.tokens import CLOSER_OF, Token, quote, tokenize
from conformal_stats.storage.packing import State

_ARITHMETIC = {"+", "-", "*", "/", "//", "%%", "%/%"}
_LOOSER = {",", "=", "<", ">", "<=", ">=", "==", "!=", "&", "&&", "|", "||", "!", "%in%"}
_READ_PERIODS_ALIKE = {*FACTOR_MAKERS, *LEARNERS, "as.numeric"}
_KEYWORDS = {"and", "or", "not", "if", "else", "in"}


def in_todays_syntax(
    formulas: dict[str, str], constants: State, data: State
) -> tuple[dict[str, str], State]:
    """Rewrite some formulas, and the packed constants that they share."""
    # Any function of the caller's hid ours. Under another name, it still does.
    hidden = {name for name, packed in constants.items() if _hides_ours(name, packed[1])}
    columns = zip(data["names"], data["columns"], strict=True)
    periods = {str(name) for name, column in columns if column[0] == "period"}
    rewritten = {key: _rewritten(text, hidden, periods) for key, text in formulas.items()}
    renamed = {f"{name}_" if name in hidden else name: each for name, each in constants.items()}
    return rewritten, renamed


def with_patsys_te(formula: str) -> str:
    """Up to format 2, te() was the plain product of its arguments, as it still is of matrices."""
    tokens = tokenize(formula)
    insertions = []
    for place, token in enumerate(tokens[:-3]):
        is_call = token.text == "te" and tokens[place + 1].text == "("
        if is_call and tokens[place + 2].text not in ("cr", "cc", "bs", "ns"):
            ends = (each for each in tokens[place + 2 :] if each.depth <= token.depth + 1)
            end = next(each for each in ends if each.depth == token.depth or each.text == ",")
            insertions += [(tokens[place + 2].start, "np.c_["), (end.start, "]")]
    for position, text in sorted(insertions, reverse=True):
        formula = formula[:position] + text + formula[position:]
    return formula


def _hides_ours(name: str, value: Any) -> bool:
    return name in KNOWN and callable(value) and value is not getattr(np, name, None)


def _rewritten(formula: str, hidden: Collection[str], periods: Collection[str]) -> str:
    tokens = tokenize(formula)
    words = [token.text for token in tokens]
    for place, token in enumerate(tokens):
        calls = _calls_around(tokens, place)
        is_called = words[place + 1 : place + 2] == ["("]
        if is_called and token.text in hidden:
            words[place] = words[place].replace(token.text, f"{token.text}_")
        elif token.is_name and (is_called or (calls and calls[0] not in _READ_PERIODS_ALIKE)):
            words[place] = words[place].replace(token.text, _in_days(token, periods))
        elif calls and token.text == "%in%":
            # It bound more loosely than arithmetic.
            for operand in (_operand(tokens, place, -1), _operand(tokens, place, 1)):
                if any(tokens[each].text in _ARITHMETIC for each in operand):
                    words[min(operand)] = f"({words[min(operand)]}"
                    words[max(operand)] += ")"
    starts = [0, *(token.end for token in tokens)]
    gaps = [formula[start : token.start] for start, token in zip(starts, tokens, strict=False)]
    return "".join(gap + word for gap, word in zip(gaps, words, strict=True))


def _in_days(token: Token, periods: Collection[str]) -> str:
    """A term saw periods as days."""
    if token.name in periods:
        return f"as.numeric({quote(token.name)})"
    owner, dot, method = token.text.partition(".")
    return f"as.numeric({owner}){dot}{method}" if owner in periods else token.text


def _calls_around(tokens: list[Token], place: int) -> list[str]:
    """The functions whose brackets enclose a token, from the innermost out."""
    calls = []
    depth = tokens[place].depth
    for earlier in reversed(range(1, place)):
        if tokens[earlier].text in CLOSER_OF and tokens[earlier].depth < depth:
            depth = tokens[earlier].depth
            if tokens[earlier - 1].is_name:
                calls.append(tokens[earlier - 1].text)
    return calls


def _operand(tokens: list[Token], operator: int, step: int) -> list[int]:
    """The places of the tokens on one side of an operator, as far as its operand went."""
    depth = tokens[operator].depth
    places = []
    place = operator + step
    while tokens[place].depth >= depth:
        if tokens[place].depth == depth and tokens[place].text in _LOOSER | _KEYWORDS:
            break
        places.append(place)
        place += step
    return places
