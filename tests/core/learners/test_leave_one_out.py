"""Leave-one-out linear predictors are within 1e-6 of converged refits, on every path."""

import warnings

import numpy as np
import oracle
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracle import FAMILIES, design, simulate
from scipy import optimize, special

import conformal_stats as cs
from conformal_stats.core.families.family import FAMILIES as TABLE
from conformal_stats.core.learners import deletion
from conformal_stats.core.learners import leave_out as leave_one_out
from conformal_stats.core.learners import likelihood as dispersion
from conformal_stats.core.learners.glm import fit_linear
from conformal_stats.core.learners.likelihood import maximise
from conformal_stats.core.rows import Rows

links = sm.families.links
NAMES = [f"x{j}" for j in range(4)]
FORMULA = "y ~ " + " + ".join(NAMES)
CASES = {
    "poisson": ("poisson", FAMILIES["poisson"]),
    "binomial": ("binomial", FAMILIES["binomial"]),
    "gamma": ("gamma", FAMILIES["gamma"]),
    "probit": ("binomial", sm.families.Binomial(links.Probit())),
    "cloglog": ("binomial", sm.families.Binomial(links.CLogLog())),
    "poisson sqrt": ("poisson", sm.families.Poisson(links.Sqrt())),
    "gaussian log": ("gamma", sm.families.Gaussian(links.Log())),
    "gamma inverse": ("gamma", sm.families.Gamma()),
    "inverse gaussian": ("gamma", sm.families.InverseGaussian(links.Log())),
    "tweedie": ("gamma", sm.families.Tweedie(var_power=1.4)),
    "fixed negative binomial": ("negative_binomial", sm.families.NegativeBinomial(alpha=0.4)),
}


def left_out(fit, x, row):
    method = fit._fitted.calibration
    return method.fit.basis.combine(x, method.fit.coordinates + method.left_out.moves[row])


def hardest_rows(fit):
    """The rows that move the fit most, and some at every rank below."""
    order = np.argsort(-np.linalg.norm(fit._fitted.calibration.left_out.moves, axis=1))
    return order[np.unique(np.geomspace(1, len(order), 7).astype(int)) - 1]


@pytest.mark.parametrize("n", [60, 700, 6000])
@pytest.mark.parametrize("case", CASES)
def test_linear_predictors(case, n):
    source, family = CASES[case]
    data = simulate(source, n, 1, p=4)
    if case in ("gamma inverse", "poisson sqrt"):
        data[NAMES] = np.tanh(data[NAMES])
    score = "pearson" if case == "tweedie" else None
    fit, x, y = (
        cs.conformal(FORMULA, data, family, score=score),
        design(data, NAMES),
        data["y"].to_numpy(),
    )
    for row in hardest_rows(fit):
        beta = oracle.coefficients(np.delete(x, row, 0), np.delete(y, row), family)
        assert_allclose(left_out(fit, x, row), x @ beta, 0, 1e-6)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_a_factor_with_many_levels(family):
    data = simulate(family, 6000, 6).assign(g=np.arange(6000) % 35).eval("x0 = x0 + 1000")
    fit, y = cs.conformal("y ~ x0 + factor(g)", data, family), data["y"].to_numpy(float)
    x = fit.model.model.exog
    tame = x - 1000 * (np.arange(36) == 1)
    for row in hardest_rows(fit)[[0, 4, 6]]:
        rest = np.delete(tame, row, 0), np.delete(y, row)
        if family == "poisson":
            beta = oracle.coefficients(*rest, FAMILIES["poisson"])
        else:
            beta = negative_binomial_fit(*rest, rounds=4)[0]
        assert_allclose(left_out(fit, x, row), tame @ beta, 0, 1e-6)


def negative_binomial_fit(x, y, rounds=10):
    """Maximum likelihood for the coefficients and α, by alternation."""
    alpha = 0.5
    for _ in range(rounds):
        beta = oracle.coefficients(x, y, sm.families.NegativeBinomial(alpha=alpha))
        mean = np.exp(x @ beta)
        if ((y - mean) ** 2 - y).sum() <= 0:
            return oracle.coefficients(x, y, FAMILIES["poisson"]), 0.0

        def score(size, mean=mean):
            gammas = special.digamma(y + size) - special.digamma(size)
            return np.sum(gammas - np.log1p(mean / size) + (mean - y) / (size + mean))

        alpha = 1 / optimize.brentq(score, 1e-3, 1e5, rtol=1e-14)
    return beta, alpha


@pytest.mark.parametrize(
    ("source", "n"),
    [*(("negative_binomial", n) for n in (40, 500, 4000)), ("poisson", 60), ("poisson", 800)],
)
def test_dispersion_is_learned_without_the_row(source, n):
    data = simulate(source, n, 2, p=4)
    fit = cs.conformal(FORMULA, data, "negative_binomial", score="pearson")
    x, y = design(data, NAMES), data["y"].to_numpy(float)
    assert_allclose(fit.params, negative_binomial_fit(x, y)[0], atol=1e-7)
    for row in hardest_rows(fit)[::2]:
        beta, alpha = negative_binomial_fit(np.delete(x, row, 0), np.delete(y, row))
        mean = np.exp(x[row] @ beta)
        assert_allclose(left_out(fit, x, row), x @ beta, 0, 1e-6)
        expected = (y[row] - mean) / np.sqrt(mean + alpha * mean**2)
        assert fit.scores[row] == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("alpha", [0, 1e-9, 1e-3, 0.0199, 0.0201, 3])
def test_the_score_at_a_mean_of_zero_equals_its_sum(alpha):
    y = np.array([0.0, 1, 2, 17, 4000])
    expected = [sum(k / (1 + alpha * k) for k in range(int(count))) for count in y]
    score = dispersion.count_term(y, alpha) + dispersion.mean_term(y, np.zeros(5), alpha)
    assert_allclose(score, expected, 1e-10, 1e-10)


@pytest.mark.parametrize(
    "family", ["gaussian", "poisson", "binomial", "gamma", "negative_binomial"]
)
def test_ordinary_data_needs_no_refits(family, monkeypatch):
    refits = []
    plain = leave_one_out.fit_linear
    monkeypatch.setattr(
        leave_one_out, "fit_linear", lambda *a, **k: refits.append(1) or plain(*a, **k)
    )
    cs.conformal(FORMULA, simulate(family, 1000, 3, p=4), family)
    assert not refits


@pytest.mark.parametrize("score", ["pearson", "residual"])
def test_a_leave_out_mean_that_tends_to_zero(score):
    data = simulate("poisson", 80, 4)
    data.loc[:9, ["g", "y"]] = "c", 0
    data.loc[0, "y"] = 2
    fit = cs.conformal("y ~ x0 + g", data, "poisson", score=score)
    assert fit.predict(level=0.8)["fit"][0] < 1e-8
    table = fit.predict(data, 0.8)
    assert np.isfinite(table).all(axis=None)
    assert (table["lower"][:10] == 0).all()


def test_a_group_of_zeros_leaves_the_other_rows_exact():
    data = simulate("poisson", 900, 5)
    data.loc[:99, ["g", "y"]] = "c", 0
    with warnings.catch_warnings(action="ignore", category=cs.ConformalWarning):
        fit = cs.conformal("y ~ x0 + g", data, "poisson", score="pearson")
    assert_allclose(fit.scores[100:], fit.update(data=data[100:]).scores, 0, 1e-5)


def separated(n):
    """Labels that a plane divides, and a design with a far-out row."""
    x = design(simulate("gaussian", n, 7, p=4), NAMES)
    x[0, 1] = 40
    return x, (x[:, 1] + x[:, 2] > 0).astype(float)


def huge_mean(n):
    """Counts that level off in a predictor with one far-out value, where the mean passes 10¹⁸."""
    data = simulate("negative_binomial", n, 8, p=4)
    x = design(data, NAMES)
    x[0, 1] = 150
    return x, data["y"].to_numpy(float)


def rare_counts(n):
    data = simulate("poisson", n, 9, p=4)
    return design(data, NAMES), np.random.default_rng(9).binomial(data["y"], 0.02).astype(float)


def long_tails(n):
    data = simulate("negative_binomial", n, 10, p=4)
    x = design(data, NAMES)
    x[:, 2] = np.exp(1.5 * x[:, 2])
    return x, data["y"].to_numpy(float)


@pytest.mark.parametrize(
    ("name", "make", "n"),
    [
        ("binomial", separated, 150),
        ("binomial", separated, 900),
        ("negative_binomial", huge_mean, 3000),
        ("poisson", rare_counts, 6000),
        ("negative_binomial", long_tails, 2000),
    ],
)
def test_hard_fits_converge_with_few_refits(name, make, n, monkeypatch):
    x, y = make(n)
    family = TABLE[name]
    fit = fit_linear(Rows(x), y, family)
    assert fit.converged
    mean = fit.mean(Rows(x))
    gradient = (y - mean) / (1 + max(fit.family.dispersion, 0) * mean) @ x
    assert_allclose(gradient, 0, atol=1e-5)

    refits = []
    monkeypatch.setattr(deletion, "maximise", lambda *a: refits.append(1) or maximise(*a))
    left_out = leave_one_out.leave_one_out(fit, Rows(x), y, family)
    assert len(refits) < 20
    order = np.argsort(-np.linalg.norm(left_out.moves, axis=1))
    for row in order[[0, 2, 10, 40, 140]]:
        refit = fit_linear(Rows(np.delete(x, row, 0)), np.delete(y, row), family)
        eta = fit.basis.combine(x, fit.coordinates + left_out.moves[row])
        assert_allclose(family.mean(eta), refit.mean(Rows(x)), 1e-6, 1e-9)


def test_the_dispersion_keeps_its_digits_at_a_huge_mean():
    y = np.array([3.0])
    mean = np.array([1e25])
    score = dispersion.count_term(y, 2.0) + dispersion.mean_term(y, mean, 2.0)
    gammas = special.digamma(3.5) - special.digamma(0.5)
    assert_allclose(score, (np.log(2e25) - gammas - 1) / 4)
