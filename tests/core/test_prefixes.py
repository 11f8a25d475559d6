"""Questions about prefixes, against sorting each prefix."""

import numpy as np
import pytest

from conformal_stats.core.sequential.prefixes import count_below, kth_smallest


@pytest.mark.parametrize("size", [1, 2, 7, 8, 64, 201])
def test_counts_and_order_statistics_with_ties(size):
    rng = np.random.default_rng(size)
    values = rng.integers(0, 30, size).astype(float)
    lengths = rng.integers(1, size + 1, 300)
    limits = rng.integers(-1, 32, 300)
    k = rng.integers(1, lengths + 1)
    counts = [(values[:n] < limit).sum() for n, limit in zip(lengths, limits, strict=True)]
    smallest = [np.sort(values[:n])[rank - 1] for n, rank in zip(lengths, k, strict=True)]
    np.testing.assert_array_equal(count_below(values, lengths, limits), counts)
    np.testing.assert_array_equal(kth_smallest(values, lengths, k), smallest)
