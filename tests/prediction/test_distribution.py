"""Predictive distributions, row by row."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import ends, simulate

import conformal_stats as cs

FIT = cs.conformal("y ~ x0", simulate("gaussian", 100, 1))
NEW = simulate("gaussian", 6, 2).set_axis(list("abcdef"))
NEW.loc["c", "x0"] = np.nan
DIST = FIT.distribution(NEW)


def test_the_nine_rows_of_the_by_hand_vignette():
    calibration = {"x": range(1, 10), "y": [4, 4, 5, 9, 15, 10, 17, 19, 25]}
    line = {"x": [0, 10], "y": [1, 21]}
    fit = cs.conformal("y ~ x", line, method="split", calibration=pd.DataFrame(calibration))
    assert_allclose(fit.scores, [1, -1, -2, 0, 4, -3, 2, 2, 6], atol=1e-12)
    dist = fit.distribution({"x": [5]})
    expected = [
        # y, Q⁻, Q, Q⁺, PV
        [7, 0.1, 0, 0, 0.2],
        [9, 0.3, 1.5 / 9, 0.1, 0.6],
        [12, 0.6, 4.5 / 9, 0.4, 1],
        [13, 0.8, 6 / 9, 0.5, 1],
        [16, 0.9, 8 / 9, 0.8, 0.4],
    ]
    assert_allclose(dist.curve([7, 9, 12, 13, 16]).drop(columns="row"), expected)
    assert_allclose(ends(dist.interval(0.8)), [[8, 17]])
    assert_allclose(ends(dist.interval(0.6)), [[9, 15]])
    assert_allclose(ends(dist.interval(0.8, "symmetric")), [[7, 15]])


def test_the_three_tests():
    y = NEW["y"]
    assert_array_equal(DIST.pvalue(y), DIST.pv(y))
    assert_array_equal(DIST.pvalue(y, "greater"), DIST.q_minus(y))
    assert_allclose(DIST.pvalue(y, "less"), 1 - DIST.q_plus(y))


def test_answers_keep_the_index_and_its_gaps():
    y = NEW["y"].mask(NEW.index == "e")
    for name in ("q_minus", "q", "q_plus", "pv", "cdf", "crps"):
        answer = getattr(DIST, name)(y[::-1])
        assert answer.index.equals(NEW.index)
        assert list(answer.index[answer.isna()]) == ["c", "e"]
        assert_array_equal(answer, getattr(DIST, name)(y.tolist()))


def test_infinite_responses():
    assert_allclose(DIST[:2].cdf([-np.inf, np.inf]), [0, 1])
    assert_allclose(DIST[:2].pv([-np.inf, np.inf]), 2 / 101)
    assert np.isinf(DIST[:2].crps([-np.inf, np.inf])).all()


def test_rows_by_position():
    assert (len(DIST), len(DIST[1]), len(DIST[2:5]), len(list(DIST))) == (6, 1, 3, 6)
    assert_allclose(DIST[-1].median(), DIST.median()[["f"]])
    assert_allclose(DIST[::-2].median(), DIST.median()[::-2])
    assert_allclose(DIST[NEW["x1"] > 0].median(), DIST.median()[NEW["x1"] > 0])
    with pytest.raises(IndexError):
        DIST[6]


def test_a_probability_for_each_row():
    p = [0.1, 0.9, 0.5, 0.1, 0, 1]
    assert_allclose(DIST.quantile(pd.Series(p)), [DIST.quantile(p[i]).iloc[i] for i in range(6)])
    assert_allclose(DIST.cdf(DIST.quantile(0.07)).dropna(), 0.07)


def test_default_curves_span_their_rows():
    curve = DIST.curve().dropna()
    assert list(curve) == ["row", "y", "q_minus", "q", "q_plus", "pv"]
    assert (curve.groupby("row")["q"].agg(["min", "max"]) == [0, 1]).all(axis=None)
    counts = cs.conformal("y ~ x0", simulate("poisson", 100, 3), "poisson").distribution(NEW[:1])
    assert_array_equal(counts.curve()["y"], range(len(counts.curve())))


def test_labels_stand_for_a_binary_response():
    data = simulate("binomial", 100, 4)
    words = data["y"].map({0: "no", 1: "yes"})
    dist = cs.conformal("y ~ x0", data.assign(y=words), "binomial").distribution(data)
    assert_array_equal(dist.pv(words), dist.pv(data["y"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DIST.pv([1, 2]), "each of the 6 rows"),
        (lambda: DIST.pv("high"), "must hold numbers"),
        (lambda: DIST.quantile(50), "from 0 to 1"),
        (lambda: DIST.pvalue(1, "two.sided"), "'two-sided', 'greater' or 'less'"),
        (lambda: DIST.curve(np.broadcast_to(0.0, 10**8)), "100,000,000 cells"),
        (lambda: FIT.distribution({"x0": np.zeros(10**6)}).curve(), r"dist\[:100\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(cs.ConformalError, match=message):
        call()


def test_no_rows_can_be_picked_and_still_have_every_label():
    assert len(DIST[[]]) == 0
    data = pd.DataFrame({"y": list("abc") * 10})
    dist = cs.conformal("y ~ 1", data, "multinomial", seed=1).distribution(data)
    assert list(dist[[]].pmf().columns) == ["a", "b", "c"]
