"""Which factors of a term lose a level, and how their levels are coded. Both are as in patsy."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import patsy

# Some factors that are crossed, and for each whether it keeps a column for every level.
Crossing = dict[int, bool]


def new_parts(factors: Sequence[int], spanned: set[frozenset[int]]) -> list[Crossing]:
    """Return the crossings that add a term's cells to what is `spanned`, which then grows.

    The cells of `a:b` are spanned by 1, a, b and a:b, where each factor has lost a level. Those
    that earlier terms lack are merged where they can be: 1 and a make an a with every level.
    """
    parts = []
    for size in range(len(factors) + 1):
        for subset in itertools.combinations(factors, size):
            if frozenset(subset) not in spanned:
                spanned.add(frozenset(subset))
                parts.append(dict.fromkeys(subset, False))
    while _merge_first_pair(parts):
        pass
    return parts


def _merge_first_pair(parts: list[Crossing]) -> bool:
    """Merge a crossing into a later one that has one more factor, and tell if there was one."""
    for position, smaller in enumerate(parts):
        for larger in parts[position + 1 :]:
            if len(larger) == len(smaller) + 1 and smaller.items() <= larger.items():
                (extra,) = larger.keys() - smaller.keys()
                larger[extra] = True
                del parts[position]
                return True
    return False


def contrast_matrix(levels: list[Any], contrast: Any, *, keeps_all: bool) -> patsy.ContrastMatrix:
    """Return a factor's contrasts, from anything that patsy's C() takes."""
    if contrast is None:
        contrast = patsy.Treatment
    if callable(contrast):
        contrast = contrast()
    if isinstance(contrast, patsy.ContrastMatrix):
        return contrast
    if hasattr(contrast, "code_with_intercept"):
        if keeps_all:
            return contrast.code_with_intercept(levels)
        return contrast.code_without_intercept(levels)
    width = len(np.asarray(contrast, float).T)
    return patsy.ContrastMatrix(contrast, [f"[custom{column}]" for column in range(width)])
