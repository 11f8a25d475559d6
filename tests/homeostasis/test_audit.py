"""The audit, against its definition and in simulation."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn.ensemble import RandomForestRegressor
from statsmodels.api import OLS, add_constant
from statsmodels.stats.multitest import multipletests

import conformal_stats as cs
from conformal_stats.prediction import audit


def draw(rng, rows=200, spread="0 * a + 1", bend=0.0):
    rng = np.random.default_rng(rng)
    data = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("abc"))
    data["g"] = rng.choice(list("pqr"), rows, p=[0.5, 0.35, 0.15])
    errors = rng.standard_t(5, rows) * data.eval(spread)
    return data.assign(y=3 * data["a"] + bend * data["c"] ** 2 + errors)


def test_the_table_follows_its_definition():
    data = draw(1, 400, "exp(0.2 * b)").round({"c": 1})
    fit = cs.conformal("y ~ a + b + c", data)
    table = fit.audit(0.9, along="g")
    z = stats.norm.ppf((stats.rankdata(fit.scores) - 0.5) / 400)
    held_out = fit.predict(level=0.9)
    covered = data["y"].between(held_out["lower"], held_out["upper"])
    values = data[list("abc")].assign(**{"fitted value": fit.model.fittedvalues})
    shares = (values.rank() - 0.5) / 400
    designs = {name: np.column_stack([u, u**2]) for name, u in shares.items()}
    designs["g"] = pd.get_dummies(data["g"], drop_first=True, dtype=float)
    pvalues = [
        stats.chi2.sf(400 * sum(OLS(t, add_constant(x)).fit().rsquared for t in (z, z**2)), 4)
        for x in designs.values()
    ]
    assert_allclose(table["pvalue"][list(designs)], multipletests(pvalues, method="holm")[1], 1e-6)
    assert table["pvalue"].is_monotonic_increasing
    for name, parts in (*(5 * shares).astype(int).items(), ("g", data["g"])):
        least = covered.groupby(parts).agg(["mean", "sum", "size"]).nsmallest(1, "mean").iloc[0]
        limits = stats.binomtest(int(least["sum"]), int(least["size"])).proportion_ci()
        found = table.loc[name, ["n", "coverage", "coverage_lower", "coverage_upper"]]
        assert_allclose(found.astype(float), [least["size"], least["mean"], *limits])


def in_clusters(rng):
    school = np.arange(300) // 10
    b, effect = rng.normal(size=(2, 30))[:, school]
    data = draw(rng, 300)
    return data.assign(school=school, b=b, y=data["y"] + effect)


def with_rare_levels(rng):
    shares = 1 / np.arange(1, 13) ** 1.3
    return draw(rng).assign(g=rng.choice(list("abcdefghijkl"), 200, p=shares / shares.sum()))


def of_counts(rng):
    data = draw(rng)
    return data.assign(y=rng.poisson(np.exp(0.7 * data["a"])))


def weighted(rng):
    return draw(rng).assign(weight=rng.lognormal(0, 0.7, 200))


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (with_rare_levels, {}),
        (in_clusters, {"cluster": "school"}),
        (weighted, {"sampling": "weight"}),
        (of_counts, {"family": "poisson"}),
        (draw, {"method": "split"}),
        (lambda rng: draw(rng, 300, "1 + 2 * (g == 'q')"), {"by": "g"}),
    ],
)
def test_it_keeps_its_size(make, arguments):
    rng = np.random.default_rng(2)
    fits = (cs.conformal("y ~ .", make(rng), seed=rng, **arguments) for _ in range(50))
    # A size of 5% gives more than 6 once in 85.
    assert sum(fit.audit(0.8)["pvalue"].iloc[0] <= 0.05 for fit in fits) <= 6


def test_the_fits_own_sampling_error_is_no_finding_in_new_rows():
    rng = np.random.default_rng(3)
    fits = (cs.conformal("y ~ .", draw(rng, 300)) for _ in range(60))
    assert sum(fit.audit(newdata=draw(rng, 900))["pvalue"].iloc[0] <= 0.05 for fit in fits) <= 7


@pytest.mark.parametrize(
    ("departure", "name", "moves"),
    [
        ({"spread": "exp(0.35 * b)"}, "b", "spread"),
        ({"bend": 0.35}, "c", "centre"),
        ({"spread": "1 + (g == 'r')"}, "g", "spread"),
    ],
)
def test_it_finds_each_departure_and_its_kind(departure, name, moves):
    rng = np.random.default_rng(4)
    worst = [cs.conformal("y ~ .", draw(rng, **departure)).audit().iloc[0] for _ in range(50)]
    assert sum(line.name == name and moves in line["moves"] for line in worst) >= 38


def test_a_large_sample_rejects_without_calling_coverage_uneven():
    line = cs.conformal("y ~ .", draw(5, 30_000, "exp(0.05 * b)")).audit().iloc[0]
    assert (line.name, line["uneven"]) == ("b", False)
    assert line["pvalue"] < 1e-4


@pytest.mark.parametrize("rows", [600, 9000])
def test_the_summary_has_the_worst_line(rows):
    fit = cs.conformal("y ~ .", draw(6, rows, "exp(0.4 * b)"))
    line = fit.audit().iloc[0]
    assert line["uneven"]
    assert audit.Line(line.name, *line).describe() in " ".join(repr(fit.summary()).split())


def test_the_summary_prefers_an_uneven_line_to_a_smaller_pvalue():
    data = draw(7, 3000, "1 + (g == 'r')")
    data["y"] -= 1.2 * np.sin(3 * data["c"]) * (data["c"].abs() < 0.5) + 0.8 * (
        data["c"].abs() < 0.6
    )
    data.loc[data.index[data["g"] == "r"][70:], ["g", "y"]] = np.nan
    fit = cs.conformal("y ~ .", data.dropna())
    assert fit.audit()["uneven"].head(2).to_dict() == {"c": False, "g": True}
    assert "uneven along 'g'" in " ".join(repr(fit.summary()).split())


def test_a_learners_fitted_value_is_judged_on_new_rows_alone():
    forest = RandomForestRegressor(3, min_samples_leaf=5)
    fit = cs.conformal("y ~ a + b", draw(8), learner=forest, folds=3, seed=1)
    assert set(fit.audit().index) == {"a", "b"}
    assert set(fit.audit(newdata=draw(9)).index) == {"a", "b", "fitted value"}


@pytest.mark.parametrize("arguments", [{"score": "cqr"}, {"by": "~ b"}])
def test_intervals_that_follow_the_spread_are_even(arguments):
    data = draw(10, 1500, "3.5 + b").query("abs(b) < 3")
    plain = cs.conformal("y ~ a + b", data, method="split", seed=1)
    assert plain.audit(0.9).loc["b", "uneven"]
    assert not plain.update(**arguments).audit(0.9)["uneven"].any()


def test_cqr_is_blamed_for_a_bend_and_not_for_its_sampling_error():
    rng = np.random.default_rng(15)

    def rejections(bend):
        tables = (draw(rng, 600, bend=bend) for _ in range(12))
        fits = (
            cs.conformal("y ~ a + c", each, score="cqr", method="split", seed=1) for each in tables
        )
        return sum(fit.audit(0.9)["pvalue"].iloc[0] <= 0.05 for fit in fits)

    assert rejections(0.0) <= 2
    assert rejections(0.4) >= 9


def test_columns_as_users_save_them():
    data = draw(11, 500, "1 + 2 * (b > 1)")
    data["gaps"] = data["b"].mask(data["b"] > 1)
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data["b"].rank() - 1, "D")
    data["flag"] = data["b"] > 1
    data["$name$"] = [f"row {k}" for k in range(500)]
    table = cs.conformal("y ~ a", data).audit(along=["gaps", "day", "flag", "$name$"])
    assert table.loc[["gaps", "day", "flag", "$name$"], "where"].tolist() == [
        "(missing)",
        "2021-02-04 to 2021-05-14",
        "True",
        "(a rare level)",
    ]
    assert table.loc["$name$", "pvalue"] == 1
    loaded = pickle.loads(pickle.dumps(table))
    assert_frame_equal(loaded, table)
    left, _ = loaded.plot()
    left.figure.canvas.draw()
    assert len(left.get_yticklabels()) == len(table)


def test_it_does_not_depend_on_units_or_order():
    data = draw(12, 300, "exp(0.3 * b)")
    other = data.eval("y = 1e6 * y").eval("b = 1e-6 * b").sample(frac=1, random_state=1)
    tables = [cs.conformal("y ~ .", each).audit().drop(columns="where") for each in (data, other)]
    assert_frame_equal(*tables)


def test_bad_input():
    data = draw(13)
    fit = cs.conformal("y ~ a", data)
    with pytest.raises(cs.ConformalError, match="'bb'"):
        fit.audit(along="bb")
    with pytest.raises(cs.ConformalError, match="has the response"):
        fit.audit(along=["b", "y"])
    with pytest.raises(cs.ConformalError, match="'y'"):
        fit.audit(newdata=data.drop(columns="y"))
    with pytest.warns(cs.ConformalWarning, match="has seen"):
        fit.audit(newdata=data)


def test_skewed_errors_of_even_spread_are_not_blamed_on_the_spread():
    rng = np.random.default_rng(14)
    causes = []
    failures = 0
    for _ in range(30):
        data = draw(rng)
        fit = cs.conformal("y ~ .", data.assign(y=data["a"] + rng.exponential(size=200)))
        causes.append(fit.audit()["moves"].iloc[0])
        failures += not fit.homeostasis(reference=". ~ .").checks.loc["errors", "passed"]
    assert causes.count("centre") >= 8
    assert sum("spread" in cause for cause in causes) <= 3
    assert failures <= 1
