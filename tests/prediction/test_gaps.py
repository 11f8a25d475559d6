"""Rows with gaps get the intervals of a fit without the predictors that they lack."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import conformal_stats as cs

pytestmark = pytest.mark.filterwarnings("ignore:.*calibrated on all rows")


def rows(n, seed, gaps=0.3):
    """Large values of b go missing, so that the gaps tell of the response."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, n))
    g = rng.choice(["u", "v", "w"], n)
    t = rng.uniform(1, 3, n)
    y = a + 2 * b + (g == "v") + rng.normal(size=n)
    data = pd.DataFrame({"a": a, "b": b, "g": g, "t": t, "y": y, "size": np.exp(y / 3)})
    data["count"] = rng.poisson(t * np.exp(y / 4))
    data["label"] = pd.cut(y, [-99, -1, 1, 99], labels=["low", "mid", "high"]).astype(str)
    data["h"] = rng.integers(12, size=n)
    data.loc[b > np.quantile(b, 1 - gaps), "b"] = np.nan
    return data


DATA = rows(400, 1)
NEW = rows(60, 2)
LACKS = NEW["b"].isna()
CALLS = {
    "gaussian": ("y", {}),
    "transformed": ("log(size)", {}),
    "counts": ("count", {"family": "poisson", "exposure": "t"}),
    "labels": ("label", {"family": "multinomial", "seed": 1}),
    "event": ("I(y > 0)", {"family": "binomial"}),
    "split": ("y", {"method": "split", "seed": 1}),
    "auto": ("y", {"scale": "auto", "seed": 1}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_common_pattern_has_a_term_and_a_calibration_of_its_own(name):
    response, arguments = CALLS[name]
    fit = cs.conformal(f"{response} ~ a * b + g", DATA, **arguments)
    marked = DATA.assign(mark=DATA["b"].isna())
    plain = cs.conformal(f"{response} ~ a + g + mark", marked, by="mark", **arguments)
    found = fit.predict(NEW, 0.8, missing="refit")
    expected = plain.predict(NEW[LACKS].assign(mark=True), 0.8)
    assert_frame_equal(found[LACKS], expected, check_dtype=False)
    assert_frame_equal(found[~LACKS], fit.predict(NEW[~LACKS], 0.8), check_dtype=False)
    assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(NEW, 0.8, missing="refit"), found)
    assert fit.predict(NEW, 0.8)[LACKS].isna().all(axis=None)


def test_a_rare_pattern_is_calibrated_on_all_rows_with_a_warning():
    fit = cs.conformal("y ~ ns(a, 3) + b + g", DATA)
    new = NEW[~LACKS].assign(a=np.nan, g=None)
    with pytest.warns(cs.ConformalWarning, match="42 of the rows that lack 'a' or 'g'.*than 39"):
        found = fit.predict(new, missing="refit")
    assert_frame_equal(found, cs.conformal("y ~ b", DATA).predict(new))


def test_a_random_term_keeps_its_intercepts_and_the_spread_its_other_terms():
    data = DATA.dropna()
    fit = cs.conformal("y ~ a + b + (b | h)", data, scale="~ b + t", seed=1)
    plain = cs.conformal("y ~ a + (1 | h)", data, scale="~ t", seed=1)
    assert_frame_equal(fit.predict(NEW[LACKS], missing="refit"), plain.predict(NEW[LACKS]))


def test_gaps_that_tell_of_the_response_are_covered():
    covered = []
    for seed in range(30):
        fit = cs.conformal("y ~ a + b + g", rows(300, seed))
        new = rows(300, 100 + seed)
        covered.append(fit.evaluate(new[new["b"].isna()], 0.9, missing="refit")["coverage"].item())
    assert np.mean(covered) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize(
    "call",
    [{"formula": "count ~ a + b", "exposure": "t"}, {"formula": "count ~ b + t + offset(t)"}],
)
def test_a_row_that_lacks_its_exposure_stays_nan(call):
    fit = cs.conformal(data=DATA, family="poisson", **call)
    new = NEW.assign(t=NEW["t"].where(NEW.index % 2 == 0))
    assert fit.predict(new, missing="refit")["fit"].isna().equals(new["t"].isna().rename("fit"))


@pytest.mark.parametrize("name", ["transformed", "counts"])
def test_distributions_agree_and_can_be_sliced_and_stored(name):
    response, arguments = CALLS[name]
    fit = cs.conformal(f"{response} ~ a + b + g", DATA, **arguments)
    back = {"back_transform": name == "transformed", "missing": "refit"}
    ends = fit.predict(NEW, **back)[["lower", "upper"]]
    whole = fit.distribution(NEW, **back)
    assert_allclose(whole.interval()[["lower", "upper"]], ends)
    loaded = pickle.loads(pickle.dumps(whole[::-3]))
    assert_allclose(loaded.interval()[["lower", "upper"]], ends[::-3])
    assert np.isfinite(loaded.mean()).all()


def test_a_level_of_incomplete_rows_alone_can_be_predicted():
    data = DATA.assign(g=DATA["g"].mask(DATA["b"].isna() & (DATA["a"] > 0), "z"))
    fit = cs.conformal("y ~ a + b + g", data)
    new = pd.DataFrame({"a": 1.0, "b": np.nan, "g": ["z", "unknown"]})
    assert fit.predict(new, missing="refit", unseen="nan")["fit"].isna().tolist() == [False, True]
    with pytest.raises(cs.ConformalError, match="unknown"):
        fit.predict(new, missing="refit")


def test_what_cannot_be_refitted_is_refused():
    fit = cs.conformal("y ~ a + b", DATA)
    labels = DATA["label"].mask(DATA["b"].isna() & (DATA["a"] > 0), "odd")
    odd = cs.conformal("label ~ a + b", DATA.assign(label=labels), "multinomial", seed=1)
    refusals = {
        "is not known": lambda: fit.predict(NEW, missing="drop"),
        "needs `newdata`": lambda: fit.predict(missing="refit"),
        "classical": lambda: fit.predict(NEW, missing="refit", classical=True),
        "shifted": lambda: fit.under_shift().predict(NEW, missing="refit"),
        "cqr": lambda: fit.update(score="cqr", seed=1).predict(NEW, missing="refit"),
        "no complete row": lambda: odd.predict(NEW, missing="refit"),
    }
    for words, call in refusals.items():
        with pytest.raises(cs.ConformalError, match=words):
            call()


def test_the_intercept_that_a_factor_carried_stays():
    new = NEW.assign(g=None)
    with pytest.warns(cs.ConformalWarning, match="rows that lack 'g' are"):
        found = cs.conformal("count ~ 0 + g + a + g:t", DATA, "poisson").predict(
            new, missing="refit"
        )
    assert_frame_equal(found, cs.conformal("count ~ a", DATA, "poisson").predict(new))
