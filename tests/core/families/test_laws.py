"""The working laws, against scipy's distributions and their own definitions."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, ndtr, ndtri_exp

from conformal_stats.core.laws.amounts import TweedieLaw
from conformal_stats.core.laws.base import ROUNDING, angle, score_at
from conformal_stats.core.laws.counts import NegativeBinomialLaw
from conformal_stats.core.laws.curves import (
    SLIGHT_DISPERSION,
    ExpandedCurves,
    FittedCurves,
)
from conformal_stats.core.laws.trials import BernoulliLaw, BetaBinomialLaw

SIZE = 3000


def log_uniform(random, least, most):
    return np.exp(random.uniform(np.log(least), np.log(most), SIZE))


def counts(random):
    dispersion = log_uniform(random, 1e-6, 30) * (random.random(SIZE) < 0.8)
    weights = np.where(random.random(SIZE) < 0.5, 1.0, log_uniform(random, 0.1, 10))
    return NegativeBinomialLaw(log_uniform(random, 1e-4, 1e6), dispersion, 0.01, weights)


def single_trials(random):
    return BernoulliLaw(ndtr(3 * random.normal(size=SIZE)), floor=1e-4)


def trials(random):
    sizes = np.floor(log_uniform(random, 1, 1e6))
    correlation = log_uniform(random, 1e-7, 0.9) * (random.random(SIZE) < 0.8)
    return BetaBinomialLaw(sizes * ndtr(2 * random.normal(size=SIZE)), correlation, 0.01, sizes)


def amounts(power):
    def make(random):
        means = log_uniform(random, 1e-3, 1e4)
        return TweedieLaw(means, log_uniform(random, 0.01, 100), 0.01, power=power)

    return make


LAWS = [counts, single_trials, trials, amounts(1.1), amounts(1.5), amounts(1.9)]


@pytest.mark.parametrize("dispersion", [0.0, 0.004, 0.5, 12.0])
def test_quantiles_of_counts_are_scipys(dispersion):
    random = np.random.default_rng(0)
    mean = log_uniform(random, 0.01, 1e4)
    scores = 1.5 * random.normal(size=SIZE)
    law = stats.poisson(mean)
    if dispersion:
        law = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))
    found = NegativeBinomialLaw(mean, dispersion).response(scores)
    np.testing.assert_array_equal(found, law.ppf(ndtr(scores)))


def test_a_weight_divides_the_variance_down_to_the_poissons():
    law = NegativeBinomialLaw(np.array([4.0, 4.0]), 0.5, weights=np.array([2.0, 9.0]))
    np.testing.assert_allclose(law.mean * (1 + law.extra), [6.0, 4.0])


@pytest.mark.parametrize(("mean", "dispersion", "y"), [(1, 0, 500), (2, 0.1, 900), (3000, 0, 5)])
def test_far_tails_keep_their_digits(mean, dispersion, y):
    law = stats.poisson(mean)
    if dispersion:
        law = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))
    if y > mean:
        expected = -ndtri_exp(logsumexp(law.logpmf(np.arange(y + 1, y + 500))))
    else:
        expected = ndtri_exp(logsumexp(law.logpmf(np.arange(y + 1))))
    jump = NegativeBinomialLaw(np.array([float(mean)]), dispersion).jump(np.array([float(y)]))
    assert abs(expected) > 38
    assert jump.through[0] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("correlation", "error"), [(0.0, 1e-12), (0.02, 0.005), (0.5, 0.025)])
@pytest.mark.parametrize("size", [2, 7, 300])
def test_successes_follow_the_beta_binomial(size, correlation, error):
    y = np.arange(size + 1.0)
    for chance in (0.01, 0.3, 0.9):
        exact = stats.binom(size, chance)
        if correlation:
            total = 1 / correlation - 1
            exact = stats.betabinom(size, chance * total, (1 - chance) * total)
        law = BetaBinomialLaw(np.full(size + 1, size * chance), correlation, trials=size)
        np.testing.assert_allclose(ndtr(law.jump(y).through), exact.cdf(y), atol=error)


def test_amounts_have_the_tweedie_zeros_mean_and_variance():
    scores = stats.norm.ppf((np.arange(50_000) + 0.5) / 50_000)
    y = TweedieLaw(np.array([4.0]), 3.0).response(scores)
    assert np.mean(y == 0) == pytest.approx(np.exp(-2 / 1.5), abs=1e-4)
    assert y.mean() == pytest.approx(4, rel=1e-3)
    assert y.var() == pytest.approx(3 * 4**1.5, rel=1e-2)


@pytest.mark.parametrize("make", LAWS)
@pytest.mark.parametrize("spread", [1, 30])
def test_a_response_is_the_quantile_of_its_own_score(make, spread):
    random = np.random.default_rng(1)
    law = make(random)
    y = law.response(spread * random.normal(size=SIZE))
    scores = law.score(y, random.random(SIZE))
    assert np.isfinite(scores).all()
    np.testing.assert_allclose(law.response(scores), y, rtol=1e-7, atol=1e-9)
    assert (scores <= law.threshold(y * (1 + 1e-6) + 1e-6)).all()
    assert (scores >= law.threshold(y * (1 - 1e-9))).all()


def test_means_beyond_the_whole_floats_have_quantiles():
    mean = 10.0 ** np.arange(8, 87, 6)
    for dispersion in (0.0, 0.3):
        found = NegativeBinomialLaw(mean, dispersion).response(np.array(1.5))
        ratio = stats.gamma(1 / 0.3, scale=0.3).ppf(ndtr(1.5)) if dispersion else 1.0
        np.testing.assert_allclose(found, mean * ratio, rtol=1e-3)


@pytest.mark.parametrize("make", LAWS)
def test_no_probability_moves_further_than_the_distance_between_laws(make):
    random = np.random.default_rng(2)
    law = make(random)
    y = law.response(1.5 * random.normal(size=SIZE))
    for size in (1e-3, 0.3):
        factors = np.exp(size * random.normal(size=SIZE))
        by_fit = replace(law, fit=law.fit * factors)
        by_dispersion = replace(law, dispersion=law.dispersion * factors + 1e-4 * size)
        for other in (by_fit, by_dispersion):
            moved = np.abs(angle(other.jump(y).through) - angle(law.jump(y).through))
            assert (moved <= law.distance(other) + ROUNDING).all()


def test_angles_and_scores_are_inverses():
    scores = np.linspace(-6, 6, 25)
    np.testing.assert_allclose(score_at(angle(scores)), scores, atol=1e-9)
    np.testing.assert_array_equal(score_at(np.array([-2.0, 2.0])), [-np.inf, np.inf])


def test_curves_enclose_the_quantiles_of_large_counts():
    random = np.random.default_rng(3)
    margins = []
    for _ in range(40):
        dispersions = np.exp(random.uniform(-18, 2, 20)) * (random.random(20) < 0.9)
        scores = random.normal(size=20) * random.choice([1, 5])
        least = random.uniform(2, 10)
        most = least + random.uniform(0.5, 9)
        ends = np.exp([least + 0.5, most - 0.5])
        curves = FittedCurves(NegativeBinomialLaw, dispersions, scores, ends)
        means = np.exp(random.uniform(least - 0.2, most + 0.2, (50, 20)))
        limits = curves.limits(means)
        law = NegativeBinomialLaw(means, dispersions)
        exact = law.flat((50, 20)).response(np.tile(scores, 50)).reshape(50, 20)
        np.testing.assert_array_equal(law.response(scores), exact)
        assert (np.ceil(limits.lower) <= exact).all()
        assert (exact <= np.ceil(limits.upper)).all()
        margins += list(curves.margins(means))
    assert np.median(margins) < 0.05


@pytest.mark.parametrize("dispersion", [0.0, 1e-12, 1e-8, 1e-5, SLIGHT_DISPERSION])
def test_the_expansion_encloses_the_quantiles_of_nearly_poisson_counts(dispersion):
    random = np.random.default_rng(4)
    scores = np.linspace(-4.6, 4.6, 47)
    dispersions = dispersion * random.random(47)
    means = np.geomspace(15, 1e16, 150)[:, None] * random.uniform(1, 1.1, (150, 47))
    limits = ExpandedCurves(dispersions, scores).limits(means)
    law = NegativeBinomialLaw(means, dispersions).flat(means.shape)
    exact = law.response(np.tile(scores, 150)).reshape(means.shape)
    assert (np.ceil(limits.lower) <= exact).all()
    assert (exact <= np.ceil(limits.upper)).all()
    assert np.median((limits.upper - limits.lower)[2:10]) < 0.05


@pytest.mark.parametrize("dispersion", [0.0, 1e-9, 0.3, 40.0])
def test_summed_masses_give_the_steps_that_the_tails_do(dispersion):
    random = np.random.default_rng(5)
    law = NegativeBinomialLaw(log_uniform(random, 1e-4, 3e3), dispersion)
    y = random.integers(0, 30, SIZE).astype(float)
    in_small_batches = [law[rows].jump(y[rows]) for rows in np.arange(SIZE).reshape(-1, 100)]
    np.testing.assert_allclose(law.jump(y), np.hstack(in_small_batches), rtol=1e-6, atol=1e-6)


def test_curves_leave_absurd_scores_to_the_exact_search():
    scores = np.array([-1e9, -40.0, 1.0, 1e4, 1e9, 1e40, np.inf])
    means = np.geomspace(1e3, 1e7, 60)[:, None] * np.ones(7)
    law = NegativeBinomialLaw(means, 0.5)
    exact = law.flat(means.shape).response(np.tile(scores, 60)).reshape(means.shape)
    limits = FittedCurves(NegativeBinomialLaw, np.full(7, 0.5), scores, means).limits(means)
    assert (np.ceil(limits.lower) <= exact).all()
    assert (exact <= np.ceil(limits.upper)).all()
