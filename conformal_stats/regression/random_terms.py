"""The random part of a statsmodels `MixedLM` result, as a term of a formula."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.errors import ConformalError, warn
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.formula import quote

_ADVICE = "Give the formula and the data themselves, as in 'y ~ x + (x | g) + (1 | g:h)'."


def random_term(result: Any, group: Hashable) -> str:
    """statsmodels keeps no `re_formula`, but the names of the columns that it made."""
    model = result.model
    if model.k_vc:
        raise ConformalError(f"The result's `vc_formula` cannot be read back. {_ADVICE}")
    is_intercept = (model.exog_re == 1).all(axis=0)
    names = np.array(model.data.exog_re_names)[~is_intercept]
    # Take away the level or the number that ends each part of a column's name.
    terms = dict.fromkeys(re.sub(r"\[[^\[\]]*\](?=:|$)", "", name) for name in names)
    bar = "|"
    if result.freepat is not None and not result.freepat.cov_re.all():
        bar = "||"
        is_diagonal = np.array_equal(result.freepat.cov_re, np.eye(model.k_re))
        if not is_diagonal or len(terms) < len(names):
            raise ConformalError(f"The result's `free` has no counterpart in one term. {_ADVICE}")
    return f"({' + '.join([str(int(is_intercept.any())), *terms])} {bar} {quote(group)})"


def check_same_model(result: Any, fitted: Fitted) -> None:
    """Refuse a formula that has not come out as the result's model."""
    model = result.model
    rows = fitted.cases.rows
    is_same = (
        len(fitted.y) == len(model.endog)
        and np.allclose(fitted.y, model.endog)
        and _span_alike(rows.x, model.exog)
        and _span_alike(rows.roles["slopes"], model.exog_re)
    )
    if not is_same:
        raise ConformalError(
            f"Read as R would, {fitted.formula!r} is not the result's model, as when its data have "
            f"changed since. {_ADVICE}"
        )
    if not result.reml:
        warn("The result was fitted by maximum likelihood. The new fit uses REML.")


def _span_alike(ours: Floats, theirs: Floats) -> bool:
    ranks = {find_basis(x).rank for x in (ours, theirs, np.hstack([ours, theirs]))}
    return len(ranks) == 1
