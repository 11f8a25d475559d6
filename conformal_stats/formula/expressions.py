"""One variable's text, such as `log(Sepal.Length)` or `I(x^2)`, as Python with R's meaning."""

import ast
import keyword
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any

import pandas as pd

from conformal_stats.data.frames import unknown_column
from conformal_stats.errors import ConformalError
from conformal_stats.formula.known import CONTRASTS, FACTOR_MAKERS, KNOWN, NUMPY_ROW_WISE, ROW_WISE
from conformal_stats.formula.seasons import Lagged
from conformal_stats.formula.tree import CLOSER_OF, FormulaPiece, Token

# --------------------------------------------------------------------------------------------------
# Which tokens of a variable stand inside lag(), and for how many steps.


def lags_of_tokens(piece: FormulaPiece) -> list[int]:
    """The steps by which each token is lagged. Those of nested calls add up."""
    tokens = piece.tokens
    lags = [0] * len(tokens)
    for start, token in enumerate(tokens[:-1]):
        if token.text == "lag" and tokens[start + 1].text == "(":
            inside = start + 2
            stop = next(i for i in range(inside, len(tokens)) if tokens[i].depth == token.depth)
            steps = _steps(tokens[inside:stop], token.depth + 1, piece.text)
            lags[inside:stop] = [lag + steps for lag in lags[inside:stop]]
    return lags


def _steps(arguments: tuple[Token, ...], depth: int, text: str) -> int:
    commas = [i for i, token in enumerate(arguments) if token.text == "," and token.depth == depth]
    if not commas:
        return 1
    written = "".join(token.text for token in arguments[commas[0] + 1 :])
    digits = written.removeprefix("k=").removesuffix("L")
    if not (digits.isascii() and digits.isdigit() and 0 < int(digits) < 2**53):
        raise ConformalError(
            f"In {text!r}, lag() takes one whole number of steps from 1 up, written out, "
            "as in lag(x, 2)."
        )
    return int(digits)


# --------------------------------------------------------------------------------------------------
# Brackets that make Python work out R's `:`, `%in%`, `%%` and `%/%` in R's order.
#
# They bind more tightly than `*` and `/`, and less tightly than `^` and a sign.

_SPECIAL = {"%in%", "%%", "%/%"}
_SIGNS = {"+", "-", "~"}
_TIGHTER = {"^", "**", "."}
_KEYWORDS = {"and", "or", "not", "in", "is", "if", "else", "for", "lambda"}


@dataclass
class Brackets:
    """What to write before and after tokens, by their positions, and which colons are ranges."""

    before: dict[int, str] = field(default_factory=dict)
    after: dict[int, str] = field(default_factory=dict)
    ranges: set[int] = field(default_factory=set)

    def enclose(self, first: int, last: int, function: str = "") -> None:
        self.before[first] = f"{function}( {self.before.get(first, '')}"
        self.after[last] = f"{self.after.get(last, '')} )"


def r_brackets(tokens: Sequence[Token]) -> Brackets:
    """Enclose each of R's own operators with its operands."""
    brackets = Brackets(ranges=_ranges(tokens))
    special = {i for i, token in enumerate(tokens) if token.text in _SPECIAL}
    _enclose_all(tokens, brackets, brackets.ranges, tighter=(), function="_range_")
    _enclose_all(tokens, brackets, special, tighter=brackets.ranges, function="")
    return brackets


def _ranges(tokens: Sequence[Token]) -> set[int]:
    """Find the colons that Python has no use for: those of no slice, dict or lambda."""
    ranges = set()
    openers = ["("]
    open_lambdas: list[int] = []
    for position, token in enumerate(tokens):
        if token.text in CLOSER_OF:
            openers.append(token.text)
        elif token.text in CLOSER_OF.values():
            openers.pop()
        elif token.text == "lambda":
            open_lambdas.append(token.depth)
        elif token.text == ":" and open_lambdas[-1:] == [token.depth]:
            open_lambdas.pop()
        elif token.text == ":" and openers[-1] == "(":
            ranges.add(position)
    return ranges


def _enclose_all(
    tokens: Sequence[Token],
    brackets: Brackets,
    operators: Collection[int],
    tighter: Collection[int],
    function: str,
) -> None:
    """Enclose operators of one precedence, which are worked out from left to right."""
    starts: dict[int, int] = {}
    for operator in sorted(operators):
        depth = tokens[operator].depth
        first = operator
        while first > 0 and _is_in_operand(tokens, first - 1, depth, tighter):
            first -= 1
        # After another such operator, the left operand is its whole result.
        starts[operator] = starts.get(first - 1, first)
        last = operator
        while last + 1 < len(tokens) and _is_in_operand(tokens, last + 1, depth, tighter):
            last += 1
        brackets.enclose(starts[operator], last, function)


def _is_in_operand(
    tokens: Sequence[Token], position: int, depth: int, tighter: Collection[int]
) -> bool:
    token = tokens[position]
    if token.depth != depth:
        return token.depth > depth
    if token.text in _SIGNS:
        return position == 0 or not _is_value_end(tokens[position - 1])
    if token.text in _TIGHTER or token.text in CLOSER_OF or position in tighter:
        return True
    return _is_value_end(token)


def _is_value_end(token: Token) -> bool:
    if token.kind == "symbol":
        return token.text in CLOSER_OF.values()
    return token.text not in _KEYWORDS


# --------------------------------------------------------------------------------------------------
# A variable's tokens as Python source, in which no column's name is ever code.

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


# --------------------------------------------------------------------------------------------------
# Python's tree of an expression, rewritten so that its operators have R's meaning.
#
# Each call becomes `_call_(site, function, ...)`, where the site is a number by which the fit
# remembers what that call has learned.

_SEES_MISSING = {"is.na", "isna", "isnull", "notna", "notnull", "isnan", "fillna", "nan_to_num"}
_CHOOSES_ROWS = {*_SEES_MISSING, "ifelse", "where"}
_INDEXERS = {"loc", "iloc", "at", "iat"}
# These count the rows at hand, as in np.ones(len(x)), and are no statistic of the fitted ones.
_SIZES = {"len", "size", "shape", "arange"}
_LOOPS = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTION = "_function_"


@dataclass(frozen=True)
class Name:
    """A name that is not a column. The c of c(1, 2) is not the caller's constant c."""

    text: str
    is_called: bool

    @property
    def identifier(self) -> str:
        return _FUNCTION + self.text if self.is_called else self.text


@dataclass(frozen=True)
class Constant:
    """A part of an expression that uses no column, such as `settings["cut"]`."""

    identifier: str
    source: str
    code: CodeType
    names: tuple[Name, ...]


@dataclass
class Uses:
    """What an expression uses. Columns are given by their identifiers."""

    names: list[Name] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    # Columns that go straight into factor(), and those that are used in any other way.
    as_labels: set[str] = field(default_factory=set)
    as_values: set[str] = field(default_factory=set)
    # Columns that appear outside any factor().
    outside_factors: set[str] = field(default_factory=set)
    # Columns whose missing values the expression deals with itself.
    sees_missing: set[str] = field(default_factory=set)
    # It is made of operators and of our own functions that treat each row alone.
    is_plain: bool = True
    # It uses <, <=, > or >=.
    compares_order: bool = False


def compile_tree(node: ast.expr) -> CodeType:
    """Compile an expression's tree."""
    return compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval")


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


def _word(node: ast.AST) -> str:
    """Return the name or the attribute that a node is, as it was typed."""
    word = getattr(node, "id", None) or getattr(node, "attr", "")
    return DOTTED.get(word, word)


class Rewriter(ast.NodeTransformer):
    """Rewrites the tree `top` of the variable `text`, and notes what it `uses`."""

    def __init__(self, text: str, top: ast.expr, columns: set[str]) -> None:
        self.uses = Uses()
        self._text = text
        self._top = top
        self._columns = columns
        self._sites = 0
        # The functions whose arguments are being visited, and how many loops are around them.
        self._callers: list[str] = []
        self._loops = 0
        self._in_constant = False
        nodes = list(ast.walk(top))
        # Whether the expression may set aside the rows in which a part of it is undefined.
        self._chooses_rows = any(_word(node) in _CHOOSES_ROWS for node in nodes)
        self._locals = {node.arg for node in nodes if isinstance(node, ast.arg)}
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._locals.add(node.id)
        self._varying = self._find_varying(nodes)

    def _find_varying(self, nodes: list[ast.AST]) -> set[ast.AST]:
        """Find the nodes that hold a column or a loop's variable. Parents come first in `nodes`."""
        varying: set[ast.AST] = set()
        for node in reversed(nodes):
            name = getattr(node, "id", None)
            is_variable = name in self._columns or name in self._locals
            if is_variable or not varying.isdisjoint(ast.iter_child_nodes(node)):
                varying.add(node)
        return varying

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _LOOPS):
            self.uses.is_plain = False
            self._loops += 1
            self.generic_visit(node)
            self._loops -= 1
            return node
        if self._is_constant(node):
            return self._method(node) if _word(node) in _INDEXERS else self._constant(node)
        return super().visit(node)

    def _is_constant(self, node: ast.AST) -> bool:
        if self._in_constant or node in self._varying:
            return False
        if isinstance(node, ast.Call):
            # A contrast is made again from its arguments, so that no pickle names patsy.
            return _word(node.func) not in CONTRASTS
        return isinstance(node, ast.Attribute | ast.Subscript)

    def _constant(self, node: Any) -> ast.expr:
        """Take a constant out, so that the fit keeps its value and not what it was taken from."""
        source = ast.unparse(node)
        outer = self.uses
        self.uses = Uses()
        self._in_constant = True
        code = compile_tree(self.visit(node))
        names = tuple(self.uses.names)
        self._in_constant = False
        self.uses = outer
        identifier = f"_constant_{len(outer.constants)}"
        outer.constants.append(Constant(identifier, source, code, names))
        return ast.Name(identifier, ast.Load())

    def _method(self, node: Any) -> ast.expr:
        """Visit `owner.method`, of which only the owner can be a constant."""
        is_numpy = getattr(node.value, "id", None) == "np"
        if not (is_numpy and node.attr in NUMPY_ROW_WISE):
            self.uses.is_plain = False
        node.value = self.visit(node.value)
        return node

    def _new_site(self) -> ast.Constant:
        self._sites += 1
        return ast.Constant(self._sites)

    def _maybe_statistic(self, node: ast.expr) -> ast.expr:
        """Let the fit remember a value, if it turns out to sum up the rows, as mean(x) does."""
        if self._loops or self._in_constant:
            return node
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        return _call("_statistic_", self._new_site(), ast.Lambda(no_arguments, node))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._columns:
            self.uses.as_values.add(node.id)
            if FACTOR_MAKERS.keys().isdisjoint(self._callers):
                self.uses.outside_factors.add(node.id)
            if not _SEES_MISSING.isdisjoint(self._callers):
                self.uses.sees_missing.add(node.id)
        elif node.id not in self._locals:
            self.uses.names.append(Name(node.id, is_called=False))
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.uses.is_plain = False
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.uses.is_plain = False
        self.generic_visit(node)
        return node if _word(node.value) in _SIZES else self._maybe_statistic(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = _word(node.func)
        if name == "offset" and node is not self._top:
            raise ConformalError(f"In {self._text!r}, offset() must be a term of its own.")
        self._callers.append(name)
        function = self._function(node.func)
        arguments = [self._argument(name, i, argument) for i, argument in enumerate(node.args)]
        call = _call("_call_", self._new_site(), function, *arguments)
        call.keywords = [self.visit(option) for option in node.keywords]
        self._callers.pop()
        is_ours = isinstance(node.func, ast.Name) and name in ROW_WISE
        return call if is_ours or name in _SIZES else self._maybe_statistic(call)

    def _function(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Attribute):
            return self._method(node)
        if not isinstance(node, ast.Name) or node in self._varying:
            self.uses.is_plain = False
            return self.visit(node)
        name = Name(_word(node), is_called=True)
        self.uses.names.append(name)
        if name.text not in ROW_WISE:
            self.uses.is_plain = False
        return ast.Name(name.identifier, ast.Load())

    def _argument(self, function: str, position: int, node: ast.expr) -> ast.expr:
        """Visit an argument. A column that becomes a factor keeps its labels, even if numbers."""
        takes_labels = function == "interaction" or (function in FACTOR_MAKERS and position == 0)
        if takes_labels and isinstance(node, ast.Name) and node.id in self._columns:
            self.uses.as_labels.add(node.id)
            labels = ast.Name("_labels_", ast.Load())
            return ast.Subscript(labels, ast.Constant(node.id), ast.Load())
        return self.visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        is_remainder = isinstance(node.op, ast.Mod | ast.FloorDiv)
        follows_product = isinstance(getattr(node.left, "op", None), ast.Mult | ast.Div)
        if is_remainder and follows_product and node.left.col_offset == node.col_offset:
            raise ConformalError(
                f"R and Python would work out {self._text!r} in different orders. Add brackets."
            )
        left = self.visit(node.left)
        right = self.visit(node.right)
        if isinstance(node.op, ast.Pow):
            return _call("_power_", left, right)
        if isinstance(node.op, ast.MatMult):
            self.uses.is_plain = False
        return ast.BinOp(_call("_number_", left), node.op, _call("_number_", right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.Not | ast.Invert):
            return _call("_not_", operand)
        return ast.UnaryOp(node.op, _call("_number_", operand))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        function = "_and_" if isinstance(node.op, ast.And) else "_or_"
        return _call(function, *map(self.visit, node.values))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if len(node.ops) > 1:
            raise ConformalError(
                f"In {self._text!r}, join the comparisons with &, as in x > 0 & x < 1."
            )
        test = node.ops[0]
        is_membership = isinstance(test, ast.In | ast.NotIn)
        if is_membership and node.comparators[0] in self._varying:
            self.uses.is_plain = False
        if isinstance(test, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            self.uses.compares_order = True
        self.generic_visit(node)
        if isinstance(test, ast.Is | ast.IsNot):
            return node
        sides = [node.left, node.comparators[0]]
        if not self._chooses_rows:
            sides = [_call("_defined_", side) for side in sides]
        test_name = "In" if is_membership else type(test).__name__
        result = _call("_compare_", ast.Constant(test_name), *sides)
        return _call("_not_", result) if isinstance(test, ast.NotIn) else result


# --------------------------------------------------------------------------------------------------
# One variable's text, such as `log(Sepal.Length)` or `I(x^2)`, compiled to Python.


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
