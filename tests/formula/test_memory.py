"""A term gives a row one value: in any batch, at any time, and after a pickle."""

import pickle

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs
from conformal_stats.formula import inherited_scope, learn_design

THRESHOLD = 3.0


def above_threshold(x):
    return (x - THRESHOLD).clip(lower=0)


def clip_far_out(x):
    return x.clip(upper=x.mean() + 5 * x.std())


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.uniform(1, 5, 200), "g": rng.choice(list("aabc"), 200)})
    return frame.assign(y=frame.x + rng.normal(size=200))


@pytest.mark.parametrize(
    ("term", "plain"),
    [
        ("ifelse(is.na(x), mean(x), x)", lambda new, x: new.fillna(x.mean())),
        ("x.fillna(x.mean())", lambda new, x: new.fillna(x.mean())),
        ("x.fillna(median(x, na.rm=TRUE))", lambda new, x: new.fillna(x.median())),
        ("x.fillna(x.mode()[0])", lambda new, x: new.fillna(x.min())),
        ("I((x - mean(x)) / sd(x))", lambda new, x: (new - x.mean()) / x.std()),
        ("I(x / max(x))", lambda new, x: new / x.max()),
        ("x.clip(upper=x.max())", lambda new, x: new.clip(upper=x.max())),
        ("pmin(x, np.quantile(x, 0.9))", lambda new, x: new.clip(upper=x.quantile(0.9))),
        ("I(x + np.ones(len(x)))", lambda new, x: new + 1),
        ("x.apply(lambda value: max(value, 2))", lambda new, x: new.clip(lower=2)),
    ],
)
def test_a_statistic_is_that_of_the_fitted_rows(data, term, plain):
    design, _ = learn_design(f"y ~ 0 + {term}", data, {})
    new = pd.DataFrame({"x": [np.nan, -20.0, 90.0]})
    np.testing.assert_allclose(design.code(new).x[:, 0], plain(new.x, data.x).dropna())


def test_a_statistic_of_the_response_is_refused(data):
    with pytest.raises(cs.ConformalError, match="learned from all rows"):
        learn_design("I(y / mean(y)) ~ x", data, {})


@pytest.mark.parametrize(
    "term",
    [
        "x.rank()",
        "x.cumsum()",
        "x.shift()",
        "pd.qcut(x, 3)",
        "I(x / len(x))",
        "x.ffill().fillna(0)",
        "x.fillna(x.groupby(g).transform('mean'))",
        "x.groupby(g).transform(lambda values: values - values.mean())",
        "clip_far_out(x)",
    ],
)
def test_a_term_that_depends_on_its_batch_is_an_error(data, term):
    with pytest.raises(cs.ConformalError, match=r"other rows.*center\(\).*column"):
        cs.conformal(f"y ~ {term}", data)


@pytest.mark.parametrize("term", ["above_threshold(x)", "I(above_threshold(x) > 0)"])
def test_a_changed_global_is_an_error_now_and_after_loading(data, term, monkeypatch):
    fit = cs.conformal(f"y ~ {term}", data)
    stored = pickle.dumps(fit)
    pd.testing.assert_frame_equal(pickle.loads(stored).predict(data), fit.predict(data))
    monkeypatch.setitem(globals(), "THRESHOLD", 3.5)
    with pytest.raises(cs.ConformalError, match="global variable"):
        fit.predict(data[:1])
    with pytest.raises(cs.ConformalError, match="global variable"):
        pickle.loads(stored)


@pytest.mark.parametrize(
    "term",
    [
        "ns(x, knots=table.u.quantile([.3, .6]))",
        "ns(x, knots=quantile(table['u'], c(.3, .6)))",
        "I(x > settings['cut'])",
        "C(g, Treatment(settings['base']))",
        "I(g %in% settings['sizes'].keys())",
        "settings['function'](x)",
        "g.map(settings['sizes']).fillna(0)",
    ],
)
def test_a_pickle_holds_only_the_values_that_the_formula_used(data, term):
    table = pd.DataFrame({"u": np.linspace(1, 5, 5000), "note": "secret"})
    settings = {"cut": 3, "base": "b", "sizes": {"a": 1}, "function": np.tanh, "note": "secret"}
    fit = cs.conformal(f"y ~ {term}", data)
    stored = pickle.dumps(fit)
    assert b"secret" not in stored
    assert b"patsy" not in stored
    assert len(stored) < table.u.nbytes
    settings.clear()
    pd.testing.assert_frame_equal(pickle.loads(stored).predict(data), fit.predict(data))


def test_a_name_that_is_typed_again_is_read_again(data):
    settings = {"cut": 3}
    design, coded = learn_design("y ~ 0 + I(x - settings['cut'])", data, {"settings": settings})
    settings["cut"] = 1
    for typed, shift in (". ~ . + g", 0), (design.formula, 2):
        scope = inherited_scope(design.constants, typed)
        np.testing.assert_allclose(learn_design(design.formula, data, scope)[1].x, coded.x + shift)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_pickle_leaves_out_the_label_of_rows_that_were_filtered_out(data, ordered):
    data["g"] = pd.Categorical(data.g, ["a", "secret", "b", "c"], ordered)
    fit = cs.conformal("y ~ g + x:I(g == 'b')", data.set_index(data.g.rename("row")))
    stored = pickle.dumps(fit)
    assert b"secret" not in stored
    pd.testing.assert_frame_equal(pickle.loads(stored).predict(data), fit.predict(data))


def test_a_pickle_keeps_an_order_that_a_comparison_needs(data):
    data["g"] = pd.Categorical(data.g, ["c", "unused", "b", "a"], ordered=True)
    fit = cs.conformal("y ~ I(g > 'unused')", data)
    new = {"g": ["a", "unused", "c"]}
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(new), fit.predict(new))
