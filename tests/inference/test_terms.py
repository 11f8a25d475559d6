"""Limits, tests and importance of a fit's terms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from oracle import simulate, words
from scipy import stats
from scipy.linalg import fractional_matrix_power
from statsmodels.miscmodels.ordinal_model import OrderedModel

import conformal_stats as cs

ROWS = np.arange(48)
# Without random numbers, so that R can be given the same table.
TABLE = pd.DataFrame(
    {
        "x": np.sin(ROWS),
        "z": np.cos(3 * ROWS),
        "h": np.array(list("pqr"))[ROWS % 3],
        "y": 1 + ROWS**2 % 11 + 2 * (ROWS % 3),
        "n": 16 + ROWS % 4,
    }
)
# The statistics of R's drop1 for z and for x:h, with test="F" where the scale is estimated.
DROP1 = {
    "gaussian": [0.010836662, 0.91759812, 3.9110208, 0.027889605],
    "poisson": [0.0116734, 0.91396118, 10.420137, 0.0054612988],
    "quasipoisson": [0.0094965388, 0.92284373, 4.2384926, 0.02122281],
    "gamma": [0.012286605, 0.91228014, 3.7126539, 0.032967427],
    "binomial": [0.00083725266, 0.97691618, 20.307536, 3.8929119e-05],
}


@pytest.mark.parametrize("family", DROP1)
def test_anova_is_drop1(family):
    trials = "n" if family == "binomial" else None
    table = cs.conformal("y ~ z + x * h", TABLE, family, trials=trials).anova()
    assert table["df"].to_dict() == {"z": 1, "x:h": 2}
    assert_allclose(table[["statistic", "pvalue"]].to_numpy().ravel(), DROP1[family], 1e-5)


def test_quasi_errors_are_those_of_r():
    summary = cs.conformal("y ~ x + h", TABLE, "quasipoisson").summary()
    assert_allclose(
        summary.coefficients.loc["x"], [-0.011228399, 0.092298474, -0.12165314, 0.90372763], 1e-5
    )


def test_an_aliased_term_has_no_test():
    table = cs.conformal("y ~ x + I(2 * x) + z", TABLE).anova()
    assert table["df"].tolist() == [0, 0, 1]
    assert table["pvalue"].isna().tolist() == [True, True, False]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_limits_are_those_of_statsmodels(family):
    fit = cs.conformal("y ~ x + h", TABLE, family)
    assert_allclose(fit.conf_int(0.9), fit.model.conf_int(0.1))


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
def test_clusters_get_cr2_errors_and_hotelling_tests():
    """Against Pustejovsky and Tipton's definitions, on matrices of all rows."""
    data = simulate("gaussian", 70, 1).assign(c=np.arange(70) ** 2 % 23, h=np.arange(70) % 4)
    fit = cs.conformal("y ~ x0 + factor(h)", data, cluster="c")
    x = np.column_stack([np.ones(70), data["x0"], np.eye(4)[data["h"]][:, 1:]])
    bread = np.linalg.inv(x.T @ x)
    residual_maker = np.eye(70) - x @ bread @ x.T
    pulls = []
    for rows in data.groupby("c").indices.values():
        adjustment = fractional_matrix_power(residual_maker[np.ix_(rows, rows)], -0.5)
        pulls.append(residual_maker[:, rows] @ adjustment @ x[rows] @ bread)
    pulls = np.array(pulls)
    sums = np.einsum("grc,r->gc", pulls, data["y"])
    covariance = sums.T @ sums

    def degrees(columns):
        p = pulls[..., columns] @ fractional_matrix_power(bread[np.ix_(columns, columns)], -0.5)
        products = np.einsum("grs,hrt->ghst", p, p)
        variance = np.einsum("ghst,ghts", products, products)
        variance += np.einsum("ghss,ghtt", products, products)
        return len(columns) * (len(columns) + 1) / variance

    table = fit.summary().coefficients
    assert_allclose(table["std_error"], np.sqrt(covariance.diagonal()))
    assert_allclose(fit.model.bse, table["std_error"])
    assert_allclose(table["df"], [degrees([column]) for column in range(5)])
    slopes = fit.params.to_numpy()[2:]
    eta = degrees([2, 3, 4])
    statistic = slopes @ np.linalg.solve(covariance[2:, 2:], slopes) * (eta - 2) / (3 * eta)
    assert_allclose(fit.anova().iloc[1], [3, statistic, stats.f.sf(statistic, 3, eta - 2), eta - 2])
    assert "cluster-robust" in words(fit.summary())


def graded():
    data = simulate("gaussian", 300, 2)
    return data.assign(y=np.digitize(data["y"], [0, 1.5]), x1=1e5 * data["x1"])


def test_multinomial_coefficients():
    fit = cs.conformal("y ~ x0 + x1", graded(), "multinomial", seed=1)
    plain = smf.mnlogit("y ~ x0 + x1", graded()).fit(disp=0)
    assert_allclose(fit.summary().coefficients["std_error"], plain.bse.T.stack(), 1e-5)
    assert_allclose(fit.params, plain.params.T.stack(), 1e-5)
    smaller = smf.mnlogit("y ~ x1", graded()).fit(disp=0)
    assert_allclose(fit.anova().loc["x0"][:2], [2, 2 * (plain.llf - smaller.llf)], 1e-6)


def test_ordinal_coefficients():
    data = graded()
    fit = cs.conformal("y ~ x0 + x1", data, "ordinal", seed=1)
    x = data[["x0", "x1"]] / [1, 1e5]
    plain = OrderedModel(data["y"], x, distr="logit").fit(method="newton", disp=0)
    table = fit.summary().coefficients
    assert list(table.index) == ["x0", "x1", "0|1", "1|2"]
    assert_allclose(table["z"][:3], plain.tvalues[:3], 1e-4)
    assert_allclose(fit.model.predict(data), plain.predict(x), atol=1e-6)
    mirrored = fit.update(data=data.eval("y = 2 - y")).summary().coefficients
    assert_allclose(mirrored["std_error"][:1:-1], table["std_error"][2:], 1e-4)


def test_a_smooth_shows_its_degrees_of_freedom_and_no_coefficients():
    data = simulate("gaussian", 300, 3).eval("y = y + 2 * sin(2 * x0)")
    fit = cs.conformal("y ~ s(x0) + x1", data, seed=1)
    summary = fit.summary()
    assert list(summary.coefficients.index) == ["Intercept", "x1"]
    assert 4 < summary.penalties.loc["s(x0)", "edf"] < 9
    unpenalised = cs.conformal("y ~ ns(x0, 8) + x1", data).conf_int().loc["x1"]
    assert_allclose(fit.conf_int().loc["x1"], unpenalised, atol=0.02)
    assert fit.anova().loc["x1", "pvalue"] == pytest.approx(summary.coefficients["pvalue"]["x1"])


def test_a_poisson_summary_says_when_its_tests_are_void():
    data = simulate("negative_binomial", 300, 4)
    text = words(cs.conformal("y ~ x0 + x1", data, "poisson").summary())
    plain = smf.glm("y ~ x0 + x1", data, family=sm.families.Poisson()).fit()
    assert f"dispersion is {plain.pearson_chi2 / plain.df_resid:.3g}" in text
    assert 'void, as their standard errors are too small: use family="quasipoisson"' in text
    right = cs.conformal("y ~ x0 + x1", simulate("poisson", 300, 4), "poisson")
    assert "void" not in words(right.summary())


@pytest.mark.parametrize("method", ["jackknife+", "cv+", "split"])
def test_importance_is_the_paired_cost_of_a_refit(method):
    data = simulate("gaussian", 200, 5)
    fit = cs.conformal("y ~ x0 * g + x1", data, method=method, seed=1)
    full = fit.predict(level=0.9)
    reduced = fit.update("y ~ g + x1").predict(level=0.9)
    y = data["y"][full.index]
    rise = (y - reduced["fit"]).abs() - (y - full["fit"]).abs()
    widening = (reduced["upper"] - reduced["lower"] - full["upper"] + full["lower"]).mean()
    reach = 1.6448536 * rise.sem()
    expected = [rise.mean(), rise.mean() - reach, rise.mean() + reach, widening]
    assert_allclose(fit.importance(0.9).loc["x0"], expected, 1e-6)


def test_importance_finds_what_matters_and_keeps_the_same_rows():
    data = simulate("poisson", 1500, 6, p=4)
    data.loc[:99, "x1"] = np.nan
    table = cs.conformal("y ~ x0 + x1 + x2 + x3", data, "poisson").importance(0.99)
    assert list(table.index[table["lower"] > 0]) == ["x0", "x3"]
    assert len(table.plot()) == 2


def test_rows_without_trials_change_no_test():
    padded = pd.concat([TABLE, TABLE[:3].assign(y=0, n=0)], ignore_index=True)
    plain = cs.conformal("y ~ x + h", TABLE, "quasibinomial", trials="n")
    fit = plain.update(data=padded)
    assert_allclose(fit.conf_int(), plain.conf_int())
    assert_allclose(fit.anova(), plain.anova())
