"""Clusters leave whole and count alike, and new levels of a random intercept are clusters."""

import pickle

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import KINDS, design, ends, simulate, words

import conformal_stats as cs


def clustered(family, n, clusters, seed):
    """Clusters of very unequal sizes, in no order."""
    rng = np.random.default_rng(seed)
    chances = np.arange(1, clusters + 1) / np.arange(1, clusters + 1).sum()
    codes = np.append(np.arange(clusters), rng.choice(clusters, n - clusters, p=chances))
    return simulate(family, n, seed).assign(c=[f"c{code}" for code in rng.permutation(codes)])


def masses_of(labels):
    return 1 / labels.map(labels.value_counts()).to_numpy()


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
@pytest.mark.parametrize(("n", "folds"), [(90, None), (1500, None), (90, 3), (1500, 3)])
def test_atoms_equal_plain_refits(family, n, folds):
    data = clustered(family, n, 30, 1)
    new = simulate(family, 40, 2)
    left_out = pd.factorize(data["c"])[0] % (folds or 30)
    options = {"method": "cv+", "folds": left_out} if folds else {}
    fit = cs.conformal("y ~ x0 + x1", data, family, cluster="c", **options)
    held = [np.flatnonzero(left_out == each) for each in np.unique(left_out)]
    law = oracle.FAMILIES[family]
    y = data["y"].to_numpy()
    means, units, scores = oracle.atoms(design(data), y, design(new), law, "pearson", held)
    masses = masses_of(data["c"])[np.concatenate(held)]
    for kind in KINDS:
        expected = oracle.weighted_bounds(means, units, scores, masses, 1, 0.8, kind)
        expected = expected.clip(0 if family == "gamma" else None, np.inf)
        assert_allclose(ends(fit.predict(new, 0.8, kind)), expected, 1e-5)
    atoms = means + units * scores
    dist = fit.distribution(new)
    below = (atoms <= new[["y"]].to_numpy()) @ masses
    assert_allclose(dist.q_minus(new["y"]), (below + 1) / 31)
    assert_allclose(dist.crps(new["y"])[:5], oracle.crps(atoms[:5], new["y"][:5], masses), 1e-5)


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_a_calibration_row_sees_the_other_clusters(family):
    data = clustered(family, 120, 25, 3)
    fit = cs.conformal("y ~ x0", data, family, cluster="c", score="residual")
    labels = data["c"].to_numpy()
    masses = masses_of(data["c"]) * (labels != labels[:, None])
    means = np.tile(fit.predict(level=0.5)[["fit"]].to_numpy(), len(data))
    scores = fit.scores.to_numpy()
    lowest = 0 if family == "gamma" else -np.inf
    for kind in KINDS:
        expected = oracle.weighted_bounds(means, 1, scores, masses, 1, 0.8, kind)
        assert_allclose(ends(fit.predict(level=0.8, interval=kind)), expected.clip(lowest), 1e-9)
    atoms = (means + scores).clip(lowest)
    y = data["y"].to_numpy()
    expected = [oracle.crps(atoms[[row]], y[[row]], masses[row])[0] for row in range(len(y))]
    assert_allclose(fit._fitted.distribution(None).crps(y), expected, 1e-9)


def extreme_small_clusters(rng, count):
    sizes = np.where(rng.random(count) < 0.4, 1, 20)
    effects = rng.normal(size=count) * np.where(sizes == 1, 4, 0.3)
    cluster = np.repeat(np.arange(count), sizes)
    x = rng.normal(size=len(cluster))
    return pd.DataFrame({"c": cluster, "x": x, "y": x + effects[cluster] + rng.normal(size=len(x))})


def test_new_clusters_are_covered_where_rows_are_not():
    rng = np.random.default_rng(4)
    options = {
        "plain": {},
        "jackknife+": {"cluster": "c"},
        "cv+": {"cluster": "c", "method": "cv+", "seed": 1},
        "split": {"cluster": "c", "method": "split", "seed": 1},
    }
    found = {name: [] for name in options}
    for _ in range(60):
        data = extreme_small_clusters(rng, 60)
        new = extreme_small_clusters(rng, 60)
        for name, arguments in options.items():
            table = cs.conformal("y ~ x", data, **arguments).predict(new[["x"]], 0.9)
            covered = new["y"].between(table["lower"], table["upper"])
            found[name].append(covered.groupby(new["c"]).mean().mean())
    coverage = pd.DataFrame(found).mean()
    assert coverage["plain"] < 0.75
    assert coverage.drop("plain").between(0.885, 0.96).all()


def test_too_few_clusters_give_the_number_needed():
    data = clustered("gaussian", 200, 12, 5)
    fit = cs.conformal("y ~ x0", data, cluster="c")
    with pytest.warns(cs.ConformalWarning, match="need 39 calibration clusters, and there are 12"):
        assert np.isinf(ends(fit.predict(data.head(2)))).all()


def test_a_missing_cluster_drops_its_row_and_a_dot_leaves_the_column_out():
    data = clustered("gaussian", 100, 25, 6)[["x0", "c", "y"]]
    data.loc[0, "c"] = None
    fit = cs.conformal("y ~ .", data, cluster="c")
    assert fit.nobs == 99
    assert list(fit.params.index) == ["Intercept", "x0"]
    assert "new clusters are drawn like these" in words(fit.summary(0.8))
    loaded = pickle.loads(pickle.dumps(fit))
    assert_allclose(loaded.predict({"x0": [1]}, 0.8), fit.predict({"x0": [1]}, 0.8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "split", "calibration": np.arange(100) < 50}, "parts the rows of a cluster"),
        ({"method": "cv+", "folds": np.arange(100) % 3}, "parts the rows of a cluster"),
        ({"method": "cv+", "folds": 30}, "more than the 25 clusters"),
        ({"method": "full"}, "does not combine with `cluster`"),
        ({"cluster": "one"}, "single cluster"),
        ({"by": "c"}, "as an ordinary factor or as `by`"),
        ({"formula": "y ~ x0 + c"}, r"write \(1 \| c\)"),
    ],
)
def test_refusals(arguments, message):
    data = clustered("gaussian", 100, 25, 7).assign(one="a")
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal(data=data, **{"formula": "y ~ x0", "cluster": "c"} | arguments)


def panel(rng, levels, first=0):
    """Two sets of rows at the same levels."""
    effects = 2 * rng.normal(size=levels)
    codes = np.tile(np.arange(levels), 8)
    x = rng.normal(size=len(codes))
    y = x + effects[codes] + rng.normal(size=len(codes))
    data = pd.DataFrame({"g": first + codes, "x": x, "y": y})
    return data[: 6 * levels], data[6 * levels :]


@pytest.mark.parametrize("method", ["cv+", "split"])
def test_known_and_new_levels_are_both_covered(method):
    rng = np.random.default_rng(8)
    lines = []
    for _ in range(20):
        data, known = panel(rng, 60)
        new = panel(rng, 100, first=100)[1]
        fit = cs.conformal("y ~ x + (1 | g)", data, method=method, seed=1)
        both = pd.concat([known.assign(kind="known"), new.assign(kind="new")])
        lines.append(fit.evaluate(both, 0.9, by="kind"))
    table = pd.concat(lines).groupby("kind", observed=True).mean()
    assert table["coverage"].between(0.88, 0.96).all()
    assert table.loc["known", "width"] < 0.65 * table.loc["new", "width"]
    mixed = fit.predict(both, 0.9)
    assert_allclose(mixed[len(known) :], fit.predict(new, 0.9))


def test_several_random_intercepts():
    rng = np.random.default_rng(9)
    data = panel(rng, 60)[0].assign(crossed=rng.integers(0, 30, 360))
    data["outer"] = data["g"] // 2
    nested = cs.conformal("y ~ x + (1 | outer) + (1 | g)", data, seed=1)
    table = nested.predict({"x": [0, 0, 0], "outer": [0, 0, 99], "g": [0, 99, 99]}, 0.8)
    assert np.isfinite(table).all(axis=None)
    crossed = cs.conformal("y ~ x + (1 | crossed) + (1 | g)", data, seed=1)
    assert np.isfinite(crossed.predict({"x": [0], "crossed": [0], "g": [99]}, 0.8)).all(axis=None)
    with pytest.raises(cs.ConformalError, match="new levels of just 'crossed' and 'g'"):
        crossed.predict({"x": [0], "crossed": [99], "g": [99]})


def test_new_levels_cannot_be_monitored():
    rng = np.random.default_rng(10)
    fit = cs.conformal("y ~ x + (1 | g)", panel(rng, 30)[0], seed=1)
    with pytest.raises(cs.ConformalError, match="new levels"):
        fit.monitor(panel(rng, 30, first=100)[0])


def test_clustered_errors_beside_fixed_effects_keep_the_rows_as_they_are():
    import statsmodels.formula.api as smf

    data = panel(np.random.default_rng(11), 30)[0]
    result = smf.ols("y ~ x + C(g)", data).fit(cov_type="cluster", cov_kwds={"groups": data["g"]})
    with pytest.warns(cs.ConformalWarning, match="also a factor"):
        fit = cs.conformal(result)
    assert_allclose(fit.predict(data), cs.conformal("y ~ x + C(g)", data).predict(data))
