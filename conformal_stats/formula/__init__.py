"""Data frames to arrays: R's formula syntax, transforms and column checks."""

from conformal_stats.formula.columns import read_binary, read_column, read_labels, read_positive
from conformal_stats.formula.design import Coded, Design, learn_design
from conformal_stats.formula.frames import as_frame, name_rows
from conformal_stats.formula.functions import caller_scope
from conformal_stats.formula.packing import (
    pack_constants,
    pack_frame,
    unpack_constants,
    unpack_frame,
)
from conformal_stats.formula.terms import is_update, means_all_columns, update_formula
from conformal_stats.formula.tokens import quote

__all__ = [
    "Coded",
    "Design",
    "as_frame",
    "caller_scope",
    "is_update",
    "learn_design",
    "means_all_columns",
    "name_rows",
    "pack_constants",
    "pack_frame",
    "quote",
    "read_binary",
    "read_column",
    "read_labels",
    "read_positive",
    "unpack_constants",
    "unpack_frame",
    "update_formula",
]
