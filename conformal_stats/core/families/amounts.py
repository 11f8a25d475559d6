"""Families for amounts, whose variance is a power of their mean."""

from dataclasses import replace
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import EDGE, FAMILIES, Family
from conformal_stats.core.families.support import Support
from conformal_stats.core.laws.amounts import TwoPartLaw
from conformal_stats.core.rows import Rows

# A gamma quantile is found by iteration, and ties with amounts that are within this share of it.
_QUANTILE_PRECISION = 1e-9


class Amounts(Family):
    """Numbers from 0 up. Only a power under 2 allows 0 itself."""

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        if self.power >= 2 and (y <= 0).any():
            return y <= 0, "positive numbers"
        return super().impossible(y, rows)


class Gamma(Amounts):
    statsmodels_class = "Gamma"


class InverseGaussian(Amounts):
    statsmodels_class = "InverseGaussian"

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        return stats.invgauss(np.maximum(mean, EDGE) * scale, scale=1 / scale)


class Tweedie(Amounts):
    """Amounts with exact zeros, where the power is between 1 and 2."""

    statsmodels_class = "Tweedie"
    default_score = "quantile"
    law_type = TwoPartLaw

    @property
    def has_working_law(self) -> bool:
        return 1 < self.power < 2

    def completed(self, rows: Rows) -> Rows:
        """An amount over an exposure t is a sum, so its rate has the weight t."""
        if "exposure" not in rows.roles or not self.has_working_law:
            return rows
        return replace(rows, weights=rows.weighted(rows.roles["exposure"] ** (self.power - 1)))

    def support(self, magnitude: float, rows: Rows) -> Support:
        return replace(super().support(magnitude, rows), precision=_QUANTILE_PRECISION)

    def log_likelihood(self, rows: Rows, y: Floats, mean: Floats, deviance: float) -> float:
        # Its density is an infinite series, which R's `glm` does not sum either.
        return np.nan

    def describe(self, fitted: Family) -> str:
        return f"{super().describe(fitted)}, variance power {self.power:g}"

    def statsmodels_options(self) -> dict[str, float]:
        return {"var_power": self.power}


FAMILIES.register(Gamma(name="gamma", power=2))
FAMILIES.register(InverseGaussian(name="inverse_gaussian", power=3))
FAMILIES.register(Tweedie(name="tweedie", power=1.5))
