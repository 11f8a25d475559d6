"""Formulas as people type them give R's model, or an error that names the cause."""

import math
import re

import numpy as np
import pandas as pd
import patsy
import pytest

import conformal_stats as cs
from conformal_stats.formula import learn_design, quote, update_formula


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": rng.uniform(1, 5, 60),
            "z": rng.normal(size=60),
            "k": rng.integers(1, 9, 60),
            "g": rng.choice(["a", "b", "c"], 60),
        }
    )
    return frame.assign(y=np.exp(1 + 0.3 * frame.x + rng.normal(0, 0.2, 60)))


def terms(formula, data, **arguments):
    return cs.conformal(formula, data, **arguments).params.index.tolist()


def assert_same(fit, other, new, other_new=None):
    expected = other.predict(new if other_new is None else other_new)
    pd.testing.assert_frame_equal(fit.predict(new), expected, rtol=1e-8)


@pytest.mark.parametrize(
    "right",
    [
        "C(g, Treatment('b')) + Q('x') + I(x * z)",
        "C(g, Sum) + np.log(x) + center(z)",
        "C(g, Helmert):z + standardize(x)",
        "C(k, Poly) + C(g, Diff, levels=['c', 'a', 'b'])",
        "cr(x, df=4, constraints='center') + cc(z, df=3, constraints='center')",
        "te(cr(x, df=3), cr(z, df=3), constraints='center')",
        "0 + bs(x, df=5, include_intercept=True, lower_bound=0, upper_bound=6)",
        "0 + g:C(k > 4) + x:g",
        "C(g, [[1, 0], [2, 1], [4, 0]]) + I((x > 2) & ~(z > 0))",
    ],
)
def test_patsy_syntax_gives_patsy_coefficients(data, right):
    y, x = patsy.dmatrices(f"y ~ {right}", data, return_type="dataframe")
    expected = pd.Series(np.linalg.lstsq(x, y["y"], rcond=None)[0], x.columns)
    params = cs.conformal(f"y ~ {right}", data).params
    assert sorted(params.index) == sorted(expected.index)
    np.testing.assert_allclose(params[expected.index], expected, atol=1e-8)


def test_numpy_needs_no_import(data):
    scope = {"cs": cs, "data": data}
    exec("fit = cs.conformal('y ~ np.log(x)', data)", scope)
    assert_same(
        scope["fit"],
        cs.conformal("y ~ w", data.assign(w=np.log(data.x))),
        data.assign(w=np.log(data.x)),
    )


def test_callers_functions_and_constants_work_and_are_frozen(data):
    def hinge(values, at):
        return (values - at).clip(lower=0)

    c, bends = 2.0, [3.0]
    fit = cs.conformal("y ~ hinge(x, bends[0]) + I(z^c) + I(k %in% c(c, 3))", data)
    data = data.assign(u=hinge(data.x, 3), v=data.z**c, w=data.k.isin([2, 3]))
    bends[0] = 1.0
    assert_same(fit, cs.conformal("y ~ u + v + w", data), data)


def test_only_the_callers_own_function_hides_a_built_in(data):
    scope = {"log": math.log, "C": 1.0, "scale": lambda values: values * 10, "unused": 1}
    design, coded = learn_design("y ~ log(x) + scale(z) + C(g)", data, scope)
    np.testing.assert_allclose(coded.x[:, 1:3], np.c_[np.log(data.x), data.z * 10])
    assert design.constants.keys() & scope.keys() == {"scale"}


@pytest.mark.parametrize(
    "term", ["scale(x)", "center(x)", "poly(x, 3)", "ns(x, 3)", "bs(x, 4)", "I(poly(x) * z)"]
)
def test_transforms_remember_the_fitted_rows(data, term):
    design, coded = learn_design(f"y ~ {term}", data, {})
    np.testing.assert_allclose(design.code(data[5:7]).x, coded.x[5:7], atol=1e-12)


def test_factor_labels_go_with_the_fitted_levels(data):
    fit = cs.conformal("y ~ factor(g, labels=c('one', 'two', 'three'))", data)
    assert fit.params.index[2].endswith("[T.three]")
    assert_same(fit, cs.conformal("y ~ g", data), {"g": "c"})


def test_ifelse_may_set_aside_undefined_rows(data):
    fit = cs.conformal("y ~ ifelse(z > 0, log(z) > 0, FALSE)", data)
    assert_same(fit, cs.conformal("y ~ I(z > 1)", data), data)


def test_poly_is_orthonormal(data):
    x = learn_design("y ~ poly(x + 1e6, 5) - 1", data, {})[1].x
    np.testing.assert_allclose(x.T @ x, np.eye(5), atol=1e-8)


def test_knots_tied_with_the_boundary_move_inside(data):
    data["w"] = np.r_[np.zeros(25), np.arange(1, 36)]
    upper = np.quantile(data.w, 2 / 3)
    expected = cs.conformal(f"y ~ ns(w, knots=c({upper / 8}, {upper}))", data)
    assert_same(cs.conformal("y ~ ns(w, df=3)", data), expected, data)


def test_dot_is_every_other_column(data):
    assert terms("log(y) ~ .", data) == ["Intercept", "x", "z", "k", "g[T.b]", "g[T.c]"]
    assert terms("y ~ . - g - k", data) == ["Intercept", "x", "z"]
    assert terms("y ~ (. - g - k)^2", data) == ["Intercept", "x", "z", "x:z"]
    assert terms("y ~ . - g", data, weights="k") == ["Intercept", "x", "z"]
    assert terms("k ~ . - g - y", data, family="poisson", exposure="x") == ["Intercept", "z"]


def test_dot_takes_a_thousand_columns():
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 1001))).rename(columns={0: "y"})
    design, coded = learn_design("y ~ .", wide, {})
    np.testing.assert_array_equal(coded.x[:, 1:], wide.iloc[:, 1:])
    assert design.predictors == tuple(range(1, 1001))


@pytest.mark.parametrize("name", ["Sepal.Length", "âge", "体重", "उम्र", "class", "x.1", "T", ".w"])
def test_names_need_no_quoting(data, name):
    renamed = data.rename(columns={"x": name})
    fit = cs.conformal(f"y ~ {name} + log({name})", renamed)
    assert fit.params.index.tolist() == ["Intercept", name, f"log({name})"]
    assert_same(fit, cs.conformal("y ~ x + log(x)", data), renamed, data)


@pytest.mark.parametrize(
    "name", ["blood pressure", "a`b", "a\\", 'it\'s "so"', "a\nb", "1/0", ".", "", "1", "z ~ #("]
)
def test_column_names_are_never_code(data, name):
    renamed = data[["y", "x"]].rename(columns={"x": name})
    for formula in "y ~ .", f"y ~ {quote(name)}", f"y ~ I({quote(name)})", f"y ~ Q({name!r})":
        assert_same(cs.conformal(formula, renamed), cs.conformal("y ~ x", data), renamed, data)
    assert terms("y ~ .", renamed) == ["Intercept", name]


def test_caret_is_a_power_inside_a_call_and_crosses_outside(data):
    data["square"] = data.k**2
    assert_same(cs.conformal("y ~ I(k^2)", data), cs.conformal("y ~ square", data), data)
    assert terms("y ~ (x + z + k)^2", data) == ["Intercept", "x", "z", "k", "x:z", "x:k", "z:k"]


@pytest.mark.parametrize("power", ["x**2", "x^2"])
def test_a_bare_power_is_just_the_variable(data, power):
    with pytest.warns(cs.ConformalWarning, match=re.escape(f"I({power})")):
        assert terms(f"y ~ x + {power}", data) == ["Intercept", "x"]


def test_terms_come_in_r_order_and_once(data):
    names = terms("y ~ x:z + x + g + `x` + z:x + log( x ) + log(x)", data)
    assert names == ["Intercept", "x", "g[T.b]", "g[T.c]", "log( x )", "x:z"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + 1 | g", "random term in brackets"),
        ("y ~ (x > 0 || z > 0)", "inside I"),
        ("y - z ~ x", r"I\(y - z\)"),
        ("y ~ x + y", "response 'y' is also on the right"),
        ("log(y) ~ ns(y, 2)", "response 'y' is also on the right"),
        ("scale(y) ~ x", "learned from all rows"),
        ("g ~ x", "'g' must hold numbers"),
        ("y ~ 2 * x", r"inside I\(\)"),
        ("y ~ x^0.5", r"I\(x\^0.5\)"),
        ("y ~ z + x > 2", r"inside I\(\)"),
        ("y ~ I(1 < x < 3)", "join the comparisons"),
        ("y ~ I(log(z) > 0)", "undefined in some rows"),
        ("y ~ Q(name)", "one column name in quotes"),
        ("y ~ I(factor(k) == 2 | z > 0)", "must be outermost"),
        ("y ~ x and z", r"inside I\(\)"),
        ("y ~ I(2 * k % 3)", "Add brackets"),
        ("y ~ I(k == '2')", "compares text with a number"),
        ("y ~ x:offset(z)", "offset"),
        ("y ~ I(offset(z))", "term of its own"),
        ("y ~ x z", "backticks"),
        ("y ~ x +", "missing here"),
        ("y ~ log(x", "never closed"),
        ("y ~ I(x # + z\n)", "backticks"),
        ("y ~ data$x", "without its table"),
        ("y = x", "exactly one '~'"),
        ("~ x", "needs a response"),
        ("y ~", "Put predictors"),
        ("y ~ lgo(x)", "function 'lgo'.*Did you mean 'log'"),
        ("y ~ log(g)", "'g' must hold numbers"),
        ("y ~ poly(k, 8)", "distinct values"),
        ("y ~ ns(x, knots=9)", "between the boundary knots"),
        ("y ~ relevel(g, 'd')", "'d' not found"),
        ("y ~ factor(g, levels=c('a', 'b'))", "has 'c'"),
        ("y ~ I(2)", "uses no column"),
        (None, "must be text"),
    ],
)
def test_what_would_be_another_model_is_an_error(data, formula, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal(formula, data)


def test_bs_extrapolates_with_a_warning(data):
    new = pd.DataFrame({"x": [-1.0, 3.0, 9.0]})
    with pytest.warns(cs.ConformalWarning, match=r"bs\(x\).*beyond"):
        predicted = cs.conformal("y ~ bs(x)", data).predict(new)
    pd.testing.assert_frame_equal(predicted, cs.conformal("y ~ poly(x, 3)", data).predict(new))


@pytest.mark.parametrize("name", ["C", "I", "Q", "np", "log", "scale", "Intercept", "offset"])
def test_a_column_may_share_a_functions_name(data, name):
    rest = "C(g) + I(Q('z')^2) + np.log(k) + scale(z) + offset(z)"
    renamed = data.rename(columns={"x": name})
    fit = cs.conformal(f"y ~ {name} + log({name}) + {rest}", renamed)
    assert fit.params.index.is_unique
    assert_same(fit, cs.conformal(f"y ~ x + log(x) + {rest}", data), renamed, data)


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ I(x * z)"])
def test_a_variable_never_stands_in_for_a_column(data, formula):
    z = data["z"]
    fit = cs.conformal(formula, data)
    with pytest.raises(cs.ConformalError, match=f"no column '{z.name}'"):
        fit.predict(data[["x"]])
    with pytest.raises(cs.ConformalError, match="column"):
        cs.conformal(formula, data[["y", "x"]])


@pytest.mark.parametrize("right", ["Sepal.Lenght", "log(Sepal.Lenght)", ". - sepal.length"])
def test_a_misspelt_column_gets_the_nearest_names(data, right):
    with pytest.raises(cs.ConformalError, match=r"'[Ss]epal\.\w+'. Did you mean 'Sepal\.Length'"):
        cs.conformal(f"y ~ {right}", data.rename(columns={"x": "Sepal.Length"}))


@pytest.mark.parametrize("name", ["log", "log1p", "log2", "log10", "sqrt", "np.log"])
def test_a_transformed_response_keeps_its_scale_and_maps_back(data, name):
    forward = getattr(np, name.removeprefix("np."))
    fit = cs.conformal(f"{name}(y) ~ x", data)
    assert_same(fit, cs.conformal("w ~ x", data.assign(w=forward(data.y))), data)
    np.testing.assert_allclose(forward(fit.predict(data, back_transform=True)), fit.predict(data))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("y ~ x + z", ". ~ . + k", "y ~ x + z + k"),
        ("y ~ x + z", "~ . - x", "y ~ z"),
        ("y ~ x + z", "log(.) ~ .", "log(y) ~ x + z"),
        ("y + 1 ~ x", "I(2 * .) ~ .", "I(2 * (y + 1)) ~ x"),
        ("y ~ x + z", "k ~ g", "k ~ g"),
        ("y ~ x + z", "~ g", "y ~ g"),
        ("y ~ 0 + x + offset(z)", ". ~ . * g", "y ~ 0 + x + g + x:g + offset(z)"),
        ("y ~ 0 + x + offset(z)", ". ~ . + 1 - offset(z)", "y ~ x"),
        ("y ~ `a.b` + x", ". ~ . - a.b - xx", "y ~ x - xx"),
    ],
)
def test_update_formula(old, new, expected):
    assert update_formula(old, new) == expected


def test_the_expanded_formula_rebuilds_the_design_from_the_columns_it_uses(data):
    design, coded = learn_design("log(y) ~ (. - k)^2 + (x > c) + offset(z) - 1", data, {"c": 2})
    assert design.predictors == ("x", "z", "g")
    again, recoded = learn_design(design.expanded, data.drop(columns="k"), design.constants)
    assert again.names == design.names
    np.testing.assert_array_equal(recoded.x, coded.x)


def test_numeric_predictors_leave_out_factors_and_offsets(data):
    design = learn_design("y ~ log(x) + factor(k) + g + offset(z)", data, {})[0]
    assert design.numeric_predictors == ("x",)
