"""What stands for the true mean in the homeostasis diagnostic."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.learners.glm import Glm
from conformal_stats.core.learners.linear import LinearFit, fit_linear
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.base import Plan
from conformal_stats.data.columns import read_column
from conformal_stats.data.frames import name_rows
from conformal_stats.errors import ConformalError
from conformal_stats.formula import is_update, quote, update_formula
from conformal_stats.model.cases import Cases
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.reader import learn_reader


class Reference:
    """A formula or a function, as a GLM. A function is one with an offset and no columns.

    `kept` marks the fit's rows that have its variables, and `calibration` is the fit's own
    method run with it.
    """

    def __init__(self, fitted: Fitted, reference: Any) -> None:
        self.fitted, self.given = fitted, reference is not None
        self.function = reference if callable(reference) else None
        if not (reference is None or self.function or isinstance(reference, str)):
            raise ConformalError(
                "`reference` must be a formula, or a function from a DataFrame to means."
            )
        self.variables: list[Any] = []
        if self.function:
            self.name = f"the function {getattr(reference, '__name__', '')}"
            self.old = self._with_function(fitted.frame, fitted.cases)
        else:
            self._learn(reference)
        self.kept = self.old.complete[fitted.cases.complete]
        method = fitted.calibration
        self.y, partition = method.y[self.kept], method.partition
        partition = None if partition is None else partition[self.kept]
        if len(self.y) < 2 or (partition is not None and np.ptp(partition) == 0):
            raise ConformalError("`reference` is missing for too many rows. Use fuller variables.")
        request = fitted.learner.request
        plan = Plan(Glm(replace(request, arguments={}, penalties=())), fitted.score)
        self.calibration = fitted.procedure.with_plan(plan).method.calibrate(
            self.old.rows, self.y, partition
        )
        learner = self.calibration.fit
        assert isinstance(learner, LinearFit)
        on_all_rows = not fitted.method.has_one_model
        self.fit = learner if on_all_rows else fit_linear(self.old.rows, self.y, fitted.family)

    def _learn(self, reference: str | None) -> None:
        fitted = self.fitted
        if reference is None or is_update(reference):
            formula = update_formula(fitted.design.expanded, reference or _with_splines(fitted))
            scope = fitted.scope.for_formulas(update=reference)
        else:
            formula, scope = reference, fitted.scope.for_formulas(reference)
        call = replace(fitted.reader.expanded_call(), formula=formula)
        self.reader, self.old, y = learn_reader(call, fitted.frame, scope, fitted.cases.complete)
        if not np.allclose(y, fitted.calibration.y[self.old.complete[fitted.cases.complete]]):
            raise ConformalError(
                f"`reference` must model the fit's response, {fitted.response!r}, and not "
                f"{self.reader.design.response_name!r}."
            )
        self.name, self.variables = self.reader.design.expanded, list(self.reader.design.predictors)

    def _with_function(self, frame: pd.DataFrame, cases: Cases) -> Cases:
        family = self.fitted.family
        means = self.fitted.scope.evaluate(self.function, frame, "reference")
        cases = cases.narrowed(~np.isnan(means))
        means = means[cases.complete]
        wrong = np.isinf(means) | (means < family.lowest) | (means > family.highest)
        if wrong.any():
            raise ConformalError(
                f"`reference` gave means that no {family.name} response has, in "
                f"{name_rows(cases.labels, wrong)}. Return means, not linear predictors."
            )
        rows = replace(cases.rows, x=np.empty((len(means), 0)), offset=family.link_object(means))
        return replace(cases, rows=rows)

    def read(self, frame: pd.DataFrame, cases: Cases) -> Cases:
        """The reference's view of new rows, of which `cases` is the fit's."""
        if self.function:
            return self._with_function(frame, cases)
        return self.reader.read(frame).narrowed(cases.complete)

    def added_columns(self, own: Rows) -> Floats:
        """What the reference would add to a fit with these rows."""
        rows = self.old.rows
        z = self.fit.basis.whiten(rows.x)
        zero = np.zeros(len(rows))
        gap = rows.plus_offset(zero) - own.plus_offset(zero)
        return np.column_stack([z, gap]) if gap.any() else z


def _with_splines(fitted: Fitted) -> str:
    """An update that lets each numeric predictor bend, as far as the rows can pay for it."""
    design, complete = fitted.design, fitted.cases.complete
    names = design.numeric_predictors
    # Each degree of freedom also takes power from the model check.
    df = int(np.clip(min(complete.sum() // 10, 30) // max(len(names), 1), 2, 4))
    terms = ". ~ ."
    for name in names:
        values = np.asarray(read_column(fitted.frame, name))[complete]
        values = values[np.isfinite(values)]
        knots = np.unique(
            np.quantile(values[:: len(values) // 5000 + 1], np.linspace(0, 1, df + 1))
        )
        # A spline holds its own linear term, but only beside an intercept.
        without = f" - {quote(name)}" if design.has_intercept else ""
        if len(knots) > df and len(np.unique(values[:5000])) > df:
            terms += f"{without} + ns({quote(name)}, df={df})"
        elif len(np.unique(values)) > 2:
            terms += f"{without} + poly({quote(name)}, 2)"
    return terms + ("" if design.has_intercept else " + 1")
