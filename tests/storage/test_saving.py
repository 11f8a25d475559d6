"""Results survive pickling: now, in a fresh process, and from each stored format."""

import copy
import pickle
import pickletools
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import simulate
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression

import conformal_stats as cs
from conformal_stats import storage

DATA = simulate("poisson", 120, 1).assign(secret=np.arange(120) + 0.123456789)
DATA = DATA.assign(c=np.arange(120) % 30, day=np.arange(120), n=30)
NEW = simulate("poisson", 25, 2).assign(c=np.arange(15, 40), day=120, n=30)


def results():
    knot = 0.5  # noqa: F841
    formula = "y ~ ns(x0, 2) + I(x1 > knot) + g"
    fit = cs.conformal(formula, DATA, "poisson", exposure="t")
    split = cs.conformal("y ~ x0", DATA[:60], method="split", calibration=DATA[60:], weights="w")
    shifted = split.under_shift(NEW, ratio="~ x0 + x1", rho=0.01, seed=1)
    study = DATA.assign(arm=np.arange(120) % 2)
    series = cs.conformal("y ~ x0", DATA, "poisson", time="day")
    labels = DATA.assign(y=DATA["y"].clip(0, 2))
    panel = DATA.assign(day=119 - DATA.groupby("g").cumcount())
    return {
        "auto": cs.conformal("y ~ s(x0, k=4)", DATA, scale="auto", bounds=(0, None), seed=1),
        "ridge": cs.conformal("y ~ x0 + x1", DATA, penalty="ridge", by="~ x0", seed=1),
        "clusters": cs.conformal("y ~ x0", DATA, "tweedie", cluster="c"),
        "random": cs.conformal("y ~ x0 + (1 | c)", DATA, seed=1),
        "slopes": cs.conformal("y ~ x0 + (x0 | c)", DATA, seed=1),
        "cox": cs.conformal("Surv(t, y > 0) ~ x0", DATA, "cox", seed=1),
        "weibull": cs.conformal("Surv(t, y > 0) ~ x0", DATA, "weibull", seed=1),
        "survey": cs.conformal("y ~ x0", DATA, sampling="w", seed=1),
        "table": cs.conformal("y ~ x0", DATA.assign(k=1 + DATA["c"] % 3), frequency="k", seed=1),
        "panel": cs.conformal("y ~ 1", panel, time="day", series="g"),
        "trials": cs.conformal("cbind(y, n - y) ~ x0", DATA, "quasibinomial"),
        "ordinal": cs.conformal("y ~ x0", labels, "ordinal", seed=1),
        "by class": cs.conformal("y ~ x0", labels, "multinomial", by="y", seed=1),
        "rolling": series,
        "aci": series.update(method="aci"),
        "backtest": series.backtest(level=0.5),
        "weighted jackknife+": cs.conformal("y ~ x0", DATA).under_shift(NEW, seed=1),
        "unlogged": cs.conformal("log(y + 1) ~ x0", DATA).distribution(NEW, back_transform=True),
        "fit": fit,
        "cv+": cs.conformal("y ~ x0", DATA, "negative_binomial", scale="~ x0", by="g", seed=1),
        "cqr": split.update(score="cqr"),
        "full": split.update(method="full"),
        "distribution": shifted.distribution(NEW),
        "shifted": shifted,
        "debiased": split.under_shift(NEW, debias=True, seed=1),
        "effects": cs.treatment_effects("y ~ x0", study, "arm", propensity="~ x1", seed=1),
        "homeostasis": fit.homeostasis(NEW, "y ~ x0 + x1"),
        "study": cs.coverage_study(cs.designs.linear, {"a": "y ~ z"}, reps=2, seed=1),
        "comparison": cs.compare({"a": fit}),
        "summary": fit.summary(),
        "robust errors": cs.conformal("y ~ x0", DATA, cov_type="HC3"),
        "mixed counts": cs.conformal("y ~ x0 + (1 | c)", DATA, "poisson", seed=1),
        "contrasts": fit.contrasts("g"),
        "gaps": fit.distribution(NEW.assign(x1=NEW["x1"][::2]), missing="refit"),
        "foreseen": cs.conformal("y ~ x0", DATA).homeostasis(NEW, level=0.8),
    }


def numbers(result, new):
    """What a user would ask of each kind of result."""
    if isinstance(result, cs.Homeostasis):
        return np.append(result.table, result.shifts(0))
    if isinstance(result, cs.CoverageStudy):
        return result.table[["coverage", "width"]].to_numpy()
    if isinstance(result, cs.Summary):
        return result.coefficients.to_numpy()
    if isinstance(result, cs.PredictiveDistribution):
        return result.pv(2.0).to_numpy()
    table = result if isinstance(result, pd.DataFrame) else result.predict(new, 0.5)
    return table.drop(columns="labels", errors="ignore").to_numpy(float)


@pytest.fixture(scope="module")
def made():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*calibrated on all rows")
        return results()


# By format, the stored results whose numbers the changelog lists as changed.
_SHIFTED = {"distribution", "shifted", "debiased", "effects"}
CHANGED = {
    1: {"fit", "cv+", *_SHIFTED},
    2: {*_SHIFTED, "weighted jackknife+", "rolling", "aci", "clusters", "auto", "ridge", "random"},
    3: {"panel", "rolling", "aci", "effects", "cox", "weibull"},
    4: set(),
}


def load(version):
    with warnings.catch_warnings(record=True, action="always") as caught:
        stored = pickle.loads(Path(__file__).with_name(f"format_{version}.pickle").read_bytes())
    return stored, " ".join(str(each.message) for each in caught)


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_each_format_opens(version):
    stored, _ = load(version)
    assert stored["results"].keys() == stored["numbers"].keys() != set()
    for name, result in stored["results"].items():
        found = numbers(result, stored["new"])
        if name not in CHANGED[version]:
            assert_allclose(found, stored["numbers"][name], 1e-6, 1e-8, err_msg=name)
        assert repr(result.summary() if hasattr(result, "summary") else result)
        assert_allclose(numbers(pickle.loads(pickle.dumps(result)), stored["new"]), found, 1e-9)
    assert len(stored["results"]["homeostasis"].plot()) == 2


def test_loading_says_what_has_changed():
    assert "floor" in load(1)[1]
    assert all("bounded features" in load(version)[1] for version in (1, 2))
    assert "two-part working law" in load(2)[1]
    assert "Forecasts now come" in load(2)[1]
    assert all("each arm on all its rows" in load(version)[1] for version in (1, 2, 3))
    assert load(4)[1] == ""


def test_loading_checks_the_stored_answers(monkeypatch):
    stored = pickle.dumps(cs.conformal("y ~ x0", DATA, "poisson"))
    with monkeypatch.context() as patch:
        # The draws are stored, so another way to draw them changes nothing.
        patch.setattr("conformal_stats.core.scores.base.draws_for", lambda *_: np.full(120, 0.5))
        pickle.loads(stored)
    monkeypatch.setattr(
        "conformal_stats.core.scores.quantile.floor_of_means", lambda _, rows: 0 * rows + 3.0
    )
    with pytest.warns(cs.ConformalWarning, match="'scores' and 'intervals' differ") as caught:
        pickle.loads(stored)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
def test_a_fit_in_format_1_keeps_its_score_until_it_is_updated():
    fit = pickle.loads(Path(__file__).with_name("format_1.pickle").read_bytes())["results"]["fit"]
    assert "pearson score" in repr(fit.summary())
    assert "quantile score" in repr(fit.update(score=None).summary())


def test_round_trips(made):
    for result in made.values():
        loaded = pickle.loads(pickle.dumps(result))
        assert type(loaded) is type(result)
        for twin in (loaded, copy.deepcopy(result)):
            assert_allclose(numbers(twin, NEW), numbers(result, NEW), 1e-12)
            assert repr(twin) == repr(result)


def test_a_pickle_names_no_internal_class_and_no_unused_column(made):
    stored = pickle.dumps(made)
    names = {text for _, text, _ in pickletools.genops(stored) if isinstance(text, str)}
    libraries = ("conformal_stats", "pandas", "patsy", "statsmodels", "scipy")
    assert {name for name in names if name.startswith(libraries)} == {"conformal_stats.storage"}
    assert DATA["secret"].to_numpy()[5:6].tobytes() not in stored


def test_in_a_fresh_process(tmp_path):
    forest = cs.conformal("y ~ x0 + g", DATA, method="split", learner=RandomForestRegressor(3))
    fits = [forest, forest.under_shift(NEW, ratio=LogisticRegression())]
    path = tmp_path / "fits.pickle"
    path.write_bytes(pickle.dumps((fits, NEW)))
    code = (
        "import pickle, sys; fits, new = pickle.load(open(sys.argv[1], 'rb'));"
        "print(*(fit.predict(new, 0.5).to_numpy().sum() for fit in fits))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert_allclose(np.array(printed, float), [numbers(fit, NEW).sum() for fit in fits], 1e-12)


def secret_ratio(rows):
    return 1 + rows["secret"] / 100


def test_a_loaded_fit_says_which_columns_it_lacks():
    secret = np.zeros(120)  # noqa: F841
    whole = cs.conformal("y ~ x0", DATA, method="split", seed=1)
    fit = pickle.loads(pickle.dumps(whole))
    for call in (
        lambda: fit.update(". ~ . + secret"),
        lambda: fit.update(by="secret"),
        lambda: fit.homeostasis(reference="y ~ log(secret)"),
        lambda: fit.under_shift(ratio=secret_ratio),
    ):
        with pytest.raises(cs.ConformalError, match="loaded from a pickle"):
            call()
    with pytest.warns(cs.ConformalWarning, match="goes unseen"):
        fit.homeostasis(NEW)
    assert "secret" in fit.update(". ~ . + secret", data=DATA).params
    shifted = whole.under_shift(ratio=secret_ratio)
    assert_allclose(pickle.loads(pickle.dumps(shifted)).predict(DATA), shifted.predict(DATA))


def test_a_newer_format_is_refused():
    with pytest.raises(cs.ConformalError, match="upgrade"):
        storage.restore(storage.FORMAT + 1, "fit", {})


@pytest.mark.parametrize(
    ("formula", "arguments", "words"),
    [
        ("y ~ x0 + (x0 | c)", {"family": "poisson"}, "marginal likelihood"),
        ("y ~ x0 + (1 | c)", {}, "before. Its totals"),
        ("y ~ s(x0)", {}, "Its totals"),
        ("y ~ poly(x0, 12)", {}, "cut back"),
        ("y ~ I((x0 > 0) | (x1 > 0))", {"family": "poisson"}, None),
        ("Surv(t, y > 0) ~ x0", {"family": "cox"}, "median"),
        ("y ~ 1", {"time": "working_day"}, "calendar"),
        ("y ~ 1", {"time": "month"}, "no doubt. All rows"),
    ],
)
def test_a_fit_in_format_3_warns_only_of_what_touches_it(formula, arguments, words):
    data = DATA.assign(
        working_day=pd.bdate_range("2020-01-01", periods=120),
        month=pd.date_range("2010-01-01", periods=120, freq="MS"),
    )
    _, (_, kind, state) = cs.conformal(formula, data, seed=1, **arguments).__reduce__()
    with warnings.catch_warnings(record=True, action="always") as caught:
        storage.restore(3, kind, state)
    assert [words in str(each.message) for each in caught] == ([True] if words else [])


def test_a_distribution_whose_columns_have_changed_opens_and_says_so():
    _, (_, kind, state) = cs.conformal("y ~ x0 + g", DATA).distribution(NEW).__reduce__()
    state["source"] = cs.conformal("y ~ x0", DATA)
    loaded = storage.restore(3, kind, state)
    with pytest.raises(cs.ConformalError, match="Ask the fit for it again"):
        loaded.median()
