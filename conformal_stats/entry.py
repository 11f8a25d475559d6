"""The way in: `conformal`, from a formula or from a statsmodels result."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from conformal_stats.core.families.family import resolve_family
from conformal_stats.data.frames import as_frame
from conformal_stats.errors import ConformalError, public
from conformal_stats.fitting.fitted import fit_call
from conformal_stats.formula import caller_scope
from conformal_stats.reading.call import Call, default_family
from conformal_stats.regression.conversion import from_statsmodels, is_statsmodels
from conformal_stats.regression.fit import fit_of

_OF_THE_RESULT = {"exposure", "weights", "frequency", "sampling", "trials"}


@public
def conformal(
    formula: Any,
    data: Any = None,
    family: Any = None,
    *,
    method: str | None = None,
    score: str | None = None,
    calibration: Any = None,
    folds: Any = None,
    seed: int | np.random.Generator | None = None,
    exposure: Hashable | None = None,
    weights: Hashable | None = None,
    frequency: Hashable | None = None,
    sampling: Hashable | None = None,
    trials: Hashable | None = None,
    bounds: tuple[float | None, float | None] | None = None,
    scale: str | None = None,
    by: Hashable | None = None,
    penalty: str | None = None,
    cluster: Hashable | None = None,
    cov_type: str | None = None,
    time: Hashable | None = None,
    series: Hashable | list[Hashable] | None = None,
    learner: Any = None,
    n_jobs: int = 1,
) -> Any:
    """Fit a regression whose predictive distributions hold even if the model is wrong.

    Parameters
    ----------
    formula : str or statsmodels results
        An R-style formula, which runs as Python and so must be trusted. Or the result of
        ``smf.ols``, ``wls``, ``glm``, ``logit``, ``probit``, ``poisson``, ``negativebinomial``,
        ``mnlogit`` or ``mixedlm``, whose formula, data, family, offset and kind of standard errors
        are kept.
    data : DataFrame
        Or a dict of columns, a list of records, or a polars or Arrow table. Rows with a missing
        value are dropped, and counted in the summary.
    family : str or statsmodels family, optional
        "gaussian", the default, for any numbers; "gamma", "inverse_gaussian" or "tweedie" for
        amounts; "poisson", "quasipoisson" or "negative_binomial" for counts; "binomial" or
        "quasibinomial" for two labels or for trials; "multinomial" or "ordinal" for more labels.
        For ``Surv(time, status)``: "weibull", the default, "lognormal" or "cox". Or a family
        object with its link.
    method : {"jackknife+", "split", "cv+", "full", "rolling", "aci"}, optional
        By default jackknife+, which needs no seed and wastes no rows; but cv+ with `learner`,
        `scale`, a penalty, several labels, ``Surv`` or ``score="cqr"``, and split with a formula
        as `by`. Full conformal is for least squares. "rolling", the default with `time`, and "aci"
        are for forecasts.
    score : {"pearson", "quantile", "residual", "cqr"}, optional
        "quantile" is the response's place in the family's law, and the default for counts, labels,
        trials and Tweedie. Otherwise the default is the Pearson residual. "cqr" is conformalised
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
    frequency : str, optional
        For a table of counts: a column with the number of like rows that each stands for.
    sampling : str, optional
        A column of survey weights. The fit, the intervals and `evaluate` are then for the
        population, and standard errors are robust.
    trials : str, optional
        For binomial: a column with the number of trials, of which the response counts the
        successes. The response ``cbind(successes, failures)`` does the same.
    bounds : pair of float, optional
        The least and the greatest value of a continuous response, with None for no limit.
    scale : str, optional
        "auto" learns the errors' centre and spread from the fit's own terms, which usually gives
        the sharpest intervals. Or a one-sided formula for the log of the spread, such as
        ``"~ log(income)"``.
    by : str, optional
        A column of groups, each of which is calibrated, and covered, on its own. For labels it
        may be the response. A formula such as ``"~ age + sex"`` gives coverage under every
        non-negative reweighting in the span of its terms; that needs split, its default, and
        gives intervals only.
    penalty : {"ridge"}, optional
        Shrink the coefficients of the standardised columns, by a strength that REML chooses
        inside each fold.
    cluster : str, optional
        A column of groups of dependent rows, where new rows will come from new groups. Clusters
        are left out whole, and standard errors are cluster-robust.
    cov_type : {"HC0", "HC1", "HC2", "HC3"}, optional
        Standard errors that allow for a wrong variance. Prediction intervals do not change.
    time : str, optional
        A column of dates, periods or numbers, for forecasts of later rows.
    series : str or list of str, optional
        With `time`: the columns that tell many series apart. The formula is fitted to each, and
        all share their calibration.
    learner : estimator, optional
        A scikit-learn style estimator, cloned and fitted on the design in place of the GLM.
    n_jobs : int, default 1
        Workers for the refits of cv+, or of jackknife+ with a learner or a penalty, and for
        `series`.

    Returns
    -------
    ConformalFit or ForecastFit
        The second with `time`.

    Raises
    ------
    ConformalError
        For bad input, and for an argument that the chosen method cannot use.

    References
    ----------
    Barber, Candès, Ramdas and Tibshirani (2021), "Predictive inference with the jackknife+", Annals
    of Statistics 49.

    Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), "Distribution-free predictive inference
    for regression", Journal of the American Statistical Association 113.

    Romano, Patterson and Candès (2019), "Conformalized quantile regression", Advances in Neural
    Information Processing Systems 32.

    Xie and Zheng (2022), "Homeostasis phenomenon in conformal prediction and predictive
    distribution functions", International Journal of Approximate Reasoning 141.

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
        family=resolve_family(default_family(formula) if family is None else family),
        method=method,
        score=score,
        calibration=calibration,
        folds=folds,
        seed=seed,
        exposure=exposure,
        weights=weights,
        frequency=frequency,
        sampling=sampling,
        trials=trials,
        bounds=bounds,
        scale=scale,
        by=by,
        penalty=penalty,
        cluster=cluster,
        cov_type=cov_type,
        time=time,
        series=series,
        learner=learner,
        n_jobs=n_jobs,
    )
    if not isinstance(formula, str) and is_statsmodels(formula):
        if (
            data is not None
            or family not in (None, "gaussian")
            or call.given.keys() & _OF_THE_RESULT
        ):
            raise ConformalError(
                "A statsmodels result brings its own data, family, exposure, weights and trials. "
                "Leave those out, and change them afterwards with update()."
            )
        return fit_of(from_statsmodels(formula, call, caller_scope()))
    if data is None:
        raise ConformalError("`data` is missing. Give a DataFrame with the formula's columns.")
    return fit_of(fit_call(call, as_frame(data).copy(), caller_scope()))
