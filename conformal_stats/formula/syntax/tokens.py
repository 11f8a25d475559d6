"""Formula text cut into tokens, and column names written as formula text."""

import keyword
import re
from typing import NamedTuple

from conformal_stats.errors import ConformalError
from conformal_stats.formula.limits import MOST_DEPTH, check_length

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
