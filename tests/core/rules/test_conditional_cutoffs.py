"""Cutoffs along a formula, against linear programmes written from their definition."""

import math
from fractions import Fraction

import numpy as np
import pytest
from scipy.optimize import linprog

from conformal_stats.core.rules.conditional import ConditionalCutoffs


def defined_cutoff(x, scores, level, new):
    """Minimise the tilted pinball loss, and then the cutoff among the minimisers."""
    rows, width = x.shape
    loss = np.concatenate([-level * new, np.full(rows, level), np.full(rows, 1 - level)])
    problem = {
        "A_eq": np.hstack([x, np.eye(rows), -np.eye(rows)]),
        "b_eq": scores,
        "bounds": [(None, None)] * width + [(0, None)] * (2 * rows),
    }
    best = linprog(loss, **problem)
    if not best.success:
        return np.inf
    cutoff = np.concatenate([new, np.zeros(2 * rows)])
    return linprog(cutoff, A_ub=[loss], b_ub=[best.fun + 1e-10], **problem).fun


def draw_terms(rng, rows, kind):
    columns = {
        "numbers": rng.normal(size=(rows, 2)),
        "overlapping groups": rng.integers(2, size=(rows, 3)),
        "whole numbers": rng.integers(4, size=(rows, 2)),
        "aliased": rng.integers(3, size=(rows, 2)) @ [[1, 0, 1], [0, 1, 1]],
    }
    return np.column_stack([np.ones(rows), columns[kind]])


KINDS = ["numbers", "overlapping groups", "whole numbers", "aliased"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(("rows", "level"), [(9, 0.5), (19, 0.8), (99, 0.9)])
def test_cutoffs_equal_the_definition(kind, has_ties, rows, level):
    rng = np.random.default_rng(rows)
    x = draw_terms(rng, rows, kind)
    scores = rng.poisson(2, rows).astype(float) if has_ties else rng.normal(size=rows)
    new = draw_terms(rng, 6, kind)
    new[-1, 1:] *= 5
    cutoffs = ConditionalCutoffs(x, scores, level)

    expected = [defined_cutoff(x, scores, level, row) for row in new]
    np.testing.assert_allclose(cutoffs.at(new), expected, atol=1e-6)

    picks = [*cutoffs.vertex.order[:5], 0, 1]
    expected = [
        defined_cutoff(np.delete(x, i, axis=0), np.delete(scores, i), level, x[i]) for i in picks
    ]
    np.testing.assert_allclose(cutoffs.held_out()[picks], expected, atol=1e-6)


@pytest.mark.parametrize("level", [Fraction(1, 2), Fraction(9, 10), Fraction(19, 20)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_one_factor_gives_each_group_its_order_statistic(level, has_ties):
    rng = np.random.default_rng(1)
    groups = rng.permutation(np.repeat(np.arange(7), [2999, 1, 9, 19, 20, 399, 0]))
    scores = rng.exponential(1 + 10.0 * groups)
    if has_ties:
        scores = scores.round()
    terms = np.column_stack([np.ones(7), np.eye(7)[:, 1:]])

    expected = []
    for group in range(7):
        ordered = np.append(np.sort(scores[groups == group]), np.inf)
        expected.append(ordered[math.ceil(level * len(ordered)) - 1])
    cutoffs = ConditionalCutoffs(terms[groups], scores, float(level))
    np.testing.assert_array_equal(cutoffs.at(terms), expected)


def test_far_rows_look_beyond_the_nearest_calibration_rows():
    rng = np.random.default_rng(2)
    x = draw_terms(rng, 400, "numbers")
    scores = np.abs(rng.normal(size=400)) * np.exp(x[:, 1])
    new = np.column_stack([np.ones(4), [3, 12, 40, 400], [0, -9, 5, 0]])
    expected = [defined_cutoff(x, scores, 0.9, row) for row in new]
    assert np.isfinite(expected).tolist() == [True, True, True, False]
    np.testing.assert_allclose(ConditionalCutoffs(x, scores, 0.9).at(new), expected, atol=1e-6)


def test_a_row_that_breaks_a_relation_of_the_calibration_rows_is_unbounded():
    rng = np.random.default_rng(3)
    cutoffs = ConditionalCutoffs(draw_terms(rng, 200, "aliased"), rng.normal(size=200), 0.8)
    found = cutoffs.at(np.array([[1.0, 1, 1, 2], [1, 1, 1, 1]]))
    assert np.isfinite(found).tolist() == [True, False]
