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
OPENERS, CLOSERS = ("(", "[", "{"), (")", "]", "}")
_STRAY = {
    "`": "A backtick is never closed",
    '"': "A quote is never closed",
    "'": "A quote is never closed",
    "#": "Put a column name that holds '#' in backticks",
    "$": "Name the column alone, without its table and '$'",
}


class Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int
    # How many brackets enclose it. A bracket does not enclose itself.
    depth: int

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
        text, start = match.group(), match.start()
        if text in _STRAY:
            raise syntax_error(formula, start, _STRAY[text])
        if text in CLOSERS and not (
            unclosed and formula[unclosed.pop()] == OPENERS[CLOSERS.index(text)]
        ):
            raise syntax_error(formula, start, f"This {text!r} closes nothing. Check the brackets")
        tokens.append(Token(str(match.lastgroup), text, start, match.end(), len(unclosed)))
        if text in OPENERS:
            unclosed.append(start)
            if len(unclosed) > MOST_DEPTH:
                problem = f"The formula is nested over {MOST_DEPTH} deep. Compute a column instead"
                raise syntax_error(formula, start, problem)
    if unclosed:
        raise syntax_error(formula, unclosed[-1], "This bracket is never closed")
    return tokens
