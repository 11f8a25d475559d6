"""A fit's formula and fitting rows, as statsmodels' `from_formula` takes them."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import EVERY_ROW, Picks
from conformal_stats.fitting.fitted import FittedCall, restore_fitted
from conformal_stats.formula.other_codings import PatsyFormula
from conformal_stats.storage import FORMAT, KINDS, restore

_KIND = "statsmodels formula"


def informative(fitted: FittedCall) -> Picks:
    """Which fitting rows count as observations. One without trials does not."""
    trials = fitted.fitting.rows.roles.get("trials")
    return EVERY_ROW if trials is None else np.flatnonzero(trials)


def is_least_squares(fitted: FittedCall) -> bool:
    """Whether statsmodels fits it so. A converted Gaussian GLM stays a GLM."""
    return fitted.family.is_least_squares and not (fitted.call.inference or {}).get("is_glm")


def frame_of(fitted: FittedCall) -> pd.DataFrame:
    return fitted.frame[fitted.reader.columns].iloc[fitted.fitting_positions[informative(fitted)]]


def formula_of(fitted: FittedCall) -> PatsyFormula:
    """The fit's design, without its aliased columns."""
    assert fitted.fit.coefficients is not None
    columns = fitted.fit.coefficients.columns

    def recipe() -> tuple[Any, ...]:
        return restore, (FORMAT, _KIND, {"fit": fitted.state()})

    response = _response(fitted).iloc[informative(fitted)]
    return PatsyFormula(fitted.design, np.unique(columns[columns >= 0]), response, recipe)


def _response(fitted: FittedCall) -> pd.DataFrame:
    rows = fitted.fitting.rows
    y = fitted.fitting.y
    name = fitted.response
    if fitted.family.fit_is_label:
        return pd.DataFrame({name: np.unique(y, return_inverse=True)[1]})
    if "trials" in rows.roles:
        return pd.DataFrame({"successes": y, "failures": rows.roles["trials"] - y})
    if is_least_squares(fitted) and rows.offset is not None:
        return pd.DataFrame({f"{name} - offset": y - rows.offset})
    return pd.DataFrame({name: y})


KINDS[_KIND] = lambda state: formula_of(restore_fitted(state["fit"]))
