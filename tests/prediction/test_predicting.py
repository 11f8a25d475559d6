"""Several levels, unseen levels, large tables, labels, and evaluation."""

import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import ends, simulate
from pandas.testing import assert_frame_equal

import conformal_stats as cs
from conformal_stats.fitting import source

DATA = simulate("gaussian", 200, 1)
NEW = simulate("gaussian", 50, 2)
FUNNEL = DATA.assign(x0=DATA["x0"].abs(), y=DATA["x0"] * DATA["x1"])
FIT = cs.conformal("y ~ x0 + g", DATA)


def graded(data, labels):
    return data.assign(y=pd.cut(data["y"], [-np.inf, 0, 1.5, np.inf], labels=labels))


def test_several_levels_give_a_pair_of_columns_each():
    table = FIT.predict(NEW, [0.8, 0.975])
    assert list(table.columns) == ["fit", "lower_80", "upper_80", "lower_97.5", "upper_97.5"]
    assert_allclose(table[["lower_80", "upper_80"]], ends(FIT.predict(NEW, 0.8)))
    assert_frame_equal(FIT.distribution(NEW).interval([0.8, 0.975]), table.drop(columns="fit"))
    with pytest.raises(cs.ConformalError, match="No level"):
        FIT.predict(NEW, [])


def test_unseen_levels_give_nan_on_request():
    new = NEW.assign(g=NEW["g"].where(NEW.index > 1, "z"))
    with pytest.raises(cs.ConformalError, match='unseen="nan"'):
        FIT.predict(new)
    table = FIT.predict(new, unseen="nan")
    assert table[:2].isna().all(axis=None)
    assert_frame_equal(table[2:], FIT.predict(NEW[2:]))
    assert FIT.distribution(new, unseen="nan").mean().isna().sum() == 2
    assert_frame_equal(FIT.evaluate(new, unseen="nan"), FIT.evaluate(NEW[2:]))


def test_batches_change_no_answer(monkeypatch):
    new = NEW.assign(x0=NEW["x0"].where(NEW.index % 7 > 0), y=NEW["y"].where(NEW.index > 11))
    whole = FIT.predict(new, classical=True), FIT.evaluate(new, by="g")
    monkeypatch.setattr(source, "batch_size", lambda fitted: 11)
    assert_frame_equal(FIT.predict(new, classical=True), whole[0])
    assert_frame_equal(FIT.evaluate(new, by="g"), whole[1])


@pytest.mark.parametrize(
    ("arguments", "stretch", "level", "words"),
    [
        ({"by": "~ x0"}, 20, 0.8, r"\d+ of 50 intervals at level 80% are unbounded"),
        ({"by": "~ x0", "data": FUNNEL}, 2, 0.5, r"\d+ of 50 intervals crossed"),
        ({"by": "g"}, 1, 0.999, "'a' and 'b' have as few as"),
        ({"data": simulate("gamma", 200, 4), "family": "gamma"}, 20, 0.9, "times as wide"),
    ],
)
@pytest.mark.parametrize("call", ["predict", "evaluate"])
def test_batches_change_no_warning(monkeypatch, call, arguments, stretch, level, words):
    fit = cs.conformal("y ~ x0", **{"data": DATA, "seed": 1} | arguments)
    new = NEW.assign(x0=stretch * NEW["x0"], y=NEW["y"].abs()).sort_values("g")

    def messages():
        with pytest.warns(cs.ConformalWarning) as caught:
            getattr(fit, call)(new, level=level)
        return [str(each.message) for each in caught]

    whole = messages()
    assert re.search(words, " ".join(whole))
    monkeypatch.setattr(source, "batch_size", lambda fitted: 11)
    assert messages() == whole


def test_a_wide_design_is_never_held_whole(monkeypatch):
    monkeypatch.setattr(source, "MOST_CELLS", 10**5)
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"h": np.arange(1000) % 100, "y": rng.normal(size=1000)})
    fit = cs.conformal("y ~ factor(h)", data)
    new = pd.DataFrame({"h": np.arange(40_000) % 100})
    tracemalloc.start()
    fit.predict(new)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 100 * 8 / 2


def test_evaluate_without_rows_judges_the_held_out_intervals():
    held = FIT.predict(level=0.8)
    covered = DATA["y"].between(held["lower"], held["upper"])
    table = FIT.evaluate(level=0.8, by="g")
    assert_allclose(table["coverage"], covered.groupby(DATA["g"]).mean())
    assert_allclose(table["width"], (held["upper"] - held["lower"]).groupby(DATA["g"]).mean())


def test_a_group_of_one_row_leaves_the_mean_crps_to_the_others():
    data = DATA.assign(h=np.where(DATA.index == 0, "alone", "rest"))
    fit = cs.conformal("y ~ x0", data, by="h")
    with pytest.warns(cs.ConformalWarning) as caught:
        overall = fit.evaluate()
        by_group = fit.evaluate(by="h")
    assert any("leaves out 1 of 200 rows" in str(each.message) for each in caught)
    assert overall["crps"].item() == pytest.approx(by_group.loc["rest", "crps"])


def test_every_cluster_counts_equally():
    fit = cs.conformal("y ~ x0", DATA.assign(c=np.arange(200) % 50), cluster="c")
    new = NEW.assign(c=np.minimum(np.arange(50), 9))
    sets = fit.predict(new, 0.6)
    covered = new["y"].between(sets["lower"], sets["upper"])
    table = fit.evaluate(new, 0.6)
    assert table["clusters"].item() == 10
    assert table["coverage"].item() == pytest.approx(covered.groupby(new["c"]).mean().mean())
    assert fit.evaluate(NEW, 0.6)["coverage"].item() == pytest.approx(covered.mean())
    assert "counts equally" in " ".join(repr(fit.summary(detail=True)).split())


def test_labels_without_an_order():
    labels = ["low", "mid", "high"]
    fit = cs.conformal("y ~ x0 + x1", graded(DATA, labels), "multinomial", seed=1)
    new = graded(NEW, labels)
    table = fit.predict(new, 0.8)
    dist = fit.distribution(new)
    assert list(table.columns) == ["fit", "labels", "size"]
    chances = fit.model.predict(new).to_numpy()
    pv = np.column_stack([dist.pv(label) for label in labels])
    for row, held in enumerate(table["labels"]):
        order = np.argsort(-chances[row])
        assert held == tuple(labels[code] for code in order if pv[row, code] > 0.2)
        assert table["fit"][row] == held[0]
    assert list(dist.pmf().columns) == labels
    assert set(dist.sample(50, seed=1).to_numpy().ravel()) == set(labels)
    covered = [label in held for label, held in zip(new["y"], table["labels"], strict=True)]
    assert fit.evaluate(new, 0.8)["coverage"].item() == pytest.approx(np.mean(covered))
    for question in (dist.mean, dist.median, lambda: dist.pv("top")):
        with pytest.raises(cs.ConformalError, match="label"):
            question()


def test_ordered_labels_that_are_numbers_stay_those_numbers():
    data = graded(DATA, [1, 5, 10]).astype({"y": int})
    fit = cs.conformal("y ~ x0", data, "ordinal", seed=1)
    table = fit.predict(NEW, 0.6)
    dist = fit.distribution(NEW)
    assert [(held[0], held[-1]) for held in table["labels"]] == list(map(tuple, ends(table)))
    assert_allclose(dist.cdf(5), dist.pmf()[[1, 5]].sum(axis=1))
    assert_allclose(dist.mean(), dist.pmf() @ [1, 5, 10])
    assert set(dist.median()) <= {1, 5, 10}


def test_a_vast_interval_is_warned_of_wherever_it_is_reported():
    fit = cs.conformal("y ~ x0", simulate("gamma", 200, 4), "gamma")
    far = {"x0": [0, 20], "y": [1, 1]}
    for question in (fit.predict, fit.evaluate, lambda rows: fit.distribution(rows).interval()):
        with pytest.warns(cs.ConformalWarning, match="row 1 .* far out in 'x0'"):
            question(far)
