"""R's formula syntax, turned into a design."""

from conformal_stats.formula.design import Coded, Design, Term
from conformal_stats.formula.functions import caller_scope
from conformal_stats.formula.learning import learn_design
from conformal_stats.formula.terms import is_update, means_all_columns, update_formula
from conformal_stats.formula.tokens import quote

__all__ = [
    "Coded",
    "Design",
    "Term",
    "caller_scope",
    "is_update",
    "learn_design",
    "means_all_columns",
    "quote",
    "update_formula",
]
