"""The probabilities of a distribution's values, and draws from it."""

from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats, Ints, Picks
from conformal_stats.blocks import blocks
from conformal_stats.core.atoms.base import PooledAtoms
from conformal_stats.core.distribution.labels import LabelDistribution
from conformal_stats.core.distribution.numbers import Distribution


def is_ordered(distribution: Distribution) -> bool:
    """Whether the response has quantiles and a distribution function."""
    return not isinstance(distribution, LabelDistribution) or distribution.is_ordered


def whole_range(distribution: Distribution) -> tuple[Floats, Floats]:
    """The least and the largest value of each row's discrete distribution."""
    least = distribution.quantile(Fraction(0))
    largest = distribution.quantile(Fraction(1))
    return np.nan_to_num(least), np.nan_to_num(largest)


def probabilities(distribution: Distribution, rows: Ints, values: Floats) -> Floats:
    """The probabilities of a line of consecutive whole numbers for each row.

    No row may have mass below its first value.
    """
    if isinstance(distribution, LabelDistribution):
        return distribution.shares[rows]
    ranks = distribution.ranks(np.repeat(rows, values.shape[1]), values.ravel())
    return np.diff(ranks.cdf().reshape(values.shape), axis=1, prepend=0)


def sample(distribution: Distribution, uniforms: Floats) -> Floats:
    """Draw from each row's distribution, once for each uniform number in its line."""
    if isinstance(distribution, LabelDistribution) and not distribution.is_ordered:
        through = distribution.shares.cumsum(axis=1)
        # Rows without atoms have NaN for their total.
        sought = uniforms * through[:, -1:]
        # A draw's code is the number of labels whose cumulative share it has passed.
        codes = sum(column[:, None] <= sought for column in through.T)
        return np.where(np.isnan(sought), np.nan, codes)
    draws = np.full(uniforms.shape, np.nan)

    def draw_atoms(atoms: PooledAtoms, picks: Picks) -> float:
        rows = np.arange(len(draws))[picks]
        places = np.arange(0 if atoms.is_empty else len(rows))
        for block in blocks(len(places), 16 * uniforms.shape[1], "Drawing"):
            drawn = atoms.drawn(places[block], uniforms[rows[block]])
            support = distribution.support[rows[block], None]
            draws[rows[block]] = support.nearest(drawn, atoms.centre[block, None])
        return 0.0

    distribution.atoms.by_pool(draw_atoms)
    return draws
