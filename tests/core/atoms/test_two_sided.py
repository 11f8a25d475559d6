"""Atoms under a map with a unit on each side, against the listed atoms."""

from fractions import Fraction
from functools import partial

import numpy as np
import pytest

from conformal_stats.core.atoms import crps
from conformal_stats.core.atoms.fixed import FixedAtoms, HeldOutAtoms
from conformal_stats.core.atoms.folds import fold_atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.families.family import Support
from conformal_stats.core.maps import TwoSided
from conformal_stats.core.ranks import Side
from conformal_stats.core.rows import Rows

ROWS = 40
SUPPORTS = [
    Support(lowest, highest, False, 1e-15, 1e-300)
    for lowest, highest in [(-np.inf, np.inf), (0.0, np.inf), (-0.5, 1.0)]
]


def draw_map(rng, jitter=0.0):
    values = np.random.default_rng(0).normal(size=(3, ROWS)) + rng.normal(0, jitter, (3, ROWS))
    return TwoSided(np.zeros(ROWS), values[0], np.exp(values[1] / 2), np.exp(values[2] / 2))


def listed_crps(atoms, y, support):
    matrix = np.clip(atoms.matrix(np.arange(ROWS)), support.lowest, support.highest)
    return crps.crps_of_matrix(matrix, atoms.pool.masses, y)


def crossed_atoms(rng, count, jitter, masses=None):
    scores = rng.standard_t(5, count)
    pool = Pool(np.arange(count), scores, 1 + np.abs(scores), masses)
    maps = [draw_map(rng, jitter) for _ in range(5)]
    new = Rows(np.ones((ROWS, 1)))
    return fold_atoms(draw_map(rng), pool, np.arange(count) % 5, lambda fold, _: maps[fold], new)


@pytest.mark.parametrize("kind", [FixedAtoms, partial(HeldOutAtoms, members=np.arange(ROWS))])
@pytest.mark.parametrize("support", SUPPORTS)
def test_the_crps_of_one_model(kind, support):
    rng = np.random.default_rng(1)
    atoms = kind(draw_map(rng), Pool(np.arange(ROWS), rng.normal(size=ROWS)))
    y = 2 * rng.normal(size=ROWS)
    np.testing.assert_allclose(
        crps.crps_of_atoms(atoms, support, y, None), listed_crps(atoms, y, support)
    )


@pytest.mark.parametrize("jitter", [0.01, 1.0])
def test_the_bounds_and_means_of_several_models(jitter):
    atoms = crossed_atoms(np.random.default_rng(2), 999, jitter)
    ordered = np.sort(atoms.matrix(np.arange(ROWS)), axis=1)
    np.testing.assert_allclose(atoms.bound(Fraction(1, 20), Side.LOWER), ordered[:, 49])
    np.testing.assert_allclose(atoms.bound(Fraction(1, 20), Side.UPPER), ordered[:, -50])
    np.testing.assert_allclose(atoms.average(), ordered.mean(axis=1))


@pytest.mark.parametrize("support", SUPPORTS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_crps_of_many_atoms_from_several_models(support, is_weighted, monkeypatch):
    rng = np.random.default_rng(3)
    atoms = crossed_atoms(rng, 8000, 0.03, rng.uniform(size=8000) if is_weighted else None)
    y = 2 * rng.normal(size=ROWS)
    listed = listed_crps(atoms, y, support)
    np.testing.assert_allclose(crps.crps_of_atoms(atoms, support, y, None), listed, atol=1e-10)
    # Past `EXACT_CELLS` a grid is used. It promises only `TOLERANCE`, and does better.
    monkeypatch.setattr(crps, "EXACT_CELLS", 0)
    np.testing.assert_allclose(crps.crps_of_atoms(atoms, support, y, None), listed, 3e-3, 1e-3)
