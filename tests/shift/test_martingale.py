"""Sequential p-values and the Simple Jumper, against their definitions."""

import numpy as np

from conformal_stats.shift.monitor import sequential_pvalues, simple_jumper


def test_pvalues_follow_the_definition_with_ties():
    rng = np.random.default_rng(1)
    values = rng.integers(0, 12, 150).astype(float)
    draws = rng.random(110)
    expected = []
    for position, draw in enumerate(draws, 40):
        seen = values[: position + 1]
        expected.append(((seen > seen[-1]).sum() + draw * (seen == seen[-1]).sum()) / len(seen))
    np.testing.assert_allclose(sequential_pvalues(values[:40], values[40:], draws), expected)


def test_the_jumper_follows_the_definition():
    pvalues = np.random.default_rng(2).random(400) ** 1.5
    accounts = np.full(3, 1 / 3)
    expected = []
    for pvalue in pvalues:
        accounts = 0.99 * accounts + 0.01 * accounts.sum() / 3
        accounts *= 1 + np.array([-1, 0, 1]) * (pvalue - 0.5)
        expected.append(accounts.sum())
    np.testing.assert_allclose(simple_jumper(pvalues), expected, rtol=1e-10)


def test_a_capital_too_large_for_a_float_is_infinite():
    capital = simple_jumper(np.zeros(3000))
    assert capital[-1] == np.inf
    assert (capital[1:] >= capital[:-1]).all()
