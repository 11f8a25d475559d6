"""Penalised and mixed fits against lme4, lmerTest, nlme and mgcv. See r_reference.R."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from statsmodels.genmod.families import Binomial, links

import conformal_stats as cs
from conformal_stats.core.learners.penalised.marginal import Laplace
from conformal_stats.fitting.source import source_of

ROWS = pd.read_csv(Path(__file__).with_name("rows.csv"))
VALUES = pd.read_csv(Path(__file__).with_name("r_values.tsv"), sep="\t", keep_default_na=False)
CASES = VALUES.groupby(["source", "formula", "family", "weights"], sort=False)
# The manual says why these families differ.
TOLERANCES = {"quasipoisson": 0.02, "quasibinomial": 0.02, "gamma": 0.02, "negative_binomial": 2e-3}
LINKS = {"probit": Binomial(links.Probit()), "cloglog": Binomial(links.CLogLog())}


def figures(fit):
    fitted = source_of(fit).fitted
    rows = fitted.fitting.rows
    summary = fit.summary()
    found = dict(summary.coefficients.items())
    found |= {
        "t": summary.coefficients.iloc[1:, -2],
        "fitted": fitted.fit.mean(rows)[::20],
        "edf": [summary.penalties["edf"].sum() + len(summary.coefficients)],
        "term_edf": np.sort(summary.penalties["edf"]),
        "deviance": [fitted.fit.deviance(rows, fitted.y)],
        "F": fit.anova()["statistic"],
        "pvalue": fit.anova()["pvalue"],
        "log_likelihood": [fitted.fit.log_likelihood(rows, fitted.y)],
        "parameters": [fitted.fit.likelihood_freedom],
        "leverage": fitted.fit.leverages(rows, fitted.y)[::20],
    }
    if "|" in fitted.formula:
        parts = fit.variance_components
        correlations = parts.filter(like="correlation").to_numpy()
        found["sd"] = np.sort(parts["sd"])
        found["correlation"] = np.sort(correlations[~np.isnan(correlations)])
        with pytest.MonkeyPatch.context() as patch:
            # glmer's standard errors are those at the likelihood's own variances.
            patch.setattr(Laplace, "restricted", lambda point: point)
            root = fitted.fit.information(rows, fitted.y).root
        found["ml_std_error"] = np.linalg.norm(root, axis=1)
    return found


@pytest.mark.parametrize("case", CASES.groups, ids=" ".join)
def test_a_fit_has_the_figures_of_r(case):
    _, formula, family, weights = case
    law = LINKS.get(family, family)
    fit = cs.conformal(formula, ROWS, law, weights=weights or None, folds=2, seed=1)
    found = figures(fit)
    tolerance = TOLERANCES.get(family, 1e-4)
    for what, text in CASES.get_group(case)[["what", "values"]].to_numpy():
        if expected := list(map(float, text.split())):
            floor = tolerance * (
                1 if what in ("correlation", "pvalue") else np.median(np.abs(expected))
            )
            np.testing.assert_allclose(found[what], expected, tolerance, floor, err_msg=what)
