"""`cut` and `interaction` have R's levels."""

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs
from conformal_stats.formula import learn_design

FRAME = pd.DataFrame({"x": [1, 2.5, 4, 7, 10], "g": list("baaba"), "k": [2, 10, 2, 2, 10]})


def levels_of(term, frame=FRAME):
    design, coded = learn_design(f"~ 0 + {term}", frame, {}, response=None)
    labels = [name[len(term) + 1 : -1] for name in design.names]
    return labels, coded.x.argmax(axis=1).tolist()


# R: f <- droplevels(term); levels(f); as.integer(f) - 1
@pytest.mark.parametrize(
    ("term", "labels", "codes"),
    [
        ("cut(x, 3)", ["(0.991,4]", "(4,7]", "(7,10]"], [0, 0, 0, 1, 2]),
        ("cut(x, 3, right=FALSE)", ["[0.991,4)", "[4,7)", "[7,10)"], [0, 0, 1, 2, 2]),
        ("cut(x, c(10, 1, 4), include.lowest=TRUE)", ["[1,4]", "(4,10]"], [0, 0, 0, 1, 1]),
        ("cut(x + 1000, c(1000, 1003, 1010))", ["(1000,1003]", "(1003,1010]"], [0, 0, 1, 1, 1]),
        ("interaction(g, k)", ["a.2", "b.2", "a.10"], [1, 2, 0, 1, 2]),
        ("interaction(x > 8, g, sep='_')", ["FALSE_a", "TRUE_a", "FALSE_b"], [2, 0, 0, 2, 1]),
    ],
)
def test_levels_are_those_of_r(term, labels, codes):
    assert levels_of(term) == (labels, codes)


@pytest.mark.parametrize(
    "term", ["cut(x, 3)", "cut(x, quantile(x, 0:2 / 2), include.lowest=TRUE)", "interaction(g, k)"]
)
def test_a_row_has_its_fitted_level_when_it_comes_alone(term):
    design, coded = learn_design(f"~ {term}", FRAME, {}, response=None)
    for row in range(len(FRAME)):
        np.testing.assert_array_equal(design.code(FRAME[row : row + 1]).x[0], coded.x[row])


def test_a_value_outside_the_breaks_is_missing_with_a_warning():
    with pytest.warns(cs.ConformalWarning, match=r"count as missing\. .*include.lowest"):
        _, coded = learn_design("~ cut(x, c(1, 4, 10))", FRAME, {}, response=None)
    assert coded.complete.tolist() == [False, True, True, True, True]


def test_a_response_may_be_cut_only_at_fixed_breaks():
    formula = "cut(x, c(0, 3, 10), ordered_result=TRUE) ~ k"
    assert learn_design(formula, FRAME, {}, response="ordered")[0].labels == ("(0,3]", "(3,10]")
    for breaks in "2", "c(0, median(x), 10)":
        with pytest.raises(cs.ConformalError, match="learned from all rows"):
            learn_design(f"cut(x, {breaks}) ~ k", FRAME, {}, response="labels")


def test_combinations_that_would_share_a_label_are_refused():
    frame = pd.DataFrame({"a": ["1.5", "1"], "b": ["2", "5.2"]})
    with pytest.raises(cs.ConformalError, match="same label"):
        levels_of("interaction(a, b)", frame)


def test_python_keeps_its_own_colons():
    assert levels_of("g.str[0:1].map(lambda text: {'a': 'x'}.get(text, 'y'))")[0] == ["x", "y"]
