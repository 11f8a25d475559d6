"""The spread of errors: the `errors` check of whether it depends on x, and a model if it does."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.residual.spread import fit_spread
from conformal_stats.core.screening import winsorised
from conformal_stats.homeostasis.checks import Check, chi_squared, independent_terms

# Enough rows to tell the shapes of a spread apart.
_SHAPE_ROWS = 20_000
# The power of the spread that is linear in the terms.
_LOG = 0
_SPREAD = 1
_VARIANCE = 2


class Regressors(NamedTuple):
    """What the spread may depend on: the `variables`, of which some are `numeric`, and the mean."""

    variables: Floats
    numeric: Mask
    mean: Floats

    def take(self, picks: slice) -> "Regressors":
        return Regressors(self.variables[picks], self.numeric, self.mean[picks])


def check_spread(errors: Floats, regressors: Regressors, clusters: Ints | None = None) -> Check:
    """Koenker's studentised Breusch–Pagan test, on the regressors and their squares."""
    numeric = np.append(regressors.numeric, True)
    features = np.empty((len(errors), len(numeric) + numeric.sum()), order="F")
    plain, squares = np.hsplit(features, [len(numeric)])
    winsorised(regressors.variables, regressors.numeric, out=plain[:, :-1])
    winsorised(regressors.mean[:, None], out=plain[:, -1:])
    np.square(plain[:, numeric], out=squares)
    squares -= squares.mean(axis=0)
    sizes = errors**2 - np.mean(errors**2)
    if clusters is None:
        return chi_squared(sizes @ features, features.T @ features * sizes.var())
    terms = independent_terms(features * sizes[:, None], clusters)
    return chi_squared(terms.sum(axis=0), terms.T @ terms)


def model_spread(errors: Floats, old: Regressors, size: float) -> Callable[[Regressors], Floats]:
    """The spread at any rows, which is 1 unless a test of this `size` says otherwise.

    Its shape decides how it extrapolates, so BIC picks among several.
    """
    sample = thinned(len(errors), _SHAPE_ROWS)
    errors = errors[sample]
    known = old.take(sample)
    if check_spread(errors, known).pvalue > size:
        return lambda rows: np.ones(len(rows.mean))
    mean_centre = old.mean.mean()
    centre = old.variables.mean(axis=0)

    def in_mean(rows: Regressors) -> Rows:
        return _with_intercept(rows.mean - mean_centre)

    def linear(rows: Regressors) -> Rows:
        return _with_intercept(rows.variables - centre)

    def quadratic(rows: Regressors) -> Rows:
        centred = rows.variables - centre
        return _with_intercept(centred, centred[:, rows.numeric] ** 2)

    shapes = [
        (in_mean, _LOG),
        (in_mean, _SPREAD),
        (linear, _LOG),
        (linear, _SPREAD),
        (linear, _VARIANCE),
        (quadratic, _VARIANCE),
    ]
    fits = [fit_spread(design(known), errors, power) for design, power in shapes]
    bic = [fit.loss + np.log(len(errors)) * fit.model.basis.rank for fit in fits]
    best = int(np.argmin(bic))
    design, _ = shapes[best]
    return lambda rows: fits[best].at(design(rows))


def _with_intercept(*columns: Floats) -> Rows:
    return Rows(np.column_stack([np.ones(len(columns[0])), *columns]))
