"""A design knows its terms, their penalties, and which rows it cannot code."""

import numpy as np
import pandas as pd
import patsy
import pytest

import conformal_stats as cs
from conformal_stats.formula import learn_design, update_formula


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 3)), columns=["y", "x", "z"])
    return frame.assign(g=np.resize(["a", "b", "c"], 60), h=np.resize([10, 20, 30, 40], 60))


def learn(formula, frame):
    return learn_design(formula, frame, {}, penalties=True)


def test_terms_have_the_names_and_widths_that_patsy_gives(data):
    right = "x * g + g:C(h) + cr(z, df=3)"
    design, _ = learn(f"y ~ {right}", data)
    expected = patsy.dmatrix(right, data).design_info
    assert {term.name for term in design.terms} == set(expected.term_names)
    for term in design.terms:
        assert design.names[term.columns] == expected.column_names[expected.slice(term.name)]


def test_the_text_of_each_term_drops_it(data):
    frame = data.rename(columns={"z": "blood pressure", "h": "ward no"})
    formula = "y ~ s(x, k=4) + (1 | `ward no`) + `blood pressure` * g"
    design, _ = learn(formula, frame)
    for term in design.terms:
        smaller, _ = learn(update_formula(design.expanded, f". ~ . - {term.text}"), frame)
        others = [other.name for other in design.terms if other is not term]
        assert [kept.name for kept in smaller.terms] == others


def test_a_smooth_has_the_basis_and_penalty_of_mgcv():
    # R: smoothCon(s(x, k = 4, bs = "cr"), data.frame(x), absorb.cons = TRUE), and PredictMat.
    design, coded = learn(
        "x ~ 0 + s(u, k=4)", pd.DataFrame({"u": [1, 2, 2, 3.5, 5, 8, 9, 12]}).assign(x=1.0)
    )
    basis = [
        [-3.483422311, -0.777616655, -0.600258351],
        [0.764035883, -0.119520405, -0.123910049],
        [0.328915825, -1.166989663, 1.94416422],
    ]
    penalty = [
        [1.321327267, -0.525604609, 0.268438877],
        [-0.525604609, 0.412986086, -0.22157024],
        [0.268438877, -0.22157024, 0.119155668],
    ]
    np.testing.assert_allclose(design.code(pd.DataFrame({"u": [-3, 4, 15]})).x, basis, atol=1e-8)
    ((directions, roughness, _),) = design.terms[0].penalties
    ours = directions * roughness @ directions.T
    np.testing.assert_allclose(ours / ours[0, 0] * penalty[0][0], penalty, atol=1e-8)
    np.testing.assert_allclose(coded.x.sum(axis=0), 0, atol=1e-12)


def test_few_distinct_values_lower_the_knots_of_a_smooth(data):
    assert len(learn("y ~ 0 + s(x)", data)[0].names) == 9
    assert len(learn("y ~ 0 + s(h)", data)[0].names) == 3


def test_a_random_term_has_codes_and_slopes_but_no_columns(data):
    design, coded = learn("y ~ (x|h) + 0 + g", data)
    assert (design.terms[-1].name, design.terms[-1].groups) == ("(x | h)", ("h",))
    assert design.names == ["g[a]", "g[b]", "g[c]"]
    np.testing.assert_array_equal(coded.roles["levels"][:, 0], pd.Categorical(data.h).codes)
    new = design.code(pd.DataFrame({"g": "a", "x": 7, "h": [30.0, np.nan, 99.0]}))
    assert new.complete.tolist() == [True, False, True]
    assert new.roles["levels"].tolist() == [[2], [-1]]
    assert new.roles["slopes"].tolist() == [[1, 7], [1, 7]]


@pytest.mark.parametrize(
    ("written", "expanded"),
    [
        ("(1 + x | factor(h)) + (x | h)", "(x | h)"),
        ("(x + z || g)", "(1 | g) + (0 + x | g) + (0 + z | g)"),
        ("(x - 1 || g)", "(0 + x | g)"),
        ("(x | g/h)", "(x | g) + (x | g:h)"),
        ("(1 | g/h) - (1 | g)", "(1 | g:h)"),
    ],
)
def test_random_terms_are_written_out_as_lme4_does(data, written, expanded):
    assert learn(f"y ~ {written}", data)[0].expanded == f"y ~ {expanded}"


def test_the_dot_leaves_out_the_groups_of_a_random_intercept(data):
    assert learn("y ~ . + (1 | g)", data)[0].expanded == "y ~ x + z + h + (1 | g)"


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("x * (1 | g)", "crosses a random term"),
        ("(1 | log(h))", "columns of groups"),
        ("(1 | 1)", "columns of groups"),
        ("(1 | )", "both sides"),
        ("(0 | g)", "1 or predictors"),
        ("((1 | h) | g)", "1 or predictors"),
        ("(offset(x) | g)", "1 or predictors"),
        ("(s(x) | g)", "smooth as a slope"),
        ("(poly(x, 21, raw=TRUE) | g)", "limit is 20"),
        ("te(x, z, k=c(3, 4, 5))", "takes variables"),
        ("te(x, z, k=32)", "limit is 1,000"),
        ("s(x):g", "term of its own"),
        ("I(2 * s(x))", "outermost"),
        ("s(x, z)", "one variable"),
        ("s(x > 0)", "three distinct"),
    ],
)
def test_penalised_terms_that_cannot_be_fitted_are_refused(data, right, message):
    with pytest.raises(cs.ConformalError, match=message):
        learn(f"y ~ {right}", data)


@pytest.mark.parametrize("term", ["s(x)", "(1 | g)"])
def test_a_formula_that_takes_no_penalty_refuses_one(data, term):
    with pytest.raises(cs.ConformalError, match="`scale` cannot hold the penalised term"):
        learn_design(f"~ {term}", data, {}, response=None, argument="scale")


def test_unseen_levels_are_all_named_or_make_rows_incomplete(data):
    design, _ = learn("y ~ g + factor(h)", data)
    new = pd.DataFrame({"g": ["a", "d", "b", None], "h": [10, 20, 50, 10]})
    with pytest.raises(cs.ConformalError, match=r"'g' has 'd'.*'factor\(h\)' has 50.*unseen=.nan."):
        design.code(new)
    coded = design.code(new, unseen="nan")
    assert coded.complete.tolist() == [True, False, False, False]
    np.testing.assert_array_equal(coded.x, design.code(new[:1]).x)
    assert design.code(new[1:], unseen="nan").x.shape == (0, 6)


@pytest.mark.parametrize("term", ["factor(g, levels=c('c', 'b', 'a'))", "factor(g, labels=1:3)"])
def test_a_level_that_is_unseen_inside_a_term_is_treated_alike(data, term):
    design, _ = learn(f"y ~ {term} + factor(h)", data)
    new = pd.DataFrame({"g": [None, "d", "b", "a"], "h": [10, 20, 30, 50]})
    with pytest.raises(cs.ConformalError, match=r"has 'd'.*has 50.*unseen=.nan."):
        design.code(new)
    assert design.code(new, unseen="nan").complete.tolist() == [False, False, True, False]


def test_factors_lose_the_levels_that_patsy_takes_from_them():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.choice(["u", "v", "w"], (30, 4)), columns=list("abcd"))
    frame["x"] = rng.normal(size=30)
    for _ in range(40):
        terms = [rng.choice(frame.columns, rng.integers(1, 5), replace=False) for _ in range(3)]
        right = " + ".join([str(rng.integers(2)), *map(":".join, sorted(terms, key=len))])
        design, coded = learn_design(f"~ {right}", frame, {}, response=None)
        expected = patsy.dmatrix(right, frame, return_type="dataframe")
        assert sorted(design.names) == sorted(expected.columns), right
        np.testing.assert_allclose(coded.x, expected[design.names])


def test_one_formula_names_each_table_s_levels_in_their_own_way():
    for labels in [0, 1], [False, True]:
        design, _ = learn("y ~ factor(g)", pd.DataFrame({"y": [1.0, 2], "g": labels}))
        assert design.names[1] == f"factor(g)[T.{labels[1]}]"


def test_a_smooth_takes_mgcvs_default_k(data):
    given, usual = (learn(f"y ~ s(x{k})", data)[1].x for k in (", k=-1", ""))
    np.testing.assert_array_equal(given, usual)
