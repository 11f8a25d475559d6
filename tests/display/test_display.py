"""Summaries, plots and progress."""

import io
import subprocess
import sys

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import ends, simulate
from scipy import stats

import conformal_stats as cs
from conformal_stats import blocks

ODD = r"<b>$\frac$ & y"
DATA = simulate("gaussian", 200, 1).rename(columns={"y": ODD, "x0": "_$x$"})
DATA["g"] = DATA["g"].map({"a": "$a^$", "b": "<i>"})
FORMULA = f"`{ODD.replace(chr(92), 2 * chr(92))}` ~ `_$x$` + g"
FIT = cs.conformal(FORMULA, DATA, method="split", seed=1)
STUDY = DATA.assign(t=np.arange(200) % 2)


def study():
    return cs.coverage_study(cs.designs.linear, {ODD: "y ~ z"}, reps=2, seed=1)


PLOTS = {
    "bands": lambda: FIT.plot(),
    "factor": lambda: FIT.plot("g", 0.9),
    "no predictor": lambda: FIT.update(". ~ 1").plot(),
    "pv": lambda: FIT.distribution(DATA)[0].plot(),
    "envelopes": lambda: FIT.distribution(DATA)[:5].plot("envelope"),
    "curves": lambda: cs.plot_curves({ODD: FIT.distribution(DATA)[0], "_b": stats.poisson(2)}),
    "sets": lambda: cs.plot_intervals({ODD: FIT.distribution(DATA)[0], "_b": stats.norm()}),
    "homeostasis": lambda: FIT.homeostasis(DATA).plot(),
    "right model": lambda: FIT.homeostasis(DATA, FORMULA).plot(),
    "weights": lambda: FIT.under_shift(DATA).plot(),
    "no weights": lambda: FIT.under_shift().plot(),
    "sensitivity": lambda: FIT.under_shift().sensitivity(DATA).plot(),
    "effects": lambda: cs.treatment_effects(FORMULA, STUDY, "t", seed=1).plot(0.8),
    "comparison": lambda: cs.compare({ODD: FIT}).plot(),
    "study": lambda: study().plot(),
}


@pytest.mark.parametrize("name", PLOTS)
def test_plots_draw_users_text_as_text(name):
    style = dict(mpl.rcParams)
    axes = np.ravel(PLOTS[name]())
    axes[0].figure.savefig(io.BytesIO(), dpi=30)
    assert all(each.get_xlabel() and each.has_data() for each in axes)
    assert dict(mpl.rcParams) == style


def test_legends_keep_every_name():
    assert len(PLOTS["curves"]().get_legend().get_texts()) == 2


def test_count_bars_fill_the_set():
    dist = cs.conformal("y ~ x0", simulate("poisson", 200, 2), "poisson").distribution({"x0": [2]})
    ax = plt.subplots()[1]
    assert dist.plot(level=0.8, ax=ax) is ax
    filled = [bar.get_center()[0] for bar in ax.containers[0]]
    lower, upper = ends(dist.interval(0.8))[0]
    assert_allclose(filled, np.arange(lower, upper + 1))
    assert_allclose(ax.containers[0].datavalues, dist.curve(np.round(filled))["pv"])


def test_bands_hold_other_predictors_at_typical_values():
    data = simulate("gaussian", 201, 3)
    data["day"] = pd.date_range("2020-01-01", periods=201)
    fit = cs.conformal("y ~ x0 + day + g", data)
    x, fitted = fit.plot().lines[0].get_data()
    typical = pd.DataFrame({"x0": x, "day": data["day"][100], "g": data["g"].mode()[0]})
    assert_allclose(fitted, fit.predict(typical)["fit"])
    assert fit.plot("day").get_xlabel() == "day"
    with pytest.raises(cs.ConformalError, match="not a predictor"):
        fit.plot("x1")


@pytest.mark.parametrize(
    "result",
    [
        lambda: FIT,
        lambda: FIT.homeostasis(DATA),
        lambda: FIT.under_shift(DATA),
        lambda: cs.treatment_effects(FORMULA, STUDY, "t", seed=1),
        study,
    ],
)
@pytest.mark.filterwarnings("ignore:.* intervals at level 95% are unbounded")
def test_summaries_escape_users_text(result):
    result = result()
    summary = result.summary()
    page = summary._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<i>" not in page
    assert "<b>$" not in page
    assert "<b>$" in repr(summary)
    assert all(isinstance(table, pd.DataFrame) for table in summary.tables.values())
    assert len(repr(result)) < 120


def test_the_summary_of_a_fit():
    data = simulate("gaussian", 104, 4)
    data.loc[:3, "x0"] = np.nan
    fit = cs.conformal("y ~ x0", data)
    summary, held = fit.summary(0.9), fit.predict(level=0.9, classical=True).dropna()
    text = " ".join(repr(summary).split())
    assert "100 (4 dropped for missing values)" in text
    assert "at least 80%, and about 90% in practice" in text
    assert summary.coverage.loc["all", "coverage"] == data["y"][4:].between(*ends(held).T).mean()
    expected = [
        (held.upper - held.lower).mean(),
        (held.classical_upper - held.classical_lower).mean(),
    ]
    assert_allclose(summary.widths.iloc[0], expected)
    assert summary.scores["median"].item() == fit.scores.median()


def test_only_slow_work_reports_progress(monkeypatch, capsys):
    data = simulate("gaussian", 100, 5)
    cs.conformal("y ~ x0", data, method="cv+")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(blocks, "PATIENCE_SECONDS", -1)
    cs.conformal("y ~ x0", data, method="cv+")
    log = capsys.readouterr().err
    assert "Refitting" in log
    assert "\r" not in log


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(blocks, "PATIENCE_SECONDS", -1)
    assert list(blocks.progress(range(3), 3, "Counting")) == [0, 1, 2]
    assert "\rCounting" in sys.stderr.getvalue()


def test_points_and_lines_show_on_a_dark_background():
    with plt.style.context("dark_background"):
        points = FIT.plot().collections[-1]
        lines = FIT.distribution(DATA)[0].plot("envelope").lines
    assert_allclose(points.get_facecolor()[0, :3], 1)
    assert all(sum(mpl.colors.to_rgb(line.get_color())) > 1 for line in lines)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "negative_binomial", "tweedie"])
def test_summaries_print_to_a_windows_stream(family):
    fit = cs.conformal("y ~ x0", simulate("negative_binomial", 100, 1), family)
    for summary in (fit.summary(), fit.homeostasis().summary(), cs.Summary("1 − 2", ["3 ≤ 4"])):
        stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
        print(summary, file=stream, flush=True)
        assert stream.buffer.getvalue().decode("cp1252").split() == repr(summary).split()


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("calls", [0, 1])
def test_an_interrupt_leaves_the_fit_usable(family, calls, monkeypatch):
    from conformal_stats.core.atoms.pool import Pool

    data, plain, left = simulate(family, 3000, 6), Pool.limits, iter(range(calls))
    fit = cs.conformal("y ~ x0", data, family)
    dist = fit.distribution(data)

    def interrupted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return plain(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pool, "limits", interrupted)
        dist.interval()
    assert_allclose(ends(dist.interval()), ends(fit.update().predict(data)))


def test_importing_loads_nothing_heavy():
    code = "import sys, conformal_stats; print(*{m.partition('.')[0] for m in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "statsmodels", "sklearn", "joblib", "tqdm"} & set(loaded)
