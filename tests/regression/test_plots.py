"""The plots of a fit: what they hold, and along which kinds of predictor."""

import datetime as dt
import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import simulate

import conformal_stats as cs


def strong(family):
    """Data in which the held predictors move the response far more than its noise does."""
    data = simulate(family, 800, 1)
    is_b = data["g"] == "b"
    if family == "gaussian":
        return data.assign(y=data["y"] * (1 + 3 * is_b) + 8 * data["x1"])
    mean = np.exp(2 + 0.5 * data["x0"] + data["x1"] + is_b)
    rng = np.random.default_rng(2)
    return data.assign(y=rng.poisson(mean) if family == "poisson" else rng.gamma(9, mean / 9))


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ x0 + x1 + g", "gaussian", {}),
        ("y ~ x0 + x1 + g", "gaussian", {"by": "g"}),
        ("y ~ x0 + x1 + g", "gaussian", {"score": "cqr", "method": "split", "seed": 1}),
        ("y ~ x0 + x1 + g", "poisson", {}),
        ("y ~ x0 + x1 + g", "gamma", {"scale": "~ x1", "seed": 1}),
        ("log(y) ~ x0 + x1 + g", "gaussian", {}),
    ],
)
def test_a_band_holds_its_share_of_the_points(formula, family, options):
    data = strong("gamma" if formula.startswith("log") else family)
    fit = cs.conformal(formula, data, family, **options)
    ax = fit.plot("x0", at={"x1": 0.5, "g": "b"}, back_transform=True)
    x, y = np.asarray(ax.collections[-1].get_offsets()).T
    band = fit.predict(pd.DataFrame({"x0": x, "x1": 0.5, "g": "b"}), back_transform=True)
    assert 0.93 < np.mean((band["lower"] <= y) & (y <= band["upper"])) < 0.985
    assert ax.get_title() == "Points are moved to x1=0.5, g=b"
    assert ax.get_ylabel() == "y"


def test_with_one_predictor_the_points_are_the_data():
    data = strong("gaussian")
    ax = cs.conformal("y ~ x0", data).plot()
    assert_allclose(ax.collections[-1].get_offsets(), data[["x0", "y"]])
    assert ax.get_title() == ""


TIMES = {
    "t": pd.period_range("2001-01", periods=90, freq="M"),
    "t (days)": pd.to_timedelta(np.arange(90), "D"),
    "t (hour of the day)": [dt.time(minute // 6, minute % 6 * 10) for minute in range(90)],
    "zoned": pd.date_range("2020-03-01", periods=90, tz="Europe/Paris"),
    "dates": [dt.date(2020, 1, 1) + dt.timedelta(day) for day in range(90)],
}


@pytest.mark.parametrize("name", TIMES)
def test_plots_along_times_and_beside_them(name):
    data = simulate("gaussian", 90, 3).assign(t=TIMES[name])
    fit = cs.conformal("y ~ t + x0", data)
    ax = fit.plot("t")
    ax.figure.savefig(io.BytesIO(), dpi=20)
    expected = fit.predict(data.assign(x0=data["x0"].sort_values().iloc[44]))["fit"]
    assert_allclose(ax.lines[0].get_ydata(), expected)
    assert ax.get_xlabel() == (name if name.startswith("t") else "t")
    assert fit.plot("x0").get_title() == f"Points are moved to t={TIMES[name][44]}"


def test_an_empty_cell_is_a_gap():
    data = simulate("gaussian", 150, 4).assign(h=np.array(list("pqr"))[np.arange(150) % 3])
    data = data[(data["g"] != "b") | (data["h"] != "r")]
    bars = cs.conformal("y ~ g * h", data).plot("h", 0.9, at={"g": "b"}).containers[0]
    assert np.isnan(bars.datavalues).tolist() == [False, False, True]


@pytest.mark.parametrize("family", ["binomial", "multinomial", "ordinal"])
def test_lanes_show_which_labels_are_in_the_set(family):
    data = simulate("gaussian", 300, 5).assign(h=np.arange(300) % 3)
    cuts = [1.8] if family == "binomial" else [1.2, 2.4]
    data["y"] = np.digitize(data["y"] + data["h"], cuts)
    fit = cs.conformal("y ~ factor(h)", data, family, seed=1)
    lanes = fit.plot("h", 0.8).containers
    sets = fit.predict({"h": [0, 1, 2]}, 0.8)["labels"]
    for label, lane in enumerate(lanes):
        assert np.isfinite(lane.datavalues).tolist() == [label in held for held in sets]
    assert len(fit.plot_scores()) == 3


def test_mistakes_in_at():
    fit = cs.conformal("y ~ x0 + g", strong("gaussian"))
    mistakes = {"not a predictor": {"x1": 1}, "runs along": {"x0": 1}, "one value": {"g": ["a"]}}
    for message, at in (mistakes | {"'z'": {"g": "z"}}).items():
        with pytest.raises(cs.ConformalError, match=message):
            fit.plot(at=at)


def test_the_scores_and_their_coverage():
    data = strong("gaussian")
    fit = cs.conformal("y ~ x0 + x1", data)
    against_fit, against_normal, coverage = fit.plot_scores(0.8)
    expected = np.column_stack([fit.predict(data)["fit"], fit.scores])
    assert_allclose(against_fit.collections[0].get_offsets(), expected)
    assert against_normal.collections[0].get_offsets()[-1, 1] == fit.scores.max()
    assert coverage.lines[0].get_ydata().astype(float).mean() == pytest.approx(0.8, abs=0.002)


def test_a_distribution_marks_the_set_that_predict_fell_back_to():
    data = simulate("gaussian", 32, 6)
    fit = cs.conformal("y ~ x0", data)
    with pytest.warns(cs.ConformalWarning, match="both tails share the misses") as caught:
        ax = fit.distribution(data[:1]).plot()
    assert len(caught) == 1
    assert ax.get_legend().get_texts()[0].get_text() == "95% symmetric set"


def band_of_the_mean(ax):
    (band,) = [each for each in ax.collections if each.get_label() == "95% for the mean"]
    return pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1].agg(["min", "max"])


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial"])
def test_each_panel_has_its_own_points_and_the_band_of_its_mean(family):
    data = simulate(family, 200, 1)
    fit = cs.conformal("y ~ x0 * g", data, family)
    axes = fit.plot("x0", by="g", confidence=True)
    for ax, (level, rows) in zip(axes, data.groupby("g"), strict=True):
        assert ax.get_title() == f"g={level}"
        points = np.asarray(ax.collections[-1].get_offsets())
        assert_allclose(points, rows[["x0", "y"]], atol=0.1 if family == "binomial" else 0)
        band = band_of_the_mean(ax)
        assert_allclose(band.index[[0, -1]], [rows["x0"].min(), rows["x0"].max()])
        limits = fit.predict({"x0": band.index, "g": level}, interval="confidence")
        assert_allclose(band, limits[["lower", "upper"]])


def test_a_number_gets_a_panel_at_each_quartile():
    axes = cs.conformal("y ~ x0 * x1 + g", simulate("gaussian", 300, 1)).plot(by="x0")
    assert [ax.get_xlabel() for ax in axes] == ["x1"] * 3
    assert sum(len(ax.collections[-1].get_offsets()) for ax in axes) == 300


def test_a_mixed_fit_shows_the_population_and_its_levels():
    data = simulate("gaussian", 120, 1).assign(unit=np.arange(120) % 4)
    data["y"] += 2 * data["unit"]
    fit = cs.conformal("y ~ x0 + (1 | unit)", data, seed=1)
    ax = fit.plot("x0", by="unit", confidence=True)
    band = band_of_the_mean(ax)
    assert_allclose(band, fit.means({"x0": band.index})[["lower", "upper"]])
    for line, points, (_, rows) in zip(
        ax.lines[1:], ax.collections[1:], data.groupby("unit"), strict=True
    ):
        assert_allclose(np.asarray(points.get_offsets()), rows[["x0", "y"]])
        assert_allclose(line.get_ydata(), fit.predict(rows.sort_values("x0"))["fit"])
    assert len(fit.update(". ~ . + g").plot("x0", by="g")) == data["g"].nunique()


def test_survival_curves_by_group():
    data = simulate("gamma", 150, 1).assign(status=1)
    fit = cs.conformal("Surv(y, status) ~ x0 + g", data, "weibull", seed=1)
    assert [ax.get_title() for ax in fit.plot(by="g")][:2] == ["At g=a", "At g=b"]
    with pytest.raises(cs.ConformalError, match="plot the table of means"):
        fit.plot(confidence=True)
    assert fit.means("g").plot().get_ylabel().startswith("median of")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "h"}, "by='h' is not a predictor"),
        ({"by": "x0"}, "cannot also be `x`"),
        ({"by": "g", "at": {"g": "a"}}, "held by `at`"),
        ({"by": ["g"]}, "the name of one column"),
        ({"confidence": 0.9}, "set its level in `levels`"),
    ],
)
def test_mistakes_in_by(options, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal("y ~ x0 + g", simulate("gaussian", 60, 1)).plot("x0", **options)


@pytest.mark.parametrize("terms", ["factor(k) + x1:k", "factor(2 * k) + x1"])
def test_a_number_that_is_also_a_factor_is_drawn_at_its_levels(terms):
    data = simulate("gaussian", 200, 1).assign(k=np.tile([1, 2, 4, 8], 50))
    fit = cs.conformal(f"y ~ {terms}", data)
    ax = fit.plot("k", levels=[0.8], at={"x1": 0.5})
    expected = fit.predict({"k": [1, 2, 4, 8], "x1": 0.5}, level=0.8)
    assert [each.get_text() for each in ax.get_xticklabels()] == ["1", "2", "4", "8"]
    assert_allclose([bar.get_y() for bar in ax.patches], expected["lower"])
    (line,) = (each for each in ax.collections if each.get_label() == "fit")
    assert_allclose([each[0, 1] for each in line.get_segments()], expected["fit"])


def test_a_number_that_makes_a_factor_everywhere_keeps_its_line():
    fit = cs.conformal("y ~ x0 + I(x0 > 0)", simulate("gaussian", 200, 1))
    assert np.isfinite(fit.plot("x0").lines[0].get_ydata()).sum() == 200


def test_each_labels_probability_can_be_read_from_its_scale():
    data = simulate("gaussian", 200, 1)
    data["k"] = np.digitize(data["y"], data["y"].quantile([0.3, 0.7]))
    fit = cs.conformal("k ~ x0", data, "ordinal", seed=1)
    ax = fit.plot("x0", confidence=True)
    marks = np.reshape([float(each.get_text()) for each in ax.get_yticklabels(minor=True)], (3, 3))
    heights = ax.get_yticks(minor=True).reshape(3, 3)
    lanes = zip(ax.lines, heights, marks, strict=True)
    read = [np.interp(line.get_ydata()[0], *scale) for line, *scale in lanes]
    assert_allclose(read, fit.means({"x0": data["x0"].min()})["estimate"])
