"""Each line of "Differences from R" in docs/formulas.md says what happens here."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import words

import conformal_stats as cs

RNG = np.random.default_rng(1)
DATA = pd.DataFrame(
    {
        "y": 1 + RNG.exponential(size=60),
        "x": RNG.normal(size=60),
        "z": RNG.normal(size=60),
        "w": RNG.uniform(1, 2, 60),
        "a": np.tile(["p", "q"], 30),
        "b": np.repeat(["u", "v", "w"], 20),
        "gappy": np.append(np.full(5, np.nan), RNG.normal(size=55)),
    }
)
OUTSIDE = np.arange(60.0)


def value(expression, fitted, new=None):
    """What an expression gives for some values of `v`, as the offset of a fit to others."""
    data = pd.DataFrame({"v": fitted}).assign(y=lambda rows: np.arange(len(rows)), yes=True)
    fit = cs.conformal(f"y ~ 0 + offset({expression})", data)
    rows = data if new is None else pd.DataFrame({"v": new, "yes": True})
    return fit.predict(rows, level=0.2, interval="upper-bound")["fit"].to_numpy()


def coefficients(formula, data=DATA, **arguments):
    return cs.conformal(formula, data, **arguments).params


@pytest.mark.filterwarnings("ignore:.* times as wide as the range")
@pytest.mark.parametrize(
    ("expression", "fitted", "new", "expected"),
    [
        ("v", pd.to_datetime(["1970-01-02 00:00", "1970-01-03 12:00"]), None, [1, 2.5]),
        ("I(yes | v > 0)", [1, -1], [np.nan], [np.nan]),
        ("ifelse(yes, 1, v)", [1, 2], [np.nan], [np.nan]),
        ("v %in% c(1, 2)", [1, 3], [1, 3, np.nan], [1, 0, np.nan]),
        ("v - mean(v)", [1, 3, np.nan], [10, 20], [8, 18]),
        ("as.numeric(v)", pd.Categorical([10, 20]), None, [10, 20]),
        ("round(v, 1)", [0.15, 0.25], None, [0.2, 0.2]),
        ('v < "a"', ["B", "b"], None, [1, 0]),
    ],
)
def test_values(expression, fitted, new, expected):
    assert_allclose(value(expression, fitted, new), expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ log(x)", "undefined"),
        ('y ~ factor(b, levels=c("u", "v"))', "not among its known levels"),
        ("y ~ as.numeric(b)", "must hold numbers"),
        ("y - z ~ x", r"I\(y - z\)"),
        ("scale(y) ~ x", "learned from all rows"),
        ("cut(y, 3) ~ x", "learned from all rows"),
        ("y ~ OUTSIDE", "column"),
    ],
)
def test_errors(formula, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal(formula, DATA)


@pytest.mark.parametrize(
    ("argument", "family"),
    [
        ("exposure", "poisson"),
        ("weights", "gaussian"),
        ("trials", "binomial"),
        ("cluster", "gaussian"),
    ],
)
def test_a_dot_leaves_out_a_column_that_an_argument_names(argument, family):
    data = DATA[["x"]].assign(y=np.arange(60) % 3, n=3 + np.arange(60) % 20)
    found = coefficients("y ~ .", data, family=family, **{argument: "n"})
    assert list(found.index) == ["Intercept", "x"]


def test_a_dot_leaves_out_the_treatment():
    effects = cs.treatment_effects("y ~ .", DATA[["y", "x", "a"]], "a", treated="q")
    plain = cs.treatment_effects("y ~ x", DATA, "a", treated="q")
    assert_allclose(effects.average(), plain.average())


def test_ordered_categories_get_treatment_contrasts_and_patsys_names():
    assert list(coefficients("y ~ b").index) == ["Intercept", "b[T.v]", "b[T.w]"]
    assert_allclose(coefficients("y ~ factor(b, ordered=TRUE)"), coefficients("y ~ b"))


def test_the_gamma_family_has_the_log_link():
    assert "gamma, log link" in words(cs.conformal("y ~ x", DATA, "gamma").summary())


def test_aliasing_is_judged_after_centring():
    data = DATA.assign(year=1991 + np.arange(60) % 30, stamp=1.6e9 + np.arange(60))
    assert len(coefficients("y ~ year + I(year^2) + I(year^3)", data)) == 4
    assert len(coefficients("y ~ stamp", data)) == 2


def test_an_interaction_alone_has_a_mean_for_each_cell():
    assert len(coefficients("y ~ a:x + a:b")) == 2 + 6


def test_what_is_removed_leaves_no_trace():
    assert_allclose(coefficients("y ~ x - gappy"), coefficients("y ~ x"))
    assert_allclose(coefficients("y ~ x + offset(z) - offset(z)"), coefficients("y ~ x"))


@pytest.mark.parametrize("zeros", [30, 55])
def test_knots_that_tie_with_the_boundary_move_inwards(zeros):
    data = DATA.assign(k=np.maximum(np.arange(1, 61) - zeros, 0))
    assert len(coefficients("y ~ ns(k, 3)", data)) == 4
