"""Bounds, envelopes and scores equal those of plain statsmodels refits."""

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import FAMILIES, KINDS, design, ends, simulate

import conformal_stats as cs

N = 48
PLANS = {
    "jackknife+": ({}, [[row] for row in range(N)]),
    "split": ({"calibration": np.arange(N) % 2 == 1}, [np.arange(1, N, 2)]),
    "cv+": ({"folds": np.arange(N) % 4}, [np.arange(fold, N, 4) for fold in range(4)]),
}


def awkward(family, trouble):
    """The formula, the data, new rows, and the columns of the design."""
    data, new = simulate(family, N, 1), simulate(family, 12, 2)
    if trouble == "heavy tails":
        wild = np.random.default_rng(3).standard_cauchy(N)
        data["y"] += wild if family == "gaussian" else np.floor(np.abs(wild) * 3)
    elif trouble == "leverage near 1":
        data.loc[0, "x1"] = 5000 if family == "gaussian" else 12
    elif trouble == "far-off rows":
        new["x0"] *= 100 if family == "gaussian" else 6
    elif trouble == "ties":
        data["y"], new["y"] = np.ceil(data["y"]), np.ceil(new["y"])
        return "y ~ g", *(part.assign(b=part["g"] == "b") for part in (data, new)), ["b"]
    elif trouble.startswith("level seen once"):
        rare = "0" if trouble.endswith("baseline") else "c"
        data.loc[4, ["g", "y"]] = rare, 3
        new.loc[:3, "g"] = rare
        levels = sorted(set(data["g"]))[1:]
        data, new = (p.assign(**{g: p["g"] == g for g in levels}) for p in (data, new))
        return "y ~ x0 + g", data, new, ["x0", *levels]
    return "y ~ x0 + x1", data, new, ["x0", "x1"]


@pytest.mark.parametrize(
    "trouble",
    [
        *("none", "heavy tails", "leverage near 1", "far-off rows", "ties"),
        *("level seen once", "level seen once as baseline"),
    ],
)
@pytest.mark.filterwarnings("ignore:.* times as wide as the range")
@pytest.mark.parametrize("score", ["pearson", "residual"])
@pytest.mark.parametrize("method", PLANS)
@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
def test_equals_refits(family, method, score, trouble):
    formula, data, new, names = awkward(family, trouble)
    arguments, held = PLANS[method]
    fit = cs.conformal(formula, data, family, method=method, score=score, **arguments)
    x, y, new_x = design(data, names), data["y"].to_numpy(float), design(new, names)
    means, units, scores = oracle.atoms(x, y, new_x, FAMILIES[family], score, held)
    discrete, support = family == "poisson", (-np.inf if family == "gaussian" else 0, np.inf)

    assert_allclose(fit.scores.loc[np.concatenate(held)], scores, 1e-6, 1e-7)
    for kind in KINDS:
        for level in (0.5, 0.9):
            expected = oracle.bounds(means, units, scores, level, kind, support, discrete)
            assert_allclose(ends(fit.predict(new, level, kind)), expected, 1e-6, 1e-7)

    dist, matrix = fit.distribution(new), means + units * scores
    q_minus, q, q_plus, pv = oracle.envelope(matrix, new["y"])
    if discrete:
        pv[new["y"] == oracle.median(matrix, support)] = 1
    for ours, theirs in (
        (dist.q_minus, q_minus),
        (dist.q, q),
        (dist.q_plus, q_plus),
        (dist.pv, pv),
    ):
        assert_allclose(ours(new["y"]), theirs, 1e-12)

    matrix = (np.floor(matrix + 0.5 + 1e-8) if discrete else matrix).clip(*support)
    assert_allclose(dist.crps(new["y"]), oracle.crps(matrix, new["y"]), 1e-6)
    assert_allclose(dist.quantile(0.25), np.sort(matrix)[:, len(scores) // 4 - 1], 1e-6, 1e-7)
    assert_allclose(dist.cdf(new["y"]), (matrix <= new[["y"]].to_numpy() + 1e-8).mean(axis=1))


@pytest.mark.parametrize("method", PLANS)
@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
def test_offsets_and_weights_come_from_new_data(family, method):
    data, new = simulate(family, N, 4), simulate(family, 12, 5)
    arguments, held = PLANS[method]
    formula = "y ~ x0 + x1 + offset(log(t))"
    fit = cs.conformal(
        formula, data, family, method=method, score="pearson", weights="w", **arguments
    )
    offsets, weights = (np.log(data["t"]), np.log(new["t"])), (data["w"], new["w"])
    y = data["y"].to_numpy()
    parts = oracle.atoms(
        design(data), y, design(new), FAMILIES[family], "pearson", held, offsets, weights
    )
    support = (-np.inf if family == "gaussian" else 0, np.inf)
    expected = oracle.bounds(*parts, 0.8, "equal-tailed", support, family == "poisson")
    assert_allclose(ends(fit.predict(new, 0.8)), expected, 1e-6)
    if family != "gaussian":
        same = fit.update("y ~ x0 + x1", exposure="t")
        assert_allclose(same.predict(new, 0.8), fit.predict(new, 0.8))


@pytest.mark.parametrize("m", [9, 19, 39, 99, 199])
@pytest.mark.parametrize("method", ["split", "jackknife+"])
def test_ranks_are_exact_at_level_09(m, method):
    data = pd.DataFrame({"y": np.arange(1.0, m + 1)})
    if method == "split":
        fit = cs.conformal("y ~ 1", data.head(3), method="split", calibration=data)
    else:
        fit = cs.conformal("y ~ 1", data)
    k = (m + 1) // 10
    assert fit.predict(data.head(1), 0.9, "lower-bound")["lower"].item() == pytest.approx(k)
    assert fit.predict(data.head(1), 0.9, "upper-bound")["upper"].item() == pytest.approx(m + 1 - k)
    if m > 9:
        assert_allclose(ends(fit.predict(data.head(1), 0.9)), [[k // 2, m + 1 - k // 2]])


@pytest.mark.parametrize("scale", [1e-9, 0.1, 1e9])
@pytest.mark.parametrize("method", ["jackknife+", "cv+", "split"])
def test_a_tied_bound_covers_its_value(method, scale):
    y = np.tile([1.0, 2.0, 3.0, 7.0], 40) * scale
    data = pd.DataFrame({"y": y})
    fit = cs.conformal("y ~ 1", data, method=method, seed=1)
    table = fit.predict(data, 0.9)
    assert ((table["lower"] <= y) & (y <= table["upper"])).all()
    assert_allclose(ends(table), np.tile([scale, 7 * scale], (160, 1)), 1e-12)


def test_gaussian_jackknife_agrees_with_mapie():
    from mapie.regression import CrossConformalRegressor
    from sklearn.linear_model import LinearRegression
    from sklearn.model_selection import LeaveOneOut

    data, new = simulate("gaussian", 99, 6), simulate("gaussian", 20, 7)
    peer = CrossConformalRegressor(LinearRegression(), 0.95, method="plus", cv=LeaveOneOut())
    peer.fit_conformalize(design(data), data["y"].to_numpy())
    ours = cs.conformal("y ~ x0 + x1", data).predict(new, 0.95, "symmetric")
    assert_allclose(ends(ours), peer.predict_interval(design(new))[1][:, :, 0], 1e-9)


@pytest.mark.parametrize("method", PLANS)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_held_out_intervals_use_the_other_scores(family, method):
    data, (arguments, held) = simulate(family, N, 8), PLANS[method]
    fit = cs.conformal("y ~ x0 + x1", data, family, method=method, score="pearson", **arguments)
    x, rows = design(data), np.concatenate(held)
    means, units, scores = oracle.atoms(
        x, data["y"].to_numpy(), x, FAMILIES[family], "pearson", held
    )
    support, crps = (-np.inf if family == "gaussian" else 0, np.inf), []
    for kind in KINDS:
        table = fit.predict(level=0.8, interval=kind)
        assert_array_equal(table.index, np.sort(rows))
        for place, row in enumerate(rows):
            own = means[[row]][:, [place]], units[[row]][:, [place]], np.delete(scores, place)
            expected = oracle.bounds(*own, 0.8, kind, support, family == "poisson")
            assert_allclose(ends(table.loc[[row]]), expected, 1e-6)
            atoms = own[0] + own[1] * own[2]
            atoms = atoms.round().clip(0) if family == "poisson" else atoms
            crps.append(oracle.crps(atoms, data["y"][[row]]))
    assert cs.compare({"fit": fit}, level=0.8)["crps"].item() == pytest.approx(np.mean(crps))


def test_binomial_keeps_labels_under_the_cutoff():
    data, new = simulate("binomial", 200, 9), simulate("binomial", 50, 10)
    mask = np.arange(200) >= 100
    words = data.assign(y=np.where(data["y"], "yes", "no"))
    fit = cs.conformal(
        "y ~ x0 + x1", words, "binomial", method="split", score="residual", calibration=mask
    )
    beta = oracle.coefficients(design(data)[:100], data["y"][:100], FAMILIES["binomial"])
    old, chance = (1 / (1 + np.exp(-design(part) @ beta)) for part in (data[mask], new))
    cutoff = np.sort(np.abs(data["y"][mask] - old))[70]
    expected = [
        tuple(name for name, p in (("no", 1 - c), ("yes", c)) if 1 - p <= cutoff or p > 0.5)
        for c in chance
    ]
    table = fit.predict(new, 0.7)
    assert table["labels"].tolist() == expected
    assert table["size"].tolist() == [len(labels) for labels in expected]
    assert set(table["size"]) == {1, 2}


def test_groups_see_only_their_own_atoms():
    data, new = simulate("gaussian", N, 11), simulate("gaussian", 12, 12)
    y, held = data["y"].to_numpy(), PLANS["jackknife+"][1]
    means, units, scores = oracle.atoms(
        design(data), y, design(new), FAMILIES["gaussian"], "", held
    )
    table = cs.conformal("y ~ x0 + x1", data, by="g").predict(new, 0.8)
    for group in "ab":
        rows, atoms = (new["g"] == group).to_numpy(), (data["g"] == group).to_numpy()
        own = means[rows][:, atoms], units[rows][:, atoms], scores[atoms]
        assert_allclose(ends(table[rows]), oracle.bounds(*own, 0.8, "equal-tailed"))


@pytest.mark.parametrize("method", PLANS)
def test_a_linear_estimator_equals_the_glm(method):
    from sklearn.linear_model import LinearRegression

    data, new = simulate("gaussian", N, 13), simulate("gaussian", 12, 14)
    fit = cs.conformal("y ~ x0 + offset(x1)", data, method=method, weights="w", **PLANS[method][0])
    other = fit.update(learner=LinearRegression())
    assert_allclose(other.predict(new, 0.8), fit.predict(new, 0.8), 1e-9)
    assert_allclose(other.distribution(new).pv(new["y"]), fit.distribution(new).pv(new["y"]))


@pytest.mark.parametrize("method", ["split", "cv+"])
def test_cqr_equals_its_definition(method):
    from statsmodels.api import QuantReg

    data, new = simulate("gaussian", 300, 15), simulate("gaussian", 12, 16)
    x, y, folds = design(data), data["y"].to_numpy(), np.arange(300) % 3
    arguments = {"calibration": folds == 0} if method == "split" else {"folds": folds}
    lows, highs = [], []
    for fold in range(1 if method == "split" else 3):
        held = folds == fold
        low, high = (QuantReg(y[~held], x[~held]).fit(q, p_tol=1e-8).params for q in (0.11, 0.89))
        scores = np.maximum(x[held] @ low - y[held], y[held] - x[held] @ high)
        lows.append((design(new) @ low)[:, None] - scores)
        highs.append((design(new) @ high)[:, None] + scores)
    lows, highs = np.sort(np.hstack(lows)), np.sort(np.hstack(highs))
    k = 22 * (lows.shape[1] + 1) // 100
    fit = cs.conformal("y ~ x0 + x1", data, method=method, score="cqr", **arguments)
    expected = np.column_stack([lows[:, k - 1], highs[:, -k]])
    assert_allclose(ends(fit.predict(new, 0.78)), expected, atol=1e-4)
