"""Python's tree of an expression, rewritten so that its operators have R's meaning.

Each call becomes `_call_(site, function, ...)`, where the site is a number by which the fit
remembers what that call has learned.
"""

import ast
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from conformal_stats.errors import ConformalError
from conformal_stats.formula.functions.known import (
    CONTRASTS,
    FACTOR_MAKERS,
    NUMPY_ROW_WISE,
    ROW_WISE,
)
from conformal_stats.formula.syntax.translation import DOTTED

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
