"""The way in: `conformal`, from a formula or from a statsmodels result."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.families.resolve import resolve_family
from conformal_stats.core.learners.linear import fit_linear
from conformal_stats.data.frames import as_frame
from conformal_stats.errors import ConformalError, public, warn
from conformal_stats.formula import caller_scope, quote
from conformal_stats.model.call import Call
from conformal_stats.model.fitted import Fitted, carry_out
from conformal_stats.model.reader import learn_reader
from conformal_stats.regression.fit import ConformalFit


@public
def conformal(
    formula: Any,
    data: Any = None,
    family: Any = "gaussian",
    *,
    method: str | None = None,
    score: str | None = None,
    calibration: Any = None,
    folds: Any = None,
    seed: int | np.random.Generator | None = None,
    exposure: Hashable | None = None,
    weights: Hashable | None = None,
    trials: Hashable | None = None,
    bounds: tuple[float | None, float | None] | None = None,
    scale: str | None = None,
    by: Hashable | None = None,
    penalty: str | None = None,
    cluster: Hashable | None = None,
    time: Hashable | None = None,
    learner: Any = None,
    n_jobs: int = 1,
) -> ConformalFit:
    """Fit a regression whose predictive distributions hold even if the model is wrong.

    Parameters
    ----------
    formula : str or statsmodels results
        An R-style formula, which runs as Python and so must be trusted. Or the result of
        ``smf.ols``, ``smf.wls`` or ``smf.glm``, whose formula, data, family and offset are kept.
    data : DataFrame
        Or a dict of columns, a list of records, or a polars or Arrow table. Rows with a missing
        value are dropped, and counted in the summary.
    family : str or statsmodels family, default "gaussian"
        "gaussian", "poisson", "binomial", "negative_binomial" or "gamma", or a family object
        with its link.
    method : {"jackknife+", "split", "cv+", "full"}, optional
        By default jackknife+, which needs no seed and wastes no rows; but cv+ with `learner`,
        `scale` or ``score="cqr"``. Full conformal is for least squares.
    score : {"pearson", "residual", "cqr"}, optional
        By default the Pearson residual, and for binomial the plain one. "cqr" is conformalised
        quantile regression, which gives intervals but no distribution.
    calibration : float, boolean mask or DataFrame, optional
        For split: the share of rows to calibrate on (0.5 by default), those rows, or others.
    folds : int or array_like, optional
        For cv+: the number of folds (10 by default), or a fold label for each row.
    seed : int or Generator, optional
        For random splits, folds and learners. The seed used shows in the summary.
    exposure : str, optional
        A column whose log is an offset. It needs the log link.
    weights : str, optional
        A column of precision weights: a row's variance is inversely proportional to its weight.
    scale : str, optional
        A one-sided formula for the log of the errors' spread, such as ``"~ log(income)"``.
    by : str, optional
        A column of groups, each of which is calibrated, and covered, on its own.
    learner : estimator, optional
        A scikit-learn style estimator, cloned and fitted on the design in place of the GLM.
    n_jobs : int, default 1
        Workers for the refits of cv+, or of jackknife+ with a learner.

    Returns
    -------
    ConformalFit

    Raises
    ------
    ConformalError
        For bad input, and for an argument that the chosen method cannot use.

    Examples
    --------
    >>> from statsmodels.datasets import engel
    >>> fit = cs.conformal("foodexp ~ income", engel.load_pandas().data)
    >>> fit.predict({"income": [500, 1000]}, level=0.9).round(1)
         fit  lower  upper
    0  390.1  249.7  582.5
    1  632.7  493.0  824.3
    """
    call = Call(
        formula=formula,
        family=resolve_family(family),
        method=method,
        score=score,
        calibration=calibration,
        folds=folds,
        seed=seed,
        exposure=exposure,
        weights=weights,
        trials=trials,
        bounds=bounds,
        scale=scale,
        by=by,
        penalty=penalty,
        cluster=cluster,
        time=time,
        learner=learner,
        n_jobs=n_jobs,
    )
    if hasattr(formula, "model") and hasattr(formula, "fittedvalues"):
        if data is not None or family != "gaussian" or (exposure, weights) != (None, None):
            raise ConformalError(
                "A statsmodels result brings its own data, family, exposure and weights. "
                "Leave those out, and change them afterwards with update()."
            )
        return _from_statsmodels(formula, call)
    if hasattr(formula, "endog") and hasattr(formula, "fit"):
        raise ConformalError("This statsmodels model is not fitted yet. Give model.fit().")
    if data is None:
        raise ConformalError("`data` is missing. Give a DataFrame with the formula's columns.")
    return ConformalFit(carry_out(call, as_frame(data).copy(), caller_scope()))


def _from_statsmodels(result: Any, call: Call) -> ConformalFit:
    model = result.model
    formula, data = getattr(model, "formula", None), getattr(model.data, "frame", None)
    if type(model).__name__ not in ("OLS", "WLS", "GLM") or not isinstance(formula, str):
        raise ConformalError(
            f"A statsmodels {type(model).__name__} result cannot be used. Give one from smf.ols, "
            "smf.wls or smf.glm, or give the formula and the data themselves."
        )
    if np.any(getattr(model, "freq_weights", 1) != 1) or np.any(getattr(model, "n_trials", 1) != 1):
        raise ConformalError(
            "The result has freq_weights or grouped trials. Give each observation its own row."
        )
    data = as_frame(data).copy()
    used = data.iloc[np.delete(np.arange(len(data)), getattr(model.data, "missing_row_idx", []))]
    offset, exposure = getattr(model, "offset", None), getattr(model, "exposure", None)
    weights = model.var_weights if hasattr(model, "family") else model.weights
    if offset is not None:
        logged = _find_column(used, np.exp(np.clip(offset, -700, 700)))
        plain = None if logged is not None else _need_column(used, offset, "offset")
        term = quote(plain) if logged is None else f"log({quote(logged)})"
        formula += f" + offset({term})"
    call = replace(
        call,
        formula=formula,
        family=resolve_family(getattr(model, "family", "gaussian")),
        exposure=None if exposure is None else _need_column(used, np.exp(exposure), "exposure"),
        weights=_need_column(used, weights, "weights") if np.any(weights != 1) else None,
    )
    fitted = carry_out(call, data, caller_scope())
    ours, theirs = _plain_fitted_values(fitted), np.asarray(result.fittedvalues)
    if len(ours) != len(theirs) or not np.allclose(ours, theirs, 1e-3, 1e-3 * theirs.std()):
        warn(
            f"Fitted again as R would, {formula!r} gives other values than the statsmodels result "
            "has. The cause may be a penalty, data changed since, its event level, a use of ^, or "
            "badly scaled columns. The intervals are those of the new fit."
        )
    return ConformalFit(fitted)


def _plain_fitted_values(fitted: Fitted) -> Floats:
    """Those of the GLM on all complete rows, whatever else the call asks for."""
    call = fitted.call
    if call.given.keys() <= {"exposure", "weights"}:
        return fitted.fit.mean(fitted.cases.rows)
    plain = Call(
        formula=call.formula, family=call.family, exposure=call.exposure, weights=call.weights
    )
    _, cases, y = learn_reader(plain, fitted.data, fitted.reader.constants)
    return fit_linear(cases.rows, y, call.family).mean(cases.rows)


def _find_column(data: pd.DataFrame, values: Floats) -> Hashable | None:
    for name, column in data.select_dtypes("number").items():
        if np.allclose(column.to_numpy(float, na_value=np.nan), values, rtol=1e-10, atol=0):
            return name
    return None


def _need_column(data: pd.DataFrame, values: Floats, argument: str) -> Hashable:
    name = _find_column(data, values)
    if name is None:
        raise ConformalError(
            f"The result's {argument} is not a column of its data, so new rows could not give it. "
            "Add it to the data as a column, and fit again."
        )
    return name
