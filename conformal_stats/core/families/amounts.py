"""Families for amounts, whose variance is a power of their mean."""

from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import EDGE, FAMILIES, Family
from conformal_stats.core.rows import Rows


class Amounts(Family):
    """Numbers from 0 up. Only a power under 2 allows 0 itself."""

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        if self.power >= 2:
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
    statsmodels_class = "Tweedie"

    def statsmodels_options(self) -> dict[str, float]:
        return {"var_power": self.power}


FAMILIES.register(Gamma(name="gamma", power=2))
FAMILIES.register(InverseGaussian(name="inverse_gaussian", power=3))
FAMILIES.register(Tweedie(name="tweedie", power=1.5))
