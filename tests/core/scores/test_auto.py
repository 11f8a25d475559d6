"""`scale="auto"`, through users' calls."""

import pickle

import numpy as np
import pandas as pd
import pytest
from oracle import simulate
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import conformal_stats as cs
from conformal_stats.core.scores import auto as auto_shape
from conformal_stats.core.scores.auto import fit_shape


def draw(rows, seed):
    """A curved mean, and skewed errors whose spread follows another predictor."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-1, 1, (2, rows))
    y = np.exp(1.5 * x) + np.exp(1.5 * z) * rng.gamma(2, 0.2, rows)
    return pd.DataFrame({"x": x, "z": z, "y": y, "w": rng.uniform(0.5, 2, rows)})


def design(frame):
    return np.column_stack([np.ones(len(frame)), frame["x"], frame["z"]])


def defined_atoms(fitting, scored, new):
    """The responses of new rows that tie with the scores, under a weighted fit to `fitting`."""
    roots = np.sqrt(fitting["w"].to_numpy())
    slopes = np.linalg.lstsq(design(fitting) * roots[:, None], fitting["y"] * roots, rcond=None)[0]
    mean = design(fitting) @ slopes
    weighted = design(fitting) * roots[:, None]
    leverage = np.diag(weighted @ np.linalg.pinv(weighted))
    studentised = (fitting["y"].to_numpy() - mean) * roots / np.sqrt(1 - leverage)
    model = fit_shape(design(fitting), mean, studentised)

    shape = model.at(design(scored), design(scored) @ slopes)
    errors = (scored["y"] - design(scored) @ slopes) * np.sqrt(scored["w"]) - shape.centre
    scores = errors.to_numpy()[:, None] / np.where(errors < 0, shape.lower, shape.upper)[:, None]
    shape = model.at(design(new), design(new) @ slopes)
    errors = shape.centre + scores * np.where(scores < 0, shape.lower, shape.upper)
    return design(new) @ slopes + errors / np.sqrt(new["w"].to_numpy())


@pytest.mark.parametrize("method", ["split", "cv+"])
def test_intervals_equal_refits_that_learn_all_within_each_fold(method):
    data = draw(198, seed=1)
    new = draw(20, seed=2)
    folds = np.arange(198) % 2
    arguments = {"calibration": folds == 0} if method == "split" else {"folds": folds}
    fit = cs.conformal("y ~ x + z", data, method=method, scale="auto", weights="w", **arguments)

    scored = [0] if method == "split" else [0, 1]
    atoms = [defined_atoms(data[folds != k], data[folds == k], new) for k in scored]
    atoms = np.sort(np.vstack(atoms), axis=0)
    rank = (len(atoms) + 1) // 20
    found = fit.predict(new, level=0.9)
    np.testing.assert_allclose(found["lower"], atoms[rank - 1])
    np.testing.assert_allclose(found["upper"], atoms[-rank])


def test_the_fit_stays_the_models_own():
    data = draw(100, seed=3)
    plain = cs.conformal("y ~ x + z", data).predict(data)
    auto = cs.conformal("y ~ x + z", data, scale="auto", seed=1).predict(data)
    np.testing.assert_allclose(auto["fit"], plain["fit"])


@pytest.mark.parametrize(
    "arguments", [{}, {"family": "gamma"}, {"learner": KNeighborsRegressor(1)}], ids=str
)
def test_it_is_sharper_than_the_plain_score_and_covers_where_errors_are_large(arguments):
    new = draw(2000, seed=5)
    plain = cs.conformal("y ~ x + z", draw(800, seed=4), method="cv+", folds=5, seed=1, **arguments)
    auto = plain.update(scale="auto")
    found = auto.evaluate(new, level=0.9).iloc[0]
    assert found["interval_score"] < 0.85 * plain.evaluate(new, level=0.9)["interval_score"].item()
    assert 0.87 < found["coverage"] < 0.95
    assert auto.evaluate(new[new["z"] > 0.6], level=0.9)["coverage"].item() > 0.83


def draw_counts(rows, seed):
    """Counts whose mean is curved in x, and whose dispersion follows z."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-1, 1, (2, rows))
    shape = np.exp(2 - 2.5 * z)
    counts = rng.poisson(np.exp(2 + x + x**2) * rng.gamma(shape, 1 / shape))
    return pd.DataFrame({"x": x, "z": z, "y": counts, "n": counts.max()})


@pytest.mark.parametrize(
    "arguments",
    [
        {"family": "poisson"},
        {"family": "tweedie"},
        {"family": "poisson", "learner": KNeighborsRegressor(5)},
    ],
    ids=str,
)
def test_a_working_law_comes_to_cover_where_counts_are_most_dispersed(arguments):
    records = {None: [], "auto": []}
    for seed in range(1, 6):
        data = draw_counts(800, seed)
        new = draw_counts(600, seed=10 + seed).query("z > 0.5")
        for scale, record in records.items():
            fit = cs.conformal("y ~ x + z", data, method="split", scale=scale, seed=1, **arguments)
            record.append(fit.evaluate(new, level=0.9))
    plain, auto = (pd.concat(record).mean() for record in records.values())
    assert plain["coverage"] < 0.85
    assert auto["coverage"] > 0.87
    assert auto["interval_score"] < 0.9 * plain["interval_score"]


@pytest.mark.parametrize(
    "arguments", [{"family": "poisson"}, {"family": "binomial", "trials": "n"}]
)
def test_a_set_of_counts_holds_just_the_values_with_a_large_pvalue(arguments):
    data = draw_counts(150, seed=3)
    fit = cs.conformal("y ~ x + z", data, scale="auto", folds=3, seed=1, **arguments)
    sets = fit.predict(data[:40], level=0.8)
    distribution = fit.distribution(data[:40])
    for end, step in (("lower", -1), ("upper", 1)):
        assert (distribution.pv(sets[end]) > 0.2).all()
        assert (distribution.pv(sets[end] + step) <= 0.2).all()


def test_labels_are_refused():
    with pytest.raises(cs.ConformalError, match="for numbers"):
        cs.conformal("I(y > 2) ~ x", draw(50, seed=9), "binomial", scale="auto")


def test_split_reaches_its_level_on_few_rows():
    new = draw(200, seed=0)
    coverages = []
    for seed in range(1, 101):
        fit = cs.conformal("y ~ x + z", draw(38, seed), method="split", scale="auto", seed=seed)
        found = fit.predict(new, level=0.8)
        coverages.append(new["y"].between(found["lower"], found["upper"]).mean())
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.035)


def test_a_reweighted_fit_covers_a_shifted_population():
    def ratio(rows):
        return np.exp(2 * rows["z"])

    coverages = []
    for seed in range(10):
        new = draw(300, seed=100 + seed)
        fit = cs.conformal("y ~ x", draw(400, seed), scale="auto", folds=4, seed=seed)
        found = fit.under_shift(ratio=ratio).predict(new, level=0.8)
        is_covered = new["y"].between(found["lower"], found["upper"])
        coverages.append(np.average(is_covered, weights=ratio(new)))
    assert np.mean(coverages) == pytest.approx(0.81, abs=0.04)


def test_a_sample_stands_in_for_many_rows(monkeypatch):
    data = draw(2000, seed=6).sort_values("z")
    whole = cs.conformal("y ~ x + z", data, scale="auto", seed=1).evaluate(draw(500, seed=7))
    monkeypatch.setattr(auto_shape, "MOST_ROWS", 500)
    part = cs.conformal("y ~ x + z", data, scale="auto", seed=1).evaluate(draw(500, seed=7))
    assert part["width"].item() != whole["width"].item()
    assert part["width"].item() == pytest.approx(whole["width"].item(), rel=0.1)


def test_a_stored_fit_trains_no_estimator_again(monkeypatch):
    data = draw(80, seed=8)
    fit = cs.conformal("y ~ x + z", data, scale="auto", learner=LinearRegression(), folds=3, seed=1)
    stored = pickle.dumps(fit)
    monkeypatch.setattr(LinearRegression, "fit", lambda *_: pytest.fail("It was trained."))
    pd.testing.assert_frame_equal(pickle.loads(stored).predict(data), fit.predict(data))


@pytest.mark.parametrize(
    "arguments", [{"method": "jackknife+"}, {"method": "full"}, {"score": "cqr"}]
)
def test_what_does_not_combine_is_refused(arguments):
    with pytest.raises(cs.ConformalError, match="scale"):
        cs.conformal("y ~ x", draw(50, seed=9), scale="auto", **arguments)


@pytest.mark.filterwarnings("ignore:The intervals of rows")
def test_rows_that_the_fit_passes_through_do_not_shrink_the_spread():
    rng = np.random.default_rng(0)

    def rare_events(rows):
        events = (rng.random((rows, 70)) < rng.random((rows, 1)) ** 4 / 5).astype(int)
        return pd.DataFrame(events).add_prefix("e").assign(y=rng.normal(size=rows))

    data = rare_events(140)
    new = rare_events(100)
    plain = cs.conformal("y ~ .", data, method="cv+", seed=1)
    auto = plain.update(scale="auto")
    widths = [fit.evaluate(new, level=0.9, unseen="nan")["width"].item() for fit in (plain, auto)]
    assert widths[1] < 1.2 * widths[0]


@pytest.mark.parametrize("terms", ["x0 + h", "x0 * h", "s(x0) + g + h"])
@pytest.mark.parametrize("family", ["gamma", "poisson"])
def test_the_names_of_levels_change_nothing(terms, family):
    data = simulate(family, 300, 31).assign(h=np.tile(["a", "b", "c"], 100))
    renamed = data.replace({"a": "z"})
    tables = [
        cs.conformal(f"y ~ {terms}", rows, family, scale="auto", seed=1).predict(rows[:30], 0.8)
        for rows in (data, renamed)
    ]
    np.testing.assert_allclose(*tables, 1e-5)
