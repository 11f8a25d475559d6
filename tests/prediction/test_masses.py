"""Means, draws and probabilities of a predictive distribution."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import simulate

import conformal_stats as cs

COUNTS = simulate("poisson", 200, 1)
NEW = simulate("poisson", 4, 2)
OPTIONS = [{}, {"method": "split", "seed": 1}, {"method": "cv+", "seed": 1, "by": "g"}]


@pytest.mark.parametrize("options", OPTIONS)
def test_probabilities_mean_and_draws_of_counts_agree(options):
    dist = cs.conformal("y ~ x0", COUNTS, "poisson", **options).distribution(NEW)
    pmf = dist.pmf()
    for value in pmf.columns:
        assert_allclose(pmf.loc[:, :value].sum(axis=1), dist.cdf(value), atol=1e-12)
    assert_allclose(pmf.sum(axis=1), 1)
    assert_allclose(dist.mean(), pmf @ pmf.columns)
    draws = dist.sample(20_000, seed=1)
    shares = np.column_stack([(draws == value).mean(axis=1) for value in pmf.columns])
    assert_allclose(shares, pmf, atol=0.015)


def test_counts_that_are_more_than_the_atoms():
    data = COUNTS.eval("y = 1000 * y + 1")
    dist = cs.conformal("y ~ x0", data, "poisson", score="pearson").distribution(NEW)
    assert_allclose(dist.mean(), dist.pmf() @ dist.pmf().columns)


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
@pytest.mark.parametrize("score", ["pearson", "residual"])
def test_the_mean_is_that_of_the_quantiles(family, score):
    data = simulate("gamma", 100, 3)
    dist = cs.conformal("y ~ x0", data, family, score=score).distribution(NEW)
    assert_allclose(dist.mean(), dist.quantile(np.arange(1, 101) / 100).mean(axis=1))


def test_draws_and_means_follow_the_masses_of_a_shift():
    data = simulate("gaussian", 300, 4)
    fit = cs.conformal("y ~ 1", data, method="split", seed=1)
    dist = fit.under_shift(ratio=lambda rows: np.exp(rows["x0"])).distribution(NEW[:1])
    scored = data.loc[fit.scores.index]
    expected = np.average(scored["y"], weights=np.exp(scored["x0"]))
    assert dist.mean().item() == pytest.approx(expected)
    assert dist.sample(40_000, seed=2).mean(axis=None) == pytest.approx(expected, abs=0.02)


def test_draws_repeat_and_incomplete_rows_get_none():
    new = pd.DataFrame({"x0": [0.0, np.nan, 1.0]}, ["a", "a", "b"])
    dist = cs.conformal("y ~ x0", COUNTS, "poisson").distribution(new)
    draws = dist.sample(3, seed=5)
    pd.testing.assert_frame_equal(draws, dist.sample(3, seed=5))
    for table in (draws, dist.pmf()):
        assert table.index.equals(new.index)
        assert table.isna().all(axis=1).tolist() == [False, True, False]


def test_a_list_of_probabilities_gives_columns_and_a_series_goes_by_row():
    dist = cs.conformal("y ~ x0", COUNTS).distribution(NEW[:3])
    table = dist.quantile([0.1, 0.5, 0.9])
    assert list(table.columns) == [0.1, 0.5, 0.9]
    assert_allclose(table[0.5], dist.median())
    assert_allclose(dist.quantile(pd.Series([0.1, 0.5, 0.9])), np.diag(table))


def test_bad_questions_are_refused():
    dist = cs.conformal("y ~ x0", COUNTS).distribution(NEW)
    with pytest.raises(cs.ConformalError, match="continuous"):
        dist.pmf()
    with pytest.raises(cs.ConformalError, match="whole number"):
        dist.sample(0)
    with pytest.raises(cs.ConformalError, match="limit"):
        dist.sample(10**9)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "full"}, {"method": "cv+"}, {"method": "split"}, {"cluster": "c"}, {"by": "g"}],
)
def test_draws_follow_the_distribution_function(options):
    data = simulate("gaussian", 40, 5).assign(c=np.arange(40) ** 2 // 200)
    fit = cs.conformal("y ~ x0", data, seed=1, **options)
    dist = fit.distribution(NEW)
    draws = dist.sample(4000, seed=1)
    for column in range(3):
        shares = draws.le(draws[column], axis=0).mean(axis=1)
        assert_allclose(shares, dist.cdf(draws[column]), atol=0.03)
    # The largest atom is drawn, and nothing beyond it.
    assert_allclose(draws.max(axis=1), dist.quantile(1.0))
