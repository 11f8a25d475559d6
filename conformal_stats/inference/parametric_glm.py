"""The coefficients of least squares and of GLMs."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.learners.glm.fit import LinearFit
from conformal_stats.core.rows import Rows
from conformal_stats.display.numbers import number
from conformal_stats.display.summary import Block
from conformal_stats.inference.parametric import ByStatsmodels, Estimates
from conformal_stats.prediction.classical import inference_of

# Beyond this dispersion, a 5% test rejects about 8% of true hypotheses.
_HARMFUL_DISPERSION = 1.25


class GlmCoefficients(ByStatsmodels):
    """The coefficients of a least squares fit or a GLM, without those that are aliased."""

    fit_type = LinearFit
    fit: LinearFit

    @property
    def params(self) -> pd.Series:
        values = self.fit.basis.to_coefficients() @ self.fit.coordinates
        return pd.Series(values, self.fitted.names(self.columns), name="estimate")

    @property
    def columns(self) -> Ints:
        return self.fit.basis.kept

    def response(self) -> pd.DataFrame:
        rows = self.sample.rows
        y = self.sample.y
        name = self.fitted.response
        if "trials" in rows.roles:
            return pd.DataFrame({"successes": y, "failures": rows.roles["trials"] - y})
        if self.fit.family.is_least_squares and rows.offset is not None:
            return pd.DataFrame({f"{name} - offset": y - rows.offset})
        return pd.DataFrame({name: y})

    def fit_statsmodels(self, formula: Any, frame: pd.DataFrame) -> Any:
        from conformal_stats.inference.bridge import glm as bridge

        weights = self.sample.rows.weights
        if self.fit.family.is_least_squares:
            return bridge.least_squares(formula, frame, self.fit, weights, self.options)
        role = self.fitted.reader.roles.get("exposure")
        return bridge.glm(
            formula,
            frame,
            self.fit,
            weights,
            self.options,
            exposure=None if role is None else role.read(frame).values,
            learns_dispersion=self.fitted.family.learns_dispersion,
        )

    def estimates(self) -> Estimates:
        inference = inference_of(self.fitted)
        if inference.is_perfect:
            count = len(self.columns)
            return Estimates(self.params, np.zeros((count, count)), inference.residual_df)
        return super().estimates()

    def deviance(self, fit: LinearFit, rows: Rows, y: Floats) -> tuple[float, int]:
        rows, y = fit.family.as_glm(rows, y)
        weights = 1.0 if rows.weights is None else rows.weights
        with np.errstate(all="ignore"):
            deviance = fit.family.to_statsmodels().deviance(y, fit.mean(rows), weights)
        return float(deviance), fit.basis.rank

    def notes(self) -> list[Block]:
        family = self.fitted.family
        inference = inference_of(self.fitted)
        if inference.is_perfect:
            return ["The fit is exact but for rounding, so there are no tests."]
        is_assumed = family.discrete and not (family.has_labels or family.learns_dispersion)
        if not is_assumed or np.isnan(inference.dispersion):
            return []
        text = f"The dispersion is {number(inference.dispersion, 3)}"
        if self.has_free_scale or "scale" in self.options:
            return [f"{text}, and the tests allow for it."]
        text += f", where the {family.name} family assumes 1."
        if self.robust_kind is None and self._is_overdispersed():
            text += " So these tests are void, as their standard errors are too small"
            if (quasi := f"quasi{family.name}") in FAMILIES:
                text += f': use family="{quasi}"'
            text += ". The conformal sets do not rest on that assumption."
        return [text]

    def _is_overdispersed(self) -> bool:
        from scipy.special import chdtrc

        inference = inference_of(self.fitted)
        pvalue = chdtrc(inference.residual_df, inference.dispersion * inference.residual_df)
        return inference.dispersion > _HARMFUL_DISPERSION and pvalue < 0.01
