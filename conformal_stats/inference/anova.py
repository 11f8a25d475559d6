"""Tests of each term against the model without it."""

from dataclasses import replace

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints, Mask
from conformal_stats.errors import held_warnings
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.formula import FormulaDesign, Term
from conformal_stats.inference.coefficients import estimates_of, parametric_of
from conformal_stats.inference.parametric import Estimates, Parametric


def containing(design: FormulaDesign, term: Term) -> list[Term]:
    """The interactions that hold a term."""
    return [other for other in design.terms if set(term.variables) < set(other.variables)]


def drop_one(fitted: Fitted) -> pd.DataFrame:
    """Test each term that no interaction holds, as R's `drop1` does."""
    parametric = parametric_of(fitted, "`anova`")
    design = fitted.design
    terms = [term for term in design.terms if term.variables and not containing(design, term)]
    if parametric.robust_kind is None:
        tests = _deviance_tests(parametric, terms)
    else:
        estimates = estimates_of(fitted)
        tests = [_wald_test(estimates, _within(parametric.columns, term)) for term in terms]
    index = pd.Index([term.name for term in terms], name="term")
    return pd.DataFrame(tests, index, ["df", "statistic", "pvalue"]).astype({"df": int})


def _within(columns: Ints, term: Term) -> Mask:
    return (columns >= term.columns.start) & (columns < term.columns.stop)


def _deviance_tests(parametric: Parametric, terms: list[Term]) -> list[dict[str, float]]:
    """F tests where the scale is estimated, and otherwise likelihood ratio tests."""
    fitted = parametric.fitted
    rows = fitted.fitting.rows
    y = fitted.fitting.y
    deviance, count = parametric.deviance(fitted.fit, rows, y)
    residual_df = len(y[parametric.informative]) - count
    is_scaled = parametric.has_free_scale or "scale" in parametric.options
    # As in R, a negative binomial's dispersion is held at that of the full model.
    learner = fitted.learner.afresh(fitted.fit.family)
    tests = []
    for term in terms:
        fewer = replace(rows, matrix=np.delete(rows.x, term.columns, axis=1))
        with held_warnings():
            reduced_deviance, reduced_count = parametric.deviance(learner.fit(fewer, y), fewer, y)
        rise = max(reduced_deviance - deviance, 0.0)
        df = count - reduced_count
        if not is_scaled:
            tests.append(_test(rise, df, None))
        else:
            scaled_rise = rise * residual_df / deviance if deviance > 0 else np.nan
            tests.append(_test(scaled_rise, df, residual_df))
    return tests


def _wald_test(estimates: Estimates, tested: Mask) -> dict[str, float]:
    """The test from a robust covariance, which no likelihood goes with."""
    errors = estimates.std_errors[tested]
    z = estimates.values.to_numpy()[tested] / errors
    correlation = estimates.covariance[np.ix_(tested, tested)] / np.outer(errors, errors)
    df = len(z)
    # Few clusters cannot give the covariance of many coefficients.
    is_known = df > 0 and np.isfinite(correlation).all() and np.linalg.cond(correlation) < 1e12
    return _test(z @ np.linalg.solve(correlation, z) if is_known else np.nan, df, estimates.df)


def _test(chi_squared: float, df: int, residual_df: float | None) -> dict[str, float]:
    from scipy import stats

    if df == 0:
        return {"df": 0, "statistic": np.nan, "pvalue": np.nan}
    if residual_df is None:
        return {"df": df, "statistic": chi_squared, "pvalue": stats.chi2.sf(chi_squared, df)}
    statistic = chi_squared / df
    return {"df": df, "statistic": statistic, "pvalue": stats.f.sf(statistic, df, residual_df)}
