"""Families for counts."""

from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import EDGE, FAMILIES, Family
from conformal_stats.core.rows import Rows

# A dispersion under this is the Poisson's 0. statsmodels and scipy both divide by it.
_LEAST_DISPERSION = 1e-8


class Counts(Family):
    """Whole numbers from 0 up."""

    discrete = True

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        return (y < 0) | (y != np.floor(y)), "whole numbers that are not negative"

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        mean = np.maximum(mean, EDGE)
        if self.excess <= _LEAST_DISPERSION:
            return stats.poisson(mean)
        return stats.nbinom(1 / self.excess, 1 / (1 + self.excess * mean))


class Poisson(Counts):
    statsmodels_class = "Poisson"
    canonical_link = "Log"
    wider_family = "negative_binomial"


class NegativeBinomial(Counts):
    statsmodels_class = "NegativeBinomial"

    def statsmodels_options(self) -> dict[str, float]:
        return {"alpha": max(self.excess, _LEAST_DISPERSION)}

    def describe(self, fitted: Family) -> str:
        source = "estimated" if self.learns_excess else "fixed"
        return f"{super().describe(fitted)}, variance μ + {fitted.excess:.4g} μ² ({source})"


FAMILIES.register(Poisson(name="poisson", power=1))
FAMILIES.register(NegativeBinomial(name="negative_binomial", power=1, learns_excess=True))
