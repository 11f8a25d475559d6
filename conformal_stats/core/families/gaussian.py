"""The Gaussian family: any number, with a variance that is free of the mean."""

from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import FAMILIES, Family
from conformal_stats.core.rows import Rows


class Gaussian(Family):
    statsmodels_class = "Gaussian"
    wider_family = "gamma"

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        return stats.norm(mean, np.sqrt(scale))

    def log_likelihood(self, rows: Rows, y: Floats, mean: Floats, deviance: float) -> float:
        variances = deviance / len(y) / rows.weighted(np.ones(len(y)))
        return float(self.law(mean, variances).logpdf(y).sum())


FAMILIES.register(Gaussian(name="gaussian", link="Identity", lowest=-np.inf))
