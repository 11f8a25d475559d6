"""The binomial family with one trial a row: one of two labels, coded 0 and 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.families.family import EDGE, FAMILIES, Family
from conformal_stats.errors import ConformalError


class Binary(Family):
    statsmodels_class = "Binomial"
    canonical_link = "Logit"
    response_kind = "binary"
    discrete = True
    has_labels = True
    is_binomial = True
    sets_about_fit = True
    default_score = "residual"
    cause_of_edge = "separation"

    def for_arguments(self, arguments: Mapping[str, Any]) -> Family:
        if "weights" in arguments:
            raise ConformalError(
                "`weights` does not combine with the binomial family, whose response is one "
                "trial per row. Give each trial a row of its own."
            )
        return self

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        return stats.bernoulli(np.clip(mean, EDGE, 1))


FAMILIES.register(Binary(name="binomial", link="Logit", power=1, excess=-1, highest=1))
