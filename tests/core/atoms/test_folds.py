"""The searches and the CRPS of cv+, on made-up folds, against the listed atoms."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conformal_stats.core.atoms import crps
from conformal_stats.core.atoms.folds import SortedLists, aimed_searches, fold_atoms
from conformal_stats.core.atoms.pool import Pool
from conformal_stats.core.families.family import Support
from conformal_stats.core.laws.counts import NegativeBinomialLaw, TwoPartLaw
from conformal_stats.core.maps import LocationScale, side_by_side
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.rows import Rows

SCORES = {
    "normal": lambda rng, count: rng.normal(size=count),
    "heavy tails": lambda rng, count: rng.standard_cauchy(count),
    "some ties": lambda rng, count: rng.normal(size=count).round(2),
    "heavy ties": lambda rng, count: rng.poisson(1, count).astype(float),
    "clumps": lambda rng, count: rng.poisson(3, count) + rng.normal(0, 1e-6, count),
    "infinite": lambda rng, count: rng.normal(size=count) * rng.choice([1, 1, 1, np.inf], count),
}
REAL_LINE = Support(-np.inf, np.inf, False, 1e-15, 1e-300)


def unequal_folds(rng, count):
    """Five folds, of which the last has one row."""
    return np.append(rng.choice(4, count - 1, p=[0.5, 0.3, 0.15, 0.05]), 4)


def draw_maps(rng, rows, jitter, stretch):
    """A map for each of five folds. The first rows are far out, where the folds differ more."""
    jitters = jitter * np.where(np.arange(rows) < rows // 10, 30, 1)
    centre = rng.normal(size=rows)
    return [
        LocationScale(rng.normal(centre, jitters), np.exp(rng.normal(0, stretch * jitters)))
        for _ in range(5)
    ]


def atoms_of(rng, scores, maps, masses=None):
    slack = 1 + np.abs(np.nan_to_num(scores, posinf=0, neginf=0))
    pool = Pool(np.arange(len(scores)), scores, slack, masses)
    new = Rows(np.ones((len(maps[0].fit), 1)))
    return fold_atoms(maps[0], pool, unequal_folds(rng, len(scores)), lambda k, _: maps[k], new)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("stretch", [0, 1])
def test_each_search_among_lists_is_exact_where_it_answers(kind, stretch):
    rng = np.random.default_rng(1)
    pool = Pool(np.arange(400), SCORES[kind](rng, 400))
    folds = unequal_folds(rng, 400)
    maps = side_by_side(draw_maps(rng, 500, 0.03, stretch))
    lists = SortedLists(list(pool.parts(folds).values()), Sign.KEPT)
    listed = np.sort(maps.columns(folds).response(pool.scores))
    for rank in (0, 1, 20, 200, 398, 399):
        assert_array_equal(lists.first_past(maps, np.full(500, rank)), listed[:, rank])
        for search in aimed_searches(lists, rank, rows=500):
            found = search.atoms(maps)
            is_answered = ~np.isnan(found)
            assert_array_equal(found[is_answered], listed[is_answered, rank])
            if kind == "normal" and rank == 200:
                assert is_answered.mean() > 0.9


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_searches_together_answer_every_row(kind, is_weighted):
    rng = np.random.default_rng(2)
    masses = rng.integers(0, 4, 1000).astype(float) if is_weighted else None
    atoms = atoms_of(rng, SCORES[kind](rng, 1000), draw_maps(rng, 1500, 0.05, 1), masses)
    rows = np.arange(0, 1500, 5)
    listed = atoms.matrix(rows)
    listed = np.sort(listed if masses is None else listed.repeat(masses.astype(int), axis=1))
    for mass in (0, 150, 600, listed.shape[1] - 1):
        assert_array_equal(atoms.first_past(mass, Side.MIDDLE, Sign.KEPT)[rows], listed[:, mass])


@pytest.mark.parametrize(
    ("law", "size", "dispersion"),
    [
        (partial(TwoPartLaw, zero=0.4), 1, 2.0),
        (NegativeBinomialLaw, 3, 0.0),
        (NegativeBinomialLaw, 300, 0.2),
    ],
)
def test_amounts_with_exact_zeros_and_counts(law, size, dispersion):
    rng = np.random.default_rng(3)
    means = size * np.exp(rng.normal(size=60))
    maps = [law(means * np.exp(rng.normal(0, 0.05, 60)), dispersion) for _ in range(5)]
    atoms = atoms_of(rng, rng.normal(size=300), maps)
    listed = np.sort(atoms.matrix(np.arange(60)))
    for rank in (0, 15, 100, 285):
        assert_allclose(atoms.first_past(rank, Side.MIDDLE, Sign.KEPT), listed[:, rank], 1e-12)


@pytest.mark.parametrize("kind", ["normal", "heavy tails", "heavy ties", "clumps"])
@pytest.mark.parametrize(("gap", "stretch", "is_weighted"), [(1e-3, 0, False), (0.1, 0.3, True)])
@pytest.mark.parametrize("convert", [None, np.cbrt, lambda values: -np.arcsinh(values)])
def test_the_crps_and_the_mean_keep_their_tolerance(
    kind, gap, stretch, is_weighted, convert, monkeypatch
):
    monkeypatch.setattr(crps, "EXACT_CELLS", 0)
    rng = np.random.default_rng(5)
    # The mass of the last fold is 0.
    masses = np.append(rng.uniform(size=4999), 0) if is_weighted else None
    atoms = atoms_of(rng, SCORES[kind](rng, 5000), draw_maps(rng, 20, gap, stretch), masses)
    y = (convert or np.array)(atoms.centre + rng.normal(size=20))
    listed = (convert or np.array)(atoms.matrix(np.arange(20)))

    def tolerance(centres):
        """The manual's bound for the grid, which stands in for the list when cells are many."""
        return crps.TOLERANCE * np.average(np.abs(listed.T - centres), 0, masses)

    errors = crps.crps_of_atoms(atoms, REAL_LINE, y, convert) - crps.crps_of_matrix(
        listed, masses, y
    )
    assert (np.abs(errors) <= tolerance(y)).all()
    means = np.average(listed, 1, masses)
    assert (np.abs(crps.mean_of_atoms(atoms, REAL_LINE, convert) - means) <= tolerance(means)).all()
