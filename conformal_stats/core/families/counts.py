"""Families for counts."""

from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import EDGE, FAMILIES, Family
from conformal_stats.core.laws.base import Law
from conformal_stats.core.laws.counts import NegativeBinomialLaw
from conformal_stats.core.rows import Rows

# A dispersion under this is the Poisson's 0. statsmodels and scipy both divide by it.
_LEAST_DISPERSION = 1e-8


class Counts(Family):
    """Whole numbers from 0 up."""

    discrete = True
    is_count = True
    default_score = "quantile"
    law_type = NegativeBinomialLaw

    def working_law(self, mean: Floats, rows: Rows) -> Law:
        return NegativeBinomialLaw(mean, weights=1.0 if rows.weights is None else rows.weights)

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        return (y < 0) | (y != np.floor(y)), "whole numbers that are not negative"

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        mean = np.maximum(mean, EDGE)
        if self.dispersion <= _LEAST_DISPERSION:
            return stats.poisson(mean)
        return stats.nbinom(1 / self.dispersion, 1 / (1 + self.dispersion * mean))


class PoissonCounts(Counts):
    statsmodels_class = "Poisson"
    canonical_link = "Log"
    wider_family = "negative_binomial"


class NegativeBinomial(Counts):
    statsmodels_class = "NegativeBinomial"
    fits_dispersion = True

    def statsmodels_options(self) -> dict[str, float]:
        return {"alpha": max(self.dispersion, _LEAST_DISPERSION)}

    def describe(self, fitted: Family) -> str:
        source = "estimated" if self.learns_dispersion else "fixed"
        variance = f"variance mean + {fitted.dispersion:.4g} mean^2"
        return f"{super().describe(fitted)}, {variance} ({source})"


FAMILIES.register(PoissonCounts(name="poisson", power=1))
FAMILIES.register(PoissonCounts(name="quasipoisson", power=1, is_quasi=True))
FAMILIES.register(NegativeBinomial(name="negative_binomial", power=1, learns_dispersion=True))
