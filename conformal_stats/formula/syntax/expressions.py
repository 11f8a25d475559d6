"""One variable's text, such as `log(Sepal.Length)` or `I(x^2)`, compiled to Python."""

import ast
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import CodeType

from conformal_stats.errors import ConformalError
from conformal_stats.formula.syntax.rewriting import Rewriter, Uses, compile_tree
from conformal_stats.formula.syntax.translation import Translation
from conformal_stats.formula.syntax.tree import FormulaPiece


@dataclass(frozen=True, eq=False)
class Expression:
    """What a variable's text says, given only the names of the data's columns."""

    piece: FormulaPiece
    # The columns that it uses, by their identifiers in the code.
    columns: dict[str, Hashable]
    uses: Uses
    # None for a bare column, and for the groups of a random term.
    code: CodeType | None
    # A dotted name in full, by its first part, for messages.
    spelling: dict[str, str]

    @property
    def text(self) -> str:
        return self.piece.text

    @cached_property
    def is_random_effect(self) -> bool:
        return self.piece.is_random_effect

    @cached_property
    def column_names(self) -> tuple[Hashable, ...]:
        return tuple(self.columns.values())

    @cached_property
    def label(self) -> str:
        """The variable's name in tables and messages."""
        if self.is_random_effect:
            return self.piece.group
        return self.piece.tokens[0].name if len(self.piece.tokens) == 1 else self.text


@dataclass(frozen=True)
class Compiler:
    """Compiles pieces against the data's `columns`, which are given by the text of their names."""

    columns: Mapping[str, Hashable]

    def compile(self, piece: FormulaPiece) -> Expression:
        """Return the expression that a piece stands for."""
        try:
            return self._compile(piece)
        except ConformalError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            if isinstance(error, RecursionError | MemoryError) or "too many nested" in str(error):
                raise ConformalError(
                    f"The term that starts {piece.text[:40]!r} is nested too deep. "
                    "Compute it as a column."
                ) from None
            raise ConformalError(
                f"The term {piece.text!r} cannot be read. Put '+' between terms, a column name "
                "with spaces or signs in `backticks`, and several values in c(1, 2, 3). Beyond "
                "the documented functions, a term is written in Python."
            ) from error

    def _compile(self, piece: FormulaPiece) -> Expression:
        python = Translation(piece, self.columns)
        if python.source in python.columns:
            uses = Uses() if piece.is_random_effect else Uses(outside_factors={python.source})
            return Expression(piece, python.columns, uses, code=None, spelling={})
        tree = ast.parse(python.source, mode="eval").body
        rewriter = Rewriter(piece.text, tree, set(python.columns))
        code = compile_tree(rewriter.visit(tree))
        return Expression(piece, python.columns, rewriter.uses, code, python.spelling)


def columns_of(*expressions: Expression) -> tuple[Hashable, ...]:
    """Return the columns that the expressions use, each once."""
    names = (name for expression in expressions for name in expression.column_names)
    return tuple(dict.fromkeys(names))
