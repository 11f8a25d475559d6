"""The checks of what homeostasis rests on: covariates, errors, model and response."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.blocks import blocks, members
from conformal_stats.core.learners.glm import LinearFit, fit_linear
from conformal_stats.core.learners.likelihood import Likelihood
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.residual import fit_spread
from conformal_stats.data.columns import read_column
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.homeostasis.reference import Reference
from conformal_stats.shift.balance import SIZE, Variables, winsorised

# --------------------------------------------------------------------------------------------------
# The outcome of a statistical test, and the arithmetic that several tests share.

# Under this many independent rows, the tests cannot be trusted.
FEWEST_ROWS = 20


class Check(NamedTuple):
    """A test's outcome, which is NaN if it could not be run."""

    statistic: float = np.nan
    pvalue: float = np.nan

    @property
    def was_run(self) -> bool:
        return not np.isnan(self.pvalue)

    @property
    def passed(self) -> bool:
        return bool(self.pvalue > SIZE)

    @property
    def failed(self) -> bool:
        return bool(self.pvalue <= SIZE)


def chi_squared(vector: Floats, covariance: Floats, scale: Floats | None = None) -> Check:
    """Test that a vector's mean is 0, ignoring directions that are tiny beside `scale`."""
    from scipy.special import chdtrc

    if scale is None:
        scale = np.sqrt(covariance.diagonal()) + 1e-300
    variances, directions = np.linalg.eigh(covariance / scale / scale[:, None])
    kept = variances > 1e-9
    components = (vector / scale) @ directions[:, kept]
    statistic = float(np.sum(components**2 / variances[kept]))
    pvalue = float(chdtrc(kept.sum(), statistic)) if kept.any() else 1.0
    return Check(statistic, pvalue)


def independent_terms(terms: Floats, clusters: Ints | None) -> Floats:
    """The terms of a sum, added up within each cluster if there are clusters."""
    if clusters is None:
        return terms
    present = np.bincount(clusters) > 0
    totals = [np.bincount(clusters, column)[present] for column in np.atleast_2d(terms.T)]
    return np.transpose(totals)


def effective_rows(count: int, clusters: Ints | None) -> float:
    """How many independent rows these are worth, at the least: a cluster's may all be alike."""
    if clusters is None or count == 0:
        return float(count)
    sizes = np.bincount(clusters)
    return float(count**2 / (sizes @ sizes))


# --------------------------------------------------------------------------------------------------
# The `covariates` check: whether the new rows look like the fitted ones, and what moved.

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


# --------------------------------------------------------------------------------------------------
# The spread of errors: the `errors` check of whether it depends on x, and a model if it does.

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


# --------------------------------------------------------------------------------------------------
# The `model` check: whether the formula is as good as the reference.


def check_model(fitted: FittedCall, reference: Reference, rows: Rows) -> Check:
    """Test the fit against the reference. `rows` are the fit's own that the reference kept."""
    fit = fitted.fit
    if not isinstance(fit, LinearFit):
        return _compare_losses(fitted.calibration, reference)
    glm_rows, y = fitted.family.as_glm(rows, reference.y)
    if len(fitted.calibration.fitting) != len(y) or not reference.kept.all():
        fit = fit_linear(glm_rows, y, fitted.family)
    z = fit.basis.whiten(rows.x)
    likelihood = Likelihood(replace(glm_rows, matrix=z), y, fit.family)
    eta = likelihood.eta(fit.coordinates)
    return _score_test(
        z,
        reference.added_columns(rows),
        gradient=likelihood.gradients(eta),
        information=likelihood.expected_curvature(eta),
        clusters=rows.clusters,
    )


def _score_test(
    z: Floats, added: Floats, *, gradient: Floats, information: Floats, clusters: Ints | None
) -> Check:
    """The robust score test of adding columns to a GLM whose whitened design is z."""
    weighted = z.T * information
    overlap = np.linalg.lstsq(weighted @ z, weighted @ added, rcond=1e-14)[0]
    covariance = np.zeros((added.shape[1], added.shape[1]))
    # A cluster must not be cut in two.
    for block in blocks(*added.shape) if clusters is None else [slice(None)]:
        terms = added[block] - z[block] @ overlap
        terms *= gradient[block, None]
        terms = independent_terms(terms, clusters)
        covariance += terms.T @ terms
    # What is left of a column that the fit already spans is rounding error.
    scale = np.sqrt(np.mean(gradient**2) * np.einsum("ij,ij->j", added, added)) + 1e-300
    return chi_squared(gradient @ added - gradient @ z @ overlap, covariance, scale)


def _compare_losses(ours: Calibration, reference: Reference) -> Check:
    """A one-sided paired test that held-out squared errors exceed the reference's."""
    from scipy.special import ndtr

    scored = reference.calibration.scored
    rows = reference.rows.take(scored)
    y = reference.y[scored]
    our_means = _held_out_means(ours)[reference.kept[ours.scored]]
    their_means = _held_out_means(reference.calibration)
    if our_means.ndim == 2:
        # The Brier score, from the probability of each label.
        outcomes = y[:, None] == np.arange(our_means.shape[1])
        our_losses = ((outcomes - our_means) ** 2).sum(axis=1)
        their_losses = ((outcomes - their_means) ** 2).sum(axis=1)
    else:
        unit = reference.pearson(rows).unit
        our_losses = ((y - our_means) / unit) ** 2
        their_losses = ((y - their_means) / unit) ** 2
    excess = our_losses - their_losses
    deviations = independent_terms(excess - excess.mean(), rows.clusters)
    std_error = np.linalg.norm(deviations) / len(y) + 1e-9 * our_losses.mean() + 1e-300
    statistic = float(excess.mean() / std_error)
    return Check(statistic, float(ndtr(-statistic)))


def _held_out_means(calibration: Calibration) -> Floats:
    """Each calibration row's expected response, under the fit that did not see it."""
    if calibration.held.is_ordered and not calibration.fit.family.has_labels:
        return calibration.held.fit
    if calibration.learner.has_moves and calibration.partition is None:
        return calibration.held.fit
    rows = calibration.rows.take(calibration.scored)
    means = calibration.fit.mean(rows)
    for key, picks in members(calibration.scored_by):
        means[picks] = calibration.fits[key].mean(rows.take(picks))
    return means


# --------------------------------------------------------------------------------------------------
# The `response` check: whether new responses fall outside their intervals too often.

# The expected coverage is itself a rough figure, so the odds of a miss may be this much higher.
_ALLOWANCE = 1.5


def check_response(
    observed: float, owed: float, new_effective: float, old_effective: float
) -> Check:
    """A one-sided binomial test that the `observed` coverage is clearly under what is `owed`.

    The new and the calibration rows each have an effective number, and both add their noise.
    The statistic is the shortfall, in standard errors.
    """
    from scipy.special import betainc

    rows = 1 / (1 / new_effective + 1 / old_effective)
    least = owed / (owed + _ALLOWANCE * (1 - owed))
    std_error = np.sqrt(owed * (1 - owed) / rows) + 1e-12
    covered = observed * rows
    pvalue = betainc(rows - covered, covered + 1, 1 - least) if observed < 1 else 1.0
    return Check(float((owed - observed) / std_error), float(pvalue))
