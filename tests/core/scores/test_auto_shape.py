"""The learned centre and spreads, on errors whose shape is known."""

import numpy as np
import pytest

from conformal_stats.core.scores.auto import MOST_COLUMNS, fit_shape


def design(rng, rows, columns=3):
    x = np.column_stack([np.ones(rows), rng.uniform(-1, 1, (rows, columns))])
    return x, x[:, 1] + x[:, 2]


def test_it_finds_a_curved_centre_and_a_spread_along_another_column():
    rng = np.random.default_rng(1)
    x, mean = design(rng, 4000)
    centre = mean**2 - x[:, 3] ** 2
    spread = np.exp(x[:, 3]) / 2
    shape = fit_shape(x, mean, centre + spread * rng.laplace(size=4000)).at(x, mean)
    assert np.mean(np.abs(shape.centre - centre)) < 0.05
    assert np.mean(np.abs(np.log(shape.lower / spread))) < 0.1
    assert np.mean(np.abs(np.log(shape.upper / spread))) < 0.1


def test_each_side_has_its_own_spread():
    rng = np.random.default_rng(2)
    x, mean = design(rng, 4000)
    is_right_skewed = x[:, 3] > 0
    errors = np.where(is_right_skewed, 1, -1) * (rng.exponential(size=4000) - 1)
    shape = fit_shape(x, mean, errors).at(x, mean)
    ratios = shape.upper / shape.lower
    assert np.median(ratios[x[:, 3] > 0.5]) > 1.3
    assert np.median(ratios[x[:, 3] < -0.5]) < 1 / 1.3


def test_even_errors_keep_a_nearly_even_shape():
    rng = np.random.default_rng(3)
    x, mean = design(rng, 100, columns=10)
    shape = fit_shape(x, mean, rng.normal(size=100)).at(x, mean)
    assert shape.centre.std() < 0.15
    assert np.log(shape.upper).std() < 0.1


def test_units_and_the_order_of_rows_do_not_matter():
    rng = np.random.default_rng(4)
    x, mean = design(rng, 300)
    errors = rng.gamma(2, np.exp(mean))
    shape = fit_shape(x, mean, errors).at(x, mean)

    order = rng.permutation(300)
    other_x = x * [1, 1e6, 1e-6, 3] + [0, 1e7, 0, 2020]
    other_mean = 1e-5 * mean + 1e-3
    other = fit_shape(other_x[order], other_mean[order], 1e-5 * errors[order])
    for name, values in vars(other.at(other_x, other_mean)).items():
        np.testing.assert_allclose(values, 1e-5 * getattr(shape, name), rtol=1e-6)


def test_a_wide_design_keeps_the_columns_that_matter():
    rng = np.random.default_rng(5)
    x, mean = design(rng, 1000, columns=3 * MOST_COLUMNS)
    model = fit_shape(x, mean, np.exp(x[:, -1]) * rng.normal(size=1000))
    assert len(model.features.columns) == MOST_COLUMNS
    assert np.corrcoef(np.log(model.at(x, mean).upper), x[:, -1])[0, 1] > 0.8


@pytest.mark.parametrize("errors", [[0.0] * 6, [0, 0, 0, 0, 0, 1e9], [5.0] * 6, [1.0]])
@pytest.mark.parametrize("columns", [0, 1, 4])
def test_degenerate_errors_and_far_rows_get_finite_positive_spreads(errors, columns):
    x, mean = design(np.random.default_rng(6), len(errors))
    x = x[:, :columns]
    shape = fit_shape(x, mean, np.array(errors)).at(1e12 * x, -1e12 * mean)
    assert np.isfinite([shape.centre, shape.lower, shape.upper]).all()
    assert (shape.lower > 0).all()
    assert (shape.upper > 0).all()
