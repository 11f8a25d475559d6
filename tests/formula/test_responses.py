"""Responses that are labels, or successes out of trials."""

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs
from conformal_stats.formula import learn_design

DOSES = pd.DataFrame({"x": [1.0, 2, 3], "dead": [0, 4, 9], "alive": [10, 8, 0], "n": [10, 12, 9]})


def learn(values, kind, left="y"):
    frame = pd.DataFrame({"y": values, "x": np.arange(len(values))})
    return learn_design(f"{left} ~ x", frame, {}, response=kind)


@pytest.mark.parametrize(
    ("values", "kind", "labels", "codes"),
    [
        (["b", "C", None, "a"], "labels", ("a", "b", "C"), [1, 2, np.nan, 0]),
        ([7, 3, 5], "labels", (3, 5, 7), [2, 0, 1]),
        ([7.0, np.nan, 5], "ordered", (5, 7), [1, np.nan, 0]),
        (pd.Categorical(["hi", "lo"], ["lo", "mid", "hi"], True), "ordered", ("lo", "hi"), [1, 0]),
    ],
)
def test_labels_become_codes(values, kind, labels, codes):
    design, coded = learn(values, kind)
    assert design.labels == labels
    np.testing.assert_array_equal(design.response(pd.DataFrame({"y": values})), codes)
    np.testing.assert_array_equal(coded.y, np.array(codes)[coded.complete])


def test_an_order_can_be_given_in_the_formula():
    design, _ = learn(["hi", "lo"], "ordered", "factor(y, levels=c('lo', 'hi'), ordered=TRUE)")
    assert design.labels == ("lo", "hi")


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        (["a", "b", "c"], "ordered", "no stated order"),
        ([0.5, 1, 2], "ordered", "fractions"),
        (["a", "a"], "labels", "only the label"),
        (["a", "b", "c"], "numeric", "multinomial.*ordinal"),
        (pd.Categorical([1, 2, 3]), "numeric", "ordinal.*convert the column"),
        (["$1,000", "$2", "$3"], "numeric", "'.1,000'. Convert"),
        (["a", "b"], "numeric", "binomial"),
        (["1", "2", "n/a"], "numeric", "'n/a'. Convert"),
        (["a", "b", "c"], "binary", "multinomial.*trials"),
    ],
)
def test_a_response_of_another_kind_names_the_way_out(values, kind, message):
    with pytest.raises(cs.ConformalError, match=message):
        learn(values, kind)


@pytest.mark.parametrize(
    ("left", "given"),
    [
        ("cbind(dead, n - dead)", DOSES[["n"]]),
        ("cbind(n - alive, alive)", DOSES[["n"]]),
        ("cbind(dead, alive)", DOSES[["dead", "alive"]]),
        ("cbind(yes = dead, no = alive)", pd.DataFrame({"trials": DOSES.n})),
        ("cbind(dead, alive)", DOSES.assign(dead=np.nan, trials=DOSES.n)),
    ],
)
def test_cbind_gives_successes_and_trials(left, given):
    design, coded = learn_design(f"{left} ~ x", DOSES, {}, response="binary")
    assert coded.y.tolist() == design.response(DOSES).tolist() == [0, 4, 9]
    assert design.trials(given).tolist() == [10, 12, 9]


def test_fixed_trials_need_no_column():
    design, _ = learn_design("cbind(dead, 20 - dead) ~ x", DOSES, {}, response="binary")
    assert design.trials(DOSES[["x"]]).tolist() == [20, 20, 20]


@pytest.mark.parametrize(
    ("formula", "kind", "message"),
    [
        ("cbind(dead, alive) ~ x", "numeric", "binomial"),
        ("cbind(dead, alive, n) ~ x", "binary", "successes and the failures"),
        ("cbind(dead, 5 - dead) ~ x", "binary", "whole number.*row 2"),
        ("cbind(dead, n - dead) ~ dead", "binary", "also on the right"),
        ("cbind(dead, alive) ~ alive", "binary", "also on the right"),
        ("Surv(n, dead) ~ x", "numeric", "censored response"),
    ],
)
def test_other_pairs_are_refused(formula, kind, message):
    with pytest.raises(cs.ConformalError, match=message):
        learn_design(formula, DOSES, {}, response=kind)


def test_new_rows_without_trials_are_told_what_to_give():
    design, _ = learn_design("cbind(dead, alive) ~ x", DOSES, {}, response="binary")
    with pytest.raises(cs.ConformalError, match="'dead' and 'alive', or a column called 'trials'"):
        design.trials(DOSES[["x", "dead"]])
