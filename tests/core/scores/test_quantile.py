"""The quantile score, against plain refits written from its definition."""

import math

import numpy as np
import oracle
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from oracle import design, simulate
from scipy import stats
from sklearn.linear_model import PoissonRegressor

import conformal_stats as cs
from conformal_stats.core.laws.counts import NegativeBinomialLaw
from conformal_stats.core.learners.glm import fit_linear
from conformal_stats.core.learners.leave_out import leave_one_out
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import draws_for
from conformal_stats.core.scores.working_model import common_dispersion, left_out_dispersions
from conformal_stats.fitting.source import source_of

N = 40
FOLDS = np.arange(N) % 4
PLANS = {
    "jackknife+": ({}, [[row] for row in range(N)]),
    "cv+": ({"folds": FOLDS}, [np.flatnonzero(fold == FOLDS) for fold in range(4)]),
    "split": ({"calibration": np.arange(N) >= 15}, [np.arange(15, N)]),
}


DRAWS = np.random.default_rng(11).random(N)


@pytest.fixture
def _own_draws(monkeypatch):
    monkeypatch.setattr("conformal_stats.core.scores.base.draws_for", lambda *_: DRAWS)


def count_law(mean, dispersion, floor, weights):
    mean = np.maximum(mean, floor)
    variance = np.maximum((mean + dispersion * mean**2) / weights, mean * (1 + 1e-9))
    return stats.nbinom(mean**2 / (variance - mean), mean / variance)


def refitted_atoms(data, new, held_sets, draws):
    """Each held-out row's place in its law, and the quantiles there at the new rows."""
    x = design(data)
    y = data["y"].to_numpy(float)
    weights = data["w"].to_numpy()
    offset = np.log(data["t"].to_numpy())
    places = []
    atoms = []
    for held in held_sets:
        rest = np.setdiff1d(np.arange(len(y)), held)
        family = sm.families.Poisson()
        beta = oracle.coefficients(x[rest], y[rest], family, offset[rest], weights[rest])
        mean = np.exp(x @ beta + offset)
        excess = (weights * (y - mean) ** 2 - y) / (1 + mean)
        dispersion = max(excess[rest].sum() / (mean**2 / (1 + mean))[rest].sum(), 0)
        floor = 3 / (2 * len(rest))
        own = count_law(mean[held], dispersion, floor, weights[held])
        place = own.cdf(y[held] - 1) + draws[held] * own.pmf(y[held])
        new_mean = np.exp(design(new) @ beta) * new["t"].to_numpy()
        law = count_law(new_mean, dispersion, floor, new["w"].to_numpy())
        places += list(place)
        atoms += list(law.ppf(place[:, None]))
    return np.array(places), np.array(atoms).T


@pytest.mark.parametrize("method", PLANS)
@pytest.mark.usefixtures("_own_draws")
def test_counts_equal_refits(method):
    data = simulate("negative_binomial", N, 1)
    new = simulate("negative_binomial", 15, 2)
    data["t"] **= 4
    arguments, held_sets = PLANS[method]
    fit = cs.conformal(
        "y ~ x0 + x1", data, "poisson", method=method, exposure="t", weights="w", **arguments
    )
    places, atoms = refitted_atoms(data, new, held_sets, DRAWS)
    assert_allclose(stats.norm.cdf(fit.scores.loc[np.concatenate(held_sets)]), places, atol=1e-6)

    count = len(places)
    rank = math.floor((count + 1) / 10)
    expected = np.sort(atoms)[:, [rank - 1, count - rank]]
    assert_array_equal(fit.predict(new, 0.8)[["lower", "upper"]], expected)
    distribution = fit.distribution(new)
    y = new["y"].to_numpy()
    assert_allclose(distribution.cdf(y), (atoms <= y[:, None]).mean(axis=1))
    assert_allclose(distribution.q_plus(y), (atoms < y[:, None]).sum(axis=1) / (count + 1))
    assert_allclose(distribution.crps(y), oracle.crps(atoms, y))


@pytest.mark.usefixtures("_own_draws")
def test_clusters_are_left_out_whole():
    data = simulate("negative_binomial", N, 1).assign(c=np.arange(N) ** 2 // 90)
    data["t"] **= 4
    fit = cs.conformal("y ~ x0 + x1", data, "poisson", exposure="t", weights="w", cluster="c")
    clusters = list(data.groupby("c").indices.values())
    places, atoms = refitted_atoms(data, data, clusters, DRAWS)
    assert_allclose(stats.norm.cdf(fit.scores), places, atol=1e-6)
    masses = 1 / data.groupby("c")["y"].transform("size")
    assert_allclose(fit.distribution(data).cdf(2), np.average(atoms <= 2, 1, masses))


@pytest.mark.parametrize("method", PLANS)
@pytest.mark.usefixtures("_own_draws")
def test_binary_sets_take_labels_in_falling_order_of_probability(method):
    data = simulate("binomial", N, 3)
    new = simulate("binomial", 60, 4)
    new[["x0", "x1"]] *= 2
    arguments, held_sets = PLANS[method]
    fit = cs.conformal("y ~ x0 + x1", data, "binomial", method=method, **arguments)
    draws = DRAWS
    x = design(data)
    y = data["y"].to_numpy()
    reached = np.zeros((len(new), 2))
    for held in held_sets:
        rest = np.setdiff1d(np.arange(N), held)
        beta = oracle.coefficients(x[rest], y[rest], sm.families.Binomial())
        floor = 3 / (2 * len(rest))
        own = stats.logistic.cdf(x[held] @ beta).clip(floor, 1 - floor)
        place = np.where(y[held], 1 - own + draws[held] * own, draws[held] * (1 - own))
        place = np.where(own > 0.5, 1 - place, place)
        chance = stats.logistic.cdf(design(new) @ beta).clip(floor, 1 - floor)
        starts = np.column_stack([chance * (chance > 0.5), (1 - chance) * (chance <= 0.5)])
        reached += (place >= starts[..., None]).sum(axis=2)
    expected = (reached + 1) / (len(fit.scores) + 1) > 0.25
    table = fit.predict(new, 0.75)
    assert_array_equal(table["lower"] == 0, expected[:, 0])
    assert_array_equal(table["upper"] == 1, expected[:, 1])
    assert 0 < (table["size"] == 2).sum() < len(new)


def awkward(case, rows, seed):
    """Data that strain the bounds on how far an atom moves, and the arguments to fit them."""
    random = np.random.default_rng(seed)
    data = simulate("poisson", rows, seed).assign(c=random.integers(0, 60, rows) ** 2 // 50)
    mean = np.exp(data["x0"])
    noise = random.gamma(3, 1 / 3, rows)
    trials = random.integers(0, 400, rows)
    chance = stats.logistic.cdf(2 * data["x0"] - 2 + np.log(noise))
    probit = sm.families.Binomial(sm.families.links.Probit())
    root = sm.families.Poisson(sm.families.links.Sqrt())
    cases = {
        "small": (random.poisson(mean * noise), {"family": "poisson"}),
        "rare": (random.poisson(mean / 40), {"family": "poisson", "cluster": "c"}),
        "large": (random.poisson(2000 * mean), {"family": "poisson"}),
        "huge": (random.poisson(1e9 * mean), {"family": "poisson"}),
        "barely spread": (random.poisson(1e5 * mean * noise**0.03), {"family": "poisson"}),
        "large and spread": (random.poisson(2000 * mean * noise), {"family": "poisson"}),
        "weighted": (random.poisson(9 * mean * noise), {"family": "poisson", "weights": "w"}),
        "clustered": (random.poisson(90 * mean * noise), {"family": "poisson", "cluster": "c"}),
        "extra zeros": (random.poisson(90 * mean**0.3) * (noise > 0.3), {"family": "poisson"}),
        "root link": (random.poisson((9 + data["x0"]) ** 2), {"family": root}),
        "own dispersion": (random.poisson(50 * mean * noise), {"family": "negative_binomial"}),
        "probit": (random.binomial(1, chance), {"family": probit}),
        "separated": (random.binomial(1, 0.3, rows) | (data["x1"] > 0), {"family": "binomial"}),
        "trials": (random.binomial(trials, chance), {"family": "binomial", "trials": "n"}),
        "amounts": (random.gamma(random.poisson(mean), 5), {"family": "tweedie"}),
    }
    y, arguments = cases[case]
    return data.assign(y=y, n=trials), arguments


@pytest.mark.parametrize(
    "case",
    [
        "small",
        "rare",
        "large",
        "huge",
        "barely spread",
        "large and spread",
        "weighted",
        "clustered",
        "extra zeros",
        "root link",
        "own dispersion",
        "probit",
        "separated",
        "trials",
        "amounts",
    ],
)
@pytest.mark.filterwarnings("ignore:The fitted mean of")
def test_the_search_finds_what_listing_every_atom_does(case, monkeypatch):
    monkeypatch.setattr("conformal_stats.core.scores.quantile.CROWDED", 8)
    data, arguments = awkward(case, 500, 5)
    new, _ = awkward(case, 90, 6)
    new.loc[:20, "x0"] *= 4
    formula = "y ~ x0 + I(x1 > 0)" if case == "separated" else "y ~ x0 + x1"
    fitted = source_of(cs.conformal(formula, data, method="jackknife+", **arguments)).fitted
    atoms = fitted.calibration.atoms(fitted.reader.read(new).rows)
    rows = np.arange(len(new))
    masses = np.ones(500) if atoms.pool.masses is None else atoms.pool.masses
    for sign in (Sign.KEPT, Sign.POSITIVE):
        listed = atoms.values(rows[:, None], np.arange(500), Side.MIDDLE, sign)
        order = listed.argsort(axis=1)
        for share in (0.0301, 0.5001, 0.9701):
            mass = share * atoms.total
            ranks = (masses[order].cumsum(axis=1) <= mass).sum(axis=1)
            sought = int(mass) if atoms.pool.masses is None else np.float64(mass)
            found = atoms.first_past(sought, Side.MIDDLE, sign)
            assert_allclose(found, listed[rows, order[rows, ranks]], rtol=1e-9)
    listed = atoms.matrix(rows)
    y = new["y"].to_numpy() + 0.5
    assert_allclose(atoms.below(rows, y), (listed < y[:, None]) @ masses)
    under, through = atoms.straddle(rows, y - 1, y)
    assert_allclose(under, (listed < y[:, None] - 1) @ masses)
    assert_allclose(through, (listed < y[:, None]) @ masses)


@pytest.mark.parametrize("size", [1, 7])
def test_dispersions_equal_those_of_refits(size):
    data = simulate("negative_binomial", 2100, 7, p=4)
    data.loc[0, "y"] = 90
    rows = Rows(design(data, ("x0", "x1", "x2", "x3")))
    y = data["y"].to_numpy(float)
    groups = np.arange(len(y)) // size
    family = source_of(cs.conformal("y ~ 1", data, "poisson")).fitted.family
    fit = fit_linear(rows, y, family)
    moves = leave_one_out(fit, rows, y, family, groups).moves[::size]

    def moments_at(eta):
        return NegativeBinomialLaw(np.exp(eta)).moments(y)

    z = fit.basis.whiten(rows.x)
    found = left_out_dispersions(moments_at, z, fit.eta(rows), moves, groups, 1.0)
    by_length = np.argsort(-np.abs(moves).sum(axis=1))
    for group in by_length[[0, 1, 5, 20, 60, 150, -1]]:
        rest = groups != group
        beta = oracle.coefficients(rows.x[rest], y[rest], sm.families.Poisson())
        moments = NegativeBinomialLaw(np.exp(rows.x[rest] @ beta)).moments(y[rest])
        assert found[group] == pytest.approx(common_dispersion(moments), abs=1e-6)


def test_a_default_fit_needs_no_seed_and_no_order():
    data = simulate("poisson", 300, 8).assign(x0=lambda rows: rows["x0"].round())
    fit = cs.conformal("y ~ x0 + g", data, "poisson", exposure="t")
    shuffled = cs.conformal(
        "y ~ g + I(3 * x0)", data.sample(frac=1, random_state=0), "poisson", exposure="t"
    )
    assert_allclose(shuffled.scores.sort_index(), fit.scores, atol=1e-7)
    assert not np.allclose(fit.update(seed=1).scores, fit.scores, atol=0.1)


def test_equal_rows_get_different_draws():
    fit = cs.conformal("y ~ 1", pd.DataFrame({"y": [0, 1] * 500}), "binomial")
    assert stats.kstest(fit.scores, "norm").pvalue > 0.01


def skewed_counts(rows, seed):
    """Mostly zeros, with a curved mean and far more spread than the Poisson's."""
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    mean = np.exp(1.2 * x - 0.1 * x**2 - 1)
    return pd.DataFrame({"x": x, "y": random.poisson(mean * random.gamma(0.5, 2, rows))})


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "jackknife+"},
        {"method": "cv+"},
        {"method": "split"},
        {"method": "cv+", "scale": "~ x"},
        {"method": "split", "learner": PoissonRegressor()},
    ],
)
def test_a_wrong_model_reaches_the_level(arguments):
    new = skewed_counts(400, 0)
    coverages = []
    for seed in range(1, 13):
        fit = cs.conformal("y ~ x", skewed_counts(150, seed), "poisson", seed=seed, **arguments)
        table = fit.predict(new, 0.8)
        coverages.append(new["y"].between(table["lower"], table["upper"]).mean())
    assert 0.8 <= np.mean(coverages) <= 0.97


def test_rows_with_a_large_mean_keep_their_zeros():
    fit = cs.conformal("y ~ x", skewed_counts(3000, 1), "poisson")
    new = skewed_counts(20_000, 2).query("1 < x < 1.5")
    table = fit.predict(new)
    assert new["y"].between(table["lower"], table["upper"]).mean() > 0.93
    assert fit.distribution(new).cdf(0).mean() == pytest.approx((new["y"] == 0).mean(), abs=0.06)


def test_a_rare_event_has_its_own_probability():
    random = np.random.default_rng(3)
    x = random.normal(size=4000)
    data = pd.DataFrame({"x": x, "y": random.random(4000) < stats.logistic.cdf(3 * x - 6)})
    fit = cs.conformal("y ~ x", data, "binomial")
    new = {"x": [1.85]}
    assert 1 - fit.distribution(new).cdf(0).item() == pytest.approx(0.39, abs=0.08)
    assert fit.predict(new)["size"].item() == 2


@pytest.mark.parametrize("method", ["jackknife+", "cv+"])
@pytest.mark.parametrize(("score", "limit"), [("quantile", 40), ("pearson", 100)])
def test_a_levels_only_event_leaves_the_sets_small(method, score, limit):
    y = [0, 0, 0, 3] * 4 + [5, 2, 7, 4] * 8
    data = pd.DataFrame({"y": y, "herd": np.arange(48) // 4})
    fit = cs.conformal("y ~ factor(herd)", data, "poisson", method=method, score=score, seed=1)
    assert fit.predict(data)["upper"].max() < limit


def test_the_dispersion_follows_scale():
    random = np.random.default_rng(4)
    wild = np.arange(3000) % 2
    data = pd.DataFrame(
        {"wild": wild, "y": random.poisson(30 * random.gamma(30 / 15**wild, 15**wild / 30))}
    )
    fit = cs.conformal("y ~ wild", data, "poisson", scale="~ wild", seed=1)
    table = fit.predict(data, 0.8)
    covered = data["y"].between(table["lower"], table["upper"])
    assert_allclose(covered.groupby(wild).mean(), 0.81, atol=0.04)


def test_the_gaussian_quantile_score_is_pearsons():
    data = simulate("gaussian", 50, 9)
    fit = cs.conformal("y ~ x0", data, weights="w")
    assert_array_equal(fit.update(score="quantile").scores, fit.scores)


def test_one_trial_has_no_dispersion_for_scale():
    data = simulate("binomial", 100, 10)
    with pytest.raises(cs.ConformalError, match="`scale` does not combine"):
        cs.conformal("y ~ x0", data, "binomial", score="quantile", scale="~ x0")
    fit = cs.conformal("y ~ x0", data, "binomial", scale="~ x0", seed=1)
    assert_array_equal(fit.scores, fit.update(score="residual").scores)


def test_draws_are_uniform_and_tell_nothing_of_their_rows():
    data = simulate("poisson", 5000, 1)
    rows, y = Rows(design(data)), data["y"].to_numpy(float)
    draws = draws_for(rows, y, seed=1)
    assert stats.kstest(draws, "uniform").pvalue > 0.01
    for other in (y, data["x0"], np.arange(5000), draws_for(rows, y, seed=2)):
        assert abs(stats.spearmanr(draws, other).statistic) < 0.04
