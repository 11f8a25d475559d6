"""One variable's text, such as `log(Sepal.Length)` or `I(x^2)`, compiled to Python."""

import ast
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import pandas as pd

from conformal_stats.data.frames import unknown_column
from conformal_stats.errors import ConformalError
from conformal_stats.formula.functions import FACTOR_MAKERS, KNOWN, ROW_WISE, VALUES
from conformal_stats.formula.terms import Piece
from conformal_stats.formula.tokens import Token

# Python's words bind as loosely as R's signs do, so x > 0 & z > 0 needs no brackets.
_SYMBOLS = {"^": "**", "%%": "%", "%/%": "//", "%in%": "in", "!": "not"}
_SYMBOLS |= {"&": "and", "&&": "and", "|": "or", "||": "or"}
_SEES_MISSING = {"is.na", "isna", "isnull", "notna", "notnull", "isnan", "fillna", "nan_to_num"}
# R's dotted function names, by identifiers that Python can parse.
_DOTTED = {"_" + name.replace(".", "_"): name for name in KNOWN if "." in name}
_NUMPY_ROW_WISE = re.compile(r"np\.(log|log1p|log2|log10|exp|sqrt|abs|sin|cos)")


class Expression:
    """What a variable's text says, given only the names of the data's columns."""

    def __init__(self, piece: Piece, columns: Mapping[str, Hashable]) -> None:
        self.text = piece.text
        self._piece = piece
        # Python identifiers, and the columns or other names that they stand for.
        self.columns: dict[str, Hashable] = {}
        self.names: dict[str, str] = {}
        self.called: set[str] = set()
        # A dotted name in full, by its first part, for messages.
        self.spelling: dict[str, str] = {}
        # Columns that go straight into factor().
        self.as_labels: set[str] = set()
        # Columns that appear outside any factor().
        self.outside_factors: set[str] = set()
        # Columns whose missing values the expression deals with itself.
        self.sees_missing: set[str] = set()
        self.row_wise = True
        # None for a bare column.
        self.code: Any = None
        self.function_of_column: str | None = None
        tokens = piece.tokens
        self.label = tokens[0].name if len(tokens) == 1 else piece.text
        self.is_random = piece.is_random
        if self.is_random:
            group = tokens[3].name
            self._column(group, columns)
            self.label = f"(1 | {group})"
            return
        try:
            source = self._translate(tokens, columns)
            if source in self.columns:
                self.outside_factors.add(source)
                return
            tree = ast.parse(source, mode="eval")
            self.function_of_column = self._outer_function(tree.body)
            tree = _Rewriter(self, tree).visit(tree)
            self.code = compile(ast.fix_missing_locations(tree), "<formula>", "eval")
        except ConformalError:
            raise
        except (SyntaxError, ValueError) as error:
            raise ConformalError(
                f"The term {piece.text!r} cannot be read. Put '+' between terms, a column name "
                "with spaces or signs in `backticks`, and several values in c(1, 2, 3). Beyond "
                "the documented functions, a term is written in Python."
            ) from error
        except (RecursionError, MemoryError):
            raise ConformalError(
                f"The term that starts {piece.text[:40]!r} is nested too deep. "
                "Compute it as a column."
            ) from None

    def is_call_of(self, function: str) -> bool:
        """Tell whether the whole expression is one call of this function."""
        return self._piece.is_call_of(function)

    def _translate(self, tokens: Sequence[Token], columns: Mapping[str, Hashable]) -> str:
        words, texts = [], [token.text for token in tokens] + [""] * 3
        position = 0
        while position < len(tokens):
            token, after = tokens[position], texts[position + 1 : position + 4]
            if (token.text, after[0]) == ("Q", "("):
                if after[2] != ")" or tokens[position + 2].kind != "string":
                    raise ConformalError(f"In {self.text!r}, Q() takes one column name in quotes.")
                words.append(self._column(ast.literal_eval(after[1]), columns))
                position += 3
            elif token.kind == "quoted" or (len(tokens) == 1 and token.text.isidentifier()):
                words.append(self._column(token.name, columns))
            elif token.kind == "name" and after[0] == "=":
                words.append(token.text.replace(".", "_"))
            elif token.kind == "name":
                words.append(self._name(token.text, after[0] == "(", columns))
            elif token.kind == "number":
                words.append(token.text.removesuffix("L"))
            else:
                words.append(_SYMBOLS.get(token.text, token.text))
            position += 1
        return " ".join(words)

    def _column(self, name: str, columns: Mapping[str, Hashable]) -> str:
        if name not in columns:
            raise unknown_column(name, columns)
        identifier = "_column_" + name.encode(errors="surrogatepass").hex()
        self.columns[identifier] = columns[name]
        return identifier

    def _name(self, name: str, called: bool, columns: Mapping[str, Hashable]) -> str:
        """Read a dotted name as the longest column that starts it, and then its attributes."""
        if name in columns and not called:
            return self._column(name, columns)
        if called and name in KNOWN and "." in name:
            return next(identifier for identifier in _DOTTED if _DOTTED[identifier] == name)
        head = name
        while (head := head.rpartition(".")[0]) and not name.startswith(("np.", "pd.")):
            if head in columns and hasattr(pd.Series, name[len(head) + 1 :].partition(".")[0]):
                return self._column(head, columns) + name[len(head) :]
        self.spelling[name.partition(".")[0]] = name
        return name

    def _outer_function(self, node: ast.expr) -> str | None:
        """Name the function, if the whole expression is one call on one bare column."""
        if not (isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords):
            return None
        name = ast.unparse(node.func)
        if name == "I":
            return self._outer_function(node.args[0])
        return name if getattr(node.args[0], "id", None) in self.columns else None


def columns_of(*expressions: Expression) -> tuple[Hashable, ...]:
    """Return the columns that the expressions use, each once."""
    return tuple(dict.fromkeys(name for e in expressions for name in e.columns.values()))


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


class _Rewriter(ast.NodeTransformer):
    """Gives operators R's meaning, numbers the calls, and notes what the expression uses."""

    def __init__(self, expression: Expression, tree: ast.Expression) -> None:
        self.expression, self.top = expression, tree.body
        self.calls = self.in_factor = self.in_missing = 0
        nodes = list(ast.walk(tree))
        words = {getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes}
        # Whether the expression may set aside the rows in which a part of it is undefined.
        self.guarded = any(_DOTTED.get(w, w) in {*_SEES_MISSING, "ifelse", "where"} for w in words)
        self.local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self.local |= {
            n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        }

    def visit_Name(self, node: ast.Name) -> ast.expr:
        found = self.expression
        if node.id not in found.columns:
            if node.id not in self.local:
                found.names.setdefault(node.id, node.id)
                found.row_wise &= found.names[node.id] in ROW_WISE or node.id in VALUES
            return node
        if not self.in_factor:
            found.outside_factors.add(node.id)
        if self.in_missing:
            found.sees_missing.add(node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        dotted, row_wise = ast.unparse(node), self.expression.row_wise
        self.generic_visit(node)
        self.expression.row_wise = row_wise and bool(_NUMPY_ROW_WISE.fullmatch(dotted))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        found, name = self.expression, getattr(node.func, "attr", "")
        if isinstance(node.func, ast.Name) and node.func.id not in {*self.local, *found.columns}:
            # A name of its own, since the c of c(1, 2) is not the caller's constant c.
            name = _DOTTED.get(node.func.id, node.func.id)
            node.func.id = f"_function_{name}"
            found.names[node.func.id] = name
            found.called.add(node.func.id)
        if name == "offset" and node is not self.top:
            raise ConformalError(f"In {found.text!r}, offset() must be a term of its own.")
        first = getattr(node.args[0], "id", None) if node.args else None
        if name in FACTOR_MAKERS and first in found.columns:
            found.as_labels.add(str(first))
            node.args[0] = ast.Subscript(
                ast.Name("_labels_", ast.Load()), ast.Constant(first), ast.Load()
            )
        factor, missing = name in FACTOR_MAKERS, name in _SEES_MISSING
        self.in_factor, self.in_missing = self.in_factor + factor, self.in_missing + missing
        self.generic_visit(node)
        self.in_factor, self.in_missing = self.in_factor - factor, self.in_missing - missing
        self.calls += 1
        numbered = _call("_call_", ast.Constant(self.calls), node.func, *node.args)
        numbered.keywords = node.keywords
        return numbered

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if (
            isinstance(node.op, ast.Mod | ast.FloorDiv)
            and isinstance(getattr(node.left, "op", None), ast.Mult | ast.Div)
            and node.left.col_offset == node.col_offset
        ):
            raise ConformalError(
                f"R and Python would work out {self.expression.text!r} in different orders. "
                "Add brackets."
            )
        left, right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, ast.Pow):
            return _call("_power_", left, right)
        self.expression.row_wise &= not isinstance(node.op, ast.MatMult)
        return ast.BinOp(_call("_number_", left), node.op, _call("_number_", right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not | ast.Invert):
            return _call("_not_", self.visit(node.operand))
        return ast.UnaryOp(node.op, _call("_number_", self.visit(node.operand)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        function = "_and_" if isinstance(node.op, ast.And) else "_or_"
        return _call(function, *map(self.visit, node.values))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        test = type(node.ops[0]).__name__
        if len(node.ops) > 1:
            raise ConformalError(
                f"In {self.expression.text!r}, join the comparisons with &, as in x > 0 & x < 1."
            )
        if test.startswith("Is"):
            return node
        self.expression.row_wise &= not test.endswith("In")
        name = ast.Constant(test.replace("NotIn", "In"))
        sides = [node.left, node.comparators[0]]
        if not self.guarded:
            sides = [_call("_defined_", side) for side in sides]
        result = _call("_compare_", name, *sides)
        return _call("_not_", result) if test == "NotIn" else result

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if getattr(node.value, "id", None) == "_labels_":
            return node
        self.expression.row_wise = False
        return self.generic_visit(node)
