"""Tables of counts answer as their rows do, and survey weights answer for the population."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from combinations import rows_for
from numpy.testing import assert_allclose
from oracle import ends, simulate
from pandas.testing import assert_frame_equal

import conformal_stats as cs
from conformal_stats.core.families.family import FAMILIES

DATA = simulate("gaussian", 60, 1).assign(k=np.arange(60) % 4, c=np.arange(60) % 20)
NEW = simulate("gaussian", 8, 2)


def repeated(data):
    return data.loc[data.index.repeat(data["k"])]


@pytest.mark.parametrize("formula", ["y ~ g", "y ~ . - g"])
def test_a_table_of_too_many_cells_is_refused(formula, monkeypatch):
    monkeypatch.setattr("conformal_stats.reading.roles.MOST_COPIED_CELLS", 10**5)
    table = pd.DataFrame({"y": np.arange(400.0), "g": pd.Categorical(np.arange(400) % 200), "k": 9})
    if "." in formula:
        table = table.join(pd.DataFrame(np.eye(400, 197)).add_prefix("x"))
    with pytest.raises(cs.ConformalError, match="stands for 3,600 rows by 200 columns"):
        cs.conformal(formula, table, frequency="k")


@pytest.mark.parametrize("family", FAMILIES.names)
def test_frequencies_are_repeated_rows(family):
    table = rows_for({"family": family}, 60, 1).assign(k=DATA["k"])
    counted = cs.conformal("y ~ x0 + g", table, family, frequency="k", seed=1)
    plain = cs.conformal("y ~ x0 + g", repeated(table), family, seed=1)
    assert_frame_equal(
        pickle.loads(pickle.dumps(counted)).predict(NEW, 0.8), plain.predict(NEW, 0.8)
    )
    assert_frame_equal(counted.summary(0.8).coefficients, plain.summary(0.8).coefficients)
    new = rows_for({"family": family}, 40, 3).assign(k=np.arange(40) % 3)
    assert_frame_equal(counted.evaluate(new, 0.8), plain.evaluate(repeated(new), 0.8))


@pytest.mark.parametrize(
    "divided",
    [
        lambda data: {"method": "cv+", "folds": (data["c"] % 3).to_numpy()},
        lambda data: {"method": "split", "calibration": (data["c"] < 9).to_numpy()},
    ],
)
def test_a_division_follows_each_copy(divided):
    counted = cs.conformal("y ~ x0", DATA, frequency="k", **divided(DATA))
    plain = cs.conformal("y ~ x0", repeated(DATA), **divided(repeated(DATA)))
    assert_frame_equal(counted.predict(NEW, 0.8), plain.predict(NEW, 0.8))


def test_separate_calibration_rows_are_counted_too():
    fit = cs.conformal("y ~ x0", DATA[:20], frequency="k", method="split", calibration=DATA[20:])
    assert len(fit.scores) == DATA["k"][20:].sum()
    assert fit.update(frequency=None).nobs == 60


def test_a_dot_leaves_out_the_frequencies_and_a_missing_one_drops_its_row():
    data = DATA[["y", "x0", "k"]].astype(float)
    data.loc[3, "k"] = np.nan
    fit = cs.conformal("y ~ .", data, frequency="k")
    assert (list(fit.params.index), fit.nobs) == (["Intercept", "x0"], DATA["k"].sum() - 3)


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("frequency", -1, "row 7"),
        ("frequency", 0.5, "row 7"),
        ("frequency", 1e9, "the limit is 5,000,000"),
        ("sampling", 0, "row 7"),
    ],
)
def test_bad_values_are_named(argument, value, message):
    data = DATA.assign(k=np.where(DATA.index == 7, value, 1))
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal("y ~ x0", data, **{argument: "k"})


def weighted_bounds(atoms, masses, own, tail):
    order = np.argsort(atoms)
    spare = tail * (masses.sum() + own) - own
    if spare < 0:
        return -np.inf, np.inf
    lower = atoms[order][np.argmax(masses[order].cumsum() > spare)]
    return lower, atoms[order[::-1]][np.argmax(masses[order[::-1]].cumsum() > spare)]


def test_weighted_jackknife_is_that_of_refits():
    refits = [smf.wls("y ~ x0", DATA.drop(i), weights=DATA["w"].drop(i)).fit() for i in DATA.index]
    held = np.array([each.predict(DATA[i : i + 1]).item() for i, each in enumerate(refits)])
    errors = DATA["y"].to_numpy() - held
    atoms = np.column_stack([each.predict(NEW) for each in refits]) + errors
    weights = DATA["w"].to_numpy()
    fit = cs.conformal("y ~ x0", DATA, sampling="w")
    for new, own in ((NEW, NEW["w"]), (NEW.drop(columns="w"), [weights.max()] * 8)):
        expected = [
            weighted_bounds(*each, 0.1) for each in zip(atoms, [weights] * 8, own, strict=True)
        ]
        assert_allclose(ends(fit.predict(new, 0.8)), expected)
    expected = [
        weighted_bounds(held[i] + np.delete(errors, i), np.delete(weights, i), weights[i], 0.1)
        for i in range(60)
    ]
    assert_allclose(ends(fit.predict(level=0.8)), expected)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "gamma", "binomial"])
def test_weighted_moves_are_those_of_folds(family):
    data = simulate(family, 50, 4)
    fit = cs.conformal("y ~ x0", data, family, sampling="w", seed=1)
    folds = fit.update(method="cv+", folds=np.arange(50))
    assert_allclose(ends(fit.predict(NEW, 0.7)), ends(folds.predict(NEW, 0.7)), 1e-6)


@pytest.mark.parametrize("arguments", [{}, {"cluster": "c"}])
def test_the_held_out_crps_is_that_of_the_listed_atoms(arguments):
    dist = cs.conformal("y ~ x0", DATA, sampling="w", **arguments).distribution()
    listed = dist._distribution.crps(DATA["y"].to_numpy(), lambda values: values)
    assert_allclose(dist.crps(DATA["y"]), listed)
    assert_allclose(dist.median(), dist._distribution.quantile(Fraction(1, 2)))


def test_the_scale_of_the_weights_changes_nothing():
    fits = [
        cs.conformal("y ~ s(x0)", DATA.assign(w=size * DATA["w"]), sampling="w", seed=1)
        for size in (1, 1e4)
    ]
    assert_frame_equal(*(fit.predict(NEW.drop(columns="w"), 0.8) for fit in fits))


def test_an_informative_sample_covers_its_population():
    rng = np.random.default_rng(5)
    population = simulate("gaussian", 20_000, 6)
    population["w"] = np.where(population["y"] > 1.5, 3, 24)
    sample = population[rng.random(20_000) < 1 / population["w"]]
    fit = cs.conformal("y ~ x0", sample[::2], sampling="w")
    assert fit.evaluate(sample[1::2], 0.9)["coverage"].item() == pytest.approx(0.9, abs=0.035)
    table = fit.predict(population, 0.9, "lower-bound")
    assert (table["lower"] <= population["y"]).mean() == pytest.approx(0.9, abs=0.025)
    plain = fit.update(sampling=None).predict(population, 0.9, "lower-bound")
    assert (plain["lower"] <= population["y"]).mean() < 0.8


def test_a_heavy_weight_is_unbounded():
    fit = cs.conformal("y ~ x0", DATA, sampling="w")
    with pytest.warns(cs.ConformalWarning, match="1 of 2 .* survey weight is too large"):
        table = fit.predict(pd.DataFrame({"x0": 0, "w": [1, 30]}), 0.8)
    assert np.isinf(table["upper"]).tolist() == [False, True]
    with pytest.raises(cs.ConformalError, match="`under_shift` does not combine with `sampling`"):
        fit.under_shift(NEW)


def test_a_table_of_counts_has_no_order_of_arrival():
    with pytest.raises(cs.ConformalError, match="order of arrival"):
        cs.conformal("y ~ x0", DATA, frequency="k").monitor(NEW.assign(k=2))


def test_frequencies_as_categories_and_their_held_out_rows():
    fit = cs.conformal("y ~ x0", DATA.astype({"k": "category"}), frequency="k")
    assert fit.distribution().pvalue(DATA["y"]).index.equals(repeated(DATA).index)
    with pytest.raises(cs.ConformalError, match="missing in row 0"):
        fit.total(NEW.assign(k=[None, *[1] * 7]))
    with pytest.raises(cs.ConformalError, match="differ in `frequency`"):
        cs.compare([fit, fit.update(frequency=None)])
