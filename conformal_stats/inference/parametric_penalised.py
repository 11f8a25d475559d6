"""The coefficients of a penalised fit: smooths, random intercepts and ridge."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.penalised.fit import PenalisedFit
from conformal_stats.core.rows import Rows
from conformal_stats.display.summary import Block, Table
from conformal_stats.errors import ConformalError
from conformal_stats.inference.parametric import Estimates, Parametric


class PenalisedCoefficients(Parametric):
    """The coefficients of a penalised fit. Smooths and random intercepts get no tests."""

    fit_type = PenalisedFit
    fit: PenalisedFit

    @property
    def columns(self) -> Ints:
        is_aliased = ~self.fit.root.any(axis=0)
        return np.setdiff1d(np.arange(len(self.fit.slopes)), self.fit.dense[is_aliased])

    @property
    def params(self) -> pd.Series:
        columns = self.columns
        return pd.Series(
            self.fit.coefficients[columns], self.fitted.names(columns), name="estimate"
        )

    @property
    def premise(self) -> str:
        return "their tests assume the model, and take the penalty as a prior"

    @property
    def robust_kind(self) -> None:
        return None

    def estimates(self) -> Estimates:
        fit = self.fit
        is_plain = np.zeros(len(fit.slopes), dtype=bool)
        for term in self.fitted.design.terms:
            is_plain[term.columns] = term.penalty is None
        columns = self.columns[is_plain[self.columns]]
        root = fit.root.copy()
        # The intercept takes up the centring of the other columns.
        root[:, :1] -= fit.root @ fit.centre[fit.dense, None]
        root = root[:, np.isin(fit.dense, columns)]
        values = pd.Series(fit.coefficients[columns], self.fitted.names(columns), name="estimate")
        residual_df = len(self.sample.y) - fit.total_freedom
        return Estimates(values, root.T @ root, residual_df if self.has_free_scale else None)

    def result(self) -> Any:
        raise ConformalError(
            "statsmodels has no model with these penalties. Use fit.params and fit.summary(), or "
            "ns() in place of s() and `cluster` in place of (1 | g)."
        )

    def deviance(self, fit: Any, rows: Rows, y: Floats) -> tuple[float, int]:
        raise ConformalError("`anova` has no tests for a penalised fit. Use fit.importance().")

    def notes(self) -> list[Block]:
        terms = self.fitted.design.terms
        widths = {term.name: term.columns.stop - term.columns.start for term in terms}
        table = pd.DataFrame({"edf": self.fit.freedom}).rename_axis("term")
        # Ridge acts on all columns that have no penalty of their own, but for the intercept.
        plain = sum(widths[term.name] for term in terms if term.variables and term.penalty is None)
        table["columns"] = [widths.get(name, plain) for name in table.index]
        return [Table("penalties", "Effective degrees of freedom of the penalised terms", table)]
