"""The coefficients of multinomial and of ordinal regression."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.labels.fit import LabelFit, MultinomialFit, OrdinalFit
from conformal_stats.core.rows import Rows
from conformal_stats.display.summary import Block
from conformal_stats.inference.parametric import ByStatsmodels


class _LabelCoefficients(ByStatsmodels):
    fit: LabelFit

    @property
    def labels(self) -> list[Any]:
        """The labels that the fitting rows hold."""
        return [self.fitted.design.labels[code] for code in self.fit.seen]

    def response(self) -> pd.DataFrame:
        codes = self.fit.seen.searchsorted(self.sample.y)
        return pd.DataFrame({self.fitted.response: codes})

    def deviance(self, fit: LabelFit, rows: Rows, y: Floats) -> tuple[float, int]:
        chances = fit.mean(rows)[np.arange(len(y)), y.astype(np.intp)]
        return float(-2 * np.log(chances).sum()), len(fit.parameters)


class MultinomialCoefficients(_LabelCoefficients):
    """Each later label's log odds against the first, by label and term."""

    fit_type = MultinomialFit
    fit: MultinomialFit

    @property
    def params(self) -> pd.Series:
        levels = [self.labels[1:], self.fitted.names(self.fit.kept)]
        index = pd.MultiIndex.from_product(levels, names=["label", "term"])
        return pd.Series(self.fit.coefficients.T.ravel(), index, name="estimate")

    @property
    def columns(self) -> Ints:
        return np.tile(self.fit.kept, len(self.labels) - 1)

    def fit_statsmodels(self, formula: Any, frame: pd.DataFrame) -> Any:
        from conformal_stats.inference.bridge import labels as bridge_labels

        return bridge_labels.multinomial(formula, frame, self.params.to_numpy(), self.options)

    def notes(self) -> list[Block]:
        return [f"The coefficients give each label's log odds against {self.labels[0]!r}."]


class OrdinalCoefficients(_LabelCoefficients):
    """The slopes of proportional odds, and then the thresholds between labels."""

    fit_type = OrdinalFit
    fit: OrdinalFit

    @property
    def params(self) -> pd.Series:
        cuts = [f"{below}|{above}" for below, above in pairwise(self.labels)]
        names = self.fitted.names(self.fit.kept) + cuts
        values = np.append(self.fit.coefficients, self.fit.thresholds)
        return pd.Series(values, names, name="estimate")

    @property
    def columns(self) -> Ints:
        return np.append(self.fit.kept, np.full(len(self.labels) - 1, -1))

    @property
    def aliased(self) -> list[str]:
        # The thresholds take the place of the intercept.
        return super().aliased[1:] if self.fitted.design.has_intercept else super().aliased

    def fit_statsmodels(self, formula: Any, frame: pd.DataFrame) -> Any:
        from conformal_stats.inference.bridge import labels as bridge_labels

        slopes = self.fit.coefficients
        return bridge_labels.ordinal(formula, frame, slopes, self.fit.thresholds, self.options)

    def covariance_of(self, result: Any) -> Floats:
        """statsmodels holds the first threshold, and the logs of the steps to the others."""
        first = len(self.fit.kept)
        steps = np.append(1.0, np.diff(self.fit.thresholds))
        jacobian = np.eye(first + len(steps))
        jacobian[first:, first:] = np.tril(np.tile(steps, (len(steps), 1)))
        return jacobian @ super().covariance_of(result) @ jacobian.T

    def notes(self) -> list[Block]:
        return [
            "A positive coefficient favours the later labels. The lines a|b are the thresholds "
            "between labels, as in R's polr."
        ]
