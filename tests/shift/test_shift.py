"""Weighted, robust and debiased intervals, against the definitions of Ai and Ren (2024)."""

import math
import re
import warnings

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import KINDS, ends, simulate
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn.linear_model import LogisticRegression

import conformal_stats as cs
from conformal_stats.core.ranks import Side, Sign

DATA, NEW = simulate("gaussian", 400, 1), simulate("gaussian", 40, 2).eval("x0 = x0 + 0.3")
FIT = cs.conformal("y ~ x0 + x1", DATA, method="split", seed=1)


def tilt(rows):
    return np.exp(0.3 * rows["x0"])


def weighted_quantile(scores, weights, own, level):
    order = np.argsort(scores)
    mass = np.cumsum(np.append(weights[order], own)) / (weights.sum() + own)
    return np.append(scores[order], np.inf)[np.argmax(mass >= level)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rho", "divergence"), [(0, "kl"), (0.01, "kl"), (0.03, "tv"), (0.02, "chi2")]
)
def test_formula_one_by_brute_force(rho, divergence, kind):
    shifted = FIT.under_shift(ratio=tilt, rho=rho, divergence=divergence)
    table, level = shifted.predict(NEW, 0.8, kind), shifted.inflated_level(0.8)
    scores, weights = FIT.scores.to_numpy(), tilt(DATA.loc[FIT.scores.index]).to_numpy()
    level = (1 + level) / 2 if kind == "equal-tailed" else level
    for side, end, absent in ((-1, "lower", "upper-bound"), (1, "upper", "lower-bound")):
        sided = np.abs(scores) if kind == "symmetric" else side * scores
        cutoffs = np.array([weighted_quantile(sided, weights, own, level) for own in tilt(NEW)])
        assert_allclose(table[end], table["fit"] + side * (np.inf if kind == absent else cutoffs))


@pytest.mark.parametrize("ratio", [None, lambda rows: 0.3 + 0 * rows["x0"]])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial"])
def test_no_shift_is_plain_split_exactly(family, ratio):
    data, new = simulate(family, 198, 3), simulate(family, 30, 4)
    fit = cs.conformal("y ~ x0", data, family, method="split", seed=1)
    shifted = fit.under_shift(ratio=ratio)
    for kind in KINDS:
        assert_frame_equal(*(f.predict(new, 0.9, kind) for f in (fit, shifted)), check_exact=True)
    curves = (f.distribution(new).curve() for f in (fit, shifted))
    assert_frame_equal(*curves, check_exact=True)
    assert_frame_equal(fit.evaluate(new), shifted.evaluate(new))


def test_inflated_levels():
    def level(rho, divergence):
        return FIT.under_shift(rho=rho, divergence=divergence).inflated_level(0.9)

    assert level(0.01, "kl") == pytest.approx(0.937089, abs=5e-7)
    assert level(0.01, lambda t: t * math.log(t)) == pytest.approx(0.937089, abs=5e-7)
    for rho in (0.001, 0.05, 0.3):
        assert level(rho, "tv") == pytest.approx(min(0.9 + rho, 1), abs=1e-12)
        root = (1.8 + rho + np.sqrt(rho**2 + 0.36 * rho)) / (2 + 2 * rho)
        assert level(rho, "chi2") == pytest.approx(root, abs=1e-12)


def test_robust_distributions():
    weighted, robust = (FIT.under_shift(ratio=tilt, rho=r, divergence="tv") for r in (0, 0.04))
    plain, dist, y = weighted.distribution(NEW), robust.distribution(NEW), NEW["y"]
    weights, own = tilt(DATA.loc[FIT.scores.index]).to_numpy(), tilt(NEW)
    atoms = FIT.predict(NEW)[["fit"]].to_numpy() + FIT.scores.to_numpy()
    mass = (atoms < y.to_numpy()[:, None]) @ weights
    assert_allclose(plain.q_minus(y), (mass + own) / (weights.sum() + own))
    assert_allclose(plain.q_plus(y), mass / (weights.sum() + own))
    assert_allclose(dist.q_minus(y), np.minimum(plain.q_minus(y) + 0.04, 1))
    assert_allclose(dist.q_plus(y), np.maximum(plain.q_plus(y) - 0.04, 0), atol=1e-12)
    assert_allclose(dist.pv(y), np.minimum(plain.pv(y) + 0.04, 1))
    assert_allclose(dist.cdf(y), mass / weights.sum())
    assert_allclose(dist.crps(y), oracle.crps(atoms, y, weights))
    assert (dist.cdf(dist.median()) >= 0.5).all()
    assert (dist.cdf(dist.median() - 1e-9) < 0.5).all()
    for end, outward in zip(ends(robust.predict(NEW, 0.8)).T, (-1e-9, 1e-9), strict=True):
        assert (dist.pv(end) > 0.2).all()
        assert (dist.pv(end + outward) <= 0.2).all()


@pytest.mark.parametrize("n", [60, 3000])
def test_weighted_crps_of_counts(n):
    data, new = simulate("poisson", n, 5), simulate("poisson", 8, 6)
    fit = cs.conformal("y ~ x0", data, "poisson", method="split", score="pearson", seed=1)
    mean = fit.predict(new, 0.5)[["fit"]].to_numpy()
    atoms = (mean + np.sqrt(mean) * fit.scores.to_numpy()).round().clip(0)
    expected = oracle.crps(atoms, new["y"], tilt(data.loc[fit.scores.index]).to_numpy())
    assert_allclose(fit.under_shift(ratio=tilt).distribution(new).crps(new["y"]), expected)


@pytest.mark.parametrize("kind", ["symmetric", "equal-tailed"])
def test_debiased_equals_its_definition(kind):
    shifted = FIT.under_shift(NEW, ratio=tilt, rho=0.005, debias=True)
    rows = pd.concat([NEW, simulate("gaussian", 3, 7)])
    table, level = shifted.predict(rows, 0.8, kind), shifted.inflated_level(0.8)
    symmetric, laws = kind == "symmetric", shifted._source.debiasing
    weights = tilt(DATA.loc[FIT.scores.index]).to_numpy()
    for side, end in ((Side.LOWER, "lower"), (Side.UPPER, "upper")):
        sign = Sign(side) if symmetric else Sign.KEPT
        scores = np.abs(FIT.scores) if symmetric else side * FIT.scores
        steps = np.sort(scores)
        source = [(scores <= t) - laws.source.chance(t, side, sign) for t in steps]
        target = np.array([laws.target.chance(t, side, sign) for t in steps])
        for j in range(len(rows)):
            others = np.arange(len(NEW)) != j
            p = np.array(source) @ weights / weights.sum() + target[:, others].mean(axis=1)
            stays = np.minimum.accumulate(p[::-1])[::-1] >= (
                level if symmetric else (1 + level) / 2
            )
            expected = table["fit"].iloc[j] + side * steps[stays].min(initial=np.inf)
            assert table[end].iloc[j] == pytest.approx(expected)


def spread_design(rng):
    def draw(n, centre):
        x = rng.normal(centre, 1, n)
        return pd.DataFrame({"x": x, "y": x + np.exp(0.5 * x) * rng.normal(size=n)})

    return draw(1600, 0), {"shifted": draw(500, 0.8)}


def remedy(formula="y ~ x", **arguments):
    def model(data, new, rng):
        return cs.conformal(formula, data, method="split", seed=rng).under_shift(new, **arguments)

    return model


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
def test_coverage_where_the_spread_depends_on_x():
    def true(rows):
        return np.exp(0.8 * rows["x"])

    def wrong(rows):
        return np.ones(len(rows))

    models = {
        "split": {"formula": "y ~ x", "method": "split"},
        "both wrong": remedy(ratio=wrong, debias="~ 1"),
        "known": remedy(ratio=true),
        "estimated": remedy(),
        "classifier": remedy(ratio=LogisticRegression()),
        "wrong ratio": remedy(ratio=wrong, debias=True),
        "wrong scores": remedy(ratio=true, debias="~ 1"),
    }
    study = cs.coverage_study(
        spread_design, models, reps=25, level=0.9, interval="symmetric", seed=1
    )
    assert study.failures.empty
    assert (study.table["coverage"][:2] < 0.83).all()
    assert study.table["coverage"][2:].between(0.88, 0.92).all()


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
@pytest.mark.parametrize("eta", [0.1, 0.8])
def test_the_simulation_of_ai_and_ren(eta):
    design, rng, results = cs.designs.RobustShift(eta=eta), np.random.default_rng(8), []
    for _ in range(12):
        fit = cs.conformal("y ~ .", design.draw(2000, rng), method="split", seed=rng)
        new = design.draw(1000, rng, shifted=True)
        target = new.drop(columns="y")
        methods = (
            fit,
            fit.under_shift(ratio=design.ratio),
            fit.under_shift(ratio=design.ratio, rho=0.01),
            fit.under_shift(target, ratio="~ x1 + x2", rho=0.01, debias="~ x1 + x2"),
            fit.under_shift(rho=0.01 + eta**2),
        )
        tables = [method.predict(new, 0.9, "symmetric") for method in methods]
        results.append(
            [(new["y"].between(*ends(t).T).mean(), np.median(np.diff(ends(t)))) for t in tables]
        )
    coverage, width = np.mean(results, axis=0).T
    assert (coverage[:2] < 0.885).all()
    assert ((coverage[2:4] > 0.89) & (coverage[2:4] < 0.92)).all()
    assert (width[2:4] < width[4]).all()


def test_target_rows_are_cross_fitted_in_any_batch():
    target = simulate("gaussian", 100, 9)
    shifted = FIT.under_shift(target, seed=1)
    whole = shifted.distribution().pv(1.0)
    assert_allclose(shifted.distribution(target[::-7]).pv(1.0), whole[::-7])
    strangers = shifted.distribution(target.set_axis(range(500, 600))).pv(1.0)
    assert not np.allclose(strangers, whole)


def test_ratios_are_not_learned_from_calibration_rows():
    mask, target = np.arange(400) >= 200, simulate("gaussian", 100, 10)
    moved = DATA.assign(x0=DATA["x0"] + 0.2 * mask)
    ratios = [
        cs.conformal("y ~ x0", data, method="split", calibration=mask)
        .under_shift(target, seed=1)
        ._source.target_cases.weighing.ratio
        for data in (DATA, moved)
    ]
    assert_array_equal(*ratios)


def test_effective_size_and_divergence():
    rng = np.random.default_rng(11)
    data = pd.DataFrame(rng.normal(size=(20_000, 2)), columns=["x", "y"])
    fit, target = (
        cs.conformal("y ~ x", data, method="split", seed=1),
        {"x": stats.norm.ppf((np.arange(5000) + 0.5) / 5000, 0.6)},
    )
    for shifted in (fit.under_shift(target), fit.under_shift(ratio=lambda d: np.exp(0.6 * d["x"]))):
        assert shifted.covariate_divergence == pytest.approx(0.18, abs=0.02)
        assert shifted.effective_size == pytest.approx(10_000 * np.exp(-0.36), rel=0.05)


def test_a_change_of_spread_is_balanced_or_warned_of():
    fit = cs.conformal("y ~ x0", simulate("gaussian", 3000, 12), method="split", seed=1)
    target = simulate("gaussian", 1000, 13).eval("x0 = x0 / 2")
    balance = fit.under_shift(target).summary().balance
    assert balance.loc["x0", "weighted_sd"] == pytest.approx(0.5, abs=0.05)
    with pytest.warns(cs.ConformalWarning, match=r"ratio='~ .*x0"):
        fit.under_shift(target, ratio="~ x1")


def test_a_far_row_of_a_skewed_predictor_does_not_take_all_the_mass():
    rng = np.random.default_rng(14)
    data = pd.DataFrame({"x": rng.lognormal(0, 1.2, 3000)})
    data["y"] = data["x"] + np.sqrt(data["x"]) * rng.normal(size=3000)
    chances = 1 / (1 + np.exp(-8 * (data["x"].rank(pct=True) - 0.65)))
    is_target = rng.random(3000) < chances
    fit = cs.conformal("y ~ x", data[~is_target])
    with warnings.catch_warnings(action="ignore", category=cs.ConformalWarning):
        found = fit.under_shift(data[is_target], seed=1).evaluate(data[is_target], 0.9)
    assert fit.evaluate(data[is_target], 0.9)["coverage"].item() < 0.7
    assert 0.86 < found["coverage"].item() < 0.97


def test_poor_overlap_is_warned_of_and_left_unbounded():
    with pytest.warns(cs.ConformalWarning, match="overlaps the target poorly"):
        shifted = FIT.under_shift(NEW.eval("x0 = x0 + 8"))
    with pytest.warns(cs.ConformalWarning, match="40 of 40 intervals"):
        assert np.isinf(shifted.predict()["upper"]).all()


@pytest.mark.parametrize("divergence", ["kl", "tv", "chi2"])
@pytest.mark.parametrize("kind", [None, "symmetric", "upper-bound"])
def test_required_rho_is_just_enough(kind, divergence):
    labelled = simulate("gaussian", 199, 14).eval("y = y + 0.6")

    def covered(rho):
        shifted = FIT.under_shift(ratio=tilt, rho=rho, divergence=divergence)
        return round(shifted.evaluate(labelled, 0.8, kind)["coverage"].item() * 199)

    rho = FIT.under_shift(ratio=tilt, divergence=divergence).required_rho(labelled, 0.8, kind)
    assert covered(rho * (1 - 1e-5)) < 160 <= covered(rho)


def test_required_rho_at_its_limits():
    shifted = FIT.under_shift()
    assert shifted.required_rho(NEW.assign(y=FIT.predict(NEW)["fit"])) == 0
    with pytest.warns(cs.ConformalWarning, match="unbounded"):
        assert shifted.required_rho(NEW.eval("y = y + 100")) > 0.05
    with pytest.raises(cs.ConformalError, match="needs 19 labelled rows"):
        shifted.required_rho(NEW.head(18))


def test_sensitivity_agrees_with_refitting():
    table = FIT.under_shift(ratio=tilt).sensitivity(NEW, [0, 0.02, 1], 0.8)
    again = FIT.under_shift(ratio=tilt, rho=0.02).predict(NEW, 0.8)
    assert table.loc[0.02, "width"] == pytest.approx(np.median(np.diff(ends(again))))
    assert table["unbounded"].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rho": -1}, "rho=-1"),
        ({"divergence": "hellinger"}, "'kl', 'tv' or 'chi2'"),
        ({"divergence": np.sqrt}, "convex"),
        ({"ratio": "~ x0"}, "`target`, which is missing"),
        ({"debias": True}, "`target`, which is missing"),
        ({"target": NEW.head(3)}, "too few"),
        ({"target": NEW, "ratio": "~ y"}, "uses the response"),
        ({"ratio": lambda rows: rows["x0"]}, "negative"),
        ({"ratio": lambda rows: 0 * rows["x0"]}, "nothing overlaps"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(cs.ConformalError, match=message):
        FIT.under_shift(**arguments)


def test_a_target_without_complete_rows_counts_as_none():
    data = cs.designs.linear.draw(200, seed=1)
    fit = cs.conformal("y ~ z", data)

    def ratio(rows):
        return np.exp(rows["z"] / 2)

    shifted = fit.under_shift(data.assign(z=np.nan), ratio=ratio)
    assert shifted.covariate_divergence == fit.under_shift(ratio=ratio).covariate_divergence > 0
    with pytest.raises(cs.ConformalError, match="`rho` is empty"):
        shifted.sensitivity(data, rho=[])


def towns(n, names, centre, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(centre, 1, n)})
    data["town"] = rng.choice(names, n)
    data["y"] = data["x"] + data["z"] + 3 * (data["town"] == "a") + rng.normal(size=n)
    return data


@pytest.mark.parametrize("centre", [0, 0.7])
@pytest.mark.parametrize("fault", ["new level", "gaps"])
def test_the_advised_call_runs_where_a_ratio_cannot_hold_a_variable(fault, centre):
    data = towns(800, ["a", "b"], 0, 1)
    target = towns(500, ["b", "c" if fault == "new level" else "b"], centre, 2)
    if fault == "gaps":
        data.loc[:5, "town"] = None
    fit = cs.conformal("y ~ x", data)
    with pytest.warns(cs.ConformalWarning, match="'town'") as caught:
        fit.under_shift(target, seed=1)
    caution = str(caught[0].message)
    assert ("'town' is 'c'" if fault == "new level" else "fitted rows lack") in caution
    advice = re.search(r"(ratio='.*'|rho=[\d.]+)\.$", caution)[1]
    assert ("z" in advice) == (centre > 0)
    with pytest.warns(cs.ConformalWarning, match="from the target in 'town', so") as caught:
        eval(f"fit.under_shift(target, {advice}, seed=1)")
    assert advice not in str(caught[0].message)


@pytest.mark.parametrize(("formula", "ratio"), [("y ~ town", None), ("y ~ x", "~ town")])
def test_the_refusal_of_a_new_level_gives_rows_that_work(formula, ratio):
    data, target = towns(400, ["a", "b"], 0, 1), towns(300, ["a", "b", "c"], 0, 2)
    fit = cs.conformal(formula, data)
    with pytest.raises(cs.ConformalError, match="`target` has 'c' in 'town'") as caught:
        fit.under_shift(target, ratio=ratio)
    rows = eval(re.search(r"other rows: (.*)\.$", str(caught.value))[1])
    assert len(fit.under_shift(rows, ratio=ratio, seed=1).predict()) == sum(target["town"] != "c")


def test_the_summary_fits_one_screen_with_the_worst_first():
    design = cs.designs.RobustShift(eta=0.8)
    fit = cs.conformal("y ~ .", design.draw(1000, 1))
    with pytest.warns(cs.ConformalWarning, match="still differs"):
        summary = fit.under_shift(design.draw(500, 2, shifted=True), ratio="~ x2", seed=1).summary()
    lines = repr(summary).splitlines()
    assert len(lines) <= 30
    assert lines[2].startswith("After weighting")
    assert summary.balance.index[0] == "x1"
    assert len(summary.balance) == 50
