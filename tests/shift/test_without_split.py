"""Weights on atoms that move: jackknife+, cv+ and full conformal under shift."""

import pickle

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import KINDS, design, ends, simulate, words

import conformal_stats as cs
from conformal_stats.core.atoms import crps


def tilt(rows):
    return np.exp(rows["x0"]) * (rows["x1"] > -1.5)


@pytest.mark.filterwarnings("ignore:.* are unbounded")
@pytest.mark.parametrize("family", ["gaussian", "gamma"])
@pytest.mark.parametrize("folds", [80, 4])
def test_weighted_atoms_equal_plain_refits(family, folds):
    data = simulate(family, 80, 1)
    new = simulate(family, 30, 2)
    labels = np.arange(80) % folds
    options = {"method": "cv+", "folds": labels} if folds < 80 else {}
    shifted = cs.conformal("y ~ x0 + x1", data, family, **options).under_shift(ratio=tilt)
    held = [np.flatnonzero(labels == fold) for fold in range(folds)]
    law = oracle.FAMILIES[family]
    atoms = oracle.atoms(design(data), data["y"].to_numpy(), design(new), law, "pearson", held)
    masses = tilt(data).to_numpy()[np.concatenate(held)]
    for kind in KINDS:
        expected = oracle.weighted_bounds(*atoms, masses, tilt(new), 0.8, kind)
        expected = expected.clip(0 if family == "gamma" else None, np.inf)
        assert_allclose(ends(shifted.predict(new, 0.8, kind)), expected, 1e-5)


CASES = {
    "jackknife+": ("gaussian", {}),
    "gamma": ("gamma", {}),
    "full": ("gaussian", {"method": "full"}),
    "cv+": ("gaussian", {"method": "cv+", "seed": 1}),
    "scale": ("gaussian", {"scale": "~ x0", "seed": 1}),
    "ties": ("poisson", {"family": "gaussian", "formula": "y ~ g"}),
}


def build(case, n):
    source, arguments = CASES[case]
    data = simulate(source, n, 3)
    new = simulate(source, 300, 4)
    new.loc[:19, "x0"] *= 2.5
    fit = cs.conformal(data=data, **{"formula": "y ~ x0 + x1", "family": source} | arguments)
    return fit.under_shift(ratio=tilt).distribution(new), tilt(data).to_numpy(), new


@pytest.mark.filterwarnings("ignore:.* are unbounded")
@pytest.mark.parametrize("case", CASES)
def test_pruned_searches_agree_with_listing_every_atom(case):
    dist, masses, new = build(case, 3000)
    matrix = dist._distribution.atoms.matrix(np.arange(len(new)))
    own = tilt(new).to_numpy()
    expected = oracle.weighted_bounds(matrix, 0, np.zeros(3000), masses, own, 0.9, "equal-tailed")
    expected = expected.clip(dist._distribution.support.lowest)
    assert_allclose(ends(dist.interval(0.9)), expected, 1e-9, 1e-9)
    y = new["y"].to_numpy() + 1e-6
    assert_allclose(dist.q_plus(y), (matrix < y[:, None]) @ masses / (masses.sum() + own), 1e-9)
    assert_allclose(dist._distribution.atoms.average(), matrix @ masses / masses.sum(), 1e-5, 1e-6)


@pytest.mark.parametrize("case", ["jackknife+", "gamma", "full", "cv+"])
def test_the_weighted_crps_shortcut_keeps_its_tolerance(case, monkeypatch):
    dist, _, new = build(case, 20_000)
    atoms = dist[20:80]._distribution.atoms
    y = new["y"].to_numpy()[20:80]
    exact = crps.crps_of_atoms(atoms, dist._distribution.support, y, None)
    monkeypatch.setattr(crps, "EXACT_CELLS", 0)
    quick = atoms.quick_crps(y, dist._distribution.support)
    taken = ~np.isnan(quick)
    if case == "cv+":
        quick = crps.crps_of_atoms(atoms, dist._distribution.support, y, None)
        taken[:] = True
    assert taken.any()
    # Under cv+ the answer comes from a grid, whose bound is `crps.TOLERANCE`.
    allowed = 1e-3 if case == "cv+" else 1e-5 * np.abs(atoms.pool.scores).mean() * atoms.map.unit
    assert (np.abs(quick - exact) <= allowed)[taken].all()


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
def test_coverage_under_a_known_and_an_estimated_shift():
    rng = np.random.default_rng(5)

    def draw(n, centre):
        x = rng.normal(centre, 1, n)
        return pd.DataFrame({"x": x, "y": x + np.exp(0.5 * x) * rng.normal(size=n)})

    lines = []
    for _ in range(40):
        fit = cs.conformal("y ~ x", draw(400, 0))
        new = draw(200, 0.8)
        known = {"ratio": lambda rows: np.exp(0.8 * rows["x"])}
        fits = {
            "plain": fit,
            "known": fit.under_shift(**known),
            "estimated": fit.under_shift(new[["x"]], seed=1),
            "full": fit.update(method="full").under_shift(**known),
        }
        tables = {name: each.predict(new, 0.9) for name, each in fits.items()}
        lines.append(
            {k: new["y"].between(t["lower"], t["upper"]).mean() for k, t in tables.items()}
        )
    coverage = pd.DataFrame(lines).mean()
    assert coverage["plain"] < 0.83
    assert coverage.drop("plain").between(0.885, 0.94).all()


def test_a_radius_lowers_the_bound_of_jackknife_plus():
    fit = cs.conformal("y ~ x0", simulate("gaussian", 300, 6))
    # The inflated level is 0.93, so the bound is 2 · 0.93 − 1 less the radius.
    summary = fit.under_shift(rho=0.03, divergence="tv").summary(0.9)
    assert "at least 83%, and about 90% in practice" in words(summary)


def test_a_slice_and_a_pickle_agree_with_the_whole():
    new = simulate("gaussian", 60, 8)
    shifted = cs.conformal("y ~ x0", simulate("gaussian", 200, 7)).under_shift(new)
    whole = shifted.predict(level=0.8)
    assert_allclose(shifted.predict(new[5:9], 0.8), whole[5:9])
    assert_allclose(pickle.loads(pickle.dumps(shifted)).predict(level=0.8), whole)
