"""The reference μ₀, which stands for the true mean, and the coverage if it is right."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Mask, row_products, thinned
from conformal_stats.core.atoms.pool import rank_among
from conformal_stats.core.distribution import Bounds
from conformal_stats.core.families.family import Support
from conformal_stats.core.learners.base import learner_for
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.maps import LocationScale, ScoreMap
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.methods.cv import CrossValidation
from conformal_stats.core.request import Penalty, with_dummies
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model
from conformal_stats.core.scores.residual import fit_spread
from conformal_stats.data.columns import read_column
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.formula import is_update, quote, update_formula
from conformal_stats.prediction.dependence import ChiSquared, Number, Variable, read_variable
from conformal_stats.prediction.intervals import label_members
from conformal_stats.reading.reader import Cases, learn_reader
from conformal_stats.shift.balance import SIZE, winsorised

# --------------------------------------------------------------------------------------------------
# The reference that is used where none is given: the fit's formula, allowed to bend, with the
# columns that it omits and its scores clearly depend on.

# Each degree of freedom takes power from the model check, so all splines share a budget.
_ROWS_PER_DEGREE = 10
_MOST_DEGREES = 30
_KNOT_ROWS = 5000
# An omitted column enters under this p-value. A factor must have some rows at each level.
_CLEAR = 0.001
_FEWEST_IN_LEVEL = 3
_MOST_ADDED_DEGREES = 30
# Row numbers are still known as such where only one in this many was kept.
_SPARSEST_NUMBERING = 5


def omitted_columns(
    fitted: FittedCall, new: pd.DataFrame, related: dict[Any, float]
) -> list[Variable]:
    """The most clearly `related` columns that cost no row, as far as the rows can pay for them."""
    old = (fitted.frame, np.flatnonzero(fitted.cases.complete))
    budget = min(len(fitted.y) // _ROWS_PER_DEGREE, _MOST_ADDED_DEGREES)
    columns = []
    for name in sorted(related, key=related.__getitem__):
        if related[name] > _CLEAR or budget == 0:
            break
        variable = read_variable(fitted.reader, name, old, (new, np.arange(len(new))))
        if isinstance(variable, Number):
            degrees = 1
            is_plain = variable.time_kind is None and np.isfinite(variable.values).all()
            is_usable = is_plain and not _counts_rows(variable.values[: len(fitted.y)])
        else:
            fitted_counts = np.bincount(
                variable.codes[: len(fitted.y)], minlength=len(variable.labels)
            )
            degrees = int(np.count_nonzero(variable.counts)) - 1
            has_gaps = variable.is_missing.any()
            is_usable = (
                not has_gaps and fitted_counts[variable.counts > 0].min() >= _FEWEST_IN_LEVEL
            )
        if is_usable and degrees <= budget:
            budget -= degrees
            columns.append(variable)
    return columns


def _counts_rows(values: Floats) -> bool:
    """Whether it is a row number, which follows the scores of a sorted table but is no cause."""
    is_dense = np.ptp(values) < _SPARSEST_NUMBERING * len(values)
    return bool(is_dense and (values == np.rint(values)).all() and pd.Index(values).is_unique)


def _default_update(fitted: FittedCall, omitted: list[Variable]) -> str:
    """An update that adds the `omitted` columns, and lets each number bend."""
    design = fitted.design
    smoothed = {name for term in design.terms if term.penalties for name in term.predictors}
    names = [name for name in design.numeric_predictors if name not in smoothed]
    names += [each.name for each in omitted if isinstance(each, Number)]
    budget = min(len(fitted.y) // _ROWS_PER_DEGREE, _MOST_DEGREES)
    degrees = int(np.clip(budget // max(len(names), 1), 2, 4))
    update = ". ~ ."
    for each in omitted:
        term = quote(each.name)
        update += f" + {term}" if isinstance(each, Number) else f" + factor({term})"
    for name in names:
        values = np.asarray(read_column(fitted.frame, name))[fitted.cases.complete]
        curve = _curve(quote(name), values[np.isfinite(values)], degrees)
        if curve is None:
            continue
        # A curve holds its own linear term, but only beside an intercept.
        if design.has_intercept:
            update += f" - {quote(name)}"
        update += f" + {curve}"
    return update if design.has_intercept else f"{update} + 1"


def _curve(name: str, values: Floats, degrees: int) -> str | None:
    """A spline, or a quadratic where ties leave too few knots, or nothing for two values."""
    sample = values[thinned(len(values), _KNOT_ROWS)]
    knots = np.unique(np.quantile(sample, np.linspace(0, 1, degrees + 1)))
    if len(knots) > degrees and len(np.unique(values[:_KNOT_ROWS])) > degrees:
        return f"ns({name}, df={degrees})"
    return f"poly({name}, 2)" if len(np.unique(values)) > 2 else None


# --------------------------------------------------------------------------------------------------
# What stands for the true mean in the homeostasis diagnostic.


class Reference(ABC):
    """A GLM for the true mean, fitted to all of the fit's rows that have its variables.

    `kept` marks those among the fit's complete rows, and `cases` is its own view of them.
    """

    name: str
    # The columns that it reads, or None if that is not known.
    variables: list[Any] | None = None
    # The fit's arguments that its learner is not to have.
    unused: tuple[str, ...] = ("learner",)
    # Whether it takes folds, where the fit leaves out single rows.
    needs_folds = False

    def __init__(
        self, fitted: FittedCall, cases: Cases, penalties: tuple[Penalty, ...] = ()
    ) -> None:
        self.fitted = fitted
        self.cases = cases
        self.rows = cases.rows
        self.kept = cases.complete[fitted.cases.complete]
        self.y = fitted.y[self.kept]
        request = fitted.learner.request
        arguments = {key: request.get(key) for key in request.arguments if key not in self.unused}
        request = replace(request, arguments=arguments, penalties=penalties)
        self.learner = learner_for(request)(request)
        self.calibration = self._calibrate()
        self.fit: Fit = self.calibration.fit
        if len(self.calibration.fitting) < len(self.y):
            self.fit = self.learner.fit(self.rows, self.y)

    @abstractmethod
    def read(self, frame: pd.DataFrame, cases: Cases) -> Cases:
        """Its view of new rows, of which `cases` is the fit's."""

    def _calibrate(self) -> Calibration:
        """The fit's own method, run with the reference on the same split or folds."""
        fitted = self.fitted
        method = replace(fitted.method, learner=self.learner)
        partition = fitted.calibration.partition
        if partition is not None:
            partition = partition[self.kept]
        if len(self.y) < 2 or (partition is not None and np.ptp(partition) == 0):
            raise ConformalError("`reference` is missing for too many rows. Use fuller variables.")
        if partition is None and (self.needs_folds or not self.learner.has_moves):
            # Leaving out single rows would take a refit for each.
            method = CrossValidation(method.request, self.learner, method.score)
            partition = method.partition(self.rows)
        return method.calibrate(self.rows, self.y, partition)

    @cached_property
    def model(self) -> Model:
        """The reference under the fit's score."""
        if self.fit is self.calibration.fit:
            return self.calibration.model
        return self.fitted.score.learn(self.learner, self.fit, Sample(self.rows, self.y))

    @property
    def freedom(self) -> float:
        """The degrees of freedom that it spent."""
        return self.rows.width if self.fitted.family.fit_is_label else self.fit.freedom

    def pearson(self, rows: Rows) -> LocationScale:
        """The expected response of some rows, and the unit of their Pearson residuals."""
        family = self.fit.family
        mean = self.fit.mean(rows)
        glm_rows, _ = family.as_glm(rows.with_roles(sampling=None), mean)
        precision = np.maximum(glm_rows.weighted(np.ones(len(rows))), 1e-300)
        unit = np.sqrt(family.variance(mean) / precision)
        return LocationScale(family.expected(mean, rows), family.expected(unit, rows) + 1e-300)

    def added_columns(self, own: Rows) -> Floats:
        """What it would add to a fit whose rows are `own`."""
        x = with_dummies(self.rows, self.learner.request.groupings).x
        basis = self.fit.basis or find_basis(x)
        z = basis.whiten(x)
        zero = np.zeros(len(x))
        offset = self.rows.plus_offset(zero) - own.plus_offset(zero)
        return np.column_stack([z, offset]) if offset.any() else z


class FormulaReference(Reference):
    """A formula, or an update of the fit's."""

    def __init__(self, fitted: FittedCall, given: str, *, needs_folds: bool = False) -> None:
        self.needs_folds = needs_folds
        if is_update(given):
            formula = update_formula(fitted.design.expanded, given)
            scope = fitted.scope.for_formulas(update=given)
        else:
            formula = given
            scope = fitted.scope.for_formulas(given)
        call = replace(fitted.reader.expanded_call(), formula=formula)
        self.reader, cases, y = learn_reader(call, fitted.frame, scope, fitted.cases.complete)
        design = self.reader.design
        if not np.allclose(y, fitted.y[cases.complete[fitted.cases.complete]]):
            raise ConformalError(
                f"`reference` must model the fit's response, {fitted.response!r}, and not "
                f"{design.response_name!r}."
            )
        self.name = design.expanded
        self.variables = list(design.predictors)
        super().__init__(fitted, cases, self.reader.penalties)

    def read(self, frame: pd.DataFrame, cases: Cases) -> Cases:
        return self.reader.read(frame).narrowed(cases.complete)


class FunctionReference(Reference):
    """A function from a table to means, as a GLM with an offset and no columns."""

    unused = ("learner", "penalty")

    def __init__(self, fitted: FittedCall, function: Callable[[pd.DataFrame], Any]) -> None:
        if fitted.family.fit_is_label:
            raise ConformalError(
                f"The {fitted.family.name} family has no mean, so `reference` cannot be a "
                "function. Give a formula."
            )
        self.fitted = fitted
        self.function = function
        self.name = f"the function {getattr(function, '__name__', '')}"
        super().__init__(fitted, self.read(fitted.frame, fitted.cases))

    def read(self, frame: pd.DataFrame, cases: Cases) -> Cases:
        family = self.fitted.family
        means = self.fitted.scope.evaluate(self.function, frame, "reference")
        cases = cases.narrowed(~np.isnan(means))
        _, means = family.as_glm(cases.rows, means[cases.complete])
        wrong = np.isinf(means) | (means < family.lowest) | (means > family.highest)
        if wrong.any():
            raise ConformalError(
                f"`reference` gave means that no {family.name} response has, in "
                f"{name_rows(cases.labels, wrong)}. Return means, not linear predictors."
            )
        no_columns = np.empty((len(means), 0))
        rows = replace(cases.rows, matrix=no_columns, offset=family.link_object(means))
        return replace(cases, rows=rows)


def learn_reference(fitted: FittedCall, given: Any, omitted: list[Variable]) -> Reference:
    """Fit the reference that the user gave, or else the default one with the `omitted` columns."""
    if given is None:
        # A column that gives the response away separates a GLM, whose rows then each need a refit.
        may_separate = bool(omitted) and not fitted.family.is_least_squares
        return FormulaReference(fitted, _default_update(fitted, omitted), needs_folds=may_separate)
    if callable(given):
        return FunctionReference(fitted, given)
    if isinstance(given, str):
        return FormulaReference(fitted, given)
    raise ConformalError("`reference` must be a formula, or a function from a DataFrame to means.")


# --------------------------------------------------------------------------------------------------
# The chance that a response falls in its interval, if the reference is right.

# A working law has a spread of its own. Plain residuals get one on weaker evidence.
_SIZE_FOR_RESIDUALS = 0.05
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


def _is_spread_even(errors: Floats, regressors: Regressors, size: float) -> bool:
    """Koenker's test of the squared errors, which are what the spread would be fitted to."""
    numeric = np.append(regressors.numeric, True)
    plain = winsorised(np.column_stack([regressors.variables, regressors.mean]), numeric)
    squares = plain[:, numeric] ** 2
    features = np.hstack([plain, squares - squares.mean(axis=0)])
    sizes = errors**2 - np.mean(errors**2)
    covariance = features.T @ features * sizes.var()
    scale = np.sqrt(covariance.diagonal()) + 1e-150
    return ChiSquared.of(sizes @ features, covariance, scale).pvalue > size


def model_spread(errors: Floats, old: Regressors, size: float) -> Callable[[Regressors], Floats]:
    """The spread at any rows, which is 1 unless a test of this `size` says otherwise.

    Its shape decides how it extrapolates, so BIC picks among several.
    """
    sample = thinned(len(errors), _SHAPE_ROWS)
    errors = errors[sample]
    known = old.take(sample)
    if _is_spread_even(errors, known, size):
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


def chances_of_intervals(
    errors: Floats,
    *,
    old: Regressors,
    new: Regressors,
    score_map: ScoreMap,
    bounds: Bounds,
    support: Support,
) -> Floats:
    """The share of the `errors`, rescaled for each new row, that would land in its interval."""
    size = _SIZE_FOR_RESIDUALS if isinstance(score_map, LocationScale) else SIZE
    spread_at = model_spread(errors, old, size)
    noise = np.sort(errors / spread_at(old))
    lowest, highest = score_limits(score_map, bounds, support) / spread_at(new)
    return (rank_among(noise, highest, inclusive=True) - rank_among(noise, lowest)) / len(noise)


def score_limits(score_map: ScoreMap, bounds: Bounds, support: Support) -> Floats:
    """A line each for the lowest and the highest score that the rows' intervals cover."""
    # Noise that would leave the support lands on its edge, and a count owns half a unit each way.
    has_floor = bounds.lower > support.lowest
    has_ceiling = bounds.upper < support.highest
    lower = np.where(has_floor, bounds.lower, score_map.fit)
    upper = np.where(has_ceiling, bounds.upper, score_map.fit)
    if support.discrete:
        lower = lower - 0.5
        upper = upper + 0.5
    else:
        upper = np.nextafter(upper, np.inf)
    lowest = np.where(has_floor, score_map.threshold(lower), -np.inf)
    highest = np.where(has_ceiling, score_map.threshold(upper), np.inf)
    return np.array([lowest, highest])


def chances_of_sets(probabilities: Floats, bounds: Bounds) -> Floats:
    """The total probability of the labels in each row's set."""
    members = label_members(bounds, probabilities.shape[1])
    return row_products(probabilities, members)
