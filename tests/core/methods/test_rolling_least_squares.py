"""Least squares at every origin, against a refit at each."""

import numpy as np
import pytest

from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.glm.fit import fit_linear
from conformal_stats.core.rows import Rows
from conformal_stats.core.sequential.least_squares import least_squares_path

SIZE = 500
TIME = np.arange(SIZE, dtype=float)
ONES = np.ones(SIZE)
NOISE = np.random.default_rng(0).normal(size=(3, SIZE))
DESIGNS = {
    "noise": [ONES, *NOISE],
    "no intercept": [*NOISE],
    "intercept alone": [ONES],
    "a cubic far from 0": [ONES, 2e4 + TIME, (TIME - 250) ** 2, (TIME - 250) ** 3],
    "levels that come late": [ONES, TIME, TIME >= 90, TIME == 333, TIME >= 499],
    "a baseline that comes late": [ONES, TIME < 40, (TIME >= 40) & (TIME < 200), NOISE[0]],
    "always aliased": [ONES, NOISE[0], 3 * NOISE[0] + 1, NOISE[1]],
    "a hinge": [ONES, TIME, np.maximum(TIME - 150, 0) ** 3],
    "one far row": [ONES, NOISE[0] + 1e7 * (TIME == 100), NOISE[1]],
}


@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.parametrize("weighted", [False, True])
def test_each_fit_equals_a_refit(name, weighted):
    rng = np.random.default_rng(1)
    x = np.column_stack(DESIGNS[name]).astype(float)
    y = 100 + np.cumsum(rng.normal(size=SIZE))
    rows = Rows(x, weights=rng.uniform(0.2, 5, SIZE) if weighted else None)
    sizes = np.unique(np.append(rng.integers(12, SIZE, 80), [90, 91, 101, 334, SIZE]))
    path = least_squares_path(x, y, rows.weights, sizes)
    for number, size in enumerate(sizes):
        refit = fit_linear(rows.take(slice(size)), y[:size], FAMILIES["gaussian"])
        asked = np.arange(size - 1, min(size + 5, SIZE))
        found = path.predict(np.full(len(asked), number), x, asked)
        np.testing.assert_allclose(found, refit.mean(rows.take(asked)), rtol=1e-8)


def test_a_later_response_changes_no_digit():
    x = np.column_stack([ONES, TIME, NOISE[0]])
    y = NOISE[1].copy()
    sizes = np.arange(6, SIZE + 1)
    before = least_squares_path(x, y, None, sizes).coefficients
    y[300] = 1e12
    after = least_squares_path(x, y, None, sizes).coefficients
    np.testing.assert_array_equal(before[sizes <= 300], after[sizes <= 300])
    assert (before[sizes > 300] != after[sizes > 300]).all()
