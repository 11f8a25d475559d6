"""A formula's penalised terms, as the core takes them."""

import numpy as np

from conformal_stats.core.penalties import Grouping, Penalty, Recoding, Ridge, Smooth
from conformal_stats.formula import FormulaDesign
from conformal_stats.formula.design.all_levels import with_all_levels


def penalties_of(design: FormulaDesign, *, has_ridge: bool) -> tuple[Penalty, ...]:
    ridge = [Ridge(*with_all_levels(design))] if has_ridge else []
    return (*_smooths(design), *ridge, *groupings_of(design))


def _smooths(design: FormulaDesign) -> list[Smooth]:
    smooths = []
    for term in design.terms:
        start = term.columns.start
        for directions, roughness, suffix in term.penalties:
            columns = start + np.arange(len(directions))
            smooths.append(Smooth(term.name + suffix, columns, directions, roughness))
            start += len(columns)
    return smooths


def groupings_of(design: FormulaDesign) -> list[Grouping]:
    groupings = []
    start = 0
    for place, grouping in enumerate(design.groupings):
        terms = {}
        width = 0
        for name, layout in grouping.layouts.items():
            terms[name] = slice(width, width + len(layout.names))
            width += len(layout.names)
        columns = slice(start, start + width)
        groupings.append(Grouping(grouping.name, len(grouping.cells), place, columns, terms))
        start += width
    return groupings


def recoding_of(design: FormulaDesign) -> Recoding | None:
    """That of all columns, or None if no factor is among them."""
    from scipy import sparse

    columns, matrix, shares = with_all_levels(design)
    if (shares == 1).all():
        return None
    every = sparse.eye_array(len(design.names), format="csc")
    smooths = [column for smooth in _smooths(design) for column in smooth.columns]
    whole = sparse.hstack([every[:, columns] @ matrix, every[:, smooths]], format="csc")
    return Recoding(whole, np.append(shares, np.ones(len(smooths))))
