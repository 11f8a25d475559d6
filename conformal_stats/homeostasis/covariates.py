"""The `covariates` check: whether the new rows look like the fitted ones, and what moved."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.blocks import blocks
from conformal_stats.core.screening import SIZE, winsorised
from conformal_stats.data.columns import read_column
from conformal_stats.errors import ConformalError
from conformal_stats.homeostasis.checks import (
    FEWEST_ROWS,
    Check,
    chi_squared,
    effective_rows,
    independent_terms,
)
from conformal_stats.shift.variables import Variables

# Most columns show within this many rows that they vary.
_GLANCE_ROWS = 200


class Comparison(NamedTuple):
    """The check, and what `moved`: single variables, or pairs whose link did."""

    check: Check
    moved: list[list[str]]


class ProductMoments(NamedTuple):
    """The mean of each product of two columns, and the mean of its square."""

    first: Floats
    second: Floats

    @classmethod
    def of(cls, columns: Floats) -> "ProductMoments":
        second = np.zeros((columns.shape[1], columns.shape[1]))
        for block in blocks(*columns.shape):
            squares = columns[block] ** 2
            second += squares.T @ squares
        return cls(columns.T @ columns / len(columns), second / len(columns))

    @property
    def variance(self) -> Floats:
        return self.second - self.first**2


class Products(NamedTuple):
    """A family of tests, each of the product of a `left` and a `right` column."""

    left: Ints
    right: Ints


def compare_covariates(
    variables: Variables, old_rows: int, clusters: Ints | None, new_effective: float
) -> Comparison:
    """Compare the first `old_rows` with the rest, in means, squares and products.

    `clusters` are those of the old rows, and `new_effective` is the `effective_rows` of the others.
    The statistic is the largest |z|.
    """
    from scipy.special import stdtr

    rows, width = variables.values.shape
    new_rows = rows - old_rows
    old_effective = effective_rows(old_rows, clusters)
    fewest = min(old_effective, new_effective)
    if fewest < FEWEST_ROWS or width == 0:
        return Comparison(Check(), [])
    # A leading 1 makes the means the first row of the products.
    columns = np.empty((rows, width + 1), order="F")
    columns[:, 0] = 1.0
    winsorised(variables.values, variables.numeric, out=columns[:, 1:])
    old = ProductMoments.of(columns[:old_rows])
    new = ProductMoments.of(columns[old_rows:])
    pooled = ProductMoments(
        first=(old_rows * old.first + new_rows * new.first) / rows,
        second=(old_rows * old.second + new_rows * new.second) / rows,
    )
    # For each product, the number of independent rows that would measure it as well.
    correlations = _intraclass_correlations(columns[:old_rows], old, clusters)
    old_size = old_rows / (1 + correlations * (old_rows / old_effective - 1))
    new_size = new_rows / (1 + correlations * (new_rows / new_effective - 1))
    inverse_size = 1 / old_size + 1 / new_size
    # Each variance errs on one side for skewed features, so the larger is safe on both.
    variance = np.maximum(
        pooled.variance * inverse_size,
        old.variance / (old_size - 1) + new.variance / (new_size - 1),
    )
    gaps = new.first - old.first
    z = np.abs(gaps) / np.sqrt(np.maximum(variance, 1e-20))

    # Many small shifts in the means add up, which only a joint test sees.
    numbers = 1 + np.flatnonzero(variables.numeric)
    covariance = pooled.first[np.ix_(numbers, numbers)] * inverse_size[0, numbers].max(initial=0)
    joint = chi_squared(gaps[0, numbers], covariance)
    families = _families(variables)
    bonferroni = len(families) + 1
    least = bonferroni * joint.pvalue
    suspects: list[tuple[int, int]] = []
    for left, right in families:
        pvalues = 2 * stdtr(fewest - 1, -z[left, right]) * len(left) * bonferroni
        least = min(least, pvalues.min())
        suspects += zip(left[pvalues <= SIZE], right[pvalues <= SIZE], strict=True)
    if least <= SIZE and not suspects:
        suspects.append((0, 1 + z[0, 1:].argmax()))
    largest = max(z[left, right].max() for left, right in families)
    return Comparison(Check(float(largest), float(min(least, 1.0))), _named(variables, suspects))


def _intraclass_correlations(
    columns: Floats, moments: ProductMoments, clusters: Ints | None
) -> Floats:
    """The correlation of each product between two rows of one cluster, from 0 to 1."""
    correlations = np.zeros_like(moments.first)
    if clusters is None:
        return correlations
    sizes = np.bincount(clusters)
    pairs = max(sizes @ (sizes - 1), 1)
    for place, column in enumerate(columns.T):
        deviations = columns * column[:, None] - moments.first[place]
        totals = independent_terms(deviations, clusters)
        covariance = ((totals**2).sum(axis=0) - (deviations**2).sum(axis=0)) / pairs
        correlations[place] = covariance / np.maximum(moments.variance[place], 1e-20)
    return np.clip(correlations, 0, 1)


def _families(variables: Variables) -> list[Products]:
    columns = np.arange(1, len(variables.owners) + 1)
    numbers = columns[variables.numeric]
    earlier, later = np.nonzero(variables.owners[:, None] < variables.owners)
    means = Products(np.zeros_like(columns), columns)
    squares = Products(numbers, numbers)
    links = Products(earlier + 1, later + 1)
    return [family for family in (means, squares, links) if len(family.left)]


def _named(variables: Variables, products: Iterable[tuple[int, int]]) -> list[list[str]]:
    """The variables of some products. A link is not named if one of its ends moved by itself."""
    moved: dict[tuple[int, ...], None] = {}
    for columns in products:
        owners = tuple(sorted({int(variables.owners[column - 1]) for column in columns if column}))
        if len(owners) == 1 or not any((owner,) in moved for owner in owners):
            moved[owners] = None
    return [[str(variables.names[owner]) for owner in owners] for owners in moved]


def constant_until_now(
    names: Iterable[Any], old: pd.DataFrame, old_rows: Ints, new: pd.DataFrame, new_rows: Ints
) -> list[str]:
    """The columns that have one value in the fitted rows, and some other in the new ones."""
    glance = old.take(old_rows[thinned(len(old_rows), _GLANCE_ROWS)])
    found = []
    for name in names:
        try:
            if len(_distinct(read_column(glance, name))) > 1:
                continue
            before = _distinct(read_column(old, name)[old_rows])
            after = _distinct(read_column(new, name)[new_rows])
        except ConformalError:
            # Notes, lists and the like are no variables.
            continue
        if len(before) == 1 and after - before:
            found.append(str(name))
    return found


def _distinct(values: Floats | pd.Categorical) -> set[Any]:
    return set(pd.unique(values[pd.notna(values)]).tolist())
