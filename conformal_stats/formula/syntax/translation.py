"""A variable's tokens as Python source, in which no column's name is ever code."""

import ast
import keyword
from collections.abc import Hashable, Mapping

import pandas as pd

from conformal_stats.data.frames import unknown_column
from conformal_stats.errors import ConformalError
from conformal_stats.formula.functions.known import KNOWN
from conformal_stats.formula.functions.time import Lagged
from conformal_stats.formula.syntax.lags import lags_of_tokens
from conformal_stats.formula.syntax.precedence import r_brackets
from conformal_stats.formula.syntax.tree import FormulaPiece

# Python's words bind as loosely as R's signs do, so x > 0 & z > 0 needs no brackets.
_SYMBOLS = {
    "^": "**",
    "%%": "%",
    "%/%": "//",
    "%in%": "in",
    "!": "not",
    "&": "and",
    "&&": "and",
    "|": "or",
    "||": "or",
}
# R's dotted function names, by identifiers that Python can parse.
DOTTED = {"_" + name.replace(".", "_"): name for name in KNOWN if "." in name}
_UNDOTTED = {name: identifier for identifier, name in DOTTED.items()}


class Translation:
    """The Python `source` of a piece, given the data's columns by the text of their names."""

    def __init__(self, piece: FormulaPiece, known: Mapping[str, Hashable]) -> None:
        # The columns that it uses, by their identifiers in the source.
        self.columns: dict[str, Hashable] = {}
        # A dotted name in full, by its first part, for messages.
        self.spelling: dict[str, str] = {}
        self._piece = piece
        self._known = known
        # By how many steps the token at hand is lagged.
        self._lag = 0
        tokens = piece.tokens
        if piece.is_random_effect:
            self.source = self._column(piece.group)
            return
        if len(tokens) == 1 and tokens[0].text.isidentifier():
            self.source = self._column(tokens[0].text)
            return
        brackets = r_brackets(tokens)
        lags = lags_of_tokens(piece)
        words = []
        position = 0
        while position < len(tokens):
            self._lag = lags[position]
            words.append(brackets.before.get(position, ""))
            if tokens[position].text == "Q" and self._text_at(position + 1) == "(":
                words.append(self._quoted_column(position))
                position += 3
            else:
                words.append("," if position in brackets.ranges else self._word(position))
            words.append(brackets.after.get(position, ""))
            position += 1
        self.source = " ".join(word for word in words if word)

    def _text_at(self, position: int) -> str:
        tokens = self._piece.tokens
        return tokens[position].text if position < len(tokens) else ""

    def _word(self, position: int) -> str:
        token = self._piece.tokens[position]
        following = self._text_at(position + 1)
        if token.kind == "quoted":
            return self._column(token.name)
        if token.kind == "name" and following == "=":
            # The name of an argument, such as R's `length.out` or `from`.
            name = token.text.replace(".", "_")
            return f"{name}_" if keyword.iskeyword(name) else name
        if token.kind == "name":
            return self._name(token.text, is_called=following == "(")
        if token.kind == "number":
            return token.text.removesuffix("L")
        return _SYMBOLS.get(token.text, token.text)

    def _quoted_column(self, position: int) -> str:
        """Read patsy's Q("name")."""
        if self._text_at(position + 3) != ")" or self._piece.tokens[position + 2].kind != "string":
            raise ConformalError(f"In {self._piece.text!r}, Q() takes one column name in quotes.")
        return self._column(ast.literal_eval(self._text_at(position + 2)))

    def _column(self, name: str) -> str:
        if name not in self._known:
            raise unknown_column(name, self._known)
        identifier = "_column_" + name.encode(errors="surrogatepass").hex()
        column = self._known[name]
        if self._lag:
            identifier += f"_{self._lag}"
            column = Lagged(column, self._lag)
        self.columns[identifier] = column
        return identifier

    def _name(self, name: str, *, is_called: bool) -> str:
        """Read a dotted name as the longest column that starts it, and then its attributes."""
        if name in self._known and not is_called:
            return self._column(name)
        if is_called and name in _UNDOTTED:
            return _UNDOTTED[name]
        parts = name.split(".")
        if parts[0] not in ("np", "pd"):
            for length in reversed(range(1, len(parts))):
                if hasattr(pd.Series, parts[length]):
                    head = ".".join(parts[:length])
                    if head and head in self._known:
                        return self._column(head) + name[len(head) :]
        self.spelling[parts[0]] = name
        return name
