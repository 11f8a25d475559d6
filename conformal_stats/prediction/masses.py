"""A distribution written out as values with their probabilities, and what is computed from that."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Picks
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms import crps as crps_routes
from conformal_stats.core.atoms.base import PooledAtoms
from conformal_stats.core.distribution.labels import LabelDistribution
from conformal_stats.core.distribution.numbers import Distribution

Convert = Callable[[Floats], Floats]


class Masses(NamedTuple):
    """For some `rows`, a line of values each. Their `shares` add up to 1, or are None if equal."""

    rows: Ints
    values: Floats
    shares: Floats | None


def is_ordered(distribution: Distribution) -> bool:
    """Whether the response has quantiles and a distribution function."""
    return not isinstance(distribution, LabelDistribution) or distribution.is_ordered


def _visit_pools(distribution: Distribution, visit: Callable[[PooledAtoms, Ints], None]) -> None:
    """Show `visit` the atoms of each set of rows that share a pool, unless that has no mass."""
    everyone = np.arange(len(distribution.atoms.centre))

    def visit_pool(atoms: PooledAtoms, picks: Picks) -> float:
        if np.any(atoms.total):
            visit(atoms, everyone[picks])
        return 0.0

    distribution.atoms.by_pool(visit_pool)


def visit_atoms(distribution: Distribution, label: str, visit: Callable[[Masses], None]) -> None:
    """Show `visit` the atoms of a few rows at a time, each at the nearest possible response."""

    def list_atoms(atoms: PooledAtoms, rows: Ints) -> None:
        places = np.arange(len(rows))
        for block in blocks(len(places), atoms.count, label):
            support = distribution.support[rows[block], None]
            values = support.nearest(atoms.matrix(places[block]), atoms.centre[block, None])
            shares = atoms.masses_of(places[block])
            if shares is not None:
                shares = np.broadcast_to(shares / shares.sum(axis=-1, keepdims=True), values.shape)
            visit(Masses(rows[block], values, shares))

    _visit_pools(distribution, list_atoms)


def whole_range(distribution: Distribution, labels: int | None = None) -> tuple[Floats, Floats]:
    """The least and the largest value of each row's discrete distribution, or of its labels."""
    size = len(distribution.atoms.centre)
    if labels is not None:
        return np.zeros(size), np.full(size, labels - 1.0)
    least = distribution.quantile(Fraction(0))
    largest = distribution.quantile(Fraction(1))
    return np.nan_to_num(least), np.nan_to_num(largest)


def probabilities(distribution: Distribution, rows: Ints, values: Floats) -> Floats:
    """The probabilities of a line of consecutive whole numbers for each row.

    No row may have mass below its first value.
    """
    ranks = distribution.ranks(np.repeat(rows, values.shape[1]), values.ravel())
    if is_ordered(distribution):
        return np.diff(ranks.cdf().reshape(values.shape), axis=1, prepend=0)
    with np.errstate(invalid="ignore"):
        return ((ranks.through - ranks.under) / ranks.total).reshape(values.shape)


def _whole_numbers(
    distribution: Distribution, least: Floats, spans: Ints, label: str
) -> Iterator[Masses]:
    """Yield the values from each row's least one, with rows of like span together."""
    order = np.argsort(spans, kind="stable")
    for block in blocks(len(order), int(spans.max(initial=1)), label):
        rows = order[block]
        values = least[rows, None] + np.arange(spans[rows].max())
        shares = probabilities(distribution, rows, values)
        yield Masses(rows, distribution.support[rows, None].clip(values), shares)


def visit_masses(distribution: Distribution, label: str, visit: Callable[[Masses], None]) -> None:
    """As `visit_atoms`, but by way of the possible values where those are fewer than the atoms."""
    if distribution.support.discrete:
        labels = None if is_ordered(distribution) else int(distribution.support.highest) + 1
        least, largest = whole_range(distribution, labels)
        spans = largest - least + 1
        if labels is not None or spans.max(initial=0) <= np.max(
            distribution.atoms.count, initial=0
        ):
            for masses in _whole_numbers(distribution, least, spans.astype(np.intp), label):
                visit(masses)
            return
    visit_atoms(distribution, label, visit)


def mean(distribution: Distribution, convert: Convert | None = None) -> Floats:
    """The mean of each row's distribution, or of a function of the response."""
    if convert is None and _atoms_are_possible(distribution):
        return distribution.atoms.average()
    means = np.full(len(distribution.atoms.centre), np.nan)

    def average(masses: Masses) -> None:
        values = masses.values if convert is None else convert(masses.values)
        if masses.shares is None:
            means[masses.rows] = values.mean(axis=1)
        else:
            # An infinite value without mass adds nothing.
            held = np.where(masses.shares == 0, 0.0, values)
            means[masses.rows] = (held * masses.shares).sum(axis=1)

    visit_masses(distribution, "Averaging", average)
    return means


def _atoms_are_possible(distribution: Distribution) -> bool:
    """Whether every row has atoms, none of which must be moved into the support."""
    atoms = distribution.atoms
    support = distribution.support
    if support.discrete or not np.all(atoms.total):
        return False
    if support.lowest > -np.inf and np.any(atoms.quantile(Fraction(0)) < support.lowest):
        return False
    if np.all(support.highest == np.inf):
        return True
    return bool(np.all(atoms.quantile(Fraction(1)) <= support.highest))


def sample(distribution: Distribution, uniforms: Floats) -> Floats:
    """Draw from each row's distribution, once for each uniform number in its line."""
    draws = np.full(uniforms.shape, np.nan)

    def draw_labels(masses: Masses) -> None:
        assert masses.shares is not None
        through = masses.shares.cumsum(axis=1)
        # Rows without atoms have NaN for their total.
        sought = uniforms[masses.rows] * through[:, -1:]
        # A draw's code is the number of labels whose cumulative share it has passed.
        codes = sum(column[:, None] <= sought for column in through.T)
        draws[masses.rows] = np.where(np.isnan(sought), np.nan, codes)

    def draw_atoms(atoms: PooledAtoms, rows: Ints) -> None:
        places = np.arange(len(rows))
        for block in blocks(len(places), 16 * uniforms.shape[1], "Drawing"):
            drawn = atoms.drawn(places[block], uniforms[rows[block]])
            support = distribution.support[rows[block], None]
            draws[rows[block]] = support.nearest(drawn, atoms.centre[block, None])

    if is_ordered(distribution):
        _visit_pools(distribution, draw_atoms)
    else:
        visit_masses(distribution, "Drawing", draw_labels)
    return draws


def crps(distribution: Distribution, y: Floats, convert: Convert) -> Floats:
    """The CRPS at `y` of a monotone function of the response."""
    scores = np.full(len(y), np.nan)

    def score(masses: Masses) -> None:
        values = convert(masses.values)
        with np.errstate(invalid="ignore"):
            found = crps_routes.of_matrix(values, masses.shares, y[masses.rows])
        is_infinite = np.isinf(values).any(axis=1) | np.isinf(y[masses.rows])
        scores[masses.rows] = np.where(is_infinite, np.inf, found)

    visit_atoms(distribution, "CRPS", score)
    return scores
