"""The filter against statsmodels' own, and against the mixture written out from its definition."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

import conformal_stats as cs
from conformal_stats.fitting.source import source_of
from conformal_stats.forecasting import filter as kalman
from conformal_stats.forecasting.filter import CANDIDATES, DIFFUSE, candidates_for
from conformal_stats.forecasting.scales import DISAGREEMENT, Student

FITTED = 45
STEPS = 52


def one_step_forecasts(candidate, z, coordinates, y):
    """The mean and variance at each step, which go on from the last where y is missing."""
    disturbance = candidate.disturbance
    prior = np.where(
        coordinates.is_effect, candidate.effects / coordinates.is_effect.sum(), DIFFUSE
    )
    prior = np.where(
        coordinates.is_trend & (not candidate.has_trend), 0, np.minimum(prior, DIFFUSE)
    )
    settled = np.zeros((2, 2))
    transition = np.array(disturbance.transition)
    for _ in range(30):
        settled = transition @ settled @ transition.T + np.diag(disturbance.variances)
    states = 2 + z.shape[1]
    model = KalmanFilter(k_endog=1, k_states=states, tolerance=0)
    model.bind(y.copy())
    model["design"] = np.column_stack([np.ones(len(y)), np.zeros(len(y)), z]).T[None]
    model["obs_cov"] = [[disturbance.noise]]
    model["transition"] = linalg.block_diag(transition, np.eye(z.shape[1]))
    model["selection"] = np.eye(states)
    model["state_cov"] = np.diag([*disturbance.variances, *(candidate.drift * coordinates.drift)])
    model.initialize_known(y[0] * np.eye(states)[2], linalg.block_diag(settled, np.diag(prior)))
    result = model.filter()
    return result.forecasts[0], result.forecasts_error_cov[0, 0]


def log_likelihood_and_variance(errors, variances):
    log_likelihood = squares = freedom = 0.0
    for error, variance in zip(errors, variances, strict=True):
        log_likelihood *= kalman.LIKELIHOOD_DISCOUNT
        if freedom:
            log_likelihood += stats.t.logpdf(
                error, freedom, scale=np.sqrt(variance * squares / freedom)
            )
        squares = kalman.VARIANCE_DISCOUNT * squares + error**2 / variance
        freedom = kalman.VARIANCE_DISCOUNT * freedom + 1
    return log_likelihood, squares / freedom


def test_forecasts_are_the_mixture_of_textbook_filters(monkeypatch):
    monkeypatch.setattr(kalman, "_LARGEST_INNOVATION", 1e6)
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"t": np.arange(STEPS), "x": rng.normal(size=STEPS)})
    data["y"] = 9 + 0.2 * data["t"] + data["x"] + 0.4 * rng.normal(size=STEPS).cumsum()
    data["y"] += 0.3 * rng.normal(size=STEPS)
    y = data["y"].where((data["t"] < FITTED) & ~data["t"].isin([20, 31, 32])).to_numpy()
    source = source_of(cs.conformal("y ~ t + x", data.assign(y=y), time="t"))
    calibration = source.fitted.calibration
    coordinates = calibration.forecaster.coordinates
    z = coordinates.of(data[["t", "x"]].to_numpy()[None])[0]

    # The first three rows only find the three coefficients.
    counted = np.flatnonzero(~np.isnan(y))[3:]
    ages = np.arange(len(counted))[::-1]
    logs, means, variances = [], [], []
    for is_root in (False, True):
        values = 2 * np.sqrt(y) if is_root else y
        jacobian = -np.log(y[counted[1:]]) / 2 @ kalman.LIKELIHOOD_DISCOUNT ** ages[1:]
        for candidate in CANDIDATES:
            mean, variance = one_step_forecasts(candidate, z, coordinates[0], values)
            log_likelihood, scale = log_likelihood_and_variance(
                (values - mean)[counted], variance[counted]
            )
            logs.append(
                kalman.TEMPERING * (log_likelihood + is_root * jacobian) + np.log(candidate.prior)
            )
            mean, variance = mean[FITTED:], scale * variance[FITTED:]
            means.append(mean**2 / 4 if is_root else mean)
            variances.append(variance * (mean**2 / 4 + variance / 8) if is_root else variance)
    weights = np.exp(logs - np.max(logs))
    weights /= weights.sum()
    centre = weights @ means
    variance = (weights @ np.sqrt(variances + DISAGREEMENT * (means - centre) ** 2)) ** 2

    found = calibration.forecasts_of(source.read(data[FITTED:]).rows)
    np.testing.assert_allclose(found.centre, centre, rtol=1e-5)
    np.testing.assert_allclose(found.spread**2, variance, rtol=1e-3)
    np.testing.assert_allclose(found.skewed, weights[len(CANDIDATES) :].sum(), atol=1e-4)


def test_many_steps_at_once_are_so_many_single_steps():
    candidates = candidates_for(1)
    stepped = candidates.one_step
    for _ in range(199):
        stepped = stepped.followed_by(candidates.one_step)
    at_once = candidates.evolution(np.array([200]))
    np.testing.assert_allclose(at_once.transition, stepped.transition, atol=1e-12)
    np.testing.assert_allclose(at_once.variance, stepped.variance, atol=1e-12)


@pytest.mark.parametrize("freedom", [4.0, 20.0])
def test_the_law_is_students_and_a_skewed_one_has_an_inverse(freedom):
    scores = np.linspace(-3, 3, 13)
    plain = Student(*np.array([[5.0], [2.0], [freedom], [0.0]]))
    exact = stats.t.ppf(stats.norm.cdf(scores), freedom, loc=5, scale=2)
    np.testing.assert_allclose(plain.response(scores) - 5, exact - 5, rtol=0.03, atol=1e-9)

    scores = np.linspace(-9, 9, 181)
    skewed = Student(*np.array([[1.0], [2.0], [freedom], [0.9]]))
    assert (np.diff(skewed.response(scores)) > 0).all()
    np.testing.assert_allclose(skewed.threshold(skewed.response(scores)), scores, atol=1e-9)
