"""Seeded checks of what must hold for any data and any formula text."""

import warnings

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs

FORMULAS = [
    "y ~ x * g + k",
    "y ~ poly(x, 3) + factor(k)",
    "y ~ ns(x, df=3) + scale(k):g",
    "y ~ bs(x, df=4) + g",
]


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def data(rng):
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=80),
            "k": rng.integers(1, 4, 80),
            "g": rng.choice(["a", "b", "c"], 80),
        }
    )
    return frame.assign(y=np.sin(frame.x) + (frame.g == "b") + rng.standard_t(4, 80))


def bounds(formula, data, new):
    return cs.conformal(formula, data, method="jackknife+").predict(new, level=0.8).to_numpy()


@pytest.mark.parametrize("formula", FORMULAS)
def test_bounds_do_not_depend_on_how_the_data_is_written(formula, data, rng):
    expected = bounds(formula, data, data)
    labels = dict(zip("abc", rng.permutation(["Zed", "é", "m m"]), strict=True))
    for changed in [
        data.assign(x=data.x * -(10 ** rng.uniform(-6, 6))),
        data.assign(x=data.x + rng.uniform(1e3, 1e5)),
        data.assign(g=data.g.map(labels)),
        data.astype({"x": object, "k": "Int16", "g": "category", "y": "double[pyarrow]"}),
    ]:
        np.testing.assert_allclose(bounds(formula, changed, changed), expected, atol=1e-7)
    shuffled = data.iloc[rng.permutation(80)]
    np.testing.assert_allclose(bounds(formula, shuffled, data), expected, atol=1e-9)


@pytest.mark.parametrize("formula", FORMULAS)
def test_an_affine_change_of_the_response_carries_over(formula, data, rng):
    shift, factor = rng.normal(0, 100), rng.uniform(0.1, 10)
    expected = bounds(formula, data, data)
    stretched = bounds(formula, data.assign(y=shift + factor * data.y), data)
    np.testing.assert_allclose(stretched, shift + factor * expected, atol=1e-8)
    mirrored = bounds(formula, data.assign(y=-data.y), data)
    np.testing.assert_allclose(mirrored, -expected[:, [0, 2, 1]], atol=1e-8)


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_rows_answer_does_not_depend_on_its_batch(formula, data, rng):
    fit = cs.conformal(formula, data)
    whole = fit.predict(data)
    for size in 1, 2, 7:
        rows = rng.choice(80, size)
        pd.testing.assert_frame_equal(fit.predict(data.iloc[rows]), whole.iloc[rows], rtol=1e-10)


NOUNS = ["x", "k", "g", "b", "t", "a.b", "`a b`", "x", "k", ".", "0", "1", "2", "'a'", "TRUE", "y"]
FUNCTIONS = ["", "I", "C", "Q", "log", "factor", "scale", "poly", "ns", "bs", "cr", "offset"]
FUNCTIONS += ["c", "np.exp", "center", "is.na", "ifelse", "relevel", "te", "mean", "pmax"]
FUNCTIONS += ["cut", "interaction", "seq", "quantile"]
SIGNS = ["+", "+", "+", "-", "*", ":", "/", "^", "**", "%in%", ">", "==", "&", "|", ",", ", df="]
NOISE = [*"()[]{}`'\"~.,=!#$%\\\n\0 é", "1e999", "lambda", "not", ".mean()", "-1", "%%", ":="]


def random_text(rng, depth):
    choice = rng.random()
    if not depth or choice < 0.25:
        return rng.choice(NOUNS)
    if choice < 0.6:
        return f"{rng.choice(FUNCTIONS)}({random_text(rng, depth - 1)})"
    return f"{random_text(rng, depth - 1)} {rng.choice(SIGNS)} {random_text(rng, depth - 1)}"


def random_formula(rng):
    formula = f"{random_text(rng, 2) if rng.random() < 0.1 else 'y'} ~ {random_text(rng, 3)}"
    if rng.random() < 0.3:
        cut = rng.integers(len(formula))
        return formula[:cut] + NOISE[rng.integers(len(NOISE))] + formula[cut + rng.integers(2) :]
    return formula


def test_any_text_gives_a_fit_or_a_conformal_error(data, rng):
    data["b"], data["t"] = data.x > 0, pd.date_range("2020", periods=80)
    data["a.b"], data["a b"] = rng.random(80), data.k.mask(data.x > 1)
    fitted = 0
    for _ in range(500):
        formula = random_formula(rng)
        try:
            with warnings.catch_warnings(action="ignore", category=cs.ConformalWarning):
                assert len(cs.conformal(formula, data).predict(data[:3])) == 3
            fitted += 1
        except cs.ConformalError:
            pass
        except Exception as error:
            pytest.fail(f"{formula!r} raised {error!r}")
    assert 50 < fitted < 450
