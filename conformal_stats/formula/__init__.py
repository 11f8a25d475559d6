"""R's formula syntax, turned into a design."""

from conformal_stats.formula.design.back_transform import BackTransform
from conformal_stats.formula.design.learned import Coded, FormulaDesign
from conformal_stats.formula.design.learning import learn_design
from conformal_stats.formula.design.planning import Term
from conformal_stats.formula.design.scope import caller_scope, inherited_scope
from conformal_stats.formula.syntax.left_side import has_censored_response
from conformal_stats.formula.syntax.tokens import quote
from conformal_stats.formula.syntax.updating import is_update, means_all_columns, update_formula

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
