"""Leaving out a group of rows gives what a plain refit on the other rows gives."""

from dataclasses import replace

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners import leave_out as module
from conformal_stats.core.learners.glm import fit_linear
from conformal_stats.core.learners.leave_out import fits_without, leave_one_out
from conformal_stats.core.rows import Rows


def problem(name, n, count):
    """Weighted rows with an offset, in `count` groups of very uneven sizes."""
    data = oracle.simulate(name, n, 1)
    rng = np.random.default_rng(2)
    extra = (count * rng.random(n - count) ** 3).astype(int)
    groups = rng.permutation(np.append(np.arange(count), extra))
    rows = Rows(oracle.design(data), np.log(data["t"].to_numpy()), data["w"].to_numpy())
    return rows, data["y"].to_numpy(float), groups


def assert_equals_refits(name, rows, y, groups, checked, tolerance):
    family = FAMILIES[name]
    fit = fit_linear(rows, y, family)
    left_out = leave_one_out(fit, rows, y, family, groups)
    for group in checked:
        inside = groups == group
        rest = rows.take(~inside)
        if name == "negative_binomial":
            dispersion = fit_linear(rest, y[~inside], family).family.dispersion
            assert_allclose(left_out.dispersion[inside], dispersion, 0, tolerance)
            peer = family.held_at(dispersion).to_statsmodels()
        else:
            peer = oracle.FAMILIES[name]
        beta = oracle.coefficients(rest.x, y[~inside], peer, rest.offset, rest.weights)
        expected = rows.plus_offset(rows.x @ beta)
        moved = replace(fit, coordinates=fit.coordinates + left_out.moves[inside][0])
        assert_allclose(moved.eta(rows), expected, 0, tolerance)
        assert_allclose(left_out.eta[inside], expected[inside], 0, tolerance)


@pytest.fixture
def refits(monkeypatch):
    calls = []
    monkeypatch.setattr(module, "fit_linear", lambda *a: calls.append(1) or fit_linear(*a))
    return calls


NAMES = ["gaussian", "poisson", "binomial", "gamma", "negative_binomial"]


@pytest.mark.parametrize(("n", "count"), [(120, 3), (120, 40), (2500, 900)])
@pytest.mark.parametrize("name", NAMES)
def test_groups_of_any_size(name, n, count, refits):
    rows, y, groups = problem(name, n, count)
    tolerance = 1e-11 if name == "gaussian" else 1e-6
    assert_equals_refits(name, rows, y, groups, {0, 1, count // 3, count - 1}, tolerance)
    assert not refits


@pytest.mark.parametrize("name", ["gaussian", "poisson", "negative_binomial"])
def test_a_group_that_takes_its_own_columns_along_needs_no_refit(name, refits):
    rows, y, groups = problem(name, 200, 12)
    own = [groups == 0, (groups == 0) * rows.x[:, 1], groups == 3]
    rows = replace(rows, matrix=np.column_stack([rows.x, *own]))
    assert_equals_refits(name, rows, y, groups, range(5), 1e-7)
    assert not refits


@pytest.mark.parametrize("name", ["gaussian", "poisson", "negative_binomial"])
def test_a_group_that_is_the_baseline_level_drops_the_last_column(name):
    rows, y, groups = problem(name, 200, 12)
    levels = [groups % 2 == 1, (groups % 2 == 0) & (groups > 0)]
    rows = replace(rows, matrix=np.column_stack([rows.x, *levels]))
    assert_equals_refits(name, rows, y, groups, range(3), 1e-7)


@pytest.mark.parametrize("name", NAMES)
def test_groups_of_one_row_are_leave_one_out(name):
    rows, y, _ = problem(name, 90, 9)
    fit = fit_linear(rows, y, FAMILIES[name])
    order = np.random.default_rng(3).permutation(90)
    by_row = leave_one_out(fit, rows, y, FAMILIES[name])
    by_group = leave_one_out(fit, rows, y, FAMILIES[name], 2 * order)
    assert (by_group.groups == order).all()
    assert_allclose(by_group.moves, by_row.moves, 0, 1e-10)
    assert_allclose(by_group.eta, by_row.eta, 0, 1e-10)


@pytest.mark.parametrize("name", NAMES)
def test_the_fits_without_folds_are_models(name):
    rows, y, _ = problem(name, 500, 5)
    folds = np.arange(500) % 5
    family = FAMILIES[name]
    fits = fits_without(fit_linear(rows, y, family), rows, y, family, folds)
    for fold, fit in enumerate(fits):
        refit = fit_linear(rows.take(folds != fold), y[folds != fold], family)
        assert_allclose(fit.mean(rows), refit.mean(rows), 1e-9, 1e-12)
        assert fit.family.dispersion == pytest.approx(refit.family.dispersion)
