"""Silencing statsmodels leaves the warnings of the process as they were."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from oracle import simulate

import conformal_stats as cs
from conformal_stats.core.learners.glm import quietly


def test_only_the_calling_thread_is_silenced():
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(1) as pool:
        with quietly():
            warnings.warn("unheard", stacklevel=1)
            elsewhere = pool.submit(warnings.warn, "heard").exception()
        assert str(elsewhere) == "heard"
        with pytest.raises(UserWarning, match="afterwards"):
            warnings.warn("afterwards", stacklevel=1)


def test_fits_in_four_threads_leave_the_filters_as_they_were():
    data = simulate("poisson", 200, 1)

    def fit(_):
        return cs.conformal("y ~ x0", data, "poisson", method="split", seed=1)

    # The first fit imports statsmodels, which adds filters of its own.
    fit(0)
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fit, range(80)))
    assert warnings.filters == before
