"""The `covariates` check: whether the new rows look like the fitted ones, and what moved."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, thinned
from conformal_stats.core.screening import SIZE, winsorised
from conformal_stats.data.columns import read_column
from conformal_stats.errors import ConformalError
from conformal_stats.homeostasis.checks import FEWEST_ROWS, Check, chi_squared
from conformal_stats.model.variables import Variables

# Most columns show within this many rows that they vary.
_GLANCE_ROWS = 200


class Comparison(NamedTuple):
    """The check, and what `moved`: single variables, or pairs whose link did."""

    check: Check
    moved: list[list[str]]


class Moments(NamedTuple):
    """The mean of each product of two columns, and the mean of its square."""

    first: Floats
    second: Floats

    @property
    def variance(self) -> Floats:
        return self.second - self.first**2


class Products(NamedTuple):
    """A family of tests, each of the product of a `left` and a `right` column."""

    left: Ints
    right: Ints


def compare(variables: Variables, old_rows: int, old_worth: float, new_worth: float) -> Comparison:
    """Compare the first `old_rows` with the rest, in means, squares and products.

    Each sample is worth some number of independent rows. The statistic is the largest |z|.
    """
    from scipy.special import stdtr

    fewest = min(old_worth, new_worth)
    if fewest < FEWEST_ROWS or variables.values.shape[1] == 0:
        return Comparison(Check(), [])
    old, new = _moments(variables, old_rows)
    share = old_worth / (old_worth + new_worth)
    pooled = Moments(
        first=share * old.first + (1 - share) * new.first,
        second=share * old.second + (1 - share) * new.second,
    )
    inverse_size = 1 / old_worth + 1 / new_worth
    # Each variance errs on one side for skewed features, so the larger is safe on both.
    variance = np.maximum(
        pooled.variance * inverse_size,
        old.variance / (old_worth - 1) + new.variance / (new_worth - 1),
    )
    gaps = new.first - old.first
    z = np.abs(gaps) / np.sqrt(np.maximum(variance, 1e-20))

    # Many small shifts in the means add up, which only a joint test sees.
    numbers = 1 + np.flatnonzero(variables.numeric)
    joint = chi_squared(gaps[0, numbers], pooled.first[np.ix_(numbers, numbers)] * inverse_size)
    families = _families(variables)
    bonferroni = len(families) + 1
    least = bonferroni * joint.pvalue
    suspects = []
    for left, right in families:
        pvalues = 2 * stdtr(fewest - 1, -z[left, right]) * len(left) * bonferroni
        least = min(least, pvalues.min())
        suspects += zip(left[pvalues <= SIZE], right[pvalues <= SIZE], strict=True)
    if least <= SIZE and not suspects:
        suspects.append((0, 1 + z[0, 1:].argmax()))
    largest = max(z[left, right].max() for left, right in families)
    return Comparison(Check(float(largest), float(min(least, 1.0))), _named(variables, suspects))


def _moments(variables: Variables, old_rows: int) -> tuple[Moments, Moments]:
    """Those of the old and the new rows. A leading 1 makes the means the first row of products."""
    rows, width = variables.values.shape
    columns = np.empty((rows, width + 1), order="F")
    columns[:, 0] = 1.0
    winsorised(variables.values, variables.numeric, out=columns[:, 1:])

    def of(part: Floats) -> Moments:
        first = part.T @ part / len(part)
        part **= 2
        return Moments(first, part.T @ part / len(part))

    return of(columns[:old_rows]), of(columns[old_rows:])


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
