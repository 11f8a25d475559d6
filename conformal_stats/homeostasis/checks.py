"""The checks of what homeostasis rests on, and the verdict that follows from them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import blocks, members
from conformal_stats.core.learners.glm import LinearFit, fit_linear
from conformal_stats.core.learners.likelihood import Likelihood
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, warn
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.homeostasis.reference import Reference
from conformal_stats.prediction.dependence import (
    ChiSquared,
    Factor,
    Number,
    ScoreTest,
    TableRows,
    Variable,
    read_variable,
)
from conformal_stats.reading.reader import Cases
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


def independent_terms(terms: Floats, clusters: Ints | None) -> Floats:
    """The terms of a sum, added up within each cluster if there are clusters."""
    if clusters is None:
        return terms
    present = np.bincount(clusters) > 0
    totals = [np.bincount(clusters, column)[present] for column in np.atleast_2d(terms.T)]
    return np.transpose(totals)


def effective_rows(count: int, clusters: Ints | None, weights: Floats | None = None) -> float:
    """How many independent rows these are worth, at the least: a cluster's may all be alike."""
    totals = weights if clusters is None else np.bincount(clusters, weights)
    if totals is None or not totals.any():
        return float(count)
    return float(totals.sum() ** 2 / (totals @ totals))


# --------------------------------------------------------------------------------------------------
# The `covariates` check: whether the new rows look like the fitted ones, and what moved.


class Comparison(NamedTuple):
    """The check, and what `moved`: single variables, or pairs whose link did."""

    check: Check
    moved: list[list[str]]


class ProductMoments(NamedTuple):
    """The mean of each product of two columns, and the mean of its square."""

    first: Floats
    second: Floats

    @classmethod
    def of(cls, columns: Floats, weights: Floats | None) -> "ProductMoments":
        first = np.zeros((columns.shape[1], columns.shape[1]))
        second = np.zeros_like(first)
        for block in blocks(*columns.shape):
            part = columns[block]
            weighted = part if weights is None else part * weights[block, None]
            first += weighted.T @ part
            second += (weighted * part).T @ part**2
        total = len(columns) if weights is None else weights.sum()
        return cls(first / total, second / total)

    @property
    def variance(self) -> Floats:
        return self.second - self.first**2


class Products(NamedTuple):
    """A family of tests, each of the product of a `left` and a `right` column."""

    left: Ints
    right: Ints


class Drawn(NamedTuple):
    """Some `rows` with any survey `weights`, and the `effective_rows` that they are worth."""

    rows: int
    weights: Floats | None
    effective: float

    def size(self, correlations: Floats) -> Floats:
        """The independent rows that would measure a mean as well, at these correlations."""
        unclustered = effective_rows(self.rows, None, self.weights)
        return unclustered / (1 + correlations * (unclustered / self.effective - 1))


def compare_covariates(
    variables: Variables, old_rows: Drawn, new_rows: Drawn, clusters: Ints | None
) -> Comparison:
    """Compare the old rows with the new, in means, squares and products.

    `clusters` are those of the old rows. The statistic is the largest |z|.
    """
    from scipy.special import stdtr

    rows, width = variables.values.shape
    fewest = min(old_rows.effective, new_rows.effective)
    if fewest < FEWEST_ROWS or width == 0:
        return Comparison(Check(), [])
    # A leading 1 makes the means the first row of the products.
    columns = np.empty((rows, width + 1), order="F")
    columns[:, 0] = 1.0
    winsorised(variables.values, variables.numeric, out=columns[:, 1:])
    old_columns, new_columns = np.split(columns, [old_rows.rows])
    old = ProductMoments.of(old_columns, old_rows.weights)
    new = ProductMoments.of(new_columns, new_rows.weights)
    pooled = ProductMoments(
        first=(old_rows.rows * old.first + new_rows.rows * new.first) / rows,
        second=(old_rows.rows * old.second + new_rows.rows * new.second) / rows,
    )
    correlations = _intraclass_correlations(old_columns, old, clusters)
    old_size = old_rows.size(correlations)
    new_size = new_rows.size(correlations)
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
    joint = ChiSquared.of(gaps[0, numbers], covariance, np.sqrt(covariance.diagonal()) + 1e-150)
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


# --------------------------------------------------------------------------------------------------
# The variables that the two tables share, and the new rows that lie beyond the fitted ones.

# A factor is a name of rows, and no variable, if this share of the rows have a label of their own.
_NAMING_SHARE = 0.5
# Rows outside the fitted range count if chance gives as many less often than this, or if one of
# them lies this share of the range beyond it.
_CHANCE = 0.01
_FAR = 0.5


def refuse_new_levels(rows: Rows) -> None:
    if "levels" in rows.roles and (rows.roles["levels"] < 0).any():
        raise ConformalError(
            "`homeostasis` cannot judge rows at new levels of a random term, whose effects no "
            "reference knows. Leave those rows out, or fit with `cluster` in place of that term."
        )


def warn_if_inestimable(fitted: FittedCall, cases: Cases) -> None:
    """Warn of rows that `predict` would refuse. They stay, since they are the ones that moved."""
    count = len(cases.rows) - len(fitted.estimability.checked(cases, unseen="nan").rows)
    if count:
        warn(
            f"The fit cannot estimate the mean of {count:,} of the new rows, so their figures are "
            "arbitrary. fit.predict(new) names the cause."
        )


def shared_variables(fitted: FittedCall, new: TableRows, named: list[Any]) -> list[Variable]:
    """The `named` columns and all other shared ones, over the fitted rows and then the new."""
    unused = {*named, *fitted.design.response_columns, fitted.call.cluster, fitted.call.frequency}
    others = [name for name in fitted.frame.columns if name in new[0] and name not in unused]
    samples = (fitted.frame, np.flatnonzero(fitted.cases.complete)), new
    variables = [read_variable(fitted.reader, name, *samples) for name in named]
    for name in others:
        try:
            variable = read_variable(fitted.reader, name, *samples)
        except ConformalError:
            # Notes, lists and the like are no variables.
            continue
        if not _names_rows(variable, len(fitted.y)):
            variables.append(variable)
    return variables


def _names_rows(variable: Variable, old_rows: int) -> bool:
    """Whether it is an id or a running number, whose new values say nothing of a shift."""
    if isinstance(variable, Factor):
        counts = np.bincount(variable.codes[:old_rows])
        return bool(np.count_nonzero(counts == 1) > _NAMING_SHARE * old_rows)
    values = variable.values[:old_rows]
    return bool((values == np.rint(values)).all()) and pd.Index(values).is_unique


class Unfitted(NamedTuple):
    """How many new `rows` have a new level in some of `levels`, or lie outside some `ranges`."""

    rows: int | None = 0
    levels: tuple[str, ...] = ()
    ranges: tuple[str, ...] = ()

    @classmethod
    def among(cls, variables: list[Variable], old_rows: int) -> "Unfitted":
        levels = {}
        ranges = {}
        for variable in variables:
            if isinstance(variable, Factor):
                levels[str(variable.name)] = _has_new_level(variable, old_rows)
            else:
                ranges[str(variable.name)] = _is_outside(variable, old_rows, len(variables))
        return cls(
            rows=int(np.count_nonzero(np.any([*levels.values(), *ranges.values()], axis=0))),
            levels=_commonest_first(levels),
            ranges=_commonest_first(ranges),
        )


def _has_new_level(factor: Factor, old_rows: int) -> Mask:
    is_fitted = np.bincount(factor.codes[:old_rows], minlength=len(factor.labels)) > 0
    return (~is_fitted[factor.codes] & ~factor.is_missing)[old_rows:]


def _is_outside(number: Number, old_rows: int, variables: int) -> Mask:
    """Mark the new rows outside the fitted range, unless rows drawn alike would stray as much."""
    old, new = np.split(number.values, [old_rows])
    least = np.fmin.reduce(old)
    most = np.fmax.reduce(old)
    with np.errstate(invalid="ignore"):
        reach = _FAR * (most - least)
        is_far = ((new < least - reach) | (new > most + reach)).any()
    is_outside = (new < least) | (new > most)
    count = np.count_nonzero(is_outside)
    # The chance that so many of the most extreme rows, however shared between the ends, are new.
    chance = (count + 1) * (len(new) / len(number.values)) ** count
    return is_outside & (is_far or chance * variables < _CHANCE or count > len(new) / 2)


def _commonest_first(marks: dict[str, Mask]) -> tuple[str, ...]:
    counts = {name: np.count_nonzero(marked) for name, marked in marks.items()}
    return tuple(sorted(filter(counts.get, counts), key=lambda name: -counts[name]))


# --------------------------------------------------------------------------------------------------
# The `errors` check: whether the spread of the errors is free of x.


def check_errors(test: ScoreTest, variables: Iterable[Variable]) -> Check:
    """The audit's test, of the spread alone. The statistic is that of the clearest variable."""
    spreads = [test.size_along(variable) for variable in variables]
    clearest = min(spreads, key=lambda spread: (spread.pvalue, -spread.statistic))
    return Check(clearest.statistic, min(clearest.pvalue * len(spreads), 1.0))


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
    scale = np.sqrt(np.mean(gradient**2) * np.einsum("ij,ij->j", added, added)) + 1e-150
    test = ChiSquared.of(gradient @ added - gradient @ z @ overlap, covariance, scale)
    return Check(test.statistic, test.pvalue)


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


# --------------------------------------------------------------------------------------------------
# What the diagnostic found, as plain values, and the verdict that follows from its checks.

RESPONSE_SHIFTED = "response shifted"
UNDETERMINED = "undetermined"
NO_SHIFT = "no shift detected"
UNPROTECTED = "unprotected"
RIGHT_MODEL = "right model"


class ObservedCoverage(NamedTuple):
    """How many new rows are `covered`, by any survey weights, of those with a `known` response."""

    covered: float
    known: int

    @property
    def coverage(self) -> float:
        return self.covered / self.known


class LeftOut(NamedTuple):
    """How many rows lack a value that the fit or the reference needs."""

    fitted: int
    new: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Findings:
    """All that the summary and the plot show, beside the table."""

    level: float
    has_new: bool
    reference: str
    reference_given: bool
    verdict: str
    # By name. A check that has no meaning for the fit or the rows is absent.
    checks: dict[str, Check]
    # The variables that were compared, and those of them that neither formula has.
    variables: list[str]
    unnamed: list[str]
    # Each entry is a variable, or a pair whose link moved.
    moved: list[list[str]]
    unfitted: Unfitted
    # The columns that the default reference has and the formula lacks.
    omitted: list[str] = field(default_factory=list)
    # How many held-out rows were missed, unless their record was not asked.
    misses: int | None = None
    # Those of the expected coverage, which has none if it comes from the reference.
    limits: tuple[float, float] = (np.nan, np.nan)
    width: float
    reference_width: float
    observed: ObservedCoverage
    left_out: LeftOut
    # The standard deviation of the responses about the reference.
    noise: float

    @property
    def widening(self) -> float:
        with np.errstate(all="ignore"):
            return float(np.divide(self.width, self.reference_width))

    @property
    def is_from_record(self) -> bool:
        return not np.isnan(self.limits[0])

    def failed(self, check: str) -> bool:
        return check in self.checks and self.checks[check].failed

    def state(self) -> dict[str, Any]:
        return vars(self) | {
            "checks": {name: tuple(check) for name, check in self.checks.items()},
            "observed": tuple(self.observed),
            "left_out": tuple(self.left_out),
            "unfitted": tuple(self.unfitted),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Findings":
        """Rebuild stored findings."""
        # Earlier formats lack some entries, and hold others that are worked out again.
        values = {each.name: state[each.name] for each in fields(cls) if each.name in state}
        values["checks"] = {name: Check(*check[:2]) for name, check in state["checks"].items()}
        values["observed"] = ObservedCoverage(*state["observed"])
        values["left_out"] = LeftOut(*state["left_out"])
        values["unfitted"] = Unfitted(*state.get("unfitted", ()))
        if state.get("constant"):
            # Formats 2 and 3 named the columns that were constant until now, and counted no rows.
            values["unfitted"] = Unfitted(rows=None, ranges=tuple(state["constant"]))
        return cls(**values)


def verdict(checks: dict[str, Check], *, is_even: bool, reference_given: bool) -> str:
    """What protects coverage, by the first rule that applies.

    `is_even` says whether, under the fit's score, a right model's errors can be free of x.
    """
    if "response" in checks and checks["response"].failed:
        return RESPONSE_SHIFTED
    if not checks["covariates"].was_run:
        return UNDETERMINED
    if checks["covariates"].passed:
        return NO_SHIFT
    of_the_model = [checks[name] for name in ("model", "errors") if name in checks]
    if not is_even or any(check.failed for check in of_the_model):
        return UNPROTECTED
    if reference_given and all(check.passed for check in of_the_model):
        return RIGHT_MODEL
    return UNDETERMINED
