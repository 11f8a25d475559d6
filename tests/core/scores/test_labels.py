"""Sets of labels, against their definitions and by simulation."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from statsmodels.discrete.discrete_model import MNLogit

import conformal_stats as cs
from conformal_stats.fitting.source import source_of

N = 120
FOLDS = np.arange(N) % 3
PLANS = {
    "cv+": ({"folds": FOLDS}, [np.flatnonzero(fold == FOLDS) for fold in range(3)]),
    "split": ({"calibration": np.arange(N) >= 60}, [np.arange(60, N)]),
}


def labelled(rows, seed, bend=0.0, rare=0.0):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    log_odds = np.column_stack([0 * x, 1.5 * x + bend * x**2, -x - rare])
    y = (random.random((rows, 1)) > softmax(log_odds, axis=1).cumsum(axis=1)).sum(axis=1)
    return pd.DataFrame({"x": x, "y": y})


def forecast_of(fit, new):
    source = source_of(fit)
    return source.distribution(source.fitted.reader.read(new))


def members(fit, new, alpha):
    """Whether each row's set holds each label."""
    sets = forecast_of(fit, new).interval(Fraction(alpha), None)
    count = len(source_of(fit).fitted.design.labels)
    return np.column_stack([sets.covers(np.full(len(new), code)) for code in range(count)])


def refits(data, new, held_sets):
    """For each held-out set: its rows, their probabilities, and those of the new rows."""
    x = np.column_stack([np.ones(len(data)), data["x"]])
    for held in held_sets:
        rest = np.setdiff1d(np.arange(len(data)), held)
        result = MNLogit(data["y"].to_numpy()[rest], x[rest]).fit(disp=False)
        yield (
            held,
            result.predict(x[held]),
            result.predict(np.column_stack([np.ones(len(new)), new["x"]])),
        )


def starts(chances):
    return (chances[:, None, :] * (chances[:, None, :] > chances[:, :, None])).sum(axis=2)


def by_label(distribution, question):
    rows = np.arange(len(distribution.atoms.centre))
    return np.column_stack(
        [question(distribution.ranks(rows, np.full(len(rows), float(code)))) for code in range(3)]
    )


@pytest.mark.parametrize("method", PLANS)
def test_unordered_labels_equal_their_definition(method):
    data = labelled(N, 0)
    new = labelled(40, 1)
    arguments, held_sets = PLANS[method]
    fit = cs.conformal("y ~ x", data, "multinomial", method=method, **arguments)
    fitted = source_of(fit).fitted
    draws = fitted.score.draws(fitted.calibration.rows, fitted.y)
    reached = np.zeros((40, 3))
    passed = np.zeros((40, 3))
    for held, own, chances in refits(data, new, held_sets):
        place = (starts(own) + draws[held, None] * own)[np.arange(len(held)), data["y"][held]]
        reached += (place >= starts(chances)[..., None]).sum(axis=2)
        passed += (place >= (starts(chances) + chances)[..., None]).sum(axis=2)
    count = len(fit.scores)
    distribution = forecast_of(fit, new)
    pvalues = (reached + 1) / (count + 1)
    pvalues[np.arange(40), distribution.atoms.centre.astype(int)] = 1
    assert_allclose(by_label(distribution, lambda ranks: ranks.pv()), pvalues)
    assert_array_equal(members(fit, new, "1/5"), pvalues > 0.2)
    assert_allclose(
        by_label(distribution, lambda ranks: ranks.mass_at_or_below - ranks.mass_below),
        reached - passed,
    )
    errors = (reached - passed) / count - np.eye(3)[new["y"]]
    assert_allclose(distribution.crps(new["y"].to_numpy(float)), (errors**2).sum(axis=1) / 2)


@pytest.mark.parametrize("by", [None, "y"])
@pytest.mark.parametrize("method", PLANS)
def test_sets_by_probability_equal_their_definition(method, by):
    data = labelled(N, 2)
    new = labelled(40, 3)
    arguments, held_sets = PLANS[method]
    score = None if by else "residual"
    fit = cs.conformal("y ~ x", data, "multinomial", method=method, score=score, by=by, **arguments)
    reached = np.zeros((40, 3))
    rivals = np.zeros(3)
    for held, own, chances in refits(data, new, held_sets):
        y = data["y"][held].to_numpy()
        is_rival = (y == np.arange(3)[:, None]) | (by is None)
        reached += ((own[np.arange(len(y)), y] <= chances[..., None]) & is_rival).sum(axis=2)
        rivals += is_rival.sum(axis=1)
    expected = (reached + 1) / (rivals + 1) > 0.5
    likeliest = forecast_of(fit, new).atoms.centre.astype(int)
    needy = ~expected.any(axis=1) | (by is None)
    expected[needy, likeliest[needy]] = True
    assert_array_equal(members(fit, new, "1/2"), expected)

    plain = fit.update(score=None, by=None)
    y = new["y"].to_numpy(float)
    assert_allclose(forecast_of(fit, new).crps(y), forecast_of(plain, new).crps(y))


@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
@pytest.mark.parametrize("method", ["cv+", "split"])
def test_a_wrong_model_reaches_the_level(family, method):
    new = labelled(500, 0, bend=-1)
    coverages = []
    for seed in range(1, 9):
        fit = cs.conformal("y ~ x", labelled(200, seed, bend=-1), family, method=method, seed=seed)
        coverages.append(members(fit, new, "2/5")[np.arange(500), new["y"]].mean())
    assert 0.6 <= np.mean(coverages) <= 0.95


@pytest.mark.parametrize("family", ["multinomial", "ordinal", "binomial"])
def test_a_rare_class_is_covered_on_its_own(family):
    def draw(rows, seed):
        data = labelled(rows, seed, bend=-1, rare=3.6)
        return data.assign(y=data["y"] // 2) if family == "binomial" else data

    new = draw(20_000, 0)
    rare = new[new["y"] == new["y"].max()]
    assert len(rare) / len(new) == pytest.approx(0.035, abs=0.01)
    coverages = []
    for seed in range(1, 13):
        fit = cs.conformal("y ~ x", draw(1500, seed), family, by="y", method="split", seed=seed)
        coverages.append(members(fit, rare, "1/5")[:, -1].mean())
    assert np.mean(coverages) > 0.77
    assert members(fit.update(by=None), rare, "1/5")[:, -1].mean() < 0.6


def test_a_label_seen_once_can_be_left_out():
    data = labelled(60, 4)
    data.loc[0, "y"] = 3
    for family in ("multinomial", "ordinal"):
        fit = cs.conformal("y ~ 1", data, family, method="jackknife+")
        assert np.isfinite(fit.scores).all()
        assert fit.scores.idxmax() == 0


def test_unordered_labels_have_no_quantiles_and_no_sides():
    data = labelled(60, 5)
    distribution = forecast_of(cs.conformal("y ~ x", data, "multinomial"), data)
    with pytest.raises(cs.ConformalError, match="no order"):
        distribution.quantile(Fraction(1, 2))
    with pytest.raises(cs.ConformalError, match="Leave `interval` out"):
        distribution.interval(Fraction(1, 10), "upper-bound")


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        ("y ~ x", {"score": "pearson"}, 'score="pearson" does not combine'),
        ("y ~ x", {"weights": "w"}, "one label per row"),
        ("y ~ x", {"bounds": (0, 2)}, "continuous response"),
        ("y ~ x", {"scale": "~ x"}, "`scale` does not combine"),
        ("y ~ s(x)", {}, "smooth such as s.x. does not combine"),
        ("y ~ offset(x)", {}, "offset"),
    ],
)
def test_what_labels_cannot_use_is_refused(formula, arguments, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal(formula, labelled(60, 6).assign(w=1.0), "multinomial", **arguments)


def test_a_classifier_gives_the_probabilities():
    data = labelled(150, 7)
    fit = cs.conformal("y ~ x", data, "multinomial", seed=1)
    same = fit.update(learner=LogisticRegression(C=1e9, tol=1e-10))
    assert_allclose(same.scores, fit.scores, atol=0.01)
    assert_array_equal(pickle.loads(pickle.dumps(same)).scores, same.scores)
    with pytest.raises(cs.ConformalError, match="no predict_proba"):
        fit.update(learner=Ridge())
