"""The monitor's p-values, its false alarms and its power."""

import pickle

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs


def draw(rng, size, spread=1.0):
    x = rng.normal(size=size)
    return pd.DataFrame({"x": x, "y": x + spread * rng.normal(size=size)})


def ratings(rng, size):
    return pd.DataFrame({"x": rng.integers(0, 2, size), "y": rng.binomial(2, 0.5, size)})


def counts(rng, size):
    x = rng.normal(size=size)
    return pd.DataFrame({"x": x, "y": rng.poisson(np.exp(x / 2))})


def test_pvalues_rank_each_error_among_the_scores_and_earlier_arrivals():
    rng = np.random.default_rng(1)
    fit = cs.conformal("y ~ x", draw(rng, 60), method="split", seed=1)
    new = draw(rng, 40)
    sizes = np.abs(np.append(fit.scores, new["y"] - fit.predict(new, 0.8)["fit"]))
    seen = np.arange(31, 71)
    larger = np.array([(sizes[:count] > sizes[count - 1]).sum() for count in seen])
    np.testing.assert_array_equal(np.floor(fit.monitor(new)["pvalue"] * seen), larger)


@pytest.mark.parametrize(
    ("source", "family"), [(draw, "gaussian"), (ratings, "gaussian"), (counts, "poisson")]
)
def test_false_alarms_are_rare(source, family):
    rng = np.random.default_rng(2)
    alarms = 0
    for _ in range(60):
        fit = cs.conformal("y ~ x", source(rng, 200), family)
        alarms += fit.monitor(source(rng, 400), level=0.95)["alarm"].any()
    assert alarms <= 7


def test_a_doubled_spread_is_found():
    rng = np.random.default_rng(3)
    fits = (cs.conformal("y ~ x", draw(rng, 200)) for _ in range(50))
    assert sum(fit.monitor(draw(rng, 200, spread=2))["alarm"].any() for fit in fits) >= 45


def test_later_and_incomplete_rows_change_nothing_and_the_alarm_stays_on():
    rng = np.random.default_rng(4)
    fit = cs.conformal("y ~ x", counts(rng, 200), "poisson")
    new = counts(rng, 1500)
    new.loc[:60, "y"] += 6
    new.loc[5, "x"] = np.nan
    watch = fit.monitor(new)
    pd.testing.assert_frame_equal(
        fit.monitor(new[:100].dropna()), watch[:99], check_frame_type=False
    )
    first = np.argmax(watch["martingale"] >= 100)
    np.testing.assert_array_equal(watch["alarm"], np.arange(len(watch)) >= first)

    loaded = pickle.loads(pickle.dumps(watch))
    assert loaded.plot()[1].lines[-1].get_xdata()[0] == first + 1


def test_clusters_are_refused():
    data = draw(np.random.default_rng(5), 200).assign(g=np.arange(200) // 4)
    with pytest.raises(cs.ConformalError, match="clusters"):
        cs.conformal("y ~ x", data[:160], cluster="g").monitor(data[160:])


@pytest.mark.parametrize("arguments", [{}, {"penalty": "ridge", "folds": 3}])
def test_near_ties_raise_no_false_alarms(arguments):
    rng = np.random.default_rng(21)
    alarms = 0
    for seed in range(25):
        data = pd.DataFrame({"x": rng.normal(size=1200), "y": rng.exponential(size=1200)})
        data["y"] *= rng.random(1200) > 0.7
        fit = cs.conformal("y ~ x", data[:200], seed=seed, **arguments)
        alarms += fit.monitor(data[200:])["alarm"].any()
    assert alarms <= 1
