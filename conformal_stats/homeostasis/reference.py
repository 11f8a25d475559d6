"""What stands for the true mean in the homeostasis diagnostic."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, thinned
from conformal_stats.core.learners.base import learner_for
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.core.maps import LocationScale
from conformal_stats.core.methods.base import Calibration
from conformal_stats.core.methods.cv import CrossValidation
from conformal_stats.core.request import Penalty, with_dummies
from conformal_stats.core.rows import Rows, Sample
from conformal_stats.core.scores.base import Model
from conformal_stats.data.columns import read_column
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.formula import is_update, quote, update_formula
from conformal_stats.reading.reader import Cases, learn_reader

# --------------------------------------------------------------------------------------------------
# The reference that is used where none is given: the fit's formula, allowed to bend.

# Each degree of freedom takes power from the model check, so all splines share a budget.
_ROWS_PER_DEGREE = 10
_MOST_DEGREES = 30
_KNOT_ROWS = 5000


def with_splines(fitted: FittedCall) -> str:
    """An update that lets each numeric predictor bend, as far as the rows can pay for it."""
    design = fitted.design
    smoothed = {name for term in design.terms if term.penalties for name in term.predictors}
    names = [name for name in design.numeric_predictors if name not in smoothed]
    budget = min(len(fitted.y) // _ROWS_PER_DEGREE, _MOST_DEGREES)
    degrees = int(np.clip(budget // max(len(names), 1), 2, 4))
    update = ". ~ ."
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
    is_given = True
    # The columns that it reads, or None if that is not known.
    variables: list[Any] | None = None
    # The fit's arguments that its learner is not to have.
    unused: tuple[str, ...] = ("learner",)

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
        if partition is None and not self.learner.has_moves:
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
        glm_rows, _ = family.as_glm(rows, mean)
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
    """A formula, an update of the fit's, or else the default."""

    def __init__(self, fitted: FittedCall, given: str | None) -> None:
        self.is_given = given is not None
        if given is None or is_update(given):
            formula = update_formula(fitted.design.expanded, given or with_splines(fitted))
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


def learn_reference(fitted: FittedCall, given: Any) -> Reference:
    """Fit the reference that the user gave, or else the default one."""
    if callable(given):
        return FunctionReference(fitted, given)
    if given is None or isinstance(given, str):
        return FormulaReference(fitted, given)
    raise ConformalError("`reference` must be a formula, or a function from a DataFrame to means.")
