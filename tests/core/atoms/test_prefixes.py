"""Masses and quantiles of prefixes, against sorting each prefix."""

import numpy as np
import pytest

from conformal_stats.core.atoms.pool import count_below, first_past, mass_through


@pytest.mark.parametrize("size", [1, 2, 63, 64, 300])
def test_answers_equal_those_of_a_sort(size):
    rng = np.random.default_rng(size)
    values = rng.integers(0, 40, size).astype(float)
    masses = rng.uniform(0.1, 1, size)
    lengths = rng.integers(1, size + 1, 200)
    limits = rng.integers(-1, 42, 200).astype(float)
    passed = rng.uniform(0, 1.1, 200) * masses.cumsum()[lengths - 1]
    counts = count_below(values, lengths, limits)
    through = mass_through(values, masses, lengths, limits)
    quantiles = first_past(values, masses, lengths, passed)
    for i, length in enumerate(lengths):
        order = np.argsort(values[:length])
        assert counts[i] == (values[:length] < limits[i]).sum()
        assert through[i] == pytest.approx(masses[:length] @ (values[:length] <= limits[i]))
        place = masses[order].cumsum()[:-1].searchsorted(passed[i], "right")
        assert quantiles[i] == values[order[place]]
