"""The adapted share, against the recursion of Gibbs and Candès."""

import numpy as np
import pytest

from conformal_stats.forecasting.rules import adapted_shares


@pytest.mark.parametrize(("horizon", "per_time"), [(1, 1), (3, 1), (2, 4)])
def test_a_share_moves_by_the_misses_that_have_come_in(horizon, per_time):
    places = np.random.default_rng(horizon).uniform(size=(200, per_time)) ** 2
    due = np.repeat(np.arange(200.0), per_time)
    shares = [0.1]
    for time, outcomes in enumerate(places):
        when_made = shares[max(time - horizon + 1, 0)]
        shares.append(shares[-1] + 0.02 * (0.1 - np.mean(outcomes <= when_made)))
    found = adapted_shares(places.ravel(), due - horizon, due, 0.1, 0.02)
    np.testing.assert_allclose(found, np.maximum(shares, 0), atol=1e-11)
