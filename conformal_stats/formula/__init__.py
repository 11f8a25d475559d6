"""R's formula syntax, turned into a design."""

from conformal_stats.formula.coding import Term
from conformal_stats.formula.design import Coded, FormulaDesign, learn_design
from conformal_stats.formula.parsing import (
    has_censored_response,
    is_update,
    means_all_columns,
    update_formula,
)
from conformal_stats.formula.responses import BackTransform
from conformal_stats.formula.scope import caller_scope, inherited_scope
from conformal_stats.formula.tree import quote

__all__ = [
    "BackTransform",
    "Coded",
    "FormulaDesign",
    "Term",
    "caller_scope",
    "has_censored_response",
    "inherited_scope",
    "is_update",
    "learn_design",
    "means_all_columns",
    "quote",
    "update_formula",
]
