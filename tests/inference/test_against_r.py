"""Every printed number of a model, against the output that `r_reference.R` stored."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import conformal_stats as cs

DATA = pd.read_csv(Path(__file__).with_name("r_data.csv"))
VALUES = pd.read_csv(Path(__file__).with_name("r_values.csv"))
TERMS = {"offset": "x * h + offset(log(t))", "scaled": "x + year + I(year^2) + I(year^3)"}
ARGUMENTS = {
    "weights": {"weights": "w"},
    "frequency": {"frequency": "n"},
    "sampling": {"sampling": "w"},
    "sampled clusters": {"sampling": "w", "cluster": "c"},
}


@cache
def fitted(family, response, variant):
    formula = f"{response} ~ {TERMS.get(variant, 'x * h')}"
    fit = cs.conformal(formula, DATA, family, seed=1, **ARGUMENTS.get(variant, {}))
    return fit, fit.summary(0.8)


def of_x_and_the_cube(table):
    return table[table.index.get_level_values(-1).isin(["x", "I(year^3)"])]


def deviances(fit, summary):
    figures = summary.figures.iloc[0]
    if "deviance" in figures:
        return figures[["null_deviance", "deviance"]]
    squares = figures["residual_sd"] ** 2 * figures["df"]
    return [squares / (1 - figures["r2"]), squares]


def robust_errors(cov_type, fit, summary):
    return fit.update(cov_type=cov_type).coefficients()["std_error"]


FIGURES = {
    "table": lambda fit, summary: summary.coefficients,
    "errors": lambda fit, summary: summary.coefficients[["estimate", "std_error"]],
    "tests": lambda fit, summary: of_x_and_the_cube(summary.coefficients).iloc[:, -2:],
    "statistics": lambda fit, summary: of_x_and_the_cube(summary.coefficients)["z"],
    "deviances": deviances,
    "aic": lambda fit, summary: summary.figures["aic"],
    "lm": lambda fit, summary: summary.figures[["residual_sd", "r2", "adjusted_r2", "F"]],
    "drop1": lambda fit, summary: fit.anova()[["statistic", "pvalue"]],
    "type 1": lambda fit, summary: fit.anova(type=1)[["statistic", "pvalue"]],
    "type 2": lambda fit, summary: fit.anova(type=2)[["statistic", "pvalue"]],
    "sums of squares": lambda fit, summary: [*fit.anova(type=1).sum_sq, *fit.anova(type=2).sum_sq],
    "rstudent": lambda fit, summary: fit.diagnostics()["studentised"][:8],
    "hatvalues": lambda fit, summary: fit.diagnostics()["leverage"][:8],
    "cooks.distance": lambda fit, summary: fit.diagnostics()["cook"][:8],
    "vif": lambda fit, summary: fit.vif(),
    "vcov": lambda fit, summary: fit.cov_params()["x"],
    "labels": lambda fit, summary: summary.figures[["auc", "brier"]],
    "concordance": lambda fit, summary: summary.figures["concordance"],
    "cox.zph": lambda fit, summary: summary.proportional_hazards[["statistic", "pvalue"]],
    "global cox.zph": lambda fit, summary: summary.proportional_hazards["statistic"][-1:],
} | {kind: partial(robust_errors, kind) for kind in ("HC0", "HC1", "HC2", "HC3")}


@pytest.mark.parametrize(
    VALUES.columns.tolist(), VALUES.to_numpy().tolist(), ids=lambda each: each[:20]
)
def test_a_figure_is_that_of_r(family, response, variant, figure, numbers):
    found = FIGURES[figure](*fitted(family, response, variant))
    assert_allclose(np.ravel(found, "F"), np.array(numbers.split(), float), 1e-4, 1e-9)


@pytest.mark.parametrize(
    ("family", "response", "variant"),
    VALUES[["family", "response", "variant"]].drop_duplicates().to_numpy().tolist(),
)
def test_the_statsmodels_result_agrees(family, response, variant):
    fit, summary = fitted(family, response, variant)
    if family in ("weibull", "lognormal") or (family == "ordinal" and "sampl" in variant):
        with pytest.raises(cs.ConformalError, match="statsmodels has"):
            fit.model  # noqa: B018
        return
    # statsmodels has the later thresholds as logs of steps.
    shared = slice(-2 if family == "ordinal" else None)
    table = summary.coefficients[shared]
    assert_allclose(np.ravel(fit.model.params, "F")[shared], table["estimate"], 1e-5)
    assert_allclose(np.ravel(fit.model.bse, "F")[shared], table["std_error"], 1e-5)
