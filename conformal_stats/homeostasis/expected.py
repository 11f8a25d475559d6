"""The chance that a response falls in its interval, if the reference mean is right."""

from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.atoms.pool import rank_among
from conformal_stats.core.families.family import Family
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.spread import fit_spread
from conformal_stats.homeostasis.checks import check_spread

# Enough rows to tell the shapes of a spread apart.
_SHAPE_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class Truth:
    """The reference at some rows: its mean, its Pearson unit, and the variables.

    The last column of `values` is the mean again.
    """

    mean: Floats
    unit: Floats
    values: Floats


def _spreads(errors: Floats, old: Truth, new: Truth, numeric: Mask) -> tuple[Floats, Floats]:
    """The spread at the old and new rows. Its shape decides how it extrapolates, so fit several."""
    sample = slice(None, None, max(len(errors) // _SHAPE_ROWS, 1))
    if check_spread(errors[sample], old.values[sample], numeric).pvalue > 0.05:
        return np.ones(len(errors)), np.ones(len(new.mean))
    centre = old.values.mean(axis=0)

    def design(values: Floats, terms: str) -> Rows:
        values = values - centre
        parts = {"mean": [values[:, -1:]], "linear": [values[:, :-1]]}.get(terms)
        parts = parts or [values[:, :-1], values[:, :-1][:, numeric[:-1]] ** 2]
        return Rows(np.hstack([np.ones((len(values), 1)), *parts]))

    penalty = np.log(len(errors[sample]))
    # The log of the spread, the spread, or the variance may be linear in the terms.
    fits = [
        (fit_spread(design(old.values[sample], terms), errors[sample], power), terms)
        for terms, powers in (("mean", (0, 1)), ("linear", (0, 1, 2)), ("squares", (2,)))
        for power in powers
    ]
    best, terms = min(fits, key=lambda fit: fit[0].loss + penalty * fit[0].model.basis.rank)
    return best.at(design(old.values, terms)), best.at(design(new.values, terms))


def expected_coverage(
    family: Family,
    errors: Floats,
    old: Truth,
    new: Truth,
    numeric: Mask,
    bounds: tuple[Floats, Floats],
) -> Floats:
    """`errors` are the reference's Pearson residuals at the old rows."""
    lower, upper = bounds
    if family.has_labels:
        return (1 - new.mean) * (lower == 0) + new.mean * (upper == 1)
    old_spread, new_spread = _spreads(errors, old, new, numeric)
    noise, scale = np.sort(errors / old_spread), new.unit * new_spread
    # Noise that would leave the support lands on its edge, and a count owns half a unit each way.
    margin = 0.5 if family.discrete else 0.0
    lower = np.where(lower <= family.lowest, -np.inf, lower - margin)
    under = rank_among(noise, (lower - new.mean) / scale)
    through = rank_among(noise, (upper + margin - new.mean) / scale, inclusive=True)
    return (through - under) / len(noise)
