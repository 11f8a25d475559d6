"""The working laws, against scipy's distributions and their own definitions."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, ndtr, ndtri_exp

from conformal_stats.core.laws.base import ANGLE_PRECISION, angle, score_at
from conformal_stats.core.laws.counts import NegativeBinomialLaw, TwoPartLaw
from conformal_stats.core.laws.labels import BernoulliLaw, BetaBinomialLaw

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


def amounts(random):
    means = log_uniform(random, 1e-3, 1e4)
    zero = ndtr(random.normal(size=SIZE))
    return TwoPartLaw(means, 1.0, 0.01, zero, shape=log_uniform(random, 0.3, 100))


LAWS = [counts, single_trials, trials, amounts]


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
    assert jump.at_or_below[0] == pytest.approx(expected, rel=1e-6)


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
        np.testing.assert_allclose(ndtr(law.jump(y).at_or_below), exact.cdf(y), atol=error)


def test_amounts_are_zero_or_gamma_and_keep_their_mean():
    shares = (np.arange(20_000) + 0.5) / 20_000
    y = TwoPartLaw(np.array([4.0]), 2.0, zero=0.3, shape=3.0).response(stats.norm.ppf(shares))
    expected = stats.gamma(1.5, scale=4 / 0.7 / 1.5).ppf(np.maximum(shares - 0.3, 0) / 0.7)
    np.testing.assert_allclose(y, expected, 1e-9)
    assert y.mean() == pytest.approx(4, rel=1e-3)


@pytest.mark.parametrize("mean", [2e5, 3e6, 9e8])
@pytest.mark.parametrize("deviations", [-6.0, 4.6, 9.0])
def test_large_poisson_tails_are_the_sums_of_their_masses(mean, deviations):
    y = np.floor(mean + deviations * np.sqrt(mean))
    side = np.sign(deviations)
    beyond = y + (side > 0) + side * np.arange(10 * np.sqrt(mean))
    expected = -side * ndtri_exp(logsumexp(stats.poisson.logpmf(beyond, mean)))
    found = NegativeBinomialLaw(np.array([mean])).jump(np.array([y])).at_or_below
    assert found == pytest.approx(expected, abs=1e-5)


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
    assert (scores >= law.threshold(y * (1 - 1e-12))).all()


def test_means_beyond_the_whole_floats_have_quantiles():
    mean = 10.0 ** np.arange(8, 87, 6)
    for dispersion in (0.0, 0.3):
        found = NegativeBinomialLaw(mean, dispersion).response(np.array(1.5))
        ratio = stats.gamma(1 / 0.3, scale=0.3).ppf(ndtr(1.5)) if dispersion else 1.0
        np.testing.assert_allclose(found, mean * ratio, rtol=1e-3)


@pytest.mark.parametrize("make", [counts, single_trials, trials])
def test_no_probability_moves_further_than_the_distance_between_laws(make):
    random = np.random.default_rng(2)
    law = make(random)
    y = law.response(1.5 * random.normal(size=SIZE))
    for size in (1e-3, 0.3):
        factors = np.exp(size * random.normal(size=SIZE))
        by_fit = replace(law, fit=law.fit * factors)
        by_dispersion = replace(law, dispersion=law.dispersion * factors + 1e-4 * size)
        for other in (by_fit, by_dispersion):
            moved = np.abs(angle(other.jump(y).at_or_below) - angle(law.jump(y).at_or_below))
            assert (moved <= law.distance(other) + ANGLE_PRECISION).all()


@pytest.mark.parametrize("make", [counts, single_trials, trials])
def test_a_quantile_that_the_corners_agree_on_is_that_of_every_law_between(make):
    random = np.random.default_rng(3)
    law = make(random)
    scores = 4 * random.normal(size=SIZE)
    size = log_uniform(random, 1e-4, 0.3)[:, None]

    def moved(fits, dispersions):
        line = law[:, None]
        dispersion = line.dispersion * (1 + size * dispersions)
        return replace(line, fit=line.fit * (1 + size * fits), dispersion=dispersion)

    agreed = law.agreed_response(moved(np.array([-1, -1, 1, 1]), np.array([-1, 1, -1, 1])), scores)
    between = moved(*random.uniform(-1, 1, (2, 12))).response(scores[:, None])
    is_agreed = ~np.isnan(agreed)
    assert 0.1 < is_agreed.mean() < 1
    assert (between[is_agreed] == agreed[is_agreed, None]).all()


def test_near_laws_of_counts_agree_far_out_in_a_tail():
    law = NegativeBinomialLaw(np.array([60.0]), 0.02)
    near = NegativeBinomialLaw(np.array([[59.95, 60.05]]), np.array([0.01999, 0.02001]))
    assert law.agreed_response(near, np.array([-5.5])) == stats.nbinom.ppf(ndtr(-5.5), 50, 50 / 110)


def test_angles_and_scores_are_inverses():
    scores = np.linspace(-6, 6, 25)
    np.testing.assert_allclose(score_at(angle(scores)), scores, atol=1e-9)
    np.testing.assert_array_equal(score_at(np.array([-2.0, 2.0])), [-np.inf, np.inf])
